"""Updates of a user's optimizer and scheduler over a whole data set, in one compiled call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from tdtorch import optim
from tdtorch.data import Transitions
from tdtorch.linear import inputs
from tdtorch.linear.inputs import Array
from tdtorch.linear.runs import Runs, Streams

_TRACE_STATE_KEYS = ("follow_on", "discount", "rho")  # the rows of `FollowOnTrace.trace_state`


@torch.no_grad()
def learn(
    optimizer: optim.TDOptimizer,
    data: Transitions,
    *,
    gamma: float,
    scheduler: LRScheduler | None = None,
    weight: Any = 1.0,
    interest: Any = 1.0,
) -> None:
    """Leave `optimizer` and `scheduler` as if stepped once per row of `data`, in order.

    The critic must be φ·w on the features `data.obs`, with or without an intercept, as in
    `LinearCritic`, and the base plain SGD. Traces continue from call to call and are cut where
    episodes end. An emphasis learner takes the rows of `data.for_emphasis`.

    Args:
        gamma: the discount, in [0, 1].
        scheduler: a scheduler of `optimizer`, stepped after each row.
        weight, interest: a number or one per row, as in the optimizer's `loss`. An emphasis
            learner's next interest is that of the row's `obs`.

    Raises:
        TypeError: if `optimizer` is not one of tdtorch's.
        ValueError: if the critic is not linear in `data.obs`, or the base is not plain SGD.

    >>> data = Transitions(obs=[[1.0]], reward=[1], next_obs=[[1.0]], terminated=[1], truncated=[0])
    >>> weights = torch.zeros(1, requires_grad=True)
    >>> learn(optim.TD([weights], lr=0.5), data, gamma=0.9)
    >>> weights.tolist()
    [0.5]
    """
    groups = _validate_groups(optimizer)
    streams = _create_streams(optimizer, data, gamma, weight, interest, groups)
    if not len(data):
        return
    first_param, params = groups[0]["params"][0], [group["params"] for group in groups]
    optimizer.zero_grad()
    schedule = _record_schedule(optimizer, scheduler, groups, len(data))
    settings = {"lr": 1.0, "secondary_lr": 1.0, "weight_decay": float(schedule[2].any())}
    settings |= {"secondary_decay": groups[-1]["weight_decay"], "lam": groups[0].get("lam", 0.0)}
    runs = Runs(type(optimizer), 1, streams.table.shape[1], first_param.dtype, "cpu", **settings)
    traces = optimizer.traces if isinstance(optimizer, optim.TDLambda) else None
    auxiliary = params[1] if len(params) > 1 else (traces or {}).get("eligibility")
    runs.weight[0, 0] = _flatten_tensors(params[0])
    if auxiliary:
        runs.auxiliary_weights[0, 0] = _flatten_tensors(auxiliary)
    trace_state = runs.follow_on.trace_state
    for row, key in zip(trace_state, _TRACE_STATE_KEYS, strict=True):
        row[:] = (traces or {}).get(key, 0.0)

    runs.advance(streams, schedule)

    _copy_to_tensors(runs.weight, params[0])
    if traces is not None:
        traces.update(zip(_TRACE_STATE_KEYS, trace_state[:, 0].to(first_param.device), strict=True))
        if settings["lam"]:
            auxiliary = traces["eligibility"] = [torch.empty_like(p) for p in params[0]]
    if auxiliary:
        _copy_to_tensors(runs.auxiliary_weights, auxiliary)


def _validate_groups(optimizer: optim.TDOptimizer) -> list[dict[str, Any]]:
    """Return the primary group, and the secondary one if the rule has it."""
    if not isinstance(optimizer, optim.TDOptimizer):
        raise TypeError(f"optimizer must be one of tdtorch's, got {type(optimizer).__name__}")
    groups = optimizer.param_groups
    is_plain_sgd = type(optimizer.base) is torch.optim.SGD and not optimizer.population
    if not is_plain_sgd or any(group["momentum"] or group["maximize"] for group in groups):
        raise ValueError("the compiled loop needs plain SGD as the base, and a single critic")
    if len(groups) != 1 + isinstance(optimizer, optim.GradientOptimizer):
        raise ValueError("the compiled loop needs all the primary weights in one param group")
    if isinstance(optimizer, optim.TDLambda) and np.prod(optimizer.traces.get("shape", 1)) > 1:
        raise ValueError("the traces follow several streams, and data is one; call reset() first")
    return groups


def _create_streams(
    optimizer: optim.TDOptimizer,
    data: Transitions,
    gamma: float,
    weight: Any,
    interest: Any,
    groups: list[dict[str, Any]],
) -> Streams:
    sizes = [[p.numel() for p in group["params"]] for group in groups]
    d = data.obs.shape[1] if data.obs.ndim == 2 else None
    if any(size not in ([d], [d, 1]) or size != sizes[0] for size in sizes):
        raise ValueError(
            f"obs has shape {list(data.obs.shape)}, so each param group must hold one weight per "
            f"feature and at most an intercept; their sizes are {sizes}"
        )
    weight, interest = inputs.validate_streams(
        (len(data),), np.float64, weight=weight, interest=interest
    )
    takes_interest = optimizer.backward_in_time or isinstance(optimizer, optim.TDLambda)
    if not takes_interest and (interest != 1).any():
        raise ValueError(f"{type(optimizer).__name__} takes no interest; use weight")
    if optimizer.backward_in_time:
        (obs, next_obs, discount, rho), reward = data.for_emphasis(gamma, torch.float64), interest
    else:
        obs, next_obs, discount = data.obs, data.next_obs, data.discount(gamma, torch.float64)
        reward, rho = data.reward, 1.0 if data.rho is None else data.rho  # type: ignore[assignment]
    if len(sizes[0]) == 2:
        obs, next_obs = (torch.nn.functional.pad(x, (0, 1), value=1) for x in (obs, next_obs))
    fields = obs[None], next_obs[None], reward, discount, rho, weight, interest, ~data.truncated
    return Streams.from_features(*(inputs.to_array("data", field) for field in fields))


def _record_schedule(
    optimizer: optim.TDOptimizer,
    scheduler: LRScheduler | None,
    groups: list[dict[str, Any]],
    update_count: int,
) -> Array:
    """Step the scheduler; return each update's two step sizes and weight decay, [3, updates]."""

    def record_step() -> list[float]:
        optimizer.step()  # with no gradients: only its hooks act
        values = [float(groups[0]["lr"]), float(groups[-1]["lr"]), groups[0]["weight_decay"]]
        if scheduler is not None:
            scheduler.step()
        return values

    if scheduler is None:
        return np.array(record_step())[:, None]
    if scheduler.optimizer is not optimizer:
        raise ValueError("the scheduler belongs to another optimizer")
    if not isinstance(scheduler, optim.ExponentialHorizonLR):
        return np.array([record_step() for _ in range(update_count)]).T
    schedule = np.repeat(np.array(record_step())[:, None], update_count, axis=1)
    schedule[:2, 1:] = scheduler.skip(update_count - 1)[[0, -1]]
    return schedule


def _flatten_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _copy_to_tensors(values: Tensor, tensors: list[Tensor]) -> None:
    parts = values.flatten().split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view_as(tensor))
