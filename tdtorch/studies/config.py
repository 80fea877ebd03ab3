"""Resolving a study from its file, the command's flags and the run directory's stored settings."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tdtorch._utils import imports, validation
from tdtorch._utils.serialization import check_format_version
from tdtorch.studies import yaml_loader
from tdtorch.studies.experiments import kinds
from tdtorch.studies.storage import config_file
from tdtorch.studies.study import (
    GYM_KINDS,
    KINDS,
    Experiment,
    Study,
    get_method_name,
    list_references,
    list_variants,
    validate_experiment_name,
)

Section = dict[str, Any]  # an experiment's entries in a study file

_METADATA_KEYS = ("description", "format", "versions", "later_versions")
_UNSWEPT_KEYS = ("methods", "seeds", "steps", "evaluations", "hidden")
_MAX_VARIANTS = 1_000
_logger = logging.getLogger(__name__)


def load_study(
    path: Path,
    *,
    tasks: Sequence[str] | None = None,
    methods: Sequence[str] | None = None,
    seeds: int | None = None,
    steps: int | None = None,
    overrides: Sequence[str] = (),
    stored: Sequence[Experiment] = (),
) -> Study:
    """Return the study in a YAML file, with the other arguments in place of its settings.

    Args:
        tasks, methods: each experiment takes those that it can run, and is left out if there are
            none.
        overrides: texts of the form `KEY=VALUE` or `EXPERIMENT.KEY=VALUE`, with YAML values.
        stored: the study of the run directory. It supplies the settings that are not given.

    Raises:
        ValueError: for an invalid setting, or for code that only a run directory names.
    """
    document = yaml_loader.read_document(path)
    siblings = (path.with_name(name) for name in ("results.csv", "shards.json"))
    is_stored = "format" in document or (
        path.name == "config.yaml" and any(map(Path.exists, siblings))
    )
    sections = _parse_sections(config_file.get_sections(document) if is_stored else document)
    allowed_references = set(list_references([tasks, methods, None if is_stored else sections]))
    if not is_stored and list_references(sections):
        imports.add_import_path(path.parent)
    for text in overrides:
        allowed_references.update(list_references(_apply_override(text, sections)))
    by_name = {experiment.name: experiment for experiment in stored}
    if stored and not by_name.keys() & sections:
        raise ValueError(
            f"the run directory holds another study, with the experiments {', '.join(by_name)}; "
            "choose another --out"
        )
    counts = {name: x for name, x in {"seeds": seeds, "steps": steps}.items() if x is not None}
    for section in sections.values():
        section |= counts
        section["tasks"] = list(
            map(kinds.resolve_task, validation.to_list(section.get("tasks", [])))
        )
    all_methods = [x.get("methods") for x in (*sections.values(), *(y.settings for y in stored))]
    user_methods = list(map(get_method_name, list_references([methods, all_methods])))
    study = []
    for name, section in _select_sections(sections, tasks or (), methods or ()).items():
        if name in by_name and by_name[name].kind == section["kind"]:
            section = _inherit_settings(section, by_name[name], user_methods)
        if "format" in document:
            version = check_format_version(document["format"], path)
            section = kinds.get_format_defaults(section["kind"], version) | section
        try:
            check_references(section, allowed_references)
            study.append(_build_experiment(name, section, user_methods))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return study


def load_stored_study(path: Path) -> Study:
    """Return the study of a config.yaml, with the settings added since it was written."""
    if not path.exists():
        return []
    study, version = config_file.read_study(path)
    for experiment in study:
        kind, sweep = experiment.kind, experiment.sweep
        settings = kinds.get_format_defaults(kind, version) | experiment.settings
        try:
            defaults, _ = _get_defaults(kind, settings, sweep, _list_rate_keys(settings))
        except ValueError as error:
            raise ValueError(
                f"{path} has an invalid experiment: {experiment.name}: {error}"
            ) from None
        experiment.settings = {k: x for k, x in (defaults | settings).items() if k not in sweep}
    return study


def _list_rate_keys(settings: Section) -> list[str]:
    return [key for value in settings.values() if isinstance(value, dict) for key in value]


def check_references(values: Any, allowed_references: Collection[str]) -> None:
    """Raise `ValueError` if `values` name code that the user has not named in this command."""
    if references := [x for x in list_references(values) if x not in allowed_references]:
        raise ValueError(
            f"the run directory names {', '.join(references)}, which is not imported from "
            "there; name it again in your study file or with --set, --methods or --tasks"
        )


def _parse_sections(document: Mapping[Any, Any]) -> dict[str, Section]:
    """Return each experiment's entries in standard spelling. Its kind defaults to its name."""
    sections = {}
    for key, section in document.items():
        entries = section.items() if isinstance(section, dict) else ()
        kind = next((value for entry, value in entries if str(entry).lower() == "kind"), None)
        if kind is None:
            kind = name = validation.resolve_choice("key", key, [*KINDS, *_METADATA_KEYS])
            if name in _METADATA_KEYS:
                continue
        elif (name := validate_experiment_name(key)).lower() in _METADATA_KEYS:
            raise ValueError(f"the key {name} is reserved; give the experiment another name")
        if not isinstance(section, dict):
            raise ValueError(f"{name} must hold settings, such as 'tasks:', indented below it")
        kind = validation.resolve_choice("kind", kind, KINDS)
        section = validation.resolve_keys(section, ["kind", *_list_keys(kind)], f"{name} key")
        sections[name] = section | {"kind": kind, "sweep": _parse_sweep(kind, section.get("sweep"))}
    if not sections:
        raise ValueError(f"the study has no experiment; add one of {', '.join(KINDS)}")
    return sections


def _list_keys(kind: str) -> list[str]:
    return ["tasks", "sweep", *kinds.list_setting_names(kind)]


def _parse_sweep(kind: str, sweep: Any) -> dict[str, list[Any]]:
    if not isinstance(sweep := {} if sweep is None else sweep, dict):
        raise ValueError("sweep must map settings to lists, such as {actor_lr: [1e-4, 1e-3]}")
    if sweep and kind not in GYM_KINDS:
        raise ValueError("only control, online and evaluation take a sweep; give lr a list instead")
    names = [name for name in kinds.list_setting_names(kind) if name not in _UNSWEPT_KEYS]
    sweep = validation.resolve_keys(sweep, names, "swept setting")
    return {name: validation.to_list(values) for name, values in sweep.items()}


def _apply_override(text: str, sections: dict[str, Section]) -> Any:
    """Apply `[EXPERIMENT.]KEY[.ENTRY]=VALUE` to each experiment with that key; return the value."""
    path, _, value = map(str.strip, text.partition("="))
    if not (path and value):
        raise ValueError(f"--set takes KEY=VALUE, such as gamma=0.9, got {text!r}")
    value = yaml_loader.parse_yaml(value, f"--set {text}")
    if prefixes := [name for name in sections if path.lower().startswith(f"{name.lower()}.")]:
        name = max(prefixes, key=len)
        path, sections = path[len(name) + 1 :], {name: sections[name]}
    key, _, entry = path.partition(".")
    valid = dict.fromkeys(x for section in sections.values() for x in _list_keys(section["kind"]))
    key = validation.resolve_choice("--set key", key, valid)
    targets = [section for section in sections.values() if key in _list_keys(section["kind"])]
    if key == "sweep":
        targets = [section for section in targets if section["kind"] in GYM_KINDS] or targets
        for section in targets:
            sweep = _parse_sweep(section["kind"], {entry: value} if entry else value)
            section["sweep"] = (section["sweep"] if entry else {}) | sweep
        return value
    for section in targets:
        if entry and not isinstance(mapping := section.get(key, {}), dict):
            raise ValueError(f"--set {text} needs {key} to be a mapping, but it is {mapping!r}")
        section[key] = section.get(key, {}) | {entry.lower(): value} if entry else value
        section["sweep"].pop(key, None)
    return value


def _select_sections(
    sections: dict[str, Section], tasks: Sequence[str], methods: Sequence[str]
) -> dict[str, Section]:
    """Return the experiments that run any of `tasks` and `methods`, restricted to those."""
    if tasks := [kinds.resolve_task(task) for task in tasks]:
        owners = {task: _find_task_owners(task, sections) for task in tasks}
        for name, section in sections.items():
            section["tasks"] = [task for task in tasks if name in owners[task]]
    if methods:
        known = {x: x for section in sections.values() for x in kinds.list_methods(section["kind"])}
        references = list_references([section.get("methods") for section in sections.values()])
        known |= {get_method_name(reference): reference for reference in references}
        methods = [
            x if imports.is_reference(x) else known[validation.resolve_choice("method", x, known)]
            for x in methods
        ]
        for section in sections.values():
            listed = list_references(section.get("methods"))
            # A reference that only a file gives is not imported here, as it is not yet checked.
            section["methods"] = [
                x
                for x in methods
                if x in listed
                or (x not in references and kinds.supports_method(section["kind"], x))
            ]
    selected = {
        name: section
        for name, section in sections.items()
        if (section["tasks"] or not tasks) and (not methods or section["methods"])
    }
    for key, requested in (("task", tasks), ("method", methods)):
        for name in requested:
            if not any(name in section[f"{key}s"] for section in selected.values()):
                raise ValueError(
                    f"no experiment in this study runs the {key} {name!r} with the other choices"
                )
    return selected


def _find_task_owners(task: str, sections: dict[str, Section]) -> list[str]:
    """Return the experiments that list `task`, or else the first that can run it."""
    listing = [name for name, section in sections.items() if task in section["tasks"]]
    return listing or [k for k, x in sections.items() if kinds.supports_task(x["kind"], task)][:1]


def _inherit_settings(section: Section, stored: Experiment, user_methods: list[str]) -> Section:
    """Return `section` with the stored value of each setting that it does not give."""
    given = {*section, *section["sweep"]}
    defaults: Section = {}
    varying: set[str] = set()
    with suppress(ValueError):  # the given settings may be valid only with the stored ones
        values = {key: x for key, x in section.items() if key not in ("kind", "tasks", "sweep")}
        defaults, varying = _get_defaults(stored.kind, values, section["sweep"], user_methods)
    settings = {key: x for key, x in stored.settings.items() if key not in given | varying}
    sweep = {key: x for key, x in stored.sweep.items() if key not in given}
    if changes := [f"{k}={x}" for k, x in (settings | sweep).items() if x != defaults.get(k)]:
        _logger.warning("tdtorch: %s keeps its stored %s", stored.name, ", ".join(changes))
    return settings | section | {"sweep": sweep | section["sweep"]}


def _get_defaults(
    kind: str, settings: Section, sweep: Section, user_methods: list[str]
) -> tuple[Section, set[str]]:
    """Return the values common to all variants, and the other keys. Nothing is imported."""
    settings, sweep = (
        {k: x for k, x in y.items() if not list_references(x)} for y in (settings, sweep)
    )
    resolved = _resolve_variants(kind, settings, sweep, user_methods)
    common = _select_common(resolved)
    return common, set().union(*resolved) - set(common)


def _resolve_variants(
    kind: str, settings: Section, sweep: Section, user_methods: list[str]
) -> list[Section]:
    for key, values in sweep.items():
        validation.validate_int(f"the number of values of {key}", len(values))
    variant_count = math.prod(map(len, sweep.values()))
    validation.validate_int("the sweep's combinations", variant_count, maximum=_MAX_VARIANTS)
    return [kinds.resolve_settings(kind, settings | x, user_methods) for x in list_variants(sweep)]


def _select_common(variants: Sequence[Section]) -> Section:
    """A default can depend on a swept setting. It is then left for each job's module to fill in."""
    return {k: x for k, x in variants[0].items() if all(k in y and y[k] == x for y in variants)}


def _build_experiment(name: str, section: Section, user_methods: list[str]) -> Experiment:
    kind, tasks, sweep = (section.pop(key) for key in ("kind", "tasks", "sweep"))
    validation.check_unique("task", tasks)
    for task in tasks:
        if not kinds.supports_task(kind, task):
            raise ValueError(f"{kind} experiments cannot run the task {task!r}")
    resolved = _resolve_variants(kind, section, sweep, user_methods)
    stride = len(resolved)
    for key, values in sweep.items():
        stride //= len(values)  # the last setting varies fastest
        sweep[key] = [resolved[index * stride].get(key) for index in range(len(values))]
        if not all(isinstance(value, str | int | float | None) for value in sweep[key]):
            raise ValueError(f"each swept value of {key} must be one number or name")
        validation.check_unique(f"value of {key}", sweep[key])
    settings = {key: value for key, value in _select_common(resolved).items() if key not in sweep}
    return Experiment(name, kind, tasks, settings, sweep)
