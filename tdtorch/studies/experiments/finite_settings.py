"""The settings of the experiments on finite problems."""

import math
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, StrictBool, field_validator

from tdtorch._utils import imports, seeding, validation
from tdtorch._utils.config import Config, float_range, int_range, one_of
from tdtorch._utils.methods import EMPHASIS_OPTIMIZERS, FOLLOW_ON, VALUE_OPTIMIZERS
from tdtorch.studies.study import get_method_name

TRACE_OPTIMIZERS = {"td-lambda": "TDLambda", "etd": "ETD", "etd-lambda": "ETD"}
_TUNING_PURPOSE = "tuning"
_MAX_GRID_SIZE = 1_000


def _grid_of(maximum: float = math.inf, min_size: int = 1) -> BeforeValidator:
    def validate_grid(value: Any, info: Any) -> list[float]:
        name, items = info.field_name, validation.to_list(value)
        grid = [validation.validate_float(name, item, maximum=maximum) for item in items]
        if grid or min_size:
            validation.check_unique(name, grid)
        validation.validate_int(f"len({name})", len(grid), minimum=0, maximum=_MAX_GRID_SIZE)
        return grid

    return BeforeValidator(validate_grid)


class FiniteSettings(Config):
    """An experiment in which each method's step size is chosen on seeds that are not reported.

    Attributes:
        methods: names from `METHODS`, or the `module:Class` of an optimizer.
        seeds: a count, for seeds 0, 1, ..., or the seeds themselves.
        steps: transitions per seed.
        evaluations: how many times to measure, besides at step 0.
        lr: the candidate step sizes.
        tuning_seeds: how many seeds choose among them.
    """

    METHODS: ClassVar[tuple[str, ...]]

    methods: list[str] = ["tderc"]
    seeds: Annotated[list[int], BeforeValidator(seeding.resolve_seeds)] = [0]
    steps: Annotated[int, int_range(maximum=10**12)] = 100_000
    evaluations: Annotated[int, int_range(maximum=100_000)] = 10
    lr: Annotated[list[float], _grid_of()] = [0.2 / 2**k for k in range(12)]
    tuning_seeds: Annotated[int, int_range(maximum=1_000)] = 3

    @field_validator("methods", mode="before")
    @classmethod
    def _validate_methods(cls, value: Any) -> list[str]:
        methods = [
            x if imports.is_reference(x) else validation.resolve_choice("method", x, cls.METHODS)
            for x in validation.to_list(value)
        ]
        validation.check_unique("method", [get_method_name(method) for method in methods])
        return methods

    def derive_tuning_seeds(self) -> list[int]:
        """Return the seeds that choose the step sizes."""
        return [seeding.derive_seed(index, _TUNING_PURPOSE) for index in range(self.tuning_seeds)]


class SweepSettings(FiniteSettings):
    """Learning curves of linear learners, at the setting with the lowest mean error.

    Attributes:
        start: the initial weights: "zero", or "normal" for N(0, I).
        secondary_decay: β of TDRC and ξ of TDERC.
        sensitivity: also report every setting's mean error over the run.
        other_decays: more values of β or ξ, for that report only.
    """

    start: Annotated[str, one_of(("zero", "normal"))] = "normal"
    secondary_decay: Annotated[float, float_range()] = 1.0
    sensitivity: StrictBool = False
    other_decays: Annotated[list[float], _grid_of(min_size=0)] = []


class EmphasisSettings(SweepSettings):
    """Learning the emphasis."""

    METHODS = (FOLLOW_ON, *EMPHASIS_OPTIMIZERS)
    metric: ClassVar[str] = "emphasis_error"


class ValueSettings(SweepSettings):
    """Learning values. An emphasis optimizer stands for TD weighted by its estimate.

    Attributes:
        metric: "value_error" (RMSVE) or "bellman_error" (RMSPBE).
        lam: the candidate λ of "td-lambda" and "etd-lambda". "etd" has λ = 0.
        emphasis_lr: the emphasis optimizers' step size.
    """

    METHODS = (*VALUE_OPTIMIZERS, *TRACE_OPTIMIZERS, *EMPHASIS_OPTIMIZERS)

    metric: Annotated[str, one_of(("value_error", "bellman_error"))] = "value_error"
    lam: Annotated[list[float], _grid_of(maximum=1)] = [0.9]
    emphasis_lr: Annotated[float, float_range()] = 0.025


class ScheduleSettings(FiniteSettings):
    """TD's final error against the horizon T, under each step-size schedule.

    `steps` is the longest horizon, and there are `evaluations` of them, √10 apart.
    """

    METHODS = (
        *("constant", "polynomial", "sqrt-horizon", "harmonic", "tail-averaged"),
        *("projected-sqrt", "projected-constant", "projected-harmonic"),
        *("data-drop", "mixing-averaged", "exponential", "regularized", "implicit", "fit", "lstd"),
    )
    metric: ClassVar[str] = "squared_error"

    methods: list[str] = ["exponential", "fit", "lstd"]
    steps: Annotated[int, int_range(maximum=10**8)] = 100_000  # a run's data are held in memory
    evaluations: Annotated[int, int_range(maximum=20)] = 5
    lr: Annotated[list[float], _grid_of()] = [8192 / 2**k for k in range(28)]


FINITE_SETTINGS: dict[str, type[FiniteSettings]] = {
    "emphasis": EmphasisSettings,
    "values": ValueSettings,
    "schedules": ScheduleSettings,
}
