"""One interface to the settings and tasks of every kind of experiment."""

from collections.abc import Collection, Mapping
from typing import Any

from tdtorch._utils import imports, validation
from tdtorch.envs import tasks as gym_tasks
from tdtorch.studies.experiments import gym_settings, problems, user_code
from tdtorch.studies.experiments.finite_settings import FINITE_SETTINGS
from tdtorch.studies.study import GYM_KINDS, get_method_name

_SETTINGS: dict[str, Any] = {**FINITE_SETTINGS, **gym_settings.MODULE_SETTINGS}


def list_setting_names(kind: str) -> list[str]:
    """Return the keys of an experiment's settings."""
    if kind in GYM_KINDS:
        return gym_settings.list_setting_names(kind)
    return _SETTINGS[kind].get_names()


def list_methods(kind: str) -> list[str]:
    """Return the names of the built-in methods."""
    return list(_SETTINGS[kind].METHODS)


def get_format_defaults(kind: str, format_version: int) -> dict[str, Any]:
    """Return the values that a stored format implied for settings that it did not have."""
    return getattr(_SETTINGS[kind], "FORMAT_1_DEFAULTS", {}) if format_version == 1 else {}


def resolve_settings(
    kind: str, values: Mapping[str, Any], user_methods: Collection[str] = ()
) -> dict[str, Any]:
    """Validate `values`, importing the code that they name, and return them with every default."""
    for method in filter(imports.is_reference, validation.to_list(values.get("methods", []))):
        if not supports_method(kind, method):
            raise ValueError(f"{kind} experiments cannot run the optimizer {method}")
        if get_method_name(method) in list_methods(kind):
            raise ValueError(f"the name of {method} is that of a built-in method; rename the class")
    if kind in GYM_KINDS:
        return gym_settings.resolve_settings(kind, values, user_methods)
    return _SETTINGS[kind].from_dict(values).to_dict()


def supports_method(kind: str, method: str) -> bool:
    """Return whether an experiment can run a built-in method or a user's `module:Class`."""
    if not imports.is_reference(method):
        return method in list_methods(kind)
    learns_emphasis = user_code.import_optimizer(method).backward_in_time
    return ("tderc" if learns_emphasis else "td") in list_methods(kind)


def resolve_task(task: Any) -> str:
    """Return a task's full name. Nothing is imported."""
    if not isinstance(task, str):
        raise ValueError(f"a task is a name, such as Reacher-v5; got {type(task).__name__}")
    if problems.is_finite_task(task):
        return problems.resolve_task(task)
    return gym_tasks.resolve_task_id(task)


def supports_task(kind: str, task: str) -> bool:
    """Return whether an experiment can run a task."""
    return problems.is_finite_task(task) != (kind in GYM_KINDS)
