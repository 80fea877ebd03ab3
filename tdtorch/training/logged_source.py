"""Data from a fixed set of logs, in place of a simulator."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import NDArray
from torch import Tensor, nn

from tdtorch._utils import seeding
from tdtorch.data import Batch, Transitions
from tdtorch.envs.policy_adapters import LoggedPolicy
from tdtorch.nn import FollowOnTrace, ValueNormalizer
from tdtorch.training.config import LoggedConfig
from tdtorch.training.logged_inputs import LoggedInputs

_MAX_POOL_ROWS, _MAX_POOL_ELEMENTS = 2**16, 2**24  # prepared at a time, so that memory is bounded
_MAX_RAW_BYTES = 2**28  # of the observations that a pool keeps for an encoder
_MAX_START_COUNT, _MAX_ENCODED_STARTS, _MAX_CHUNK_UPDATES = 4_096, 2_048, 20
_NUM_BOOTSTRAP_BLOCKS = 1_000  # of consecutive rows, whose errors are correlated
# Half the updates sample rows by their discount from the start, unless that exceeds this factor.
_MAX_OVERSAMPLING_FACTOR = 10.0
_ROWS_PER_CALL = 8_192
_BOOTSTRAP_PURPOSE, _POOL_PURPOSE, _STARTS_PURPOSE = "bootstrap", "pool", "starts"
_RATIO_PURPOSE, _POLICY_PURPOSE, _REPLAY_PURPOSE = "ρ", "policy", "replay"


class LoggedSource(nn.Module):
    """Each seed learns from its own Bayesian bootstrap of the logs, which stay on the CPU.

    A block's weights sum to the same over the seeds, so their mean uses all the data equally.

    Args:
        with_follow_on: whether batches have the follow-on trace.
        encoder: a user's; pass `inputs.adapt_networks(networks)` to the algorithm.
        horizon: if given, each row of a batch has a random number of remaining steps.

    Attributes:
        step_count: the updates made so far.
        mean_discount: `gamma`, lowered by the probability that a row is the horizon's last.
        starts: the first row of each episode.
        lengths: each episode's.
        pool: the prepared rows on the CPU. `next_obs` is [samples of the policy, rows, n].
        start_inputs: a critic's inputs at the start states, as [samples, starts, n].
        observation_space: that of a critic's inputs.
    """

    def __init__(
        self,
        data: Transitions,
        policy: Any,
        seeds: Sequence[int],
        config: LoggedConfig,
        gamma: float,
        with_follow_on: bool = False,
        *,
        encoder: Callable[..., nn.Module] | None = None,
        horizon: int | None = None,
    ) -> None:
        super().__init__()
        self.data, self.seeds, self.config, self.gamma = data.to("cpu"), seeds, config, gamma
        self.step_count, self._seed, self._with_follow_on = 0, seeds[0], with_follow_on
        self.policy = (
            policy if isinstance(policy, LoggedPolicy) else LoggedPolicy(policy, self.data)
        )
        self.inputs = LoggedInputs(
            self.policy, self.data, config.critic == "action", encoder is not None, horizon
        )
        self.observation_space = Box(-np.inf, np.inf, (self.inputs.complete_size,))
        self.mean_discount = gamma * (1 - 1 / (horizon or math.inf))
        batch_elements = len(seeds) * config.batch_size * self.inputs.complete_size
        self.updates_per_chunk = max(
            1, min(_MAX_CHUNK_UPDATES, _MAX_POOL_ELEMENTS // batch_elements)
        )
        ends = self.data.done[:-1].nonzero().flatten()
        self.starts = torch.cat([ends.new_zeros(1), ends + 1])
        self.lengths = self.starts.diff(append=torch.tensor([len(data)]))
        self.time_limit = int(self.lengths.max())
        self.value_offset, self.value_scale = self._fit_value_units()
        self._block_size = math.ceil(len(data) / _NUM_BOOTSTRAP_BLOCKS)
        generator = seeding.create_generator(self._seed, _BOOTSTRAP_PURPOSE)
        self._block_weights = generator.dirichlet([1] * len(seeds), _NUM_BOOTSTRAP_BLOCKS).T
        max_rows = _MAX_POOL_ELEMENTS // (self.inputs.size * self.inputs.sample_count)
        max_raw_rows = _MAX_RAW_BYTES // self.data.obs[0].nbytes if encoder else math.inf
        self._pool_size = int(min(len(data), _MAX_POOL_ROWS, max_rows, max_raw_rows))
        rows = self._select_rows(_POOL_PURPOSE, self._pool_size, len(data))
        self.inputs.fit_observations(self.data.obs[rows])
        self.pool = self._prepare_pool(rows)
        self._device_pool: dict[str, Tensor] = {}
        max_rows = _MAX_POOL_ELEMENTS // (self.inputs.complete_size * self.inputs.sample_count)
        max_rows = (
            min(max_rows, _MAX_ENCODED_STARTS // self.inputs.sample_count) if encoder else max_rows
        )
        self.start_inputs = self._prepare_start_inputs(min(max(1, max_rows // 2), _MAX_START_COUNT))

    def _prepare_start_inputs(self, max_count: int) -> Tensor:
        """The fewer the starts, the more samples of the policy each gets."""
        starts = self.starts[self._select_rows(_STARTS_PURPOSE, max_count, len(self.starts))]
        repeats = max_count // len(starts) if self.inputs.sample_count > 1 else 1
        obs = torch.cat([self.data.obs[starts]] * repeats)
        inputs = self.inputs.complete(self.inputs(self.inputs.assemble(obs, self._seed)), obs)
        return inputs.view(-1, len(starts), self.inputs.complete_size)

    def _select_rows(self, purpose: str, count: int, total: int) -> Tensor:
        """Return all of `total` indices, or `count` of them at random."""
        if total <= count:
            return torch.arange(total)
        generator = seeding.create_generator(self._seed, purpose, self.step_count)
        return torch.from_numpy(np.sort(generator.integers(total, size=count)))

    def _fit_value_units(self) -> tuple[float, float]:
        normalizer = ValueNormalizer(1, 3 / math.sqrt(1 - self.mean_discount)).double()
        parts = zip(self.data.reward.split(2**20), self.data.terminated.split(2**20), strict=True)
        for reward, terminated in parts:
            normalizer.update(
                reward.double()[None], self.mean_discount * (~terminated).double()[None]
            )
        offset, scale = normalizer.get_units()
        return float(offset), float(scale)

    def get_elapsed(self, rows: Tensor) -> Tensor:
        """Return the steps that each row's episode had taken before it."""
        return rows - self.starts[torch.searchsorted(self.starts, rows, right=True) - 1]

    @cached_property
    def rho(self) -> Tensor:
        """Every row's importance ratio."""
        rho = torch.empty(len(self.data))
        for first in range(0, len(rho), _ROWS_PER_CALL):
            rows, seed = (
                slice(first, first + _ROWS_PER_CALL),
                seeding.derive_seed(self._seed, _RATIO_PURPOSE, first),
            )
            rho[rows] = self.policy.compute_ratios(self.data[rows], seed)
        return rho

    @cached_property
    def _follow_on(self) -> Tensor:
        trace = FollowOnTrace(dtype=torch.float64)
        parts = zip(self.data.done.split(2**20), self.rho.split(2**20), strict=True)
        return torch.cat([trace(self.gamma * (~x).double(), y.double()).float() for x, y in parts])

    def _prepare_pool(self, rows: Tensor) -> dict[str, Tensor]:
        """Run the policy on `rows`, and convert them to the critics' units."""
        data: Any = self.data[rows]
        inputs = self.inputs
        discount = self.gamma * (~data.terminated).double()
        reward = (data.reward - (1 - discount) * self.value_offset) / self.value_scale
        # A terminal observation may hold anything, which the policy should not have to accept.
        data.next_obs[data.terminated] = data.obs[data.terminated].to(data.next_obs.dtype)
        pool = {"rows": rows, "reward": reward.float(), "discount": discount.float()}
        pool["elapsed"] = self.get_elapsed(rows)
        if inputs.raw_normalizer is not None:
            pool |= {"raw_obs": data.obs, "raw_next_obs": data.next_obs}
        if not inputs.has_actions:
            pool |= {"rho": self.rho[rows], "not_done": (~data.done).float()}
            if self._with_follow_on:
                pool["follow_on"] = self._follow_on[rows]
        seeds = [
            seeding.derive_seed(self._seed, _POLICY_PURPOSE, self.step_count, i) for i in (0, 1)
        ]
        (obs,) = inputs.assemble(data.obs, seeds[0], data.action, rows)
        if not self.step_count:
            inputs.fit(obs)
        next_obs = inputs(inputs.assemble(data.next_obs, seeds[1], rows=rows)).cpu()
        return pool | {"obs": inputs(obs).cpu(), "next_obs": next_obs}

    def advance[Result](self, count: int, run_updates: Callable[[int], Result]) -> Result:
        """Prepare the rows of `count` more updates, and call `run_updates(count)`."""
        self.step_count += count
        if self._pool_size < len(self.data):
            self.pool = self._prepare_pool(
                self._select_rows(_POOL_PURPOSE, self._pool_size, len(self.data))
            )
            for name, field in self._device_pool.items():
                field.copy_(self.pool[name])
        return run_updates(count)

    def get_discounted_weights(self) -> Tensor:
        """Return each pool row's fraction of the discount from the start states."""
        elapsed = self.pool["elapsed"].double()
        weights = self.mean_discount ** (elapsed - elapsed.min())
        return weights / weights.sum()

    def sample_indices(self, step_count: int) -> NDArray[np.int64]:
        """Return `step_count` batches, whose indices encode remaining steps, a sample and a row."""
        batch_size, discounted = self.config.batch_size, self.get_discounted_weights().numpy()
        weights = 1 + discounted * min(len(discounted), _MAX_OVERSAMPLING_FACTOR / discounted.max())
        weights = weights * self._block_weights[:, self.pool["rows"].numpy() // self._block_size]
        indices = []
        for seed, seed_weights in zip(self.seeds, weights, strict=True):
            generator = seeding.create_generator(seed, _REPLAY_PURPOSE, self.step_count)
            counts = generator.multinomial(
                step_count * batch_size, seed_weights / seed_weights.sum()
            )
            rows = generator.permutation(np.repeat(np.arange(self._pool_size), counts))
            samples = generator.integers(self.inputs.sample_count, size=len(rows))
            if self.inputs.horizon is not None:
                remaining = generator.integers(self.inputs.horizon, size=len(rows))
                samples += remaining * self.inputs.sample_count
            indices.append(samples * self._pool_size + rows)
        return np.reshape(indices, (len(indices), step_count, batch_size))

    def gather(self, indices: Tensor) -> Batch:
        """Return the pool's rows `indices`, as `sample_indices` encodes them."""
        if not self._device_pool:
            like, unused = self.inputs.whitening, ["rows", *["elapsed"] * self.inputs.has_actions]
            self._device_pool = {
                name: x.to(like.device, like.dtype if x.is_floating_point() else None)
                for name, x in self.pool.items()
                if name not in unused
            }
        flat, period = indices.flatten(), self._pool_size * self.inputs.sample_count
        rows = flat % self._pool_size
        fields = {
            name: x.flatten(0, 1).index_select(0, flat % period)
            if name == "next_obs"
            else x.index_select(0, rows)
            for name, x in self._device_pool.items()
        }
        remaining = flat // period  # after this transition
        if self.inputs.horizon is not None:
            lost = fields["discount"] * (remaining == 0)
            fields["reward"] = fields["reward"] - lost * (self.value_offset / self.value_scale)
            fields["discount"] = fields["discount"] - lost
        for name, steps in (("obs", remaining + 1), ("next_obs", remaining)):
            fields[name] = self.inputs.complete(
                fields[name], fields.pop(f"raw_{name}", None), steps
            )
        return Batch(
            action=None, **{name: x.unflatten(0, indices.shape) for name, x in fields.items()}
        )

    def close(self) -> None:
        """Free the pool's copy on the device."""
        self._device_pool = {}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.close()
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> int:
        """Return `step_count`, for `state_dict`. The logs themselves are not saved."""
        return self.step_count

    def set_extra_state(self, state: int) -> None:
        """Restore what `get_extra_state` returned."""
        self.step_count = state
