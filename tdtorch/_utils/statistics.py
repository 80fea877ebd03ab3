"""Statistics that training and evaluation from logs share."""

from torch import Tensor


def compute_effective_sample_fraction(weights: Tensor) -> Tensor:
    """Return (mean w)² / mean w² over the last axis, in float64; 0 if every weight is 0."""
    weights = weights.double()
    return weights.mean(-1) ** 2 / weights.square().mean(-1).clamp(min=1e-300)
