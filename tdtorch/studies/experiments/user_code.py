"""Importing the optimizers, networks and tasks that a study names as `module:name`."""

from collections.abc import Callable
from typing import Any

from tdtorch._utils import imports
from tdtorch.studies.study import get_method_name


def import_optimizer(reference: str) -> Any:
    """Import an optimizer class, whose name in lower case labels its results."""
    optimizer = imports.import_object(reference)
    if not (isinstance(optimizer, type) and hasattr(optimizer, "rule")):
        raise ValueError(
            f"{reference} must be a subclass of a tdtorch optimizer, got {optimizer!r}"
        )
    if optimizer.__name__.lower() != get_method_name(reference):
        raise ValueError(f"{reference} is an alias; name the class itself, {optimizer.__name__}")
    return optimizer


def import_factory(reference: str) -> Callable[..., Any]:
    """Import a function or class that builds a network or an environment."""
    if not callable(factory := imports.import_object(reference)):
        raise ValueError(f"{reference} must be a function or a class, got {factory!r}")
    return factory


def import_task(task: str) -> str | Callable[..., Any]:
    """Return a Gymnasium id or an environment factory. `module:Id` is registered by its module."""
    source, _, name = task.rpartition(":")
    if not source:
        return task
    import gymnasium

    imports.import_module(source)
    is_registered = any(name in (spec.id, spec.name) for spec in gymnasium.registry.values())
    if imports.is_reference(task) and not is_registered:
        return import_factory(task)
    return name if source.endswith(".py") else task
