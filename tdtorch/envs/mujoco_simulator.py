"""The vector simulator for the stock v5 MuJoCo tasks: one threaded call steps every copy."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import joblib
import mujoco
import numpy as np
from mujoco.batch import Batch

from tdtorch._utils import validation
from tdtorch.envs.mujoco_tasks import MUJOCO_TASKS
from tdtorch.envs.tasks import get_spaces, get_time_limit, make_env
from tdtorch.envs.vector_simulator import (
    Array,
    Indices,
    RestoreError,
    SimulationError,
    State,
    VectorSimulator,
)

THREAD_LIMIT_VARIABLE = "TDTORCH_SIMULATOR_THREADS"
_MIN_MICROSECONDS_PER_THREAD = 40  # less work does not repay waking a thread
# These determine the future. No task reads the time, and every step overwrites the controls.
_STATE_FIELDS = ("qpos", "qvel", "qacc_warmstart")
_threaded_simulators: "weakref.WeakSet[MujocoSimulator]" = weakref.WeakSet()


def _remove_inherited_threads() -> None:
    while _threaded_simulators:
        _threaded_simulators.pop().remove_threads()


if hasattr(os, "register_at_fork"):  # a DataLoader's workers may be forked
    os.register_at_fork(after_in_child=_remove_inherited_threads)


def select_thread_count(microseconds: int, count: int) -> int:
    """Return the threads for `count` copies that each take `microseconds` per step."""
    setting = os.environ.get(THREAD_LIMIT_VARIABLE, "").strip()
    if setting:
        value = int(setting) if setting.isdecimal() else setting
        limit = validation.validate_int(THREAD_LIMIT_VARIABLE, value)
    else:
        limit = joblib.cpu_count()  # which respects the CPU affinity and a container's quota
    return max(1, min(limit, count, count * microseconds // _MIN_MICROSECONDS_PER_THREAD))


@cache
def _load_model(task_id: str) -> tuple[mujoco.MjModel, int]:
    """Return the task's model and its physics steps per action."""
    with make_env(task_id) as wrapped:
        env: Any = wrapped.unwrapped
    return env.model, env.frame_skip


class MujocoSimulator(VectorSimulator):
    """Steps `count` copies of a task in `MUJOCO_TASKS`, with the same results as Gymnasium."""

    releases_gil = True

    def __init__(self, task_id: str, count: int) -> None:
        super().__init__(count, *get_spaces(task_id), get_time_limit(task_id))
        self._task_id, self._task = task_id, MUJOCO_TASKS[task_id]
        self._model, self._frame_skip = _load_model(task_id)
        self._step_seconds = self._model.opt.timestep * self._frame_skip
        self._max_elapsed: float = self.time_limit or np.inf
        self._position = np.zeros(count)  # as of the last step, which `qpos` does not determine
        self._reads_contact_forces = "cfrc_ext" in self._task.derived_fields
        self._create_batch(select_thread_count(self._task.step_microseconds, count))
        self._default_state = self._batch.state[0].copy()

    def _create_batch(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._batch = Batch(self._model, len(self), thread_count, self._reads_contact_forces)
        names = {"ctrl", *_STATE_FIELDS, *self._task.derived_fields} - {"cfrc_ext"}
        self._data = SimpleNamespace(model=self._model, **{x: self._batch.bind(x) for x in names})
        if self._reads_contact_forces:
            self._data.cfrc_ext = np.zeros((len(self), self._model.nbody, 6))
            self._scratch = mujoco.MjData(self._model)
        first, last = int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADQACC)
        self._instability_counters = self._batch.warning[:, first : last + 1, 1]
        if thread_count > 1:
            _threaded_simulators.add(self)

    def remove_threads(self) -> None:
        """Continue on one thread in a forked process, which has none of its parent's threads."""
        inherited = self._batch
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))  # its destructor would join them
        self._create_batch(1)
        self._batch.state[:] = inherited.state

    def close(self) -> None:
        _threaded_simulators.discard(self)
        # The threads stop when the batch and the last view of its memory are freed.
        for name in ("_batch", "_data", "_instability_counters"):
            vars(self).pop(name, None)

    @contextmanager
    def disable_time_limit(self) -> Iterator[None]:
        previous, self._max_elapsed = self._max_elapsed, np.inf
        try:
            yield
        finally:
            self._max_elapsed = previous

    def _reset(self, indices: Array, seeds: Sequence[int]) -> None:
        data, task = self._data, self._task
        self._batch.state[indices] = self._default_state
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            generator = np.random.default_rng(seed)  # as Gymnasium seeds an episode
            data.qpos[index], data.qvel[index] = task.sample_start(generator, self._model)
        if task.derived_fields:
            self._batch.forward(indices)
        if self._reads_contact_forces:
            data.cfrc_ext[indices] = 0
        self._position[indices] = task.get_position(data)[indices]
        self.obs[indices] = np.concatenate(task.observe(data), 1)[indices]

    def _step(self, actions: Array, indices: Indices) -> tuple[Array, Array, Array]:
        data, task = self._data, self._task
        data.ctrl[indices] = actions
        self._batch.step(None if len(actions) == len(self) else indices, self._frame_skip)
        if np.count_nonzero(self._instability_counters):
            self._instability_counters[:] = 0
            raise SimulationError("the simulation became unstable, and MuJoCo reset it")
        if self._reads_contact_forces:
            self._compute_contact_forces(indices)
        # Computing all rows costs less than gathering the selected ones from each field.
        position = task.get_position(data)
        velocity = (position - self._position) / self._step_seconds
        effort = np.square(data.ctrl, dtype=np.float32).sum(1)
        reward, terminated = task.evaluate(data, effort, velocity)
        self._position[indices] = position[indices]
        self.obs[indices] = np.concatenate(task.observe(data), 1)[indices]
        terminated = np.zeros(len(actions), bool) if terminated is False else terminated[indices]
        return reward[indices], terminated, self.elapsed[indices] >= self._max_elapsed

    def _compute_contact_forces(self, indices: Indices) -> None:
        # A batch cannot call this function on its threads. A force sensor would make it do so, but
        # at the first Runge-Kutta stage, and Gymnasium reads the contacts of the last.
        scratch, source, target = self._scratch, self._scratch.cfrc_ext, self._data.cfrc_ext
        for index in np.arange(len(self))[indices].tolist():
            mujoco.mj_rnePostConstraint(self._model, self._batch.get_data(index, scratch))
            target[index] = source

    def _get_state_data(self, index: int) -> dict[str, Any]:
        physics = np.concatenate([getattr(self._data, name)[index] for name in _STATE_FIELDS])
        return {"task": self._task_id, "physics": physics, "position": self._position.item(index)}

    def _restore(self, indices: Array, starts: Sequence[int | State]) -> None:
        is_seed = np.array([not isinstance(start, State) for start in starts])
        if is_seed.any():
            self._reset(indices[is_seed], [x for x in starts if not isinstance(x, State)])
        for index, start in zip(indices.tolist(), starts, strict=True):
            if isinstance(start, State):
                (self._replay if "actions" in start.data else self._write_state)(index, start)

    def _write_state(self, index: int, state: State) -> None:
        if (saved_id := state.data["task"]) != self._task_id:
            raise RestoreError(f"the state is of task {saved_id!r}, not {self._task_id!r}")
        self._batch.state[index], offset = self._default_state, 0
        for name in _STATE_FIELDS:
            field = getattr(self._data, name)
            field[index] = state.data["physics"][offset : (offset := offset + field.shape[1])]
        self._position[index], self.obs[index] = state.data["position"], state.obs

    def _replay(self, index: int, state: State) -> None:
        """Restore a state in format 1 or from Gymnasium, which has a reset seed and actions."""
        indices = np.array([index])
        self.reset(indices, [state.data["seed"]])
        for action in state.data["actions"]:
            self.step(action[None], indices)
        if not np.array_equal(self.obs[index], state.obs):
            raise RestoreError(
                "replaying a saved episode led to another state: the task or its version differs"
            )
