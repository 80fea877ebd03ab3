"""Transitions per second on two cores, against Gymnasium's vector environments.

Each implementation steps 16 copies by random actions, resets in the same step, and keeps its
transitions. The figures are the best of three interleaved repeats.
"""

import os
import time
from contextlib import ExitStack, closing
from functools import partial

import gymnasium
import mujoco
import numpy as np
import pandas as pd
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from tdtorch.envs import Collector
from tdtorch.envs.mujoco_simulator import THREAD_LIMIT_VARIABLE
from tdtorch.envs.mujoco_tasks import MUJOCO_TASKS

COPY_COUNT, REPEAT_COUNT = 16, 3
PHYSICS_MICROSECONDS = 150_000  # per repeat


def create_gymnasium_loop(vector_class, task_id, stack, **options):
    factories = [partial(gymnasium.make, task_id, disable_env_checker=True)] * COPY_COUNT
    envs = vector_class(factories, autoreset_mode=AutoresetMode.SAME_STEP, **options)
    stack.enter_context(closing(envs)).reset(seed=0)
    space, generator = envs.action_space, np.random.default_rng(0)

    def collect(steps):
        actions = generator.uniform(space.low, space.high, (steps, *space.shape))
        return [envs.step(action) for action in actions.astype(space.dtype)]

    return collect


def create_collector_loop(thread_count, task_id, stack):
    os.environ[THREAD_LIMIT_VARIABLE] = str(thread_count)
    return stack.enter_context(Collector(task_id, [0], COPY_COUNT)).rollout


def measure_task(task_id):
    steps = PHYSICS_MICROSECONDS // (COPY_COUNT * MUJOCO_TASKS[task_id].step_microseconds)
    with ExitStack() as stack:
        loops = {
            "async": create_gymnasium_loop(AsyncVectorEnv, task_id, stack, context="fork"),
            "sync": create_gymnasium_loop(SyncVectorEnv, task_id, stack),
            "tdtorch_one_thread": create_collector_loop(1, task_id, stack),
            "tdtorch": create_collector_loop(2, task_id, stack),
        }
        rates = dict.fromkeys(loops, 0.0)
        for collect in loops.values():
            collect(20)
        for _ in range(REPEAT_COUNT):
            for name, collect in loops.items():
                start = time.perf_counter()
                collect(steps)
                rates[name] = max(rates[name], steps * COPY_COUNT / (time.perf_counter() - start))
    return rates


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    mujoco.set_mju_user_warning(lambda message: None)  # HalfCheetah's model has a deprecation
    table = pd.DataFrame({task_id: measure_task(task_id) for task_id in MUJOCO_TASKS}).T
    table.loc["geometric mean"] = np.exp(np.log(table).mean())
    speedups = {f"speedup_over_{x}": (table.tdtorch / table[x]).round(2) for x in ("sync", "async")}
    print(table.round().astype(int).assign(**speedups).to_csv(index_label="task"), end="")
