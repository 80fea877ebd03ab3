"""Construction and stepping of the torch optimizer given as `base`, with a ridge as its decay."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim import Optimizer

from tdtorch._utils import validation
from tdtorch.optim.obgd import ObGD

Base = Callable[..., Optimizer]

_DEFAULT_LR = 1e-3
# These add `weight_decay` · w to the gradient. Any other class, or a subclass, may not.
_RIDGE_CLASSES = frozenset(
    getattr(optim, name)
    for name in (
        *("SGD", "ASGD", "Adadelta", "Adagrad", "RMSprop"),
        *("Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    )
)
_SPARSE_CLASSES = (optim.SGD, optim.Adagrad, optim.SparseAdam)


def applies_ridge(optimizer: Optimizer) -> bool:
    """Check that the optimizer's own `weight_decay` is known to be added to the gradient."""
    return type(optimizer) in _RIDGE_CLASSES and not any(
        group.get("decoupled_weight_decay") for group in optimizer.param_groups
    )


def build_base(
    base: Base,
    groups: list[dict[str, Any]],
    lr: float | Tensor | None,
    weight_decay: float | None,
    population: bool,
) -> Optimizer:
    """Build `base` on `groups`. An `lr` or `weight_decay` of None is the one bound to `base`."""
    if isinstance(base, Optimizer):
        raise TypeError("base must be an optimizer class, such as torch.optim.Adam")
    if lr is not None:
        number = validation.validate_float("lr", lr)
        lr = lr if isinstance(lr, Tensor) else number
    if weight_decay is not None:
        weight_decay = validation.validate_float("weight_decay", weight_decay)
        groups = [{"weight_decay": weight_decay, **group} for group in groups]
    keywords = base.keywords if isinstance(base, functools.partial) else {}
    _check_agreement("lr", lr, keywords.get("lr"))
    _check_agreement("weight_decay", weight_decay, keywords.get("weight_decay") or None)
    if lr is None and _has_default_lr(base):
        optimizer = base(groups)
    else:
        optimizer = base(groups, lr=_DEFAULT_LR if lr is None else lr)
    _check_agreement("lr", lr, optimizer.defaults.get("lr"))  # a function may ignore its argument

    name, base_decay = type(optimizer).__name__, optimizer.defaults.get("weight_decay", 0.0)
    if isinstance(optimizer, optim.LBFGS):
        raise ValueError("base=LBFGS needs a true objective, and a TD update has none")
    if any(group.get("maximize") for group in optimizer.param_groups):
        raise ValueError(f"base={name} has maximize=True, which would reverse the TD update")
    if base_decay and weight_decay != 0 and not applies_ridge(optimizer):
        raise ValueError(
            f"base={name} has weight_decay={base_decay}, and either decouples it from the gradient "
            f"or is not known to apply a ridge; use partial({name}, weight_decay=0), and pass any "
            "ridge as this optimizer's weight_decay"
        )
    if population and isinstance(optimizer, optim.Adafactor | optim.Muon):
        raise ValueError(f"base={name} normalizes whole tensors, so population=True mixes members")
    optimizer.defaults["weight_decay"] = base_decay if weight_decay is None else weight_decay
    return optimizer


def _has_default_lr(base: Base) -> bool:
    """Check whether the caller bound a step size to `base`. Of the classes, only ObGD's counts."""
    if isinstance(base, functools.partial):
        return "lr" in base.keywords or _has_default_lr(base.func)
    if isinstance(base, type):
        return issubclass(base, ObGD)
    parameter = inspect.signature(base).parameters.get("lr")
    return parameter is not None and parameter.default is not parameter.empty


def _check_agreement(name: str, argument: Any, base_value: Any) -> None:
    if argument is not None and base_value is not None and float(argument) != float(base_value):
        raise ValueError(f"{name}={argument} conflicts with {name}={base_value} in base; give one")


def step_base(base: Optimizer) -> None:
    """Take one step, first adding the ridge or converting sparse gradients if `base` cannot."""
    # Unwrapped, or torch's profiler record and global step hooks would run a second time.
    step = type(base).step.__wrapped__  # type: ignore[attr-defined]
    groups = base.param_groups
    has_ridge = applies_ridge(base) or isinstance(base, ObGD)
    gradients = [(p, x) for group in groups for p in group["params"] if (x := p.grad) is not None]
    if has_ridge and not any(gradient.is_sparse for _, gradient in gradients):
        step(base)
        return
    decays = [group["weight_decay"] for group in groups]
    try:
        for group in groups:
            _convert_gradients(base, group, 0.0 if has_ridge else group["weight_decay"])
            if not has_ridge:
                group["weight_decay"] = 0.0
        step(base)
    finally:
        for group, decay in zip(groups, decays, strict=True):
            group["weight_decay"] = decay
        for param, gradient in gradients:
            param.grad = gradient


@torch.no_grad()
def _convert_gradients(base: Optimizer, group: dict[str, Any], ridge: float) -> None:
    needs_dense = group["weight_decay"] or group.get("fused") or type(base) not in _SPARSE_CLASSES
    for param in group["params"]:
        if (gradient := param.grad) is None:
            continue
        if needs_dense:
            gradient = gradient.to_dense()
        if ridge:
            gradient = gradient.add(param, alpha=ridge)
        if isinstance(base, optim.SparseAdam) and not gradient.is_sparse:
            gradient = gradient.to_sparse(1)
        param.grad = gradient
