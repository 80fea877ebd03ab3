"""A population of critics, with the public optimizer that trains it and its target network."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tdtorch import optim
from tdtorch._utils.methods import EMPHASIS_OPTIMIZERS, VALUE_OPTIMIZERS
from tdtorch._utils.trees import Tree
from tdtorch.algorithms.config import AlgorithmConfig, LearningRates
from tdtorch.algorithms.population_optimizer import (
    PopulationOptimizer,
    create_adam,
    create_param_groups,
)
from tdtorch.nn import Critic

# With secondary_decay=0, equal learning rates make the primary weights oscillate.
_SECONDARY_LR_FACTOR = 10


class CriticLearner(nn.Module):
    """Critics of values or of emphasis, and what trains them.

    Args:
        method: an optimizer class, or its name.
        build_network: takes whether a secondary head is needed.
        target_rate: how far a target network moves toward the critic per update; 1 for none.
            Gradient rules differentiate their target, and never have one.
        scale_decay: multiply `secondary_decay` by the number of features. It is defined for
            features of unit length, and a layer's have a squared length near its width.
    """

    def __init__(
        self,
        method: str | type,
        build_network: Callable[[bool], Critic],
        config: AlgorithmConfig,
        rates: LearningRates,
        target_rate: float = 1.0,
        scale_decay: bool = True,
    ) -> None:
        super().__init__()
        names = VALUE_OPTIMIZERS | EMPHASIS_OPTIMIZERS
        optimizer_class: Any = getattr(optim, names[method]) if isinstance(method, str) else method
        self.has_secondary = issubclass(optimizer_class, optim.GradientOptimizer)
        self.network = build_network(self.has_secondary)
        options: dict[str, Any] = {"lr": rates.lr, "base": create_adam, "population": True}
        if self.has_secondary:
            secondary_params = list(self.network.secondary_parameters())
            options["secondary_params"] = create_param_groups(secondary_params)
            if optimizer_class.default_secondary_decay:
                factor = secondary_params[0].shape[1] if scale_decay else 1
                options["secondary_decay"] = config.secondary_decay * factor
            else:
                options["secondary_lr"] = _SECONDARY_LR_FACTOR * rates.lr
        params = create_param_groups(self.network.primary_parameters())
        self.optimizer = optimizer_class(params, **options)
        self.stepper = PopulationOptimizer(self.optimizer, rates.factors, config.max_grad_norm)
        self.target, self._target_rate = None, target_rate
        if target_rate < 1 and not self.has_secondary:
            self.target = copy.deepcopy(self.network).requires_grad_(False)
            self._parameter_pairs = list(self.target.parameters()), list(self.network.parameters())

    def use_bootstrap_grad_mode(self) -> torch.set_grad_enabled:
        """Return the context for the target's prediction: only gradient rules differentiate it."""
        return torch.set_grad_enabled(self.has_secondary and torch.is_grad_enabled())

    def update_target(self) -> Critic:
        """Move any target network, and return the network to bootstrap from. Call it once."""
        if self.target is None:
            return self.network
        with torch.no_grad():
            torch._foreach_lerp_(*self._parameter_pairs, self._target_rate)  # type: ignore[arg-type]
        return self.target

    def predict(self, obs: Tree, action: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the prediction being learned, and any secondary estimate as `loss` takes it."""
        if not self.has_secondary:
            return self.network(obs, action), {}
        prediction, secondary = self.network(obs, action, with_secondary=True)
        keyword = "next_secondary" if self.optimizer.backward_in_time else "secondary"
        return prediction, {keyword: secondary}
