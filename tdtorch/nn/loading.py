"""Reading a trained policy from a file, with no simulator and no Lightning."""

import glob
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tdtorch._utils import migrations, serialization, validation
from tdtorch._utils.spaces import deserialize_space
from tdtorch.nn.ensemble import extract_member
from tdtorch.nn.export import Policy
from tdtorch.nn.factories import Architecture, NetworkBuilder, NetworkFactories
from tdtorch.nn.normalization import ObservationNormalizer

_DEFAULT_METHOD = "tderc"
_POLICY_FACTORIES = ("encoder", "actor_factory")


def load_policy(
    path: str | os.PathLike[str],
    method: str | None = None,
    seed: int | None = None,
    *,
    encoder: Callable[..., nn.Module] | None = None,
    actor_factory: Callable[..., nn.Module] | None = None,
) -> Policy:
    """Load one trained policy. No code in the file is run, and nothing that it names is imported.

    Args:
        path: a checkpoint of `ActorCritic`, or the saved `state_dict` of its `policy()`.
        method: one of a checkpoint's methods. The default is "tderc" if trained, else the first.
        seed: one of its seeds; the first by default.
        encoder: the one that the policy was trained with, if any.
        actor_factory: likewise.

    Returns:
        A module from raw observations to a distribution, with `predict` and `export`.

    Raises:
        ValueError: the file holds no such policy, or a network that it needs was not given.
    """
    factories = NetworkFactories(encoder, actor_factory)
    saved = serialization.load_checkpoint(path)
    try:
        if "tdtorch" in saved:
            return _load_member(*_find_member(saved, Path(path), method, seed), factories)
        state = migrations.migrate_policy_state(saved)
        description = json.loads(bytes(state["_extra_state"].tolist()))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is neither a checkpoint of ActorCritic nor the state_dict of its policy"
        ) from error
    policy = _extract_policy(_build_population(description, factories), description)
    _load_state(policy, state)
    return policy


def _find_member(
    first_part: dict[str, Any], path: Path, method: str | None, seed: int | None
) -> tuple[dict[str, Any], int, int]:
    """Return the checkpoint that holds a member, and the indices of its method and its seed."""
    # A study that splits a job into shards stores the other members in files beside the first.
    part_paths = sorted(path.parent.glob(f"{glob.escape(path.stem)},part=*.ckpt"))
    members: dict[tuple[str, int], tuple[Path, int, int]] = {}
    for part_path in (path, *part_paths):
        part = first_part if part_path == path else serialization.load_checkpoint(part_path)
        settings = part["tdtorch"]["settings"]
        for method_index, part_method in enumerate(settings["methods"]):
            for seed_index, part_seed in enumerate(settings["seeds"]):
                members.setdefault((part_method, part_seed), (part_path, method_index, seed_index))
    methods = list(dict.fromkeys(name for name, _ in members))
    default_method = _DEFAULT_METHOD if _DEFAULT_METHOD in methods else methods[0]
    method = validation.resolve_choice("method", method or default_method, methods)
    seeds = [member_seed for name, member_seed in members if name == method]
    _, seed_index = validation.get_member_index(None, seed, methods, seeds)
    part_path, *indices = members[method, seeds[seed_index]]
    part = first_part if part_path == path else serialization.load_checkpoint(part_path)
    migrations.migrate_checkpoint(part, part_path)
    return part, *indices  # type: ignore[return-value]


def _load_member(
    checkpoint: dict[str, Any], method_index: int, seed_index: int, factories: NetworkFactories
) -> Policy:
    description = checkpoint["tdtorch"]["policy"]
    member_index = method_index * len(checkpoint["tdtorch"]["settings"]["seeds"]) + seed_index
    modules = _build_population(description, factories)
    sources = ("data_source.obs_normalizer.", seed_index), ("algorithm.actor.", member_index)
    for module, (prefix, index) in zip(modules, sources, strict=True):
        shapes = {key: value.shape for key, value in module.state_dict().items()}
        state = {
            key.removeprefix(prefix): value
            for key, value in checkpoint["state_dict"].items()
            if key.startswith(prefix)
        }
        for key, value in state.items():
            if value.ndim and value.shape != shapes.get(key):  # it has a member axis
                state[key] = value[index : index + 1]
        _load_state(module, state)
    return _extract_policy(modules, description)


def _build_population(description: Mapping[str, Any], factories: NetworkFactories) -> list[Any]:
    """Return the observation normalizer and the actor of a population of one."""
    needed = [name for name in description["networks"] if name in _POLICY_FACTORIES]
    if "actor_factory" in needed and not factories.encoder:  # that actor does not use the encoder
        needed = ["actor_factory"]
    factories.check_names(needed)
    space = deserialize_space(description["observation_space"])
    builder = NetworkBuilder(space, Architecture(**description["architecture"]), factories)
    actor = builder.build_actor(deserialize_space(description["action_space"]), [0])
    return [ObservationNormalizer(space, 1), actor]


def _extract_policy(modules: list[Any], description: Mapping[str, Any]) -> Policy:
    obs_normalizer, actor = (extract_member(module, 0) for module in modules)
    return Policy(obs_normalizer, actor, description)


def _load_state(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    if any(value.dtype == torch.float64 for value in state.values()):
        module.double()
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"the saved weights do not fit the given networks: {error}") from None
