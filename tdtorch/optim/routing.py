"""Checks of which parameters a gradient rule's predictions depend on, from the autograd graph."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tdtorch._utils.rows import PerRow


def route_gradients(
    names: Sequence[str],
    predictions: Sequence[Any],
    discount: PerRow,
    primary_params: list[Tensor],
    secondary_params: list[Tensor],
    is_compiled: bool,
) -> Tensor:
    """Return the secondary estimate, with a gradient that reaches `secondary_params` only.

    Under `torch.compile` this runs while the graph is traced, where a prediction that was computed
    outside the compiled region is a leaf, and is passed through unchecked.

    Args:
        names, predictions: the prediction being learned, the one bootstrapped from, and the
            secondary estimate.

    Raises:
        ValueError: if a prediction is detached or comes from other parameters, which would
            silently change the rule.
    """
    value, next_value, secondary = predictions
    is_live = [isinstance(x, Tensor) and x.requires_grad for x in predictions]
    if not any(is_live):
        return secondary
    if not all(is_live) and (is_live != [True, False, True] or _is_bootstrapped(discount)):
        raise ValueError(
            f"{names[is_live.index(False)]} is detached, but a gradient rule differentiates it; "
            "compute it from the live critic, outside torch.no_grad()"
        )
    # While the backward graph is traced, a parameter is a node with no inputs instead of a leaf.
    primary_leaves, secondary_leaves = (
        [p.grad_fn or p for p in params] for params in (primary_params, secondary_params)
    )
    primary_ids, secondary_ids = set(map(id, primary_leaves)), set(map(id, secondary_leaves))
    if (
        is_live[1]
        and not _reaches(next_value, primary_ids)
        and _is_traceable(next_value, is_compiled)
        and _reaches(value, primary_ids | secondary_ids)
        and _is_bootstrapped(discount)
    ):
        raise ValueError(
            f"{names[1]} does not depend on the optimizer's params, but a gradient rule "
            "differentiates it; compute it from the live critic, or use a semi-gradient optimizer "
            "with a target network"
        )
    leaves = list(_iterate_leaves(secondary))  # keeps the nodes, and so their ids, alive
    leaf_ids = set(map(id, leaves))
    if leaf_ids <= secondary_ids:
        return secondary
    if params := [p for p in secondary_params if id(p.grad_fn or p) in leaf_ids]:
        return _RestrictedGradient.apply((secondary, params), *params)
    if _is_traceable(secondary, is_compiled) and _reaches(value, primary_ids):
        raise ValueError(f"{names[2]} does not depend on the optimizer's secondary_params")
    return secondary


def _is_bootstrapped(discount: PerRow) -> bool:
    """Check for a nonzero discount. It reads the device, so call it only before raising."""
    if isinstance(discount, Tensor):
        return torch.compiler.is_compiling() or bool(discount.any())
    return discount != 0


def _is_traceable(prediction: Tensor, is_compiled: bool) -> bool:
    """Check that the graph leads to the parameters, and not only to a compiled region's inputs."""
    return not is_compiled or all(
        isinstance(leaf, torch.nn.Parameter) for leaf in _iterate_leaves(prediction)
    )


def _reaches(prediction: Tensor, param_ids: set[int]) -> bool:
    return not param_ids.isdisjoint(map(id, _iterate_leaves(prediction)))


def _iterate_leaves(tensor: Tensor) -> Iterator[Any]:
    """Yield the leaves of the graph breadth first, so that a network's head comes early."""
    if (root := tensor.grad_fn) is None:
        yield tensor
        return
    queue: list[Any] = [root]
    visited = {None, root}
    for node in queue:
        if not (edges := node.next_functions):
            yield node
        for child, _ in edges:
            if child not in visited:
                visited.add(child)
                if type(child) is torch._C._functions.AccumulateGrad:
                    yield child.variable
                else:
                    queue.append(child)


class _RestrictedGradient(torch.autograd.Function):
    """`apply((output, params), *params)` is `output`, as a function of those parameters only."""

    @staticmethod
    def forward(ctx: Any, graph: tuple[Tensor, list[Tensor]], *_: Tensor) -> Tensor:
        ctx.graph = graph
        return graph[0].detach().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        output, params = ctx.graph
        gradients = torch.autograd.grad(
            output, params, gradient, retain_graph=True, allow_unused=True
        )
        return None, *gradients
