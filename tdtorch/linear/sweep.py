"""Many linear learners at once: every seed under every setting."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdtorch import optim, rules
from tdtorch._utils import validation
from tdtorch._utils.serialization import FORMAT_VERSION
from tdtorch.linear import inputs
from tdtorch.linear.migration import migrate_state
from tdtorch.linear.runs import Runs, Streams

_MAX_WEIGHT_COUNT = 10**9


class Sweep:
    """Apply an optimizer's update to a linear critic, one step at a time, for seeds × settings.

    The runs of one seed share its stream. No run affects another, so one may diverge alone.
    Each setting is a number or a list; the lists have one length, and run k takes entry k of each.

    Args:
        optimizer: a tdtorch optimizer class. The step is SGD's.
        features: a table Φ [states, d], whose rows `update` will index. Or the number d, and then
            `update` takes feature vectors.
        lr: the step size.
        seeds: the number of streams.
        weight_decay, secondary_lr, secondary_decay, lam: as in `optimizer`, with its defaults.
        radius: project the weights onto a ball of this radius after each step.
        horizon: let the step sizes follow `ExponentialHorizonLR`. They are constant by default.
        schedule: any other schedule: maps an array of update numbers to factors on the step sizes.
        emphasis: a sweep of one emphasis learner on the same features and seeds. It learns
            alongside, and its m̂(S_t) weights each update, as in GEM-ETD.
        dtype, device: the table's by default, else float64 on the CPU. The device holds the
            weights and records; the updates always run on the host.

    Attributes:
        steps: the transitions that each run has seen.

    Raises:
        TypeError: if `optimizer` is not a tdtorch optimizer class.
        ValueError: for a setting that is out of range, or that `optimizer` does not have.

    >>> sweep = Sweep(optim.TD, torch.eye(2), lr=[0.5, 0.25])
    >>> _ = sweep.update(state=[[0]], next_state=[[1]], reward=[[1.0]], discount=0.9)
    >>> sweep.weight.tolist()
    [[[0.5, 0.0], [0.25, 0.0]]]
    """

    def __init__(
        self,
        optimizer: type[optim.TDOptimizer],
        features: Any,
        lr: Any,
        seeds: int = 1,
        *,
        weight_decay: Any = None,
        secondary_lr: Any = None,
        secondary_decay: Any = None,
        lam: Any = None,
        radius: Any = None,
        horizon: int | None = None,
        schedule: Callable[[np.ndarray], Any] | None = None,
        emphasis: "Sweep | None" = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if not (isinstance(optimizer, type) and issubclass(optimizer, optim.TDOptimizer)):
            raise TypeError(f"optimizer must be a class such as tdtorch.TDRC, got {optimizer!r}")
        if horizon is not None and schedule is not None:
            raise ValueError("give a horizon or a schedule, not both")
        self.optimizer, self.emphasis, self.steps = optimizer, emphasis, 0
        self._schedule = schedule
        if horizon is not None:
            horizon = validation.validate_int("horizon", horizon)
            self._schedule = partial(_compute_exponential_factors, horizon)
        self._table = None if isinstance(features, int) else inputs.validate_table(features)
        d = (
            validation.validate_int("features", features)
            if self._table is None
            else self._table.shape[1]
        )
        is_float32 = self._table is not None and self._table.dtype == np.float32
        dtype = dtype or (torch.float32 if is_float32 else torch.float64)
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype}")
        device = device or (features.device if isinstance(features, Tensor) else "cpu")
        settings = inputs.resolve_settings(
            optimizer,
            lr=lr,
            weight_decay=weight_decay,
            secondary_lr=secondary_lr,
            secondary_decay=secondary_decay,
            lam=lam,
            radius=radius,
        )
        seeds, run_count = validation.validate_int("seeds", seeds), max(map(len, settings.values()))
        validation.validate_int(
            "seeds × settings × features", seeds * run_count * d, maximum=_MAX_WEIGHT_COUNT
        )
        self._runs = Runs(optimizer, seeds, d, dtype, device, **settings)
        if emphasis is not None:
            self._check_emphasis(emphasis)

    def _check_emphasis(self, emphasis: "Sweep") -> None:
        if self.optimizer.backward_in_time or not emphasis.optimizer.backward_in_time:
            raise ValueError("emphasis must sweep an emphasis learner, and weight a value learner")
        same_table = np.array_equal(emphasis._table, self._table)  # type: ignore[arg-type]
        same_device = emphasis.weight.device == self.weight.device
        if not (same_table and same_device and emphasis.weight.shape == self.weight[:, :1].shape):
            raise ValueError("emphasis must have one setting, and these features, seeds and device")

    @property
    def weight(self) -> Tensor:
        """The weights [seeds, settings, d], initially zero. Assign them, or edit them in place."""
        return self._runs.weight

    @weight.setter
    def weight(self, value: Any) -> None:
        self._runs.weight.copy_(torch.tensor(inputs.to_array("weight", value)))

    @property
    def secondary_weight(self) -> Tensor:
        """A gradient rule's secondary weights, shaped as `weight`."""
        if not issubclass(self.optimizer, optim.GradientOptimizer):
            raise AttributeError(f"{self.optimizer.__name__} has no secondary weights")
        return self._runs.auxiliary_weights

    @property
    def diverged(self) -> Tensor:
        """Which runs have weights that are no longer finite, as [seeds, settings]."""
        return ~self.weight.isfinite().all(-1)

    def update(
        self,
        state: Any,
        next_state: Any,
        reward: Any,
        discount: Any,
        rho: Any = 1.0,
        *,
        weight: Any = 1.0,
        interest: Any = None,
        next_interest: Any = None,
        truncated: Any = False,
        record_every: int | None = None,
        average: bool = False,
    ) -> Tensor:
        """Learn from the next transitions of each stream. Bad input leaves the sweep unchanged.

        Each argument is [seeds, steps] or one number, and means what it does in the optimizer's
        `loss`. For an emphasis learner they are in forward time, and `reward` is the next interest.

        Args:
            state, next_state: rows of the table, or features [seeds, steps, d] if there is none.
            next_interest: for the `emphasis` sweep; 1 by default.
            truncated: where to cut the traces after the transition.
            record_every: record the weights after every this many of these steps.
            average: record the mean of the weights since the previous record instead.

        Returns:
            The records, as [seeds, settings, records, d].

        Raises:
            ValueError: for a wrong shape, a value out of range, or an argument that does not apply.
        """
        if interest is not None and not issubclass(self.optimizer, optim.TDLambda):
            raise ValueError(f"{self.optimizer.__name__} takes no interest")
        if next_interest is not None and self.emphasis is None:
            raise ValueError("next_interest is for the emphasis sweep, and there is none")
        interval = (
            0 if record_every is None else validation.validate_int("record_every", record_every)
        )
        streams = self._validate_states(state, next_state)
        shape = streams.state.shape
        reward, discount, rho, weight, interest, next_interest, truncated = inputs.validate_streams(
            shape,
            self._runs.dtype,
            reward=reward,
            discount=discount,
            rho=rho,
            weight=weight,
            interest=1.0 if interest is None else interest,
            next_interest=1.0 if next_interest is None else next_interest,
            truncated=truncated,
        )
        if (self.emphasis or self.optimizer.backward_in_time) and truncated.any():
            raise ValueError(
                "an emphasis learner needs the transition into the next start state, with "
                "discount 0, instead of a truncated transition; see Transitions.for_emphasis"
            )
        streams = Streams(*streams[:4], reward, discount, rho, weight, interest, 1 - truncated)
        factors = self._compute_factors(shape[1])
        if (learner := self.emphasis) is not None:
            emphasis_streams = streams._replace(reward=next_interest, weight=1.0)
            _, emphasis = learner._runs.advance(
                emphasis_streams, learner._compute_factors(shape[1]), predict=True
            )
            streams = streams._replace(weight=emphasis * weight)
            learner.steps += shape[1]
        self.steps += shape[1]
        return self._runs.advance(streams, factors, interval, average)[0]

    def _validate_states(self, state: Any, next_state: Any) -> Streams:
        seeds, _, d = self.weight.shape
        if self._table is None:
            pair = inputs.validate_features(
                seeds, d, self._runs.dtype, state=state, next_state=next_state
            )
            return Streams.from_features(*pair, 0.0, 0.0)
        shape = inputs.get_stream_shape("state", state, seeds)
        pair = inputs.validate_indices(shape, len(self._table), state=state, next_state=next_state)
        return Streams(self._table, self._table, pair[0], pair[1], 0.0, 0.0)

    def _compute_factors(self, step_count: int) -> Any:
        """Return the factors on the two step sizes and the weight decay, for the next updates."""
        if self._schedule is None:
            return 1.0
        values = self._schedule(np.arange(self.steps, self.steps + step_count))
        factors = np.ones((3, step_count), self._runs.dtype)
        (factors[:2],) = inputs.validate_streams((step_count,), factors.dtype, schedule=values)
        return factors

    def reset(self, mask: Any = None) -> None:
        """Cut the traces of the seeds where `mask` is true, or of all seeds."""
        seed_count = len(self.weight)
        mask = np.ones(seed_count, bool) if mask is None else inputs.to_array("mask", mask)
        if mask.dtype != bool or mask.shape != (seed_count,):
            raise ValueError(f"mask must be {seed_count} booleans, one per seed")
        self._runs.follow_on.trace_state.numpy()[:, mask] = 0

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of everything that `update` changes. It loads with `weights_only=True`."""
        state = {name: x.to("cpu", copy=True) for name, x in self._get_state_tensors().items()}
        return state | {
            "format_version": FORMAT_VERSION,
            "steps": self.steps,
            "emphasis": self.emphasis and self.emphasis.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`, from this or an earlier release.

        Raises:
            ValueError: if the saved sweep had another shape, or differed in having an emphasis.
        """
        state = migrate_state(state)
        saved = {"shape": list(state["weight"].shape), "emphasis": bool(state["emphasis"])}
        requested = {"shape": list(self.weight.shape), "emphasis": bool(self.emphasis)}
        if mismatch := validation.describe_config_diff(saved, requested):
            raise ValueError(f"sweep state mismatch: {mismatch}")
        for name, tensor in self._get_state_tensors().items():
            tensor.copy_(state[name])
        self.steps = state["steps"]
        if self.emphasis:
            self.emphasis.load_state_dict(state["emphasis"])

    def _get_state_tensors(self) -> dict[str, Tensor]:
        return {
            "weight": self.weight,
            "auxiliary_weights": self._runs.auxiliary_weights,
            "trace_state": self._runs.follow_on.trace_state,
        }


def _compute_exponential_factors(horizon: int, step: np.ndarray) -> np.ndarray:
    return rules.compute_exponential_decay(step.clip(max=horizon), horizon)
