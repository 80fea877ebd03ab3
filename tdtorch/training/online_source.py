"""Data from the policy that is being learned, with multi-step transitions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor

from tdtorch import returns
from tdtorch._utils import seeding
from tdtorch._utils.trees import Tree
from tdtorch.data import Batch
from tdtorch.envs.tasks import Task
from tdtorch.nn import ObservationNormalizer, ReturnNormalizer
from tdtorch.training.config import OnlineConfig, ReplayConfig
from tdtorch.training.host_actor import HostActor
from tdtorch.training.replay_source import ReplaySource, Rows

_ROUND_SIZE = 50  # transitions per seed from one snapshot of the policy
_MAX_UNIT_SCALE_INPUTS, _MAX_TOTAL_VARIANCE = 20, 30
_ACTING_PURPOSE = "acting"


class OnlineSource(ReplaySource):
    """Each seed follows its own policy, and there is one update per transition.

    A round is simulated during the updates of the one before, with the weights from before those.

    Attributes:
        host_actor: the policies that act. Set it before `advance`.
    """

    host_actor: HostActor
    end_index: Tensor

    def __init__(
        self,
        task: Task,
        seeds: Sequence[int],
        config: ReplayConfig,
        gamma: float,
        total_steps: int,
        online_config: OnlineConfig,
    ) -> None:
        super().__init__(task, seeds, config, gamma, total_steps)
        self.online_config, self.steps_per_update = online_config, 1
        self._round_size = max(1, _ROUND_SIZE // config.envs) * config.envs
        # Adam moves every weight equally far, so many inputs would dominate an action's few.
        obs_size = spaces.flatdim(self.observation_space)
        output_std = min(1.0, _MAX_UNIT_SCALE_INPUTS / obs_size)
        if online_config.architecture == "normalized":
            output_std = min(1.0, _MAX_TOTAL_VARIANCE / obs_size) ** 0.5
            self.value_normalizer = ReturnNormalizer(len(seeds), config.envs)  # type: ignore[assignment]
        if isinstance(space := self.observation_space, spaces.Box) and len(space.shape) == 1:
            self.obs_normalizer = ObservationNormalizer(space, len(seeds), output_std)
        # `step_count` as a tensor, for a CUDA graph.
        self.register_buffer("end_index", torch.zeros((), dtype=torch.int64), persistent=False)

    def advance[Result](self, count: int, run_updates: Callable[[int], Result]) -> Result:
        end = self.step_count + count
        if not self._pending:
            self.host_actor.snapshot()
        while True:
            available = self._pending["reward"].shape[1] if self._pending else self._round_size
            result = super().advance(min(available, end - self.step_count), run_updates)
            if self.step_count == end:
                return result

    def _insert(self, count: int) -> None:
        super()._insert(count)
        self.end_index.fill_(self.step_count)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.end_index.fill_(self.step_count)

    def _prepare_collection(self) -> int:
        # Even after the last round, so that an extended run continues as a longer one would.
        self.host_actor.snapshot()
        return 0 if self._pending else self._round_size

    def _collect(self, count: int) -> Rows:
        if self.step_count < self.online_config.warm_up:
            return super()._collect(self._round_size)
        step_count, actor = self._round_size // self.config.envs, self.host_actor
        generators = [
            seeding.create_generator(x, _ACTING_PURPOSE, self.step_count) for x in self.seeds
        ]
        noise = actor.sample_noise(generators, step_count, self.config.envs).unbind(1)

        def act(obs: Tree, step: int) -> NDArray[Any]:
            action = actor.compute_distribution(obs).from_noise(noise[step]).numpy()
            self.check_finite(np.isfinite(action).reshape(len(action), -1).all(1))
            return action

        rows = self._convert_rollout(self.collector.rollout(step_count, act))
        return rows | {"log_prob": actor.compute_log_prob(rows["obs"], rows["action"])}

    def check_finite(self, is_finite: Any) -> None:
        """Raise `FloatingPointError` unless `is_finite` [seeds] is true everywhere."""
        if not is_finite.all():
            raise FloatingPointError(
                f"seed {self.seeds[is_finite.tolist().index(False)]} diverged by step "
                f"{self.step_count:,}: its weights are not finite; try lower learning rates"
            )

    def gather(self, indices: Tensor) -> Batch:
        """Add the transition over `lookahead` steps, or to the end of the episode or the replay."""
        batch, n = super().gather(indices), self.online_config.lookahead
        if n == 1:
            return batch
        envs = self.config.envs
        window = indices.unsqueeze(1) + envs * torch.arange(n, device=indices.device).unsqueeze(1)
        rows = self.replay.gather(
            window.minimum(self.end_index - 1), "reward", "discount", "not_done"
        )
        is_cut = (rows["not_done"] == 0) | (window + envs >= self.end_index)
        reward, discount, is_cut = (
            x.transpose(0, 1) for x in (rows["reward"], rows["discount"], is_cut)
        )
        # The return is affine in the bootstrap value: these are its intercept and its slope.
        reward, discount = (
            returns.compute_n_step_returns(0.0, next_value, rewards, discount, n, truncated=is_cut)[
                0
            ]
            for next_value, rewards in ((0.0, reward), (1.0, torch.zeros_like(reward)))
        )
        last_indices = indices + envs * (~is_cut[:-1]).cumprod(0).sum(0)
        return batch._replace(
            n_step_reward=self.value_normalizer(reward, discount),
            n_step_discount=discount,
            n_step_next_obs=self.obs_normalizer(
                self.replay.gather(last_indices, "next_obs")["next_obs"]
            ),
        )
