"""The Lightning modules' settings, which are also the keys of a study file.

Each is composed of the configurations of its parts, and is built and read by flat keys. This
module imports neither torch nor Lightning, so that a mistake is reported immediately.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from tdtorch._utils import validation
from tdtorch._utils.config import Config, float_range, int_range, one_of
from tdtorch.algorithms.config import (
    ActorCriticConfig,
    AlgorithmConfig,
    MethodRates,
    NormalizedActorCriticConfig,
    PolicyEvaluationConfig,
    SoftActorCriticConfig,
    get_name,
)
from tdtorch.training.config import (
    ARCHITECTURES,
    LoggedConfig,
    OnlineConfig,
    ReplayConfig,
    RunConfig,
)

Episodes = Annotated[int, int_range(maximum=1_000)]
RolloutShare = Annotated[float, float_range()] | None
Count = Annotated[int, int_range(0, 10_000)]


class ReturnConfig(Config):
    """How a policy's returns are measured.

    Attributes:
        episodes: evaluation episodes per measurement.
        excursions: states of the uniform behaviour from which the excursion value is measured.
        deterministic: measure the most probable action or the squashed mean, and not a sample.
        rollout_share: if given, fewer episodes and states are measured where that keeps the
            simulator steps behind one member's measurements within this many times `steps`.
    """

    episodes: Episodes = 10
    excursions: Annotated[int, int_range(0, 1_000)] = 3
    deterministic: bool = False
    rollout_share: RolloutShare = None


class ProtocolConfig(Config):
    """The behaviour, the features and the Monte Carlo reference of an evaluation.

    Attributes:
        distance: with no behaviour given, the probability that a uniformly random action replaces
            the policy's.
        features: if not 0, values are linear in this many random features.
        states: how many states of the behaviour to measure at; 0 for `episodes` start states.
        rollouts: Monte Carlo returns per state, to measure the error against; 0 for none.
    """

    distance: Annotated[float, float_range(maximum=1)] = 1.0
    features: Count = 0
    states: Count = 0
    rollouts: Count = 4
    episodes: Episodes = 10
    rollout_share: RolloutShare = None


class Settings(Config):
    """Base class. Every field is a part, whose own fields are the flat keys.

    Attributes:
        DEFAULTS: the keys whose default differs from their part's.
        FORMAT_1_DEFAULTS: the values of keys that format 1 did not store.
    """

    METHODS: ClassVar[dict[str, str | None]]
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    FORMAT_1_DEFAULTS: ClassVar[dict[str, Any]] = dict.fromkeys(
        ["max_grad_norm", "emphasis_hidden", "critic_inputs"]
    )

    algorithm: AlgorithmConfig
    run: RunConfig

    @classmethod
    def _get_part_classes(cls) -> dict[str, Any]:
        return {name: field.annotation for name, field in cls.model_fields.items()}

    @classmethod
    def get_names(cls) -> list[str]:
        return [name for part in cls._get_part_classes().values() for name in part.get_names()]

    @classmethod
    def from_dict(cls, values: Mapping[Any, Any]) -> Self:
        return cls._from_flat(values)

    @classmethod
    def _from_flat(cls, values: Mapping[Any, Any]) -> Self:
        values = cls.DEFAULTS | validation.resolve_keys(values, cls.get_names())
        parts = {
            name: part(**{key: values[key] for key in part.get_names() if key in values})
            for name, part in cls._get_part_classes().items()
        }
        return cls(**parts)

    def _get_values(self) -> dict[str, Any]:
        return {key: value for _, part in self for key, value in part}

    def to_dict(self) -> dict[str, Any]:
        return {key: _to_plain(value) for key, value in self._get_values().items()}

    def replace(self, **changes: Any) -> Self:
        return self.from_dict(self._get_values() | changes)

    def __getattr__(self, name: str) -> Any:
        for part in vars(self).values():
            if name in vars(part):
                return _to_plain(getattr(part, name))
        raise AttributeError(f"{type(self).__name__} has no setting {name!r}")

    @property
    def member_count(self) -> int:
        """The size of the population."""
        return self.algorithm.member_count

    @property
    def block_size(self) -> int:
        """The steps in one `training_step`."""
        return self.replay.block_size

    @property
    def steps_per_update(self) -> int:
        """The steps that one update accounts for."""
        return self.envs

    @property
    def update_count(self) -> int:
        """The updates of the whole run."""
        return math.ceil(self.steps / self.steps_per_update)


def _to_plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_to_plain, value))
    return get_name(value) if isinstance(value, type) else value


class ControlSettings(Settings):
    """The settings of `ActorCritic` under a fixed behaviour."""

    METHODS = ActorCriticConfig.METHODS
    FORMAT_1_DEFAULTS = Settings.FORMAT_1_DEFAULTS | {
        "deterministic": False,
        "max_kl": None,
        "actor_hidden": None,
        "actor_inputs": None,
    }

    algorithm: ActorCriticConfig
    replay: ReplayConfig
    measurement: ReturnConfig


class SizeConfig(Config):
    """The size of the normalized agent, which sets the defaults of its layers and its batch."""

    size: Annotated[str, one_of(("small", "large"))] = "small"


class OnlineSettings(Settings):
    """The settings of `ActorCritic(behaviour="policy")`, which makes one update per transition.

    `from_dict` returns the subclass for `architecture`. A state-value critic implies "mlp".
    """

    METHODS = SoftActorCriticConfig.METHODS
    DEFAULTS = {"envs": 5, "batch_size": 127, "episodes": 5, "excursions": 0}
    FORMAT_1_DEFAULTS = ControlSettings.FORMAT_1_DEFAULTS | {"architecture": "mlp"}

    algorithm: SoftActorCriticConfig
    replay: ReplayConfig
    online: OnlineConfig
    measurement: ReturnConfig

    @classmethod
    def get_names(cls) -> list[str]:
        return NormalizedSettings.get_names() if cls is OnlineSettings else super().get_names()

    @classmethod
    def from_dict(cls, values: Mapping[Any, Any]) -> Any:
        values = validation.resolve_keys(values, OnlineSettings.get_names())
        default = "mlp" if str(values.get("critic")).lower() == "state" else "normalized"
        name = validation.resolve_choice(
            "architecture", values.get("architecture", default), ARCHITECTURES
        )
        if name == "mlp":
            if unused := sorted(values.keys() - MLPSettings.get_names()):
                raise ValueError(f"{unused[0]} is a setting of architecture='normalized' only")
            return MLPSettings._from_flat(values | {"architecture": name})
        is_large = str(values.get("size")).lower() == "large"
        return NormalizedSettings._from_flat((_LARGE_DEFAULTS if is_large else {}) | values)

    @property
    def steps_per_update(self) -> int:
        return 1


class MLPSettings(OnlineSettings):
    """Online settings under `architecture="mlp"`."""

    DEFAULTS = OnlineSettings.DEFAULTS | {"schedule": "constant"}


class NormalizedSettings(OnlineSettings):
    """Online settings under `architecture="normalized"`."""

    DEFAULTS = OnlineSettings.DEFAULTS | {"schedule": "cosine", "decay_share": 1.0}

    algorithm: NormalizedActorCriticConfig
    preset: SizeConfig


_LARGE_DEFAULTS = {
    "hidden": [256, 1024, 256, 1024, 256],
    "actor_hidden": [128, 512, 128],
    "batch_size": 511,
}


class EvaluationSettings(Settings):
    """The settings of `OffPolicyEvaluation` on a simulator."""

    METHODS = PolicyEvaluationConfig.METHODS
    FORMAT_1_DEFAULTS = Settings.FORMAT_1_DEFAULTS | {"target_rate": 1.0}

    algorithm: PolicyEvaluationConfig
    replay: ReplayConfig
    protocol: ProtocolConfig


class _LoggedEvaluationConfig(PolicyEvaluationConfig):
    critic_lr: MethodRates = 5e-3  # also for the methods that a mapping leaves out


class LogSettings(Settings):
    """The settings of `OffPolicyEvaluation` on logs, where `steps` counts updates."""

    METHODS = PolicyEvaluationConfig.METHODS
    DEFAULTS = {"methods": "td", "seeds": 5, "steps": 10_000, "evaluations": 20}
    DEFAULTS |= {"decay_share": 0.6, "target_rate": 0.1}
    # Format 1 stored these settings of a simulator, which never had another value.
    FORMAT_1_UNUSED: ClassVar[dict[str, Any]] = {
        **{"envs": 1, "replay_size": 1_000_000, "episodes": 10, "rollout_share": None},
        **{"distance": 1.0, "features": 0, "states": 0, "rollouts": 0},
    }

    algorithm: _LoggedEvaluationConfig
    logged: LoggedConfig

    @classmethod
    def from_dict(cls, values: Mapping[Any, Any]) -> Self:
        unused = cls.FORMAT_1_UNUSED.items()
        values = dict(item for item in values.items() if item not in unused)
        settings = super().from_dict(values)
        if not any(settings.algorithm.weightings) or settings.critic == "state":
            return settings
        if "critic" in values:
            raise ValueError("an emphasis is built from importance ratios; use critic='state'")
        return settings.replace(critic="state")

    @property
    def block_size(self) -> int:
        return min(max(1, self.steps // self.evaluations), 1_000)

    @property
    def steps_per_update(self) -> int:
        return 1
