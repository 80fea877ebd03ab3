"""The names of the finite tasks, and the problems behind them."""

import difflib
import re
from typing import TYPE_CHECKING

from tdtorch import envs
from tdtorch._utils import validation

if TYPE_CHECKING:
    from tdtorch.envs import FiniteProblem

_BAIRD = ("baird-original", "baird-one-hot", "baird-zero-hot", "baird-aliased")
_WALKS = ("walk-tabular", "walk-inverted", "walk-dependent")
NAMES = (*_BAIRD, *_WALKS, "boyan", "collision", "kolter", "random")
# A suffix such as -p0.3 is Baird's π(solid), Kolter's d_μ(0), or random's self-transition
# probability.
_NAME = re.compile(r"(.*?)(?:-p(\d*\.?\d+))?", re.DOTALL)


def _split_name(task: str) -> tuple[str, str | None]:
    match = _NAME.fullmatch(task.lower())
    assert match
    return match[1], match[2]


def is_finite_task(task: str) -> bool:
    """Return whether `task` resembles a finite task's name and not a Gymnasium id."""
    versioned = re.search(r":|-v\d+$", task)
    return not versioned and bool(
        difflib.get_close_matches(_split_name(task)[0], [*NAMES, "baird"], 1, 0.7)
    )


def resolve_task(task: str) -> str:
    """Return the standard spelling of a finite task."""
    name, probability = _split_name(task)
    name = validation.resolve_choice("task", name, NAMES)
    if probability is None:
        return name
    if name not in (*_BAIRD, "kolter", "random"):
        raise ValueError(f"the task {name} takes no probability, but {task!r} gives one")
    value = validation.validate_float(f"the p of {task}", float(probability), maximum=1)
    return f"{name}-p{value:g}"


def build_problem(task: str, seed: int = 0) -> "FiniteProblem":
    """Build the problem that `task` names. Only Collision's features depend on `seed`."""
    name, probability = _split_name(task)
    family, _, features = name.partition("-")
    if family == "baird":
        return envs.baird(features, solid=float(probability or 0.1))
    if family == "walk":
        return envs.random_walk(features)
    if family == "kolter":
        return envs.kolter(float(probability)) if probability else envs.kolter()
    if family == "random":
        return envs.random_mdp(stay=float(probability or 0))
    return envs.collision(seed) if family == "collision" else envs.boyan()
