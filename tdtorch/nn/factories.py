"""Building a population's networks for given spaces, from built-in layers or a user's factories."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tdtorch._utils.spaces import flatten_batch, get_category_ranges, get_subspaces
from tdtorch._utils.trees import Tree, get_leaves
from tdtorch.nn import policies
from tdtorch.nn.backbones import NormalizedBackbone
from tdtorch.nn.categorical import CategoricalCritic
from tdtorch.nn.critics import Critic, MLPCritic
from tdtorch.nn.ensemble import Ensemble
from tdtorch.nn.layers import create_linear, enable_fused_kernels
from tdtorch.nn.normalization import ObservationNormalizer

_EXAMPLE_ROWS = 7  # unlikely to equal a layer's width


@dataclass(frozen=True)
class NetworkFactories:
    """A user's networks. Each function returns a new `nn.Module` for a batch of N rows.

    Observations arrive as `ObservationNormalizer` gives them.

    Attributes:
        encoder: `encoder(observation_space)` maps observations to features [N, n]. The actor, each
            critic and the emphasis get their own, and the `hidden` layers follow it.
        actor_factory: `actor_factory(observation_space, action_space)` maps observations to logits
            [N, categories], or for a Box to the mean before the tanh and an unbounded scale
            parameter: a pair of [N, k], or one [N, 2k].
        critic_factory: `critic_factory(observation_space, action_space)` maps `(obs, action)` to
            values [N] or [N, 1]. Actions are scaled to [−1, 1], or one-hot. For state values,
            `action_space` is None and the module takes `obs` alone.
        emphasis_factory: `emphasis_factory(observation_space)` maps `(obs, time)` to [N] or [N, 1].
            `time` [N, 1] encodes the steps since the episode began.
    """

    encoder: Callable[..., nn.Module] | None = None
    actor_factory: Callable[..., nn.Module] | None = None
    critic_factory: Callable[..., nn.Module] | None = None
    emphasis_factory: Callable[..., nn.Module] | None = None

    def __post_init__(self) -> None:
        for name in self.get_names():
            if not callable(value := getattr(self, name)) or isinstance(value, nn.Module):
                raise TypeError(
                    f"{name} must be a function or a class that builds a new nn.Module, since each "
                    f"member needs its own; got {type(value).__name__}"
                )

    def get_names(self) -> list[str]:
        """Return the names of the factories that were given."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def check_names(self, saved_names: Sequence[str]) -> None:
        """Raise `ValueError` unless these are the factories that a checkpoint was trained with."""
        if sorted(saved_names) != sorted(self.get_names()):
            raise ValueError(
                f"the checkpoint was trained with the user's networks {list(saved_names)}, but "
                f"{self.get_names()} were given; loading never imports code, so pass the same ones"
            )


def create_example_obs(space: spaces.Space, row_count: int = _EXAMPLE_ROWS) -> Tree:
    """Return a batch of raw observations, with floats in torch's default dtype."""
    if subspaces := get_subspaces(space):
        parts = {key: create_example_obs(x, row_count) for key, x in subspaces.items()}
        return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
    row = torch.from_numpy(np.full(space.shape or (), getattr(space, "start", 0), space.dtype))
    row = row.to(torch.get_default_dtype()) if row.is_floating_point() else row
    return row.expand(row_count, *row.shape).clone()


class FlattenEncoder(nn.Module):
    """The default encoder: it concatenates observations, with discrete ones one-hot.

    Args:
        normalized: whether they come from `ObservationNormalizer`, whose indices count from 0.
        indices: the outputs to keep; None for all.
    """

    like: Tensor
    indices: Tensor | None

    def __init__(
        self, space: spaces.Space, normalized: bool = True, indices: Sequence[int] | None = None
    ) -> None:
        super().__init__()
        self.space = _remove_offsets(space) if normalized else space
        self.register_buffer("like", torch.zeros(()), persistent=False)
        selected = None if indices is None else torch.tensor(indices)
        self.register_buffer("indices", selected, persistent=False)

    def forward(self, obs: Tree) -> Tensor:
        flat = flatten_batch(self.space, obs, self.like.dtype)
        return flat if self.indices is None else flat.index_select(-1, self.indices)


def _remove_offsets(space: spaces.Space) -> spaces.Space:
    match space:
        case spaces.Dict():
            return spaces.Dict([(key, _remove_offsets(x)) for key, x in space.items()])
        case spaces.Tuple():
            return spaces.Tuple(map(_remove_offsets, space))
        case spaces.Discrete():
            return spaces.Discrete(space.n)
        case spaces.MultiDiscrete():
            return spaces.MultiDiscrete(space.nvec)
    return space


class _PolicyOutput(nn.Module):
    """Concatenates a user's pair of outputs."""

    def forward(self, outputs: Any) -> Tensor:
        return torch.cat(outputs, -1) if isinstance(outputs, tuple) else outputs


class _FeatureTap(nn.Module):
    """Returns a user's prediction with the input of its last linear layer, for a secondary head."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tree) -> tuple[Tensor, Tensor]:
        features = []
        hooks = [
            layer.register_forward_pre_hook(lambda _, arguments: features.append(arguments[0]))
            for layer in self.network.modules()
            if isinstance(layer, nn.Linear)
        ]
        try:
            prediction = self.network(*inputs)
        finally:
            for hook in hooks:
                hook.remove()
        if not features:
            raise ValueError("a gradient rule needs a network that ends in an nn.Linear")
        return prediction, features[-1].flatten(1)


class FactoryCritic(Critic):
    """A user's whole network as a critic. Its secondary head reads the last layer's input."""

    def __init__(self, network: Ensemble, seeds: Sequence[int], secondary: bool) -> None:
        nn.Module.__init__(self)
        self.encoder, self.body, self.secondary_head = None, network, None
        prediction = network.example_output[0] if secondary else network.example_output
        self._has_unit_axis = prediction.ndim == 2
        if secondary:
            feature_count = network.example_output[1].shape[-1]
            self.secondary_head = create_linear(feature_count, 1, seeds, "head", gain=0.0)

    def _predict(self, encoded: Tree, action: Tensor | None) -> tuple[Tensor, Any]:
        output = self.body(encoded) if action is None else self.body(encoded, action)
        prediction, features = (output, None) if self.secondary_head is None else output
        return prediction.squeeze(-1) if self._has_unit_axis else prediction, features


class Architecture(NamedTuple):
    """The built-in networks.

    Attributes:
        hidden: the widths of a critic's hidden layers.
        actor_hidden: the actor's, if they differ.
        emphasis_hidden: a learned emphasis's, if they differ.
        actor_inputs: the indices of the flattened observation that the actor reads; None for all.
        critic_inputs: likewise for a critic.
        normalized: whether the actor and the critics are `NormalizedBackbone`s, or plain layers.
        atoms: if not 0, a normalized critic is categorical.
    """

    hidden: Sequence[int]
    actor_hidden: Sequence[int] | None = None
    emphasis_hidden: Sequence[int] | None = None
    actor_inputs: Sequence[int] | None = None
    critic_inputs: Sequence[int] | None = None
    normalized: bool = False
    atoms: int = 0

    @classmethod
    def from_config(cls, config: Any) -> "Architecture":
        """Take the fields that an algorithm's configuration has."""
        return cls(**{name: getattr(config, name) for name in cls._fields if hasattr(config, name)})

    def get_widths(self, role: str) -> Sequence[int]:
        """Return the hidden layers of "actor", "critic" or "emphasis"."""
        widths = getattr(self, f"{role}_hidden", None)
        return self.hidden if widths is None else widths


class NetworkBuilder:
    """Builds each network of an algorithm, with one member per seed.

    Args:
        vectorize: whether a user's networks run under `vmap`. Without it the twin critics of a
            single agent are called in turn, which is faster and allows any layer.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        architecture: Architecture,
        factories: NetworkFactories | None = None,
        vectorize: bool = True,
    ) -> None:
        self.observation_space, self.architecture = observation_space, architecture
        self.factories, self.vectorize = factories or NetworkFactories(), vectorize
        self._example_obs = ObservationNormalizer(observation_space)(
            create_example_obs(observation_space)
        )

    def build_actor(self, action_space: spaces.Space, seeds: Sequence[int]) -> policies.Actor:
        """Return a population of policies over `action_space`."""
        create_actor: Callable[[nn.Module], policies.Actor]
        match action_space:
            case spaces.Box(shape=(size,)):
                low, high, output_size = action_space.low, action_space.high, 2 * size
                create_actor = partial(policies.TanhGaussianPolicy, low=low, high=high)
            case spaces.Discrete():
                output_size, start = int(action_space.n), int(action_space.start)
                create_actor = partial(policies.CategoricalPolicy, actions=output_size, start=start)
            case spaces.MultiDiscrete(shape=(_,)) | spaces.MultiBinary(shape=(_,)):
                counts, starts = get_category_ranges(action_space)
                output_size = sum(counts)
                create_actor = partial(
                    policies.MultiCategoricalPolicy, counts=counts, starts=starts
                )
            case _:
                raise ValueError(
                    f"action_space must be Discrete, or a Box, MultiDiscrete or MultiBinary with "
                    f"one axis; got {action_space}"
                )
        network: nn.Module
        if factory := self.factories.actor_factory:
            build_module = partial(factory, self.observation_space, action_space)
            ensemble = self._build_ensemble(build_module, seeds, "actor_factory")
            _check_output("actor_factory", _PolicyOutput()(ensemble.example_output), output_size)
            network = nn.Sequential(ensemble, _PolicyOutput())
        else:
            encoder, input_size = self._build_encoder(seeds, "actor")
            if self.architecture.normalized:
                backbone = NormalizedBackbone(
                    input_size, self.architecture.get_widths("actor"), seeds=seeds, name="policy"
                )
                head = policies.create_policy_network(backbone.output_size, [], output_size, seeds)
                network = nn.Sequential(backbone, head[0])
            else:
                network = policies.create_policy_network(
                    input_size, self.architecture.get_widths("actor"), output_size, seeds
                )
            enable_fused_kernels(network)
            network = network if encoder is None else nn.Sequential(encoder, network)
        return create_actor(network)

    def build_critic(
        self,
        seeds: Sequence[int],
        secondary: bool,
        action_space: spaces.Space | None = None,
        action_size: int = 0,
    ) -> Critic:
        """Return a population of state-value critics; with `action_space`, of action values."""
        if factory := self.factories.critic_factory:
            build_module = partial(factory, self.observation_space, action_space)
            return self._wrap_predictor("critic", build_module, seeds, secondary, action_size)
        encoder, obs_size = self._build_encoder(seeds, "critic")
        hidden, atoms = self.architecture.hidden, self.architecture.atoms
        options: dict[str, Any] = {"seeds": seeds, "encoder": encoder}
        if not self.architecture.normalized:
            return enable_fused_kernels(
                MLPCritic(obs_size + action_size, hidden, secondary=secondary, **options)
            )
        body = NormalizedBackbone(obs_size + action_size, hidden, seeds=seeds, name="critic")
        if atoms:
            return enable_fused_kernels(CategoricalCritic(body, body.output_size, atoms, **options))
        return enable_fused_kernels(Critic(body, body.output_size, secondary=secondary, **options))

    def build_emphasis(self, seeds: Sequence[int], secondary: bool) -> Critic:
        """Return a population of emphasis networks, whose second input is the encoded time."""
        if factory := self.factories.emphasis_factory:
            build_module = partial(factory, self.observation_space)
            return self._wrap_predictor("emphasis", build_module, seeds, secondary, 1)
        encoder, obs_size = self._build_encoder(seeds, "emphasis")
        network = MLPCritic(
            obs_size + 1,
            self.architecture.get_widths("emphasis"),
            secondary=secondary,
            seeds=seeds,
            encoder=encoder,
        )
        return enable_fused_kernels(network)

    def _wrap_predictor(
        self, role: str, build_module: Any, seeds: Sequence[int], secondary: bool, extra_size: int
    ) -> Critic:
        name, extra = f"{role}_factory", [torch.zeros(_EXAMPLE_ROWS, extra_size)] * bool(extra_size)
        build_tapped = (lambda: _FeatureTap(build_module())) if secondary else build_module
        ensemble = self._build_ensemble(build_tapped, seeds, name, *extra)
        prediction = ensemble.example_output[0] if secondary else ensemble.example_output
        is_flat = isinstance(prediction, Tensor) and prediction.ndim == 1
        _check_output(name, prediction[:, None] if is_flat else prediction, 1)
        return FactoryCritic(ensemble, seeds, secondary)

    def _build_encoder(self, seeds: Sequence[int], role: str) -> tuple[nn.Module | None, int]:
        space = self.observation_space
        if (indices := getattr(self.architecture, f"{role}_inputs", None)) is not None:
            if self.factories.encoder is not None or max(indices) >= spaces.flatdim(space):
                raise ValueError(
                    f"{role}_inputs={indices} must index the {spaces.flatdim(space)} numbers of a "
                    "flattened observation, and cannot be combined with an encoder"
                )
            return FlattenEncoder(space, indices=indices), len(indices)
        if self.factories.encoder is None:
            is_vector = isinstance(space, spaces.Box) and len(space.shape) == 1
            return None if is_vector else FlattenEncoder(space), spaces.flatdim(space)
        name = f"the {role}'s encoder"
        encoder = self._build_ensemble(partial(self.factories.encoder, space), seeds, name)
        _check_output("encoder", encoder.example_output, None)
        return encoder, encoder.example_output.shape[-1]

    def _build_ensemble(
        self, build_module: Callable[[], nn.Module], seeds: Sequence[int], name: str, *extra: Tensor
    ) -> Ensemble:
        inputs = [self._example_obs, *extra]
        return Ensemble(build_module, inputs, seeds, name, vectorize=self.vectorize)


def _check_output(name: str, output: Any, width: int | None) -> None:
    is_matrix = isinstance(output, Tensor) and output.ndim == 2
    if not (is_matrix and output.shape == (_EXAMPLE_ROWS, width or output.shape[1])):
        shapes = [list(x.shape) if isinstance(x, Tensor) else type(x) for x in get_leaves(output)]
        raise ValueError(
            f"the module from {name} must return a tensor of shape [N, {width or 'n'}]; for "
            f"N={_EXAMPLE_ROWS} it returned {', '.join(map(str, shapes))}"
        )
