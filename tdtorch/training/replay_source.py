"""Data from a simulator: collected into a replay buffer, and sampled in normalized batches."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from tdtorch._utils import seeding
from tdtorch._utils.spaces import flatten_batch, get_subspaces
from tdtorch._utils.trees import Tree, map_leaves
from tdtorch.data import Batch, ReplayBuffer, Transitions
from tdtorch.envs import Collector, Rollout, migrate_stream_states
from tdtorch.envs.tasks import Task
from tdtorch.nn import FollowOnTrace, ObservationNormalizer, ValueNormalizer
from tdtorch.training.config import ReplayConfig
from tdtorch.training.update_runner import upload

type Rows = dict[str, Tree]  # fields of shape [seeds, rows, ...]

_REPLAY_PURPOSE, _MEASURE_PURPOSE = "replay", "measure"
_MAX_UPDATES_PER_CHUNK, _MAX_CHUNK_ELEMENTS = 10, 2**19
_LOGGED_FIELDS = ("obs", "action", "log_prob", "reward", "next_obs", "terminated", "truncated")


class ReplaySource(nn.Module):
    """Each seed's data under a fixed behaviour, which its methods share.

    The next rows are simulated while the present ones are learned from, and are part of the saved
    state. Row r comes from environment r % envs.

    Args:
        total_steps: the transitions per seed of the whole run.
        behaviour: a policy, or None for uniformly random actions.

    Attributes:
        compute_trace_ratios: if set, it gives ρ [seeds, rows] for a batch of new rows, and the
            replay stores their follow-on trace.
    """

    termination_count: Tensor

    def __init__(
        self,
        task: Task,
        seeds: Sequence[int],
        config: ReplayConfig,
        gamma: float,
        total_steps: int,
        behaviour: Any = None,
    ) -> None:
        super().__init__()
        self.seeds, self.config, self.gamma, self.total_steps = seeds, config, gamma, total_steps
        self.collector = Collector(task, seeds, config.envs, behaviour)
        self.observation_space = self.collector.observation_space
        self.replay = ReplayBuffer(min(config.replay_size, total_steps))
        self.obs_normalizer = ObservationNormalizer(self.observation_space, len(seeds))
        self.value_normalizer = ValueNormalizer(len(seeds))
        self.follow_on = FollowOnTrace((len(seeds), config.envs))
        self.register_buffer("termination_count", torch.zeros(len(seeds), dtype=torch.int64))
        self.compute_trace_ratios: Callable[[Batch], Tensor] | None = None
        self.steps_per_update = config.envs
        batch_elements = (config.batch_size + config.envs) * spaces.flatdim(self.observation_space)
        # It must not depend on the number of seeds, or a member's rounding could.
        self.updates_per_chunk = min(
            _MAX_UPDATES_PER_CHUNK, math.ceil(_MAX_CHUNK_ELEMENTS / batch_elements)
        )
        # A user's environment or policy may not be thread-safe.
        self._allows_thread = self.collector.releases_gil and behaviour is None
        self._pending: Rows = {}

    @property
    def step_count(self) -> int:
        """The transitions per seed that have entered the replay."""
        return self.replay.insert_count

    def advance[Result](self, count: int, run_updates: Callable[[int], Result]) -> Result:
        """Add `count` transitions per seed to the replay, and call `run_updates(count)`."""
        if not self._pending:
            self._pending = self._collect(count)
        elif (missing_count := count - self._pending["reward"].shape[1]) > 0:  # `steps` has grown
            rows = self._collect(missing_count)
            self._pending = map_leaves(lambda *x: np.concatenate(x, 1), self._pending, rows)
        self._insert(count)
        next_count = self._prepare_collection()
        if next_count and self._allows_thread and self.termination_count.is_cpu:
            # A new thread would otherwise ignore `set_num_threads`, and round differently.
            with ThreadPoolExecutor(1, initializer=torch.init_num_threads) as executor:
                future = executor.submit(self._collect, next_count)
                result = run_updates(count)
            self._pending = future.result()
            return result
        result = run_updates(count)  # on a GPU this only enqueues them
        if next_count:
            self._pending = self._collect(next_count)
        return result

    def _prepare_collection(self) -> int:
        """Return how many transitions per seed to simulate during the next updates."""
        return (
            0 if self._pending else min(self.config.block_size, self.total_steps - self.step_count)
        )

    def _collect(self, count: int) -> Rows:
        """Simulate at least `count` transitions per seed, on the host."""
        return self._convert_rollout(self.collector.rollout(math.ceil(count / self.config.envs)))

    def _convert_rollout(self, rollout: Rollout) -> Rows:
        def merge_axes(array: NDArray[Any]) -> NDArray[Any]:
            return array.swapaxes(0, 1).reshape(len(self.seeds), -1, *array.shape[3:])

        return {k: map_leaves(merge_axes, x) for k, x in rollout._asdict().items() if x is not None}

    @torch.no_grad()
    def _insert(self, count: int) -> None:
        # The trace takes whole steps of the environments. A run's last one may be used in part.
        padded_count = math.ceil(count / self.config.envs) * self.config.envs
        rows = map_leaves(lambda x: self.upload(x[:, :padded_count]), self._pending)
        is_consumed = self._pending["reward"].shape[1] == padded_count
        self._pending = (
            {} if is_consumed else map_leaves(lambda x: x[:, padded_count:], self._pending)
        )
        terminated, dtype = rows["terminated"], rows["reward"].dtype
        rows["discount"] = self.gamma * (~terminated).to(dtype)
        rows["not_done"] = (~(terminated | rows.pop("truncated"))).to(dtype)
        used = rows if count == padded_count else map_leaves(lambda x: x[:, :count], rows)
        self.termination_count += used["terminated"].sum(1)
        self._update_normalizers(used)
        if self.compute_trace_ratios is not None:
            rho = self.compute_trace_ratios(self._normalize(rows))
            discount, rho = (self._to_steps(x) for x in (self.gamma * rows["not_done"], rho))
            used["follow_on"] = self.follow_on(discount, rho).transpose(0, 1).flatten(1)[:, :count]
        self.replay.add(used)

    def _to_steps(self, per_row: Tensor) -> Tensor:
        return per_row.unflatten(1, (-1, self.config.envs)).transpose(0, 1)

    def _update_normalizers(self, rows: Rows) -> None:
        self.obs_normalizer.update(rows["obs"])
        self.value_normalizer.update(rows["reward"], rows["discount"])

    def upload(self, array: NDArray[Any]) -> Tensor:
        """Copy `array` to this module's device, with floats in its dtype."""
        return upload(array, self.follow_on.trace_state)

    def sample_indices(self, step_count: int) -> NDArray[np.int64]:
        """Return one batch per `steps_per_update` of the latest rows: those, and replayed ones."""
        stride, end = self.steps_per_update, self.step_count
        latest = np.arange(end - step_count, end + -step_count % stride).clip(max=end - 1)
        latest = latest.reshape(-1, stride)
        replayed = self._sample_uniformly(_REPLAY_PURPOSE, (len(latest), self.config.batch_size))
        return np.concatenate(
            [np.broadcast_to(latest, (len(replayed), *latest.shape)), replayed], -1
        )

    def sample_for_measurement(self, row_count: int) -> Tensor:
        """Return indices [seeds, rows], from a stream that training does not use."""
        return self.upload(self._sample_uniformly(_MEASURE_PURPOSE, (row_count,)))

    def _sample_uniformly(self, purpose: str, shape: tuple[int, ...]) -> NDArray[np.int64]:
        oldest, end = self.replay.oldest_index, self.step_count
        generators = (seeding.create_generator(seed, purpose, end) for seed in self.seeds)
        return np.stack([generator.integers(oldest, end, shape) for generator in generators])

    def gather(self, indices: Tensor) -> Batch:
        """Return the rows `indices` [seeds, rows], with normalized observations and rewards."""
        return self._normalize(self.replay.gather(indices))

    def _normalize(self, rows: Rows) -> Batch:
        batch = Batch(**{name: rows[name] for name in Batch._fields if name in rows})
        return batch._replace(
            obs=self.obs_normalizer(batch.obs),
            next_obs=self.obs_normalizer(batch.next_obs),
            reward=self.value_normalizer(batch.reward, batch.discount),
            raw_obs=batch.obs,
            raw_next_obs=batch.next_obs,
        )

    def get_transitions(self, seed_index: int) -> Transitions:
        """Return one seed's stored rows, environment by environment, from episode starts."""
        if not self.replay.has_rows:
            raise ValueError("there are no logs: the run has not begun, or its replay was released")
        rows, space = self.replay.get_seed_rows(seed_index), self.observation_space
        rows["truncated"] = (rows["not_done"] == 0) & ~rows["terminated"]
        if is_nested := get_subspaces(space) is not None:
            rows |= {name: flatten_batch(space, rows[name]) for name in ("obs", "next_obs")}
        fields = {name: rows[name] for name in _LOGGED_FIELDS}
        stored = Transitions(**fields, observation_space=space if is_nested else None)
        env_indices = torch.arange(self.replay.oldest_index, self.step_count) % self.config.envs
        masks = (env_indices == env for env in range(self.config.envs))
        is_start = rows["elapsed"] == 0
        return Transitions.join(stored[mask & ((mask & is_start).cumsum(0) > 0)] for mask in masks)

    def close(self) -> None:
        """Close the environments. A later `advance` reopens them in the same state."""
        self.collector.close()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let `to`, `cuda` and `double` reach the replay too."""
        self.replay.convert(fn)
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> dict[str, Any]:
        """Return the environments, the replay and the rows simulated ahead, for `state_dict`."""
        return {
            "collector": self.collector.state_dict(),
            "replay": self.replay.state_dict(),
            "pending": map_leaves(torch.tensor, self._pending),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Restore what `get_extra_state` returned."""
        if "streams" in state:
            state = _migrate_format_1(state, self.collector.action_space)
        self.collector.load_state_dict(state["collector"])
        self.replay.load_state_dict(state["replay"], self.termination_count.device)
        self._pending = map_leaves(lambda x: x.numpy(force=True), state["pending"])


def _migrate_format_1(state: dict[str, Any], action_space: spaces.Space) -> dict[str, Any]:
    """Do the part of the migration that needs the action space: discrete actions counted from 0."""
    fields = dict(state["replay"]["fields"])
    if fields and isinstance(action_space, spaces.Discrete):
        fields["action"] = fields["action"] + int(action_space.start)
    return {
        "collector": migrate_stream_states(state["streams"], action_space),
        "replay": {**state["replay"], "fields": fields},
        "pending": {},
    }
