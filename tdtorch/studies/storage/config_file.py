"""config.yaml: the resolved study, the package versions that ran it, and the user's notes."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tdtorch._utils import seeding, validation
from tdtorch._utils.serialization import FORMAT_VERSION, check_format_version
from tdtorch.studies import yaml_loader
from tdtorch.studies.study import KINDS, Experiment, Study, validate_experiment_name

_PACKAGES = ("tdtorch", "torch", "lightning", "gymnasium", "mujoco", "numba", "numpy")
_REQUIRED_KEYS = ("kind", "tasks", "methods", "seeds", "steps")


def read_study(path: Path) -> tuple[Study, int]:
    """Return the study and its format version. Settings are not validated, nor names imported."""
    document = yaml_loader.read_document(path)
    if "format" not in document:
        raise ValueError(f"{path} was not written by tdtorch; use another directory")
    format_version = check_format_version(document["format"], path)
    try:
        return [_parse_experiment(*x) for x in get_sections(document).items()], format_version
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} has an invalid experiment: {error}") from None


def get_sections(document: dict[Any, Any]) -> dict[Any, Any]:
    """Return the entries of a stored document that are experiments. The rest are notes."""
    return {
        key: value
        for key, value in document.items()
        if isinstance(value, dict) and value.keys() & _REQUIRED_KEYS
    }


def _parse_experiment(name: Any, section: dict[str, Any]) -> Experiment:
    if missing := [key for key in _REQUIRED_KEYS if key not in section]:
        raise ValueError(f"{name} lacks {', '.join(missing)}")
    settings: dict[str, Any] = section | {
        "methods": [str(method) for method in validation.to_list(section["methods"])],
        "seeds": seeding.resolve_seeds(section["seeds"]),
        "steps": validation.validate_int("steps", section["steps"]),
    }
    kind = validation.resolve_choice("kind", settings.pop("kind"), KINDS)
    tasks = [str(task) for task in validation.to_list(settings.pop("tasks"))]
    sweep = settings.pop("sweep", {})
    validation.check_unique("task", tasks)
    for key in sweep:
        sweep[key] = validation.to_list(sweep[key])
        validation.check_unique(f"value of {key}", sweep[key])
    return Experiment(validate_experiment_name(name), kind, tasks, settings, sweep)


def format_config(study: Study, path: Path) -> bytes:
    """Return the content that stores `study` at `path`, with the notes and versions there."""
    stored = yaml_loader.read_document(path) if path.exists() else {}
    sections = get_sections(stored)
    notes = {key: value for key, value in stored.items() if key not in (*sections, "format")}
    versions = {name: version(name) for name in _PACKAGES} | {"python": platform.python_version()}
    later_versions = validation.to_list(notes.get("later_versions", []))
    if versions not in (notes.setdefault("versions", versions), *later_versions):
        notes["later_versions"] = [*later_versions, versions]
    experiments = {experiment.name: experiment.to_dict() for experiment in study}
    if conflicts := experiments.keys() & notes:
        raise ValueError(f"{path} has a note named {conflicts.pop()}, as an experiment is")
    comments = yaml_loader.read_comments(path) if stored else []
    return yaml_loader.format_document({"format": FORMAT_VERSION, **experiments, **notes}, comments)
