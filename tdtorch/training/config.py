"""The configurations of a run's length, data and schedule. This module does not import torch."""

from typing import Annotated

from tdtorch._utils.config import Config, float_range, int_range, one_of

ARCHITECTURES = ("normalized", "mlp")
BatchSize = Annotated[int, int_range(maximum=100_000)]
EnvCount = Annotated[int, int_range(maximum=1_000)]


class RunConfig(Config):
    """The step budget of a run, and its learning rate schedule.

    Attributes:
        steps: transitions per seed, summed over its environments; on logs, updates.
        evaluations: how many times to measure, besides at step 0.
        schedule: "constant"; "exponential"; "regularized", which adds a ridge on value critics; or
            "cosine", which ends at a tenth of the initial rate.
        decay_share: the last fraction of the run, over which the schedule decays.
    """

    steps: Annotated[int, int_range(maximum=10**12)] = 100_000
    evaluations: Annotated[int, int_range(maximum=100_000)] = 10
    schedule: Annotated[str, one_of(("constant", "exponential", "regularized", "cosine"))] = (
        "exponential"
    )
    decay_share: Annotated[float, float_range(maximum=1)] = 0.3


class ReplayConfig(Config):
    """Collection into a replay buffer, and sampling from it.

    Attributes:
        envs: environments per seed.
        batch_size: replayed transitions per update, besides the newly collected ones.
        replay_size: the maximum number of transitions stored per seed.
    """

    envs: EnvCount = 10
    batch_size: BatchSize = 100
    replay_size: Annotated[int, int_range(maximum=10**9)] = 1_000_000

    def model_post_init(self, _: object) -> None:
        if self.replay_size < self.block_size:
            raise ValueError(
                f"replay_size must be at least {self.block_size}, got {self.replay_size}"
            )

    @property
    def block_size(self) -> int:
        """Transitions per seed in one `training_step`: enough to amortize Lightning's overhead."""
        return max(1, 1_000 // self.envs) * self.envs


class OnlineConfig(Config):
    """Collection with the policy that is being learned.

    Attributes:
        warm_up: transitions of uniformly random behaviour before the policy acts.
        lookahead: the rewards that an action value's target sums before it bootstraps.
        architecture: "normalized" for `NormalizedActorCritic`, or "mlp" for `SoftActorCritic`.
    """

    architecture: Annotated[str, one_of(ARCHITECTURES)] = "normalized"
    warm_up: Annotated[int, int_range(minimum=0)] = 2_000
    lookahead: Annotated[int, int_range(maximum=100)] = 2


class LoggedConfig(Config):
    """Sampling from logs.

    Attributes:
        batch_size: rows per update.
        critic: "action" for action values, or "state" for state values and importance ratios.
    """

    batch_size: BatchSize = 128
    critic: Annotated[str, one_of(("action", "state"))] = "action"
