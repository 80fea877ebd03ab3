"""Finding and building the Gymnasium tasks that tdtorch supports."""

from collections.abc import Callable
from contextlib import closing
from functools import cache
from typing import NamedTuple

import gymnasium
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from tdtorch._utils import validation
from tdtorch._utils.spaces import serialize_space

Task = str | Callable[[], gymnasium.Env]  # a Gymnasium id, or a function that builds the task

gymnasium.register("AliasedStates-v0", "tdtorch.envs.aliased_states:AliasedStates")


def resolve_task_id(task_id: str) -> str:
    """Return the full id, with the newest version if it names none. `module:Id` is unchanged."""
    if ":" in task_id or isinstance(
        getattr(gymnasium.registry.get(task_id), "entry_point", 0), str
    ):
        return task_id
    specs = sorted(gymnasium.registry.values(), key=lambda spec: spec.version or 0)
    newest = {spec.id.removesuffix(f"-v{spec.version}"): spec.id for spec in specs}
    # Retired ids stay registered, with a function that raises in place of an import path.
    retired = {
        spec.id
        for spec in specs
        if getattr(spec.entry_point, "__module__", None) == "gymnasium.envs"
    }
    stem, versioned, _ = task_id.rpartition("-v")
    if task_id in retired and newest[stem] not in retired:
        raise ValueError(f"task {task_id!r} is retired; use {newest[stem]!r}")
    if task_id in gymnasium.registry:
        return task_id
    if versioned:
        return validation.resolve_choice("task", task_id, list(newest.values()))
    return newest[validation.resolve_choice("task", task_id, newest)]


def make_env(task: Task) -> gymnasium.Env:
    """Build one environment, which the caller must close.

    Raises:
        ValueError: the id is unknown, or a space is not supported.
        TypeError: `task` is neither an id nor a function that returns an environment.
    """
    if isinstance(task, str):
        try:
            env = gymnasium.make(resolve_task_id(task), disable_env_checker=True)
        except (gymnasium.error.Error, ImportError) as error:
            raise ValueError(f"cannot build task {task!r}: {error}") from error
    elif callable(task):
        env = task()
    else:
        raise TypeError(
            "task must be a Gymnasium id or a function that builds an environment, since several "
            f"copies are needed; got {type(task).__name__}"
        )
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"the task function must return a gymnasium.Env, got {type(env).__name__}")
    try:
        serialize_space(env.observation_space)
        _check_action_space(env.action_space)
    except ValueError as error:
        env.close()
        raise ValueError(f"task {task!r} has an {error}") from None
    return env


def _check_action_space(space: gymnasium.Space) -> None:
    is_continuous = isinstance(space, Box) and space.dtype.kind == "f"
    if not (is_continuous or isinstance(space, Discrete | MultiDiscrete | MultiBinary)):
        raise ValueError(
            f"unsupported action space {space}; use a Box of floats, Discrete, MultiDiscrete or "
            "MultiBinary"
        )


def get_layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """Return the wrappers, from the outermost, and then the unwrapped environment."""
    return [env, *get_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def find_time_limit(env: gymnasium.Env) -> int | None:
    """Return the lowest time limit of any layer, or None."""
    limits = (getattr(layer, "_max_episode_steps", None) for layer in get_layers(env))
    return min(filter(None, limits), default=None)


def get_spaces(task: Task) -> tuple[gymnasium.Space, gymnasium.Space]:
    """Return the observation space and the action space."""
    return _get_description(task)[:2]


def get_time_limit(task: Task) -> int | None:
    """Return the maximum episode length, or None if the task declares none."""
    return _get_description(task).time_limit


def estimate_simulator_bytes(task: Task) -> int:
    """Return the approximate memory of one copy of the task."""
    return _get_description(task).byte_count


class _Description(NamedTuple):
    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    time_limit: int | None
    byte_count: int


def _get_description(task: Task) -> _Description:
    return (_describe_task_id if isinstance(task, str) else _describe_task)(task)


def _describe_task(task: Task) -> _Description:
    with closing(make_env(task)) as env:
        byte_count = 2**20 if hasattr(env.unwrapped, "frame_skip") else 2**13  # MuJoCo, or another
        time_limit = find_time_limit(env)
        return _Description(env.observation_space, env.action_space, time_limit, byte_count)


_describe_task_id = cache(_describe_task)  # a sweep has up to a thousand jobs on one task
