"""Off-policy evaluation of a fixed policy."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from tdtorch import rules
from tdtorch._utils.methods import EVALUATION_METHODS, VALUE_OPTIMIZERS
from tdtorch._utils.spaces import flatten_batch
from tdtorch._utils.trees import Tree, map_leaves
from tdtorch.algorithms.base import Algorithm, LazyMetrics
from tdtorch.algorithms.config import AlgorithmConfig, PolicyEvaluationConfig, get_name
from tdtorch.algorithms.critic_learner import CriticLearner
from tdtorch.algorithms.emphasis import StateWeighting
from tdtorch.data import Batch
from tdtorch.nn import Critic, MLPCritic, RandomFeatures, StackedLinear
from tdtorch.nn.ensemble import extract_member, find_finite_members, repeat_members
from tdtorch.nn.factories import Architecture, NetworkBuilder, NetworkFactories
from tdtorch.nn.layers import enable_fused_kernels

_MAX_HEAD_COUNT = len(EVALUATION_METHODS) + len(VALUE_OPTIMIZERS) - 1  # secondary heads included

# v(S_t) and v(S_{t+1}), and any secondary estimate as an argument for `loss`.
type Predictions = tuple[Sequence[Tensor], dict[str, Tensor]]


class PolicyEvaluation(Algorithm):
    """Learn the values of a fixed policy: θ += α M ρ δ ∇v(S_t), or a gradient rule's update.

    The methods are "td", "gtd2", "tdc" and "tdrc", with M = 1, and TD weighted by an emphasis: the
    follow-on trace for "etd", and a learned one for "semi-gradient", "gem", "tdec" and "tderc".
    `batch.rho` is not clipped, and None stands for 1. For action values, append the action to
    `obs` and the policy's action to `next_obs`, and give no ratio.

    Args:
        observation_space: that of `batch.obs`.
        config: by default, `PolicyEvaluationConfig()`.
        networks: a user's networks, in place of the built-in ones.
        time_limit: the environment's, which scales the time input of a learned emphasis.
        features: one fixed map per seed. Values are then linear in those of `batch.raw_obs`.
        scale_decay: multiply TDRC's `secondary_decay` by the last layer's width.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        config: AlgorithmConfig | None = None,
        networks: NetworkFactories | None = None,
        time_limit: int | None = None,
        *,
        features: RandomFeatures | None = None,
        scale_decay: bool = False,
    ) -> None:
        super().__init__(config := config or PolicyEvaluationConfig())
        builder = NetworkBuilder(observation_space, Architecture.from_config(config), networks)
        self.observation_space, self.features = observation_space, features
        self.state_weighting = StateWeighting(config, builder, time_limit)
        # Methods that share a value optimizer share a stack of critics.
        stacks: dict[Any, list[int]] = {}
        for index, weighting in enumerate(config.weightings):
            stacks.setdefault("td" if weighting else config.methods[index], []).append(index)
        self.critics = nn.ModuleDict()
        self._stacks: list[tuple[CriticLearner, list[int]]] = []
        for optimizer, indices in stacks.items():
            learner = self.critics[get_name(optimizer)] = CriticLearner(
                optimizer,
                partial(self._build_critic, builder, config.seeds * len(indices)),
                config,
                config.get_learning_rates("critic_lr", [config.methods[i] for i in indices]),
                config.target_rate if features is None else 1.0,
                scale_decay,
            )
            self._stacks.append((learner, indices))

    def _build_critic(self, builder: NetworkBuilder, seeds: list[int], secondary: bool) -> Critic:
        if self.features is None:
            return builder.build_critic(seeds, secondary)
        feature_count = self.features.whitening.weight.shape[-1]
        return enable_fused_kernels(MLPCritic(feature_count, [], secondary=secondary, seeds=seeds))

    def _backward(self, batch: Batch, noise: Tensor) -> LazyMetrics:
        weights, losses, operands = None, [], []
        if not self.state_weighting.is_uniform:
            batch.require("rho", reason="an emphasis")
            weights, losses = self.state_weighting(batch, self.compute_ratios(batch))
        predict = self._predict_neural if self.features is None else self._predict_linear
        for (learner, indices), (values, options) in zip(self._stacks, predict(batch), strict=True):
            per_member = partial(repeat_members, count=len(indices))
            if batch.rho is not None:
                options["rho"] = per_member(batch.rho)
            if weights is not None:
                options["weight"] = torch.cat([weights[index] for index in indices])
            operands.append((*values, per_member(batch.reward), per_member(batch.discount)))
            losses.append(learner.optimizer.loss(*operands[-1], **options))
        torch.autograd.backward(losses)

        def compute_td_error() -> Tensor:
            return self._merge_stacks([rules.compute_td_error(*x) for x in operands]).flatten(0, 1)

        metrics = {
            "critic_loss": lambda: compute_td_error().square() / 2,
            "td_error": compute_td_error,
        }
        return metrics if weights is None else metrics | {"emphasis": lambda: weights.flatten(0, 1)}

    def _predict_neural(self, batch: Batch) -> Iterator[Predictions]:
        for learner, indices in self._stacks:
            value, secondary = learner.predict(repeat_members(batch.obs, len(indices)))
            with learner.use_bootstrap_grad_mode():
                next_value = learner.update_target()(repeat_members(batch.next_obs, len(indices)))
            yield (value, next_value), secondary

    def _predict_linear(self, batch: Batch) -> Iterator[Predictions]:
        """All heads of a seed read the same features, so one product serves them."""
        assert self.features is not None
        batch.require("raw_obs", "raw_next_obs", reason="a critic on fixed features")
        heads = [x for x in self.critics.modules() if isinstance(x, StackedLinear)]
        weights = [head.weight.view(-1, self.seed_count, head.weight.shape[1]) for head in heads]
        counts = [len(weight) for weight in weights]
        # As many rows as all methods would need, since a product's rounding depends on its shape.
        padding = weights[0].new_zeros(max(0, _MAX_HEAD_COUNT - sum(counts)), *weights[0].shape[1:])
        both = map_leaves(lambda *x: torch.cat(x, dim=1), batch.raw_obs, batch.raw_next_obs)
        sums = self.features.compute_weighted_sums(
            flatten_batch(self.observation_space, both, padding.dtype),
            torch.cat([*weights, padding]).transpose(0, 1),
        )
        parts = zip(heads, sums.transpose(0, 1).split([*counts, len(padding)]), strict=False)
        outputs = ((x.flatten(0, 1) + head.bias[:, 0]).chunk(2, dim=1) for head, x in parts)  # type: ignore[index]
        for learner, _ in self._stacks:
            yield next(outputs), {"secondary": next(outputs)[0]} if learner.has_secondary else {}

    def predict(self, inputs: Tree) -> Tensor:
        """Return predictions [methods, seeds, N] for observations or features [seeds, N, ...]."""
        return self._merge_stacks(
            [x.network(repeat_members(inputs, len(indices))) for x, indices in self._stacks]
        )

    def extract_critic(self, method: str | None = None, seed: int | None = None) -> Critic:
        """Return a copy of one member's critic, with the inputs of `predict`."""
        method_index, seed_index = self.get_member_index(method, seed)
        learner, indices = next(stack for stack in self._stacks if method_index in stack[1])
        member_index = indices.index(method_index) * self.seed_count + seed_index
        return extract_member(learner.network, member_index).eval()

    def compute_ratios(self, batch: Batch) -> Tensor:
        return batch.rho.expand(self.method_count, -1, -1)

    def find_finite_members(self) -> Tensor:
        finite = self._merge_stacks([find_finite_members(x) for x, _ in self._stacks])
        return self.state_weighting.mask_diverged(finite)

    def _merge_stacks(self, per_stack: list[Tensor]) -> Tensor:
        """Reorder each stack's [members, ...] into one [methods, seeds, ...]."""
        by_index: dict[int, Tensor] = {}
        for (_, indices), values in zip(self._stacks, per_stack, strict=True):
            by_index.update(zip(indices, self._by_method(values), strict=True))
        return torch.stack([by_index[index] for index in range(self.method_count)])
