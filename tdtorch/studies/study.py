"""A study as plain data: its experiments, their jobs, and the shards that jobs are cut into.

User code appears here only as `module:name` text, so nothing in this module imports it.
"""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from tdtorch._utils import validation

# Each kind of experiment, and its main metric unless its settings name another.
KINDS = {
    "emphasis": "emphasis_error",
    "values": "value_error",
    "schedules": "squared_error",
    "control": "return",
    "online": "return",
    "evaluation": "relative_error",
}
GYM_KINDS = ("control", "online", "evaluation")

Member = tuple[str, int]  # a method's name and a seed
JobKey = tuple[str, str, frozenset[tuple[str, Any]]]
Members = Mapping[JobKey, set[Member]]
RowCounts = dict[str, dict[str, int]]  # by method and metric, the rows of one seed


@dataclass
class Experiment:
    """Every method of `settings` on every task, at every combination of the values in `sweep`."""

    name: str
    kind: str
    tasks: list[str]
    settings: dict[str, Any]
    sweep: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def metric(self) -> str:
        """The main metric."""
        return self.settings.get("metric", KINDS[self.kind])

    @property
    def methods(self) -> list[str]:
        """The methods' names in the results."""
        return [get_method_name(method) for method in self.settings["methods"]]

    @property
    def variants(self) -> list[dict[str, Any]]:
        """Every combination of the swept values."""
        return list_variants(self.sweep)

    def to_dict(self) -> dict[str, Any]:
        """Return this experiment's section of a study file."""
        sweep = {"sweep": self.sweep} if self.sweep else {}
        return {"kind": self.kind, "tasks": self.tasks, **self.settings, **sweep}


Study = list[Experiment]


@dataclass
class Job:
    """One task of an experiment at one `variant` of its sweep, which `settings` includes."""

    experiment: Experiment
    task: str
    variant: dict[str, Any]
    settings: dict[str, Any]

    @property
    def kind(self) -> str:
        """The experiment's kind."""
        return self.experiment.kind

    @property
    def key(self) -> JobKey:
        """The job's identity, which does not change when the study grows."""
        return self.experiment.name, self.task, frozenset(self.variant.items())

    @property
    def methods(self) -> list[str]:
        """The methods' names in the results."""
        return [get_method_name(method) for method in self.settings["methods"]]

    @property
    def seeds(self) -> list[int]:
        """The seeds."""
        return self.settings["seeds"]

    @property
    def members(self) -> set[Member]:
        """Every pair of a method and a seed."""
        return set(product(self.methods, self.seeds))

    def format_name(self, with_experiment: bool) -> str:
        """Return the task, followed by the labels that distinguish this job."""
        labels = ({"experiment": self.experiment.name} if with_experiment else {}) | self.variant
        return ",".join([self.task, *(f"{k}={format_label(x)}" for k, x in labels.items())])

    def select_members(self, methods: Iterable[str], seeds: Iterable[int]) -> "Job":
        """Return this job restricted to the methods with these names, and to these seeds."""
        by_name = dict(zip(self.methods, self.settings["methods"], strict=True))
        members = {"methods": [by_name[name] for name in methods], "seeds": list(seeds)}
        return dataclasses.replace(self, settings=self.settings | members)


@dataclass
class Shard:
    """What one process runs. Results do not depend on how jobs are cut into shards.

    Attributes:
        job: restricted to this shard's methods and seeds.
        stem: the common start of the file names of a job's shards.
        part: the shard's number among those of one stem, from 1.
        row_counts: what it produced, once it has finished.
    """

    job: Job
    stem: str
    part: int = 1
    row_counts: RowCounts | None = None

    @property
    def name(self) -> str:
        """The name of its files."""
        return self.stem if self.part == 1 else f"{self.stem},part={self.part}"

    @property
    def uses_gym(self) -> bool:
        """Whether it trains a Lightning module on a Gymnasium task."""
        return self.job.kind in GYM_KINDS


def get_method_name(method: str) -> str:
    """Return a method's name in the results: for `module:Class`, the class's in lower case."""
    return re.split(r"[:.]", method)[-1].lower() if ":" in method else method


def format_label(value: Any) -> str:
    """Return a swept value as text."""
    return "none" if value is None else str(value)


def list_references(value: Any) -> list[str]:
    """Return the strings in nested lists and mappings that name code to import."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [reference for item in items for reference in list_references(item)]
    return [value] if isinstance(value, str) and ":" in value else []


def list_variants(sweep: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Return every combination of the swept values. The last setting varies fastest."""
    return [dict(zip(sweep, values, strict=True)) for values in product(*sweep.values())]


def list_jobs(study: Study) -> list[Job]:
    """Return the independent parts of `study`, in the order of its results."""
    return [
        Job(experiment, task, variant, experiment.settings | variant)
        for experiment in study
        for variant in experiment.variants
        for task in experiment.tasks
    ]


def has_shared_task(study: Study) -> bool:
    """Return whether two experiments have a task in common, so that rows need their names."""
    tasks = [task for experiment in study for task in experiment.tasks]
    return len(set(tasks)) < len(tasks)


def validate_experiment_name(name: Any) -> str:
    """Return `name` as text, if it is safe as the name of a figure's file."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", str(name)):
        raise ValueError(
            f"an experiment's name has up to 100 letters, digits, '_', '.' and '-', got {name!r}"
        )
    return str(name)


def merge_studies(stored: Study, requested: Study) -> Study:
    """Return the smallest study that contains both.

    Raises:
        ValueError: with the differences, if an experiment of both has other settings.
    """
    old, new = ({each.name: each for each in study} for study in (stored, requested))
    common = [name for name in old if name in new]
    saved, given = ({name: _get_fixed_settings(x[name]) for name in common} for x in (old, new))
    if differences := validation.describe_config_diff(saved, given, "stored"):
        raise ValueError(differences)
    merged = old | new | {name: _merge_experiments(old[name], new[name]) for name in common}
    validation.check_unique("experiment", [name.lower() for name in merged])
    return [merged[name] for name in _merge_lists(list(old), list(new))]


def _get_fixed_settings(experiment: Experiment) -> dict[str, Any]:
    fixed = {k: x for k, x in experiment.settings.items() if k not in ("methods", "seeds")}
    return {"kind": experiment.kind, **fixed, **dict.fromkeys(experiment.sweep, "swept")}


def _merge_experiments(old: Experiment, new: Experiment) -> Experiment:
    members = {k: _merge_lists(old.settings[k], new.settings[k]) for k in ("methods", "seeds")}
    validation.check_unique("method name", [get_method_name(x) for x in members["methods"]])
    sweep = {name: _merge_lists(values, new.sweep[name]) for name, values in old.sweep.items()}
    tasks = _merge_lists(old.tasks, new.tasks)
    return Experiment(old.name, old.kind, tasks, old.settings | members, sweep)


def _merge_lists(old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
    """A strict superset keeps its order, so that the results equal those of running it alone."""
    return list(new if set(old) < set(new) else dict.fromkeys([*old, *new]))
