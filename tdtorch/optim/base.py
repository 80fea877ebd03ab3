"""The optimizers' base classes: param groups, saved state and the path from arguments to a loss."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from tdtorch import rules
from tdtorch._utils import validation
from tdtorch._utils.rows import PerRow, validate_flags, validate_rows
from tdtorch.optim.base_optimizers import Base, applies_ridge, build_base, step_base
from tdtorch.optim.obgd import ObGD
from tdtorch.optim.routing import route_gradients
from tdtorch.optim.surrogate import compute_surrogate_loss, count_member_rows

Loss = Any  # a scalar tensor, or that and the TD errors with `return_td_error=True`


class TDOptimizer(Optimizer):
    """Turn predictions into gradients with `loss`, and let `base` take the step.

    Args:
        params: the critic's parameters, or param groups.
        lr: the step size α. By default it is the one bound to `base`, or else 1e-3.
        weight_decay: the ridge on these parameters, which is added to the gradient under every
            `base`. By default it is the one bound to `base`, or else 0.
        base: the torch optimizer that takes the step. Give it options with `functools.partial`.
        population: if true, the first axis of every prediction and parameter counts independent
            members, and each gets the update that it would get alone.

    Raises:
        ValueError: if a setting is out of range or conflicts with one in `base`, or if `base`
            would change the algorithm.
    """

    rule: ClassVar[Callable[..., rules.Coefficients]] = staticmethod(
        rules.compute_semi_gradient_update
    )
    backward_in_time: ClassVar[bool] = False
    has_traces: ClassVar[bool] = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        *,
        weight_decay: float | None = None,
        base: Base = torch.optim.SGD,
        population: bool = False,
    ) -> None:
        self.population = population
        # Plain lists, since `torch.compile` cannot read `param_groups` while it traces a loss.
        self._primary_params: list[Tensor] = []
        self._secondary_params: list[Tensor] = []
        self.base = build_base(base, _to_groups("params", params), lr, weight_decay, population)
        if isinstance(self.base, ObGD) and not self.has_traces:
            raise ValueError(
                f"base=ObGD needs eligibility traces, which {type(self).__name__} does not keep; "
                "use TDLambda or TDRCLambda, with lam=0 for one-step updates"
            )
        super().__init__(self.base.param_groups, self.base.defaults)
        self.state, self.base.param_groups = self.base.state, self.param_groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, after checking its step size and weight decay."""
        group = dict(param_group)
        lr = group.get("lr", self.defaults["lr"])
        validated_lr = validation.validate_float("lr", lr)
        # Schedulers write a tensor rate in place, so each group needs its own.
        group["lr"] = lr.clone() if isinstance(lr, Tensor) else validated_lr
        decay = group.get("weight_decay", self.defaults["weight_decay"])
        group["weight_decay"] = validation.validate_float("weight_decay", decay)
        super().add_param_group(group)
        params = self._secondary_params if group.get("secondary") else self._primary_params
        params.extend(group["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Apply the gradients through the base optimizer, and return the closure's loss."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        step_base(self.base)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of `state_dict`, after checking that it fits these parameters."""
        if applies_ridge(self.base):  # other bases may keep factored state
            self._check_state_shapes(state_dict)
        # torch would share the saved tensors with their source, which may still be training.
        super().load_state_dict(copy.deepcopy(state_dict))

    def _check_state_shapes(self, state_dict: dict[str, Any]) -> None:
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=False):
            for param, key in zip(group["params"], saved["params"], strict=False):
                for name, value in state_dict["state"].get(key, {}).items():
                    if isinstance(value, Tensor) and value.ndim and value.shape != param.shape:
                        raise ValueError(
                            f"the saved {name} has shape {list(value.shape)}, but its parameter "
                            f"has shape {list(param.shape)}"
                        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "base": self.base, "population": self.population}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._primary_params, self._secondary_params = (
            [p for g in self.param_groups if g.get("secondary", False) == role for p in g["params"]]
            for role in (False, True)
        )
        for group in self.param_groups:
            group.setdefault("weight_decay", 0.0)  # format 1 has none under Rprop
        # Loading replaces both containers, and the base must keep sharing them.
        self.base.__setstate__({"state": self.state, "param_groups": self.param_groups})

    def _route_secondary(self, names: Sequence[str], rows: Sequence[Any]) -> Tensor:
        """Check the three predictions' graphs, and return the secondary estimate to use."""
        if not torch.is_grad_enabled():
            return rows[-1]
        return route_gradients(
            (names[0], names[1], names[-1]),
            (rows[0], rows[1], rows[-1]),
            rows[3],
            self._primary_params,
            self._secondary_params,
            torch.compiler.is_compiling(),
        )

    def _compute_loss(
        self,
        arguments: dict[str, Any],
        huber_delta: float | None,
        return_td_error: bool,
        sequence: tuple[PerRow, Tensor | bool] | None = None,
        emphasis: PerRow = 1.0,
    ) -> Loss:
        """Implement `loss`, or `sequence_loss` if `sequence` holds its `lam` and `truncated`.

        Args:
            arguments: by the caller's names and in this order: the prediction being learned, the
                one bootstrapped from, reward, discount, ρ, weight and any secondary estimate.
        """
        names, rows = list(arguments), validate_rows(**arguments)
        rows[6:] = [self._route_secondary(names, rows) if len(rows) > 6 else None]
        if self.backward_in_time:
            rows[0], rows[1], rows[3], rows[4] = rules.reverse_time(rows[1], rows[0], *rows[3:5])
        row_count = count_member_rows(rows[0], self.population)
        if sequence is None:
            loss, error = compute_surrogate_loss(self.rule, rows, row_count, huber_delta)
        else:
            continuation = self._build_continuation(names[0], rows[0], *sequence)
            if self.population or self.backward_in_time:
                *rows, emphasis = (self._to_update_order(x) for x in (*rows, emphasis))
            loss, error = compute_surrogate_loss(
                self.rule, rows, row_count, huber_delta, continuation, emphasis
            )
            if return_td_error:
                error = error.flip(0) if self.backward_in_time else error
                error = error.transpose(0, 1) if self.population else error
        return (loss, error) if return_td_error else loss

    def _validate_truncated(self, name: str, value: Tensor, truncated: Any) -> Tensor | bool:
        """Check that `value` has a time axis, and return the flags with that axis first."""
        if value.ndim <= self.population:
            expected = "[members, T, ...]" if self.population else "[T, ...]"
            raise ValueError(f"{name} has shape {list(value.shape)}, but must be {expected}")
        truncated = validate_flags("truncated", truncated, name, value)
        is_stacked = self.population and isinstance(truncated, Tensor)
        return truncated.transpose(0, 1) if is_stacked else truncated

    def _build_continuation(self, name: str, value: Tensor, lam: PerRow, truncated: Any) -> Tensor:
        """Return λ for each row whose target extends to its neighbour's, and 0 for the others."""
        truncated = self._validate_truncated(name, value, truncated)
        lam = validate_rows(**{name: value, "lam": lam})[1]
        if isinstance(lam, Tensor):
            continuation = self._to_update_order(lam.detach().expand_as(value)).clone()
        else:
            continuation = torch.full_like(value.transpose(0, 1) if self.population else value, lam)
        if isinstance(truncated, Tensor):
            # Backward in time, the flag of row t − 1 separates it from row t.
            is_cut = truncated.flip(0).roll(-1, 0) if self.backward_in_time else truncated
            continuation = continuation.masked_fill(is_cut, 0.0)
        (continuation if truncated is True else continuation[-1]).zero_()
        return continuation

    def _to_update_order(self, argument: Any) -> Any:
        """Put the time axis first, so that each row bootstraps from the row after it."""
        if not isinstance(argument, Tensor) or not argument.ndim:
            return argument
        argument = argument.transpose(0, 1) if self.population else argument
        return argument.flip(0) if self.backward_in_time else argument


class GradientOptimizer(TDOptimizer):
    """Learn with a secondary estimate h, whose weights are the last param group.

    Args:
        secondary_params: the weights of h: u in TDC and TDRC, κ in the emphasis learners.
        secondary_lr: their step size α₂; `lr` by default.
        secondary_decay: their ridge, β or ξ; the class's `default_secondary_decay` by default.

    The other arguments are those of `TDOptimizer`.
    """

    default_secondary_decay: ClassVar[float] = 0.0

    def __init__(
        self,
        params: ParamsT,
        secondary_params: ParamsT,
        lr: float | Tensor | None = None,
        *,
        secondary_lr: float | Tensor | None = None,
        secondary_decay: float | None = None,
        weight_decay: float | None = None,
        base: Base = torch.optim.SGD,
        population: bool = False,
    ) -> None:
        if secondary_decay is None:
            secondary_decay = self.default_secondary_decay
        options: dict[str, Any] = {
            "weight_decay": validation.validate_float("secondary_decay", secondary_decay)
        }
        if secondary_lr is not None:
            validation.validate_float("secondary_lr", secondary_lr)
            options["lr"] = secondary_lr
        groups = _to_groups("params", params)
        groups += [
            {**options, **group, "secondary": True}
            for group in _to_groups("secondary_params", secondary_params)
        ]
        super().__init__(groups, lr, weight_decay=weight_decay, base=base, population=population)
        # Registered here, since it imports the compiler, which torch's constructor has now loaded.
        torch.compiler.allow_in_graph(route_gradients)


def _to_groups(name: str, params: ParamsT) -> list[dict[str, Any]]:
    if isinstance(params, Tensor) or not hasattr(params, "__iter__"):
        raise TypeError(f"{name} must be an iterable of parameters, got {type(params).__name__}")
    items: list[Any] = list(params)
    if not items:
        raise ValueError(f"{name} is empty")
    return [dict(group) for group in items] if isinstance(items[0], dict) else [{"params": items}]
