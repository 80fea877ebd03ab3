"""Selecting the vector simulator for a task."""

import re

import gymnasium

from tdtorch._utils import validation
from tdtorch.envs.gymnasium_simulator import GymnasiumSimulator
from tdtorch.envs.mujoco_tasks import MUJOCO_TASKS
from tdtorch.envs.tasks import Task, resolve_task_id
from tdtorch.envs.vector_simulator import VectorSimulator

MAX_COPY_COUNT = 100_000


def Simulators(task: Task, count: int, *, raw_rewards: bool = False) -> VectorSimulator:
    """Create `count` copies of a task, for `returns`.

    Args:
        task: a Gymnasium id, or a function that builds a new environment on every call.
        count: the number of copies.
        raw_rewards: report the reward that enters the task's `NormalizeReward`, if it has one.

    Returns:
        The simulator, which a `with` block or its `close` method closes.

    Raises:
        ValueError: the task cannot be built, or has an unsupported space.

    >>> with Simulators("CartPole-v1", 3) as simulators:
    ...     simulators.obs.shape
    (3, 4)
    """
    count = validation.validate_int("envs", count, maximum=MAX_COPY_COUNT)
    if isinstance(task, str) and _is_stock_mujoco_task(task_id := resolve_task_id(task)):
        from tdtorch.envs.mujoco_simulator import MujocoSimulator  # deferred: it loads MuJoCo

        return MujocoSimulator(task_id, count)
    return GymnasiumSimulator(task, count, raw_rewards=raw_rewards)


def _is_stock_mujoco_task(task_id: str) -> bool:
    """Return whether the id has a batched form, and no user has registered it differently."""
    if task_id not in MUJOCO_TASKS:
        return False
    spec = gymnasium.spec(task_id)
    pattern = rf"gymnasium\.envs\.mujoco\.\w+_v5:{spec.name}Env"
    is_stock = re.fullmatch(pattern, str(spec.entry_point)) is not None
    return is_stock and not spec.kwargs and not spec.additional_wrappers
