"""The methods of the emphasis and value experiments, and the errors of their estimates."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tdtorch import metrics, optim
from tdtorch._utils import imports, seeding
from tdtorch._utils.methods import EMPHASIS_OPTIMIZERS, FOLLOW_ON, VALUE_OPTIMIZERS
from tdtorch.envs import Steps
from tdtorch.linear import FollowOn, Sweep
from tdtorch.studies.experiments import problems, user_code
from tdtorch.studies.experiments.finite_settings import (
    TRACE_OPTIMIZERS,
    EmphasisSettings,
    ValueSettings,
)
from tdtorch.studies.experiments.rows import DIVERGENCE_FACTOR

Settings = EmphasisSettings | ValueSettings

_EMPHASIS_WEIGHTS_PURPOSE, _VALUE_WEIGHTS_PURPOSE = "emphasis weights", "value weights"


class ErrorEvaluator:
    """A problem's exact solution, and each seed's features [seeds, states, d]."""

    def __init__(self, task: str, seeds: list[int], metric: str) -> None:
        self.problem, self.seeds, self.metric = problems.build_problem(task), seeds, metric
        self.features = torch.stack([problems.build_problem(task, seed).features for seed in seeds])
        self.solution = self.problem.emphasis if metric == "emphasis_error" else self.problem.values

    def compute_errors(self, weights: Tensor) -> Tensor:
        """Return the d_μ-weighted error of `weights` [seeds, settings, records, d]."""
        features, problem = self.features[:, None], self.problem
        estimates = weights.cpu() @ features.mT
        if self.metric == "bellman_error":
            arguments = (
                problem.compute_expected_td_error(estimates),
                features[:, None],
                problem.stationary,
            )
            return _compute_metric(metrics.RMSProjectedBellmanError, *arguments)
        metric = metrics.EmphasisError if self.metric == "emphasis_error" else metrics.RMSValueError
        return _compute_metric(metric, estimates, self.solution, problem.stationary)

    def mask_diverged(self, errors: Tensor) -> Tensor:
        """Return `errors` [..., steps], with NaN from the step at which a run has diverged."""
        scale = torch.maximum(errors[..., :1], self.solution.abs().max())
        has_diverged = (~(errors <= DIVERGENCE_FACTOR * scale)).cumsum(-1) > 0
        return errors.masked_fill(has_diverged, torch.nan)


def _compute_metric(metric_class: Any, estimates: Tensor, *arguments: Any) -> Tensor:
    metric = metric_class(population=True)
    metric.update(estimates, *arguments)
    return metric.compute().view(estimates.shape[:-1])


def _get_optimizers(method: str, settings: Settings) -> tuple[Any, Any]:
    """Return the tuned optimizer's class, and that of the emphasis that weights it, or None."""
    if imports.is_reference(method):
        optimizer = user_code.import_optimizer(method)
    else:
        names = VALUE_OPTIMIZERS | TRACE_OPTIMIZERS | EMPHASIS_OPTIMIZERS
        optimizer = getattr(optim, names[method])
    if optimizer.backward_in_time and isinstance(settings, ValueSettings):
        return optim.TD, optimizer
    return optimizer, None


def _is_regularized(optimizer: Any) -> bool:
    return getattr(optimizer, "default_secondary_decay", 0) > 0


def build_grid(method: str, settings: Settings, decays: list[float]) -> pd.DataFrame:
    """Return every combination of the tuned settings of `method`, one in each row."""
    if method == FOLLOW_ON:
        return pd.DataFrame(index=[0])
    axes, optimizer = {"lr": settings.lr}, _get_optimizers(method, settings)[0]
    if _is_regularized(optimizer):
        axes["secondary_decay"] = decays
    has_traces = issubclass(optimizer, optim.TDLambda | optim.ETD)
    if isinstance(settings, ValueSettings) and has_traces and method != "etd":
        axes["lam"] = settings.lam
    return pd.DataFrame(list(product(*axes.values())), columns=list(axes))


class SweepEstimator:
    """A sweep over a grid. Its error is exact over the states, and sampled in time."""

    def __init__(
        self, method: str, grid: pd.DataFrame, settings: Settings, evaluator: ErrorEvaluator
    ) -> None:
        self._evaluator, self._start = evaluator, settings.start
        optimizer, emphasis = _get_optimizers(method, settings)
        if emphasis and isinstance(settings, ValueSettings):
            decay = settings.secondary_decay if _is_regularized(emphasis) else None
            emphasis = self._build_sweep(emphasis, lr=settings.emphasis_lr, secondary_decay=decay)
        self.learner = self._build_sweep(optimizer, emphasis=emphasis, **grid.to_dict("list"))

    def _build_sweep(self, optimizer: Any, **options: Any) -> Sweep:
        # The seeds' feature tables are concatenated, and `update` offsets each seed's states.
        table, seeds = self._evaluator.features.flatten(0, 1), self._evaluator.seeds
        sweep = Sweep(optimizer, table, seeds=len(seeds), **options)
        if self._start == "normal":
            is_emphasis = optimizer.backward_in_time
            purpose = _EMPHASIS_WEIGHTS_PURPOSE if is_emphasis else _VALUE_WEIGHTS_PURPOSE
            generators = (seeding.create_generator(seed, purpose) for seed in seeds)
            sweep.weight = [x.normal(size=(1, table.shape[-1])) for x in generators]
        return sweep

    def compute_initial_error(self) -> Tensor:
        """Return the error before any step, as [seeds, settings]."""
        return self._evaluator.compute_errors(self.learner.weight.unsqueeze(2)).squeeze(2)

    def update(self, steps: Steps, stride: int) -> Tensor:
        """Learn from `steps`, and return the mean of the errors after every `stride` of them."""
        seed_count, state_count, _ = self._evaluator.features.shape
        offsets = state_count * np.arange(seed_count)[:, None]
        reward = 1.0 if self.learner.optimizer.backward_in_time else steps.reward  # or the interest
        stream = steps.state + offsets, steps.next_state + offsets, reward, *steps[3:]
        weights = self.learner.update(*stream, record_every=stride)
        return self._evaluator.compute_errors(weights).mean(-1)


class FollowOnEstimator:
    """The follow-on trace, as an estimate of the emphasis of the current state."""

    def __init__(self, evaluator: ErrorEvaluator) -> None:
        self._evaluator, self.learner = evaluator, FollowOn(len(evaluator.seeds))

    def compute_initial_error(self) -> Tensor:
        """Return the error before any step, as [seeds, 1]."""
        problem = self._evaluator.problem
        arguments = problem.interest, problem.emphasis, problem.stationary
        error = _compute_metric(metrics.EmphasisError, *arguments)
        return error.expand(len(self._evaluator.seeds), 1)

    def update(self, steps: Steps, stride: int) -> Tensor:
        """Extend the trace, and return the mean of its errors at every step."""
        trace = self.learner.update(steps.discount, steps.rho)
        emphasis = self._evaluator.solution[steps.state]
        return _compute_metric(metrics.EmphasisError, trace, emphasis).unsqueeze(1)


def build_estimator(
    method: str, grid: pd.DataFrame, settings: Settings, evaluator: ErrorEvaluator
) -> SweepEstimator | FollowOnEstimator:
    """Build the estimator of `method`."""
    if method == FOLLOW_ON:
        return FollowOnEstimator(evaluator)
    return SweepEstimator(method, grid, settings, evaluator)
