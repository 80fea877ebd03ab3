"""The vector simulator for any Gymnasium environment. It restores an episode by replaying it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, SupportsFloat

import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.wrappers import NormalizeReward, TimeLimit, TransformReward

from tdtorch._utils.trees import get_leaves, map_leaves
from tdtorch.envs.attributes import AttributeTracker, Path, Snapshot
from tdtorch.envs.normalization import Normalization, freeze_normalization, get_normalization
from tdtorch.envs.tasks import Task, find_time_limit, get_layers, make_env
from tdtorch.envs.vector_simulator import (
    Array,
    Indices,
    Observation,
    RestoreError,
    SimulationError,
    State,
    VectorSimulator,
    write_observations,
)


class _RecordedEnv:
    """One environment, with all that determines its current episode."""

    def __init__(self, task: Task) -> None:
        self.env = make_env(task)
        self.layers = get_layers(self.env)
        self.tracker = AttributeTracker(self.layers)
        self.frozen_normalization: Normalization = {}
        self.raw_reward: float | None = None
        self._is_discrete = isinstance(self.env.action_space, Discrete)
        self._instability_counters = _get_instability_counters(self.env.unwrapped)

    def record_raw_rewards(self) -> None:
        """Make `step` return the reward that enters `NormalizeReward`, if there is one."""

        def record_reward(reward: SupportsFloat) -> SupportsFloat:
            self.raw_reward = (self.raw_reward or 0.0) + float(reward)
            return reward

        for layer in reversed(self.layers):
            if isinstance(layer, NormalizeReward):
                layer.env = TransformReward(layer.env, record_reward)
                break

    def reset(self, seed: int) -> Observation:
        self.seed, self.attributes = seed, self.tracker.capture()
        self.actions: list[Array] = []
        self.reward_sum = 0.0
        return self.env.reset(seed=seed)[0]

    def step(self, action: Array) -> tuple[Observation, float, bool, bool]:
        self.actions.append(action)
        self.raw_reward = None
        # The environment may modify its argument.
        outcome = self.env.step(int(action) if self._is_discrete else np.array(action))
        if self._instability_counters is not None and any(self._instability_counters.tolist()):
            raise SimulationError("the simulation became unstable, and MuJoCo reset it")
        obs, reward, terminated, truncated, _ = outcome
        self.reward_sum += (reward := float(reward))
        return obs, reward if self.raw_reward is None else self.raw_reward, terminated, truncated


class GymnasiumSimulator(VectorSimulator):
    """Steps `count` environments in turn.

    With `raw_rewards`, rewards are those that enter the task's `NormalizeReward`.
    """

    def __init__(self, task: Task, count: int, *, raw_rewards: bool = False) -> None:
        self._task, self._raw_rewards = task, raw_rewards
        self._copies: list[_RecordedEnv] = []
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            self._copies.extend(self._create_copy() for _ in range(count))
            if len({id(copy.env.unwrapped) for copy in self._copies}) < count:
                raise ValueError("the task function must build a new environment on every call")
            cleanup.pop_all()
        env = self._copies[0].env
        super().__init__(count, env.observation_space, env.action_space, find_time_limit(env))

    def _create_copy(self) -> _RecordedEnv:
        copy = _RecordedEnv(self._task)
        if self._raw_rewards:
            copy.record_raw_rewards()
        return copy

    def close(self) -> None:
        while self._copies:
            self._copies.pop().env.close()

    @contextmanager
    def disable_time_limit(self) -> Iterator[None]:
        # Changing the wrappers keeps the truncation from outer ones too, such as `Autoreset`.
        layers = (layer for copy in self._copies for layer in copy.layers)
        limits = [(x, x._max_episode_steps) for x in layers if isinstance(x, TimeLimit)]
        for layer, _ in limits:
            layer._max_episode_steps = sys.maxsize
        try:
            yield
        finally:
            for layer, limit in limits:
                layer._max_episode_steps = limit

    def get_normalization(self) -> list[Normalization]:
        return [get_normalization(copy.layers) for copy in self._copies]

    def freeze_normalization(self, normalization: Sequence[Normalization]) -> None:
        for copy, statistics in zip(self._copies, normalization, strict=False):
            copy.frozen_normalization = statistics

    def _reset(self, indices: Array, seeds: Sequence[int]) -> None:
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            write_observations(self.obs, index, self._copies[index].reset(seed))

    def _step(self, actions: Array, indices: Indices) -> tuple[Array, Array, Array]:
        reward = np.empty(len(actions))
        terminated, truncated = np.empty(len(actions), bool), np.empty(len(actions), bool)
        selected = range(len(self))[indices] if isinstance(indices, slice) else indices.tolist()
        for row, index in enumerate(selected):
            try:
                outcome = self._copies[index].step(actions[row])
            except Exception as error:
                # Some environments rely on their `TimeLimit`, since their data ends there.
                is_past_limit = self.time_limit and self.elapsed[index] > self.time_limit
                if isinstance(error, SimulationError) or not is_past_limit:
                    raise
                reward[row], terminated[row], truncated[row] = 0.0, False, True
                continue
            obs, reward[row], terminated[row], truncated[row] = outcome
            write_observations(self.obs, index, obs)
        return reward, terminated, truncated

    def _get_state_data(self, index: int) -> dict[str, Any]:
        copy = self._copies[index]
        return {
            "seed": copy.seed,
            "attributes": copy.tracker.select_changes(copy.attributes),
            "actions": np.array(copy.actions),
            "reward_sum": copy.reward_sum,
        }

    def _restore(self, indices: Array, starts: Sequence[int | State]) -> None:
        for index, start in zip(indices.tolist(), starts, strict=True):
            if not isinstance(start, State):
                start_data = {"seed": int(start), "actions": ()}
                self._replay(index, start_data, {}, self._copies[index].frozen_normalization)
                continue
            if "seed" not in start.data:
                raise RestoreError("the state was saved from a task id; pass that id as the task")
            attributes = self._restore_and_verify(index, start)
            if normalization := self._copies[index].frozen_normalization:
                self._replay(index, start.data, attributes, normalization)

    def _restore_and_verify(self, index: int, state: State) -> Snapshot:
        """Restore one copy, and return the attributes that reproduced `state`."""
        attributes, original = state.data.get("attributes", {}), self._copies[index]
        if self._reproduces(index, state, attributes):
            return attributes
        # A user's attribute may describe a resource that only the saved environment had, such as
        # a connection. Retry in a new environment without those.
        modules = (type(layer).__module__ for layer in original.layers)
        stock_layers = {i for i, module in enumerate(modules) if module.startswith("gymnasium.")}
        wrapper_attributes = {path: x for path, x in attributes.items() if path[0] in stock_layers}
        if wrapper_attributes != attributes:
            replacement = self._copies[index] = self._create_copy()
            replacement.frozen_normalization = original.frozen_normalization
            if self._reproduces(index, state, wrapper_attributes):
                original.env.close()
                return wrapper_attributes
            self._copies[index] = original
            replacement.env.close()
        raise RestoreError(
            "replaying a saved episode led to another state: the task or its version differs, or "
            "it is not determined by its reset seed, its numeric attributes and the actions"
        )

    def _reproduces(self, index: int, state: State, attributes: Snapshot) -> bool:
        try:
            is_complete = self._replay(index, state.data, attributes, {})
        except Exception:  # the environment's own code, on attributes or actions of another task
            return False
        matches = map_leaves(lambda x, saved: np.array_equal(x[index], saved), self.obs, state.obs)
        reward_sum = self._copies[index].reward_sum
        same_reward = state.data.get("reward_sum", reward_sum) == reward_sum
        return is_complete and same_reward and all(get_leaves(matches))

    def _replay(
        self, index: int, data: dict[str, Any], attributes: Snapshot, normalization: Normalization
    ) -> bool:
        """Repeat an episode's actions, and return False if it ends before the last is taken."""
        copy = self._copies[index]
        if writes := copy.tracker.get_pending_writes(attributes):
            copy.tracker.write(writes, self._shared_paths)
        freeze_normalization(copy.layers, normalization)
        obs = copy.reset(data["seed"])
        for action in data["actions"]:
            obs, _, terminated, truncated = copy.step(action)
            if terminated or truncated:
                return False
        write_observations(self.obs, index, obs)
        return True

    @cached_property
    def _shared_paths(self) -> set[Path]:
        first = self._copies[0]
        if len(self._copies) > 1:
            return first.tracker.find_shared_paths(self._copies[1].tracker)
        other = self._create_copy()
        if other.env.unwrapped is first.env.unwrapped:
            return set()
        other.env.close()
        return first.tracker.find_shared_paths(other.tracker)


def _get_instability_counters(env: Any) -> Array | None:
    """Return a live view of MuJoCo's counts of bad positions, velocities and accelerations."""
    if not type(getattr(env, "data", None)).__module__.startswith("mujoco"):
        return None
    from mujoco import mjtWarning

    first, last = int(mjtWarning.mjWARN_BADQPOS), int(mjtWarning.mjWARN_BADQACC)
    return env.data.warning.number[first : last + 1]
