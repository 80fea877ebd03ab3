"""Migrations of module checkpoints and saved policies from format 1."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from tdtorch._utils.serialization import FORMAT_VERSION, check_format_version

# The first matching prefix of a `state_dict` key is replaced.
_MODULE_PREFIXES = {
    "experience.standardize.": "data_source.obs_normalizer.moments.",
    "experience.reward_moments.": "data_source.value_normalizer.moments.",
    "experience.terminations": "data_source.termination_count",
    "experience.inputs.observations.": "data_source.inputs.obs_normalizer.",
    "experience.inputs.joint.": "data_source.inputs.input_normalizer.",
    "experience.": "data_source.",
    "emphases.carried": "data_source.follow_on.trace_state",
    "emphases.": "algorithm.state_weighting.",
    "actor.policy.centre": "algorithm.actor.action_bias",
    "actor.policy.radius": "algorithm.actor.action_scale",
    "actor.policy.": "algorithm.actor.",
    "temperature.weight": "algorithm.entropy_coefficient",
    "": "algorithm.",
}
_POLICY_PREFIXES = {
    "0.": "obs_normalizer.moments.",
    "1.centre": "actor.action_bias",
    "1.radius": "actor.action_scale",
    "1.": "actor.",
}


def migrate_checkpoint(checkpoint: dict[str, Any], source: object = "the checkpoint") -> None:
    """Convert a Lightning module's checkpoint to the current format, in place."""
    metadata = checkpoint.get("tdtorch", {})
    if check_format_version(metadata.get("format"), source) == FORMAT_VERSION:
        return
    state = checkpoint["state_dict"] = _rename_keys(checkpoint["state_dict"], _MODULE_PREFIXES)
    metadata.update(format=FORMAT_VERSION, networks=[])
    if "truth" in metadata:
        metadata["monte_carlo_reference"] = metadata.pop("truth")
    if "rows" in metadata["settings"]:  # on logs, the trace is computed from the logs themselves
        del state["data_source.follow_on.trace_state"]
    else:
        replay = state["data_source._extra_state"]["replay"]
        replay["insert_count"] = replay.pop("added")
        replay["fields"] = _rename_keys(replay["fields"], {"continues": "not_done", "": ""})
    if "algorithm.actor.network.0.bias" in state:
        metadata["policy"] = _describe_policy(state, "algorithm.actor.", "data_source.")
    checkpoint["lr_schedulers"] = []  # the schedule is a function of the update index


def migrate_policy_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Convert the `state_dict` of one policy to the current format."""
    if "0.mean" not in state:
        return state
    state = _rename_keys(state, _POLICY_PREFIXES)
    description = json.dumps(_describe_policy(state, "actor.", ""))
    return {**state, "_extra_state": torch.tensor(list(description.encode()), dtype=torch.uint8)}


def _rename_keys(state: Mapping[str, Any], prefixes: Mapping[str, str]) -> dict[str, Any]:
    renamed = {}
    for key, value in state.items():
        prefix = next(prefix for prefix in prefixes if key.startswith(prefix))
        renamed[prefixes[prefix] + key.removeprefix(prefix)] = value
    return renamed


def _describe_policy(state: Mapping[str, Any], actor: str, normalizer: str) -> dict[str, Any]:
    """Infer the spaces from the weights. Format 1 did not store a Discrete space's `start`."""
    biases = [x for key, x in state.items() if key.startswith(actor) and key.endswith(".bias")]
    *hidden, output_size = (bias.shape[-1] for bias in biases)
    obs_size = state[f"{normalizer}obs_normalizer.moments.mean"].shape[-1]
    action_space: dict[str, Any] = {"type": "Discrete", "n": output_size, "start": 0}
    if f"{actor}action_scale" in state:
        bias, scale = state[f"{actor}action_bias"], state[f"{actor}action_scale"]
        action_space = _describe_box((bias - scale).tolist(), (bias + scale).tolist(), len(bias))
    return {
        "observation_space": _describe_box(-math.inf, math.inf, obs_size),
        "action_space": action_space,
        "architecture": {"hidden": hidden},
        "networks": [],
    }


def _describe_box(low: Any, high: Any, size: int) -> dict[str, Any]:
    return {"type": "Box", "low": low, "high": high, "shape": [size], "dtype": "float32"}
