"""Quadratic identities that all logged states satisfy, such as cos² + sin² = 1."""

import torch
from torch import Tensor
from torch.nn import functional

_MAX_SIZE_WITH_PRODUCTS = 16  # wider states are searched with their squares only
_MAX_VARIANCE, _MAX_COUNT, _MAX_ROWS, _MIN_ROWS_PER_TERM = 1e-5, 16, 2**14, 10
_TOLERANCE_DEVIATIONS, _DAMPING = 3.0, 1e-4


class Invariants:
    """Keeps simulated states on those identities, from which a model's small errors would drift.

    Args:
        states: standardized logged states [N, n].
        mobility: how freely each component may be corrected; 0 for not at all.
    """

    def __init__(self, states: Tensor, mobility: Tensor) -> None:
        size, self._mobility = states.shape[1] + 1, functional.pad(mobility, (0, 1))
        rows, columns = torch.triu_indices(size, size)
        is_term = (rows == columns) | (columns == size - 1) | (size <= _MAX_SIZE_WITH_PRODUCTS + 1)
        rows, columns = rows[is_term], columns[is_term]
        points = functional.pad(states[:: 1 + len(states) // _MAX_ROWS], (0, 1), value=1.0).double()
        terms = points[:, rows] * points[:, columns]
        variances, axes = torch.linalg.eigh(terms.T @ terms / len(terms))
        count = int((variances < _MAX_VARIANCE).sum())
        # Few rows, or states of a few distinct values, satisfy many identities by coincidence.
        count *= count <= _MAX_COUNT and len(terms) >= _MIN_ROWS_PER_TERM * len(rows)
        forms = torch.zeros(count, size, size)
        forms[:, rows, columns] = axes[:, :count].T.float() / 2
        self._forms = (forms + forms.mT).flatten(0, 1).T
        self._tolerance = _TOLERANCE_DEVIATIONS * variances[:count].clamp(min=0).sqrt().float()

    def project(self, states: Tensor) -> Tensor:
        """Return `states` after one Gauss-Newton step toward the identities."""
        if not len(self._tolerance):
            return states
        points = functional.pad(states, (0, 1), value=1.0)
        half_gradients = (points @ self._forms).unflatten(-1, (len(self._tolerance), -1))
        violations = (half_gradients * points.unsqueeze(-2)).sum(-1)
        violations -= violations.clamp(-self._tolerance, self._tolerance)
        directions = half_gradients * self._mobility
        gram = (directions.unsqueeze(-2) * half_gradients.unsqueeze(-3)).sum(-1)
        gram.diagonal(0, -2, -1).add_(_DAMPING)
        multipliers = torch.linalg.solve_ex(gram, violations / 2).result
        return states - (multipliers.unsqueeze(-1) * directions).sum(-2)[..., :-1]
