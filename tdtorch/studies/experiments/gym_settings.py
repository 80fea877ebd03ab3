"""The settings of the Gymnasium experiments: those of a Lightning module, and the study's own."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from tdtorch._utils import imports, validation
from tdtorch._utils.config import Config, float_range, int_range, one_of
from tdtorch._utils.methods import CONTROL_METHODS, EVALUATION_METHODS
from tdtorch.lightning.settings import ControlSettings, EvaluationSettings, OnlineSettings, Settings
from tdtorch.studies.experiments import user_code
from tdtorch.studies.study import get_method_name

_NETWORK_KEYS = ("encoder", "actor_factory", "critic_factory", "emphasis_factory")


class OnlineExperimentSettings(Config):
    """What an online experiment adds to `OnlineSettings`."""

    behaviour: Annotated[str, one_of(["policy"])] = "policy"


class EvaluationExperimentSettings(Config):
    """What an evaluation experiment adds to `EvaluationSettings`, or defaults otherwise.

    Attributes:
        policy_steps: how long `ActorCritic` trains the target policy.
    """

    distance: Annotated[float, float_range(maximum=1)] = 0.1
    states: Annotated[int, int_range(minimum=2)] = 200
    rollouts: Annotated[int, int_range()] = 4
    policy_steps: Annotated[int, int_range(maximum=10**12)] = 100_000


MODULE_SETTINGS: dict[str, type[Settings]] = {
    "control": ControlSettings,
    "online": OnlineSettings,
    "evaluation": EvaluationSettings,
}
_EXPERIMENT_SETTINGS: dict[str, type[Config]] = {
    "control": Config,
    "online": OnlineExperimentSettings,
    "evaluation": EvaluationExperimentSettings,
}


def list_setting_names(kind: str) -> list[str]:
    """Return the keys of an experiment's settings."""
    excluded = ("actor_factory", "behaviour") if kind == "evaluation" else ()
    extra = [key for key in (*_NETWORK_KEYS, "behaviour") if key not in excluded]
    names = *MODULE_SETTINGS[kind].get_names(), *_EXPERIMENT_SETTINGS[kind].get_names(), *extra
    return list(dict.fromkeys(names))


def resolve_settings(
    kind: str, values: Mapping[str, Any], user_methods: Collection[str]
) -> dict[str, Any]:
    """Validate `values`, and return them with every default. User code stays `module:name` text.

    A learning rate's mapping may name any of `user_methods`, even one that is not run.
    """
    settings_class = _EXPERIMENT_SETTINGS[kind]
    added = settings_class(
        **{key: values[key] for key in settings_class.get_names() if key in values}
    )
    method_names = dict.fromkeys([*CONTROL_METHODS, *EVALUATION_METHODS, *user_methods])
    rates = {
        key: {
            method: validation.validate_float(key, rate)
            for method, rate in validation.resolve_keys(x, method_names, f"method in {key}").items()
        }
        for key, x in values.items()
        if isinstance(x, dict)
    }
    values = {**values, **added.to_dict(), **rates}
    import_networks(values)
    resolved = build_module_settings(kind, values).to_dict()
    if "methods" in values:
        pairs = zip(validation.to_list(values["methods"]), resolved["methods"], strict=True)
        resolved["methods"] = [x if imports.is_reference(x) else name for x, name in pairs]
    keys = "critic_optimizer", *_NETWORK_KEYS
    references = {key: values[key] for key in keys if imports.is_reference(values.get(key))}
    if kind == "control" and "behaviour" in values:
        resolved["behaviour"] = _resolve_fixed_behaviour(values["behaviour"])
    return resolved | added.to_dict() | rates | references


def _resolve_fixed_behaviour(name: Any) -> str:
    is_path = isinstance(name, str) and Path(name).suffix
    return name if is_path else validation.resolve_choice("behaviour", name, ("uniform", "task"))


def build_module_settings(kind: str, values: Mapping[str, Any]) -> Settings:
    """Return the module's validated settings."""
    return MODULE_SETTINGS[kind].from_dict(import_module_settings(kind, values))


def import_module_settings(kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the module's settings among `values`, with the user's optimizers imported."""

    def import_if_reference(value: Any) -> Any:
        return user_code.import_optimizer(value) if imports.is_reference(value) else value

    settings = {key: values[key] for key in MODULE_SETTINGS[kind].get_names() if key in values}
    methods = validation.to_list(values.get("methods", []))
    known = {*CONTROL_METHODS, *EVALUATION_METHODS, *(get_method_name(str(x)) for x in methods)}
    for key, value in settings.items():
        if key == "methods":
            settings[key] = list(map(import_if_reference, methods))
        elif key == "critic_optimizer":
            settings[key] = import_if_reference(value)
        elif isinstance(value, dict):
            settings[key] = {method: rate for method, rate in value.items() if method in known}
    return settings


def import_networks(
    values: Mapping[str, Any], keys: Collection[str] = _NETWORK_KEYS
) -> dict[str, Any]:
    """Return the user's network factories, as keyword arguments of the module."""
    networks = {key: values[key] for key in keys if values.get(key) is not None}
    for key, reference in networks.items():
        if not imports.is_reference(reference):
            raise ValueError(f"{key} must have the form module:name, got {reference!r}")
    return {key: user_code.import_factory(reference) for key, reference in networks.items()}
