"""The algorithms' configurations. This module does not import torch."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, BeforeValidator, ValidationInfo, field_validator

from tdtorch._utils import methods as method_table
from tdtorch._utils import seeding, validation
from tdtorch._utils.config import Config, float_range, int_range, one_of
from tdtorch._utils.methods import EMPHASIS_OPTIMIZERS, VALUE_OPTIMIZERS

MAX_MEMBER_COUNT = 2_000
_OPTIMIZERS = VALUE_OPTIMIZERS | EMPHASIS_OPTIMIZERS


def get_name(method: str | type) -> str:
    """Return the name of a method in results and checkpoints: a class's is in lower case."""
    return method.__name__.lower() if isinstance(method, type) else method


def _resolve_optimizer(given: Any, kind: str, names: Mapping[str, Any]) -> str | type:
    """Return a valid name, or a user's optimizer class."""
    if not isinstance(given, type):
        return validation.resolve_choice(kind, given, names)
    name = get_name(given)
    if not hasattr(given, "rule") or hasattr(given, "reset"):
        raise ValueError(f"{given.__name__} is not a one-step tdtorch optimizer")
    learns_emphasis = given.backward_in_time  # type: ignore[attr-defined]
    if ("tderc" if learns_emphasis else "td") not in names:
        expected = "values" if learns_emphasis else "an emphasis"
        raise ValueError(f"{kind} must learn {expected}, and {given.__name__} does not")
    if given.__module__.startswith("tdtorch.") and given.__name__ in _OPTIMIZERS.values():
        return next(key for key, value in _OPTIMIZERS.items() if value == given.__name__)
    if name in _OPTIMIZERS or name in names:
        raise ValueError(f"the name {name!r} is taken; rename the class {given.__name__}")
    return given


def _validate_widths(value: Any) -> list[int]:
    widths = validation.to_list(value)
    return [validation.validate_int("a hidden width", x, maximum=16_384) for x in widths]


def _validate_indices(value: Any, info: ValidationInfo) -> list[int]:
    name = f"index in {info.field_name}"
    indices = [validation.validate_int(name, x, minimum=0) for x in validation.to_list(value)]
    validation.check_unique(name, indices)
    return indices


def _validate_gamma(gamma: float) -> float:
    if gamma >= 1:
        raise ValueError(f"gamma must be below 1, got {gamma}")
    return gamma


def _validate_target_rate(rate: float) -> float:
    if rate == 0:
        raise ValueError("target_rate=0 would freeze the target network; use 1 for none")
    return rate


def _validate_rates(value: Any, info: ValidationInfo) -> float | dict[str, float]:
    name = str(info.field_name)
    if not isinstance(value, Mapping):
        return validation.validate_float(name, value)
    tables = *method_table.CONTROL_METHODS, *method_table.EVALUATION_METHODS
    names = dict.fromkeys([*map(get_name, info.data.get("methods", ())), *tables])
    by_method = validation.resolve_keys(value, names, f"method in {name}")
    return {method: validation.validate_float(name, x) for method, x in by_method.items()}


def _validate_critic_optimizer(given: Any) -> str | type:
    return _resolve_optimizer(given, "critic_optimizer", VALUE_OPTIMIZERS)


Seeds = Annotated[list[int], BeforeValidator(seeding.resolve_seeds)]
Widths = Annotated[list[int], BeforeValidator(_validate_widths)]
Indices = Annotated[list[int], BeforeValidator(_validate_indices)]
Positive = Annotated[float, float_range(minimum=1e-12)]
NonNegative = Annotated[float, float_range()]
Fraction = Annotated[float, float_range(maximum=1)]
TargetRate = Annotated[Fraction, AfterValidator(_validate_target_rate)]
# One learning rate, or a mapping from methods to theirs; the other methods keep the default.
MethodRates = Annotated[float | dict[str, float], BeforeValidator(_validate_rates)]
CriticKind = Annotated[str, one_of(("action", "state"))]


class LearningRates(NamedTuple):
    """An optimizer's learning rate, and each member's factor on it."""

    lr: float
    factors: Sequence[float] = ()


class AlgorithmConfig(Config):
    """What every algorithm takes. Member m · len(seeds) + s is method m on seed s.

    Attributes:
        methods: names from `METHODS`, or optimizer classes.
        seeds: a count, for seeds 0, 1, ..., or the seeds themselves.
        gamma: the discount, below 1.
        hidden: the widths of the built-in networks' hidden layers.
        emphasis_hidden: a learned emphasis's, if they differ.
        critic_inputs: the indices of the flattened observation that a critic reads; None for all.
        critic_lr: Adam's learning rate for values, or a mapping from methods to theirs.
        emphasis_lr: Adam's learning rate for the emphasis.
        secondary_decay: β of TDRC, and ξ of TDERC as for features of unit length.
        target_rate: how far TD's target network moves per update; 1 for none.
        max_grad_norm: if given, each member's gradient is clipped to this norm, per network.
    """

    METHODS: ClassVar[dict[str, str | None]]

    methods: list[Any] = ["tderc"]
    seeds: Seeds = [0]
    gamma: Annotated[NonNegative, AfterValidator(_validate_gamma)] = 0.99
    hidden: Widths = [64, 64]
    emphasis_hidden: Widths | None = None
    critic_inputs: Indices | None = None
    critic_lr: MethodRates = 2e-3
    emphasis_lr: NonNegative = 5e-5
    secondary_decay: NonNegative = 1.0
    target_rate: TargetRate = 1.0
    max_grad_norm: Positive | None = None

    @field_validator("methods", mode="before")
    @classmethod
    def _validate_methods(cls, value: Any) -> list[str | type]:
        methods = [_resolve_optimizer(x, "method", cls.METHODS) for x in validation.to_list(value)]
        validation.check_unique("method", list(map(get_name, methods)))
        return methods

    def model_post_init(self, _: Any) -> None:
        validation.validate_int("seeds × methods", self.member_count, maximum=MAX_MEMBER_COUNT)

    @property
    def member_count(self) -> int:
        """The size of the population."""
        return len(self.methods) * len(self.seeds)

    @property
    def weightings(self) -> list[Any]:
        """Each method's state weighting: None, FOLLOW_ON, or an emphasis optimizer."""
        return [
            self.METHODS[x] if isinstance(x, str) else x if x.backward_in_time else None
            for x in self.methods
        ]

    def get_learning_rates(self, name: str, methods: Sequence[Any]) -> LearningRates:
        """Return the learning rate `name` for a stack of `methods`, each on every seed."""
        value, default = getattr(self, name), type(self).model_fields[name].default
        if not isinstance(value, dict):
            return LearningRates(value)
        factors = [value.get(get_name(method), default) / default for method in methods]
        return LearningRates(default, [factor for factor in factors for _ in self.seeds])


class PolicyEvaluationConfig(AlgorithmConfig):
    """The configuration of `PolicyEvaluation`."""

    METHODS = method_table.EVALUATION_METHODS


class ActorCriticConfig(AlgorithmConfig):
    """The configuration of `EmphaticActorCritic`.

    Attributes:
        critic: "action" for action values and a reparameterized actor, or "state" for state
            values and importance ratios.
        critic_optimizer: "td", "gtd2", "tdc", "tdrc" or an optimizer class.
        actor_lr: Adam's learning rate for the policy, or a mapping from methods to theirs.
        actor_period: critic updates per update of the policy and the emphasis.
        entropy: the coefficient of the policy's entropy, which keeps actions from saturating.
        actor_hidden: the actor's layers, if they differ from `hidden`.
        actor_inputs: as `critic_inputs`.
        max_kl: if given, the actor first imitates the behaviour, and then keeps KL(μ‖π) near this.
    """

    METHODS = method_table.CONTROL_METHODS

    target_rate: TargetRate = 0.05
    critic: CriticKind = "action"
    critic_optimizer: Annotated[Any, BeforeValidator(_validate_critic_optimizer)] = "td"
    actor_lr: MethodRates = 3e-3
    actor_period: Annotated[int, int_range(maximum=1_000)] = 2
    entropy: NonNegative = 0.003
    actor_hidden: Widths | None = None
    actor_inputs: Indices | None = None
    max_kl: Positive | None = None


class SoftActorCriticConfig(ActorCriticConfig):
    """The configuration of `SoftActorCritic`.

    Attributes:
        entropy: the initial coefficient of the entropy, which then adapts.
        target_entropy: per component of an action in [−1, 1].
        pessimism: where a target lies between the mean of two critics (0) and their minimum (1).
    """

    methods: list[Any] = ["off-pac"]
    hidden: Widths = [128, 128]
    critic_lr: MethodRates = 1e-3
    actor_lr: MethodRates = 1e-3
    target_rate: TargetRate = 0.02
    entropy: NonNegative = 0.03
    target_entropy: Annotated[float, float_range(-10, 0.69)] = -0.5
    pessimism: Fraction = 0.4


class NormalizedActorCriticConfig(SoftActorCriticConfig):
    """The configuration of `NormalizedActorCritic`.

    Attributes:
        atoms: the size of a critic's distribution; 0 for a scalar critic with a squared loss.
    """

    critic: Annotated[str, one_of(("action",))] = "action"
    hidden: Widths = [128, 128, 128]
    actor_hidden: Widths | None = [128, 128]
    emphasis_hidden: Widths | None = [128, 128]
    atoms: Annotated[int, int_range(0, 10_000)] = 101
    target_rate: TargetRate = 0.01
    entropy: NonNegative = 0.01
    pessimism: Fraction = 1.0
