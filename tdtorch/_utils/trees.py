"""Nested observations: a tensor or an array, or dicts and tuples of them."""

from collections.abc import Callable
from typing import Any

type Tree = Any


def map_leaves(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Apply `function` to each leaf of `tree`, with the values at the same keys of `others`.

    Unlike `torch.utils._pytree`, this costs less than a simulator step, and `others` may have any
    container type and key order, as an environment's observations do.
    """
    if isinstance(tree, dict):
        return {key: map_leaves(function, x, *(o[key] for o in others)) for key, x in tree.items()}
    if isinstance(tree, tuple):
        create_tuple = getattr(tree, "_make", tuple)  # a NamedTuple keeps its type
        return create_tuple(map_leaves(function, *x) for x in zip(tree, *others, strict=True))
    return function(tree, *others)


def get_leaves(tree: Tree) -> list[Any]:
    """Return the leaves in the order of the keys."""
    leaves: list[Any] = []
    map_leaves(leaves.append, tree)
    return leaves
