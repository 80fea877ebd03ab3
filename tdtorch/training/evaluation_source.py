"""Data from a simulator, with the importance ratios of a fixed target policy."""

from typing import Any

import numpy as np

from tdtorch._utils import seeding
from tdtorch._utils.trees import map_leaves
from tdtorch.envs.policy_adapters import PolicyAdapter
from tdtorch.training.replay_source import ReplaySource, Rows

_COVERAGE_PURPOSE = "coverage"
_MAX_UNCOVERED_FRACTION = 0.01  # of the policy's actions, which the behaviour never takes


class EvaluationSource(ReplaySource):
    """A `ReplaySource` whose batches have `rho`, for `policy`. The other arguments are the same."""

    def __init__(self, policy: Any, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.policy = PolicyAdapter(policy, self.observation_space, self.collector.action_space)
        self._allows_thread = False  # the adapter seeds torch's global generator

    def _collect(self, count: int) -> Rows:
        rows, log_probs = super()._collect(count), []
        for index, seed in enumerate(self.seeds):
            obs = map_leaves(lambda x, index=index: x[index], rows["obs"])
            generator = seeding.create_generator(seed, _COVERAGE_PURPOSE, self.step_count)
            support = self.collector.behaviour.log_prob(obs, self.policy.sample(obs, generator))
            if (uncovered := np.isneginf(support).mean()) > _MAX_UNCOVERED_FRACTION:
                raise ValueError(
                    f"{uncovered:.0%} of the policy's actions are ones that the behaviour never "
                    "takes, so its values cannot be learned; use a bounded policy such as "
                    "tdtorch.nn.TanhGaussianPolicy, or a behaviour that covers it"
                )
            log_probs.append(self.policy.log_prob(obs, rows["action"][index]))
        return rows | {"rho": np.exp(np.stack(log_probs) - rows["log_prob"])}
