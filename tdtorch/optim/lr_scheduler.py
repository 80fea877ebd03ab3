"""The exponential step-size schedules of "Towards Parameter-Free Temporal Difference Learning"."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tdtorch import rules
from tdtorch._utils import validation
from tdtorch.optim.base import TDOptimizer
from tdtorch.optim.base_optimizers import applies_ridge


class ExponentialHorizonLR(LRScheduler):
    """Decay each step size to 1/T of its start over T updates. Step it once per update.

    Update t = 0, 1, ... uses lr · T^(−t/T), and lr / T from t = T on. The rate is computed in
    closed form, so it works inside `SequentialLR` but overwrites what comes before it in a
    `ChainedScheduler`.

    Args:
        horizon: T, the number of updates planned.
        last_epoch: to resume on a loaded optimizer without loading this scheduler, the saved
            scheduler's `last_epoch`, or the index of the last update made.

    >>> optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    >>> scheduler = ExponentialHorizonLR(optimizer, horizon=4)
    >>> for _ in range(2):
    ...     optimizer.step()
    ...     scheduler.step()
    >>> scheduler.get_last_lr()
    [0.5]
    """

    # The group keys to save and restore, even if another phase of a SequentialLR wrote them.
    _scheduled_keys: tuple[str, ...] = ("lr",)

    def __init__(self, optimizer: Optimizer, horizon: int, last_epoch: int = -1) -> None:
        self.horizon = validation.validate_int("horizon", horizon)
        super().__init__(optimizer, validation.validate_int("last_epoch", last_epoch, minimum=-1))

    def get_lr(self) -> list[float | Tensor]:
        """Compute the step size of each group at the current update."""
        groups = self.optimizer.param_groups
        self._check_groups(len(self.base_lrs))
        if self._is_initial and self.last_epoch > 0:
            # torch resumes one update after `last_epoch`. The loaded rate shows when it is not.
            previous_rates = self._compute_rates(self.last_epoch - 1)
            if previous_rates == [group["lr"] for group in groups]:
                self.last_epoch -= 1
        return self._compute_rates(self.last_epoch)

    def _compute_rates(self, update: int) -> list[float | Tensor]:
        decay = rules.compute_exponential_decay(min(update, self.horizon), self.horizon)
        return [lr * decay for lr in self._get_initial_rates()]

    def skip(self, updates: int) -> Tensor:
        """Step `updates` times at once, and return those updates' rates, as [groups, updates]."""
        steps = torch.arange(self.last_epoch, self.last_epoch + updates, dtype=torch.float64)
        decay = rules.compute_exponential_decay(steps.clamp(max=self.horizon), self.horizon)
        if updates:
            self.last_epoch += updates - 1
            self._step_count += updates - 1
            self.step()
        return torch.stack([float(lr) * decay for lr in self._get_initial_rates()])

    def _get_initial_rates(self) -> list[float | Tensor]:
        return [lr if isinstance(lr, Tensor) else float(lr) for lr in self.base_lrs]

    def _check_groups(self, group_count: int) -> None:
        if group_count != len(self.optimizer.param_groups):
            raise ValueError(
                f"the schedule covers {group_count} param group(s), but the optimizer has "
                f"{len(self.optimizer.param_groups)}; add all groups before building the scheduler"
            )

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's state, with the optimizer's current rates."""
        groups = [
            {key: _to_float(group[key]) for key in self._scheduled_keys if key in group}
            for group in self.optimizer.param_groups
        ]
        return {**super().state_dict(), "groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the state and write its rates into the optimizer, so that any load order works."""
        state = dict(state_dict)
        if state["horizon"] != self.horizon:
            raise ValueError(
                f"the saved schedule has horizon {state['horizon']}, but this one has "
                f"{self.horizon}; build it with the saved horizon, or do not load the state"
            )
        self._check_groups(len(state["groups"]))
        for group, saved in zip(self.optimizer.param_groups, state.pop("groups"), strict=True):
            for key, value in saved.items():
                if isinstance(group.get(key), Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = value
        super().load_state_dict(state)


class RegularizedExponentialLR(ExponentialHorizonLR):
    """Decay as `ExponentialHorizonLR` does, with the ridge λ = 1/√T on the primary weights.

        w += η_t (δ ∇v − λ w)

    The ridge replaces `weight_decay` in every group but the secondary ones. It biases the solution
    (Lemma E.3), which is the price of a guarantee that needs no constant of the problem. Inside
    `SequentialLR` it holds during this scheduler's phase only.

    Args:
        theorem_step: start every group at `theorem_initial_step(horizon)`, not at its own `lr`.
            That step is for study: it is below 1e-7 from T = 1e5 on, and barely learns.
    """

    _scheduled_keys = ("lr", "weight_decay", "initial_weight_decay", "ridge_lr")

    def __init__(
        self,
        optimizer: Optimizer,
        horizon: int,
        last_epoch: int = -1,
        *,
        theorem_step: bool = False,
    ) -> None:
        if not (isinstance(optimizer, TDOptimizer) or applies_ridge(optimizer)):
            raise ValueError(f"{type(optimizer).__name__} has no weight_decay that acts as a ridge")
        params = [p for group in optimizer.param_groups for p in group["params"]]
        if theorem_step and any(p.dtype != torch.float64 for p in params):
            warnings.warn("the theorem's steps are lost to rounding; use float64", stacklevel=2)
        self.theorem_step = theorem_step
        super().__init__(optimizer, horizon, last_epoch)

    @property
    def ridge(self) -> float:
        """λ = 1/√T."""
        return 1 / math.sqrt(self.horizon)

    @staticmethod
    def theorem_initial_step(horizon: int) -> float:
        """Compute Theorem 4.12's η₀ = λ / (C ln²T + C′ + 8 + 2λ²), at λ = 1/√T."""
        ridge = 1 / math.sqrt(validation.validate_int("horizon", horizon))
        return ridge / (compute_markov_noise_factor(horizon, ridge) + 8 + 2 * ridge**2)

    def _get_initial_rates(self) -> list[float | Tensor]:
        if self.theorem_step:
            return [self.theorem_initial_step(self.horizon)] * len(self.base_lrs)
        return super()._get_initial_rates()

    def get_lr(self) -> list[float | Tensor]:
        """Compute the step sizes and set the ridge, since SequentialLR bypasses `step` once."""
        rates = super().get_lr()
        if self._get_lr_called_within_step:
            for group, lr in zip(self.optimizer.param_groups, rates, strict=True):
                if not group.get("secondary"):
                    group.setdefault("initial_weight_decay", group["weight_decay"])
                    group.update(weight_decay=self.ridge, ridge_lr=_to_float(lr))
        return rates

    def __setattr__(self, name: str, value: Any) -> None:
        # A phase can detect SequentialLR only by its decrement of `last_epoch` at construction.
        if name == "last_epoch" and value == -1 and self.__dict__.get(name) == 0:
            for group in self.optimizer.param_groups:
                _restore_weight_decay(group)
            self.optimizer.register_step_pre_hook(_restore_weight_decay_after_phase)
        super().__setattr__(name, value)


def compute_markov_noise_factor(horizon: int, ridge: float) -> float:
    """Compute C ln²T + C′, which Theorems 4.10 and 4.12 divide their steps by.

    The paper states C in three ways. This is the one that the proof of Lemma 4.7 derives, about
    3,400.
    """
    c1 = math.sqrt(2560) * (2 + ridge)
    c2 = 6 * (2 + ridge) ** 2 + 4 * (3 + ridge) ** 2
    c = c1 * (1 + c2) / 2 + 3 + c1 * (3 + ridge)
    return c * math.log(validation.validate_int("horizon", horizon)) ** 2 + 10 * (3 + ridge) ** 2


def _restore_weight_decay(group: dict[str, Any]) -> None:
    if group.get("ridge_lr") is not None:
        group.update(weight_decay=group["initial_weight_decay"], ridge_lr=None)


def _restore_weight_decay_after_phase(optimizer: Optimizer, *_: Any) -> None:
    """Remove the ridge once `lr` differs from `ridge_lr`, which means that a later phase began."""
    for group in optimizer.param_groups:
        if group.get("ridge_lr") is not None and group["lr"] != group["ridge_lr"]:
            _restore_weight_decay(group)


def _to_float(value: Any) -> float | None:
    return None if value is None else float(value)
