"""Per-decision importance sampling (Precup et al. 2000) and doubly robust estimation.

"wpdis" and "dr" normalize the weights at each step (Thomas and Brunskill 2016).
"""

import math

import torch
from torch import Tensor

from tdtorch._utils.statistics import compute_effective_sample_fraction
from tdtorch.envs.policy_adapters import LoggedPolicy
from tdtorch.offline import intervals
from tdtorch.offline.dataset import Dataset, get_safe_next_obs
from tdtorch.offline.diagnostics import Diagnostic
from tdtorch.offline.estimators.base import ModelResult, ValueFunction

METHODS = "pdis", "wpdis", "dr"
_MAX_ROWS, _VALUES_PER_CALL = 2**19, 2**18
_MIN_EFFECTIVE_SIZE, _MIN_EFFECTIVE_FRACTION = 30, 0.01


def check_ratios(weights: Tensor) -> list[Diagnostic]:
    """Check that importance weights average 1, and leave a large enough sample."""
    count, weights = len(weights), weights.double()
    effective_size = count * float(compute_effective_sample_fraction(weights))
    required_size = max(_MIN_EFFECTIVE_SIZE, _MIN_EFFECTIVE_FRACTION * count)
    error = (weights.mean() - 1).abs() - 2 * weights.std(correction=0) / math.sqrt(count)
    return [
        Diagnostic("effective_sample_size", required_size / (effective_size + 1e-300)),
        Diagnostic("mean_ratio", float(error.clamp(min=0))),
    ]


def evaluate(
    dataset: Dataset, policy: LoggedPolicy, model: ModelResult
) -> dict[str, intervals.Estimate]:
    """Return the estimates of `METHODS`. The model's LSTD values follow a truncation."""
    objective, logs, values = dataset.objective, dataset.logs, model.value_function
    lengths = dataset.lengths.clamp(max=objective.step_count)
    starts = dataset.select_starts(max(1, int(_MAX_ROWS / lengths.double().mean())))
    lengths, order = lengths[torch.searchsorted(dataset.starts, starts)].sort(descending=True)
    starts, count = starts[order], len(starts)
    # Time-major, so that the episodes that reach a step are a prefix.
    counts = torch.searchsorted(-lengths, -torch.arange(int(lengths[0]))).tolist()
    rows = torch.cat([starts[:n] + step for step, n in enumerate(counts)])
    chunks = rows.split(max(64, min(8_192, _VALUES_PER_CALL // logs.obs[0].numel())))
    table = torch.cat([_prepare_rows(dataset, policy, values, x) for x in chunks], 1)

    weights = torch.ones(count, dtype=torch.float64)
    returns = {method: torch.zeros_like(weights) for method in METHODS}
    returns["dr"] += table[-1, :count]
    total_weights, total_discounts, tails = torch.zeros(3, count, dtype=torch.float64)
    for step, (rho, reward, next_value, action_value, _) in enumerate(table.split(counts, 1)):
        running, discount = len(rho), objective.gamma**step
        weights[:running] *= rho
        is_last = lengths[:running] == step + 1
        targets = reward + objective.gamma * next_value * is_last
        returns["pdis"][:running] += discount * weights[:running] * targets
        # An episode that has ended keeps its weight, and has no reward.
        normalized = weights / weights.mean().clamp(min=1e-300)
        td_errors = reward + objective.gamma * next_value - action_value
        for method, terms in (("wpdis", targets), ("dr", td_errors)):
            terms = torch.nn.functional.pad(terms, (0, count - running))
            mean = (normalized * terms).mean()
            returns[method] += discount * (mean + normalized * (terms - mean))
        is_cut = is_last & ~logs.terminated[starts[:running] + step]
        tails[:running] += objective.sum_weights(step + 1) * is_cut
        total_weights += discount * weights
        total_discounts += discount
    diagnostics = check_ratios((total_weights + tails * weights) / (total_discounts + tails))
    bounds = {intervals.UNSEEN_EVENTS: model.estimate.bounds[intervals.UNSEEN_EVENTS]}
    if tail_fraction := float(tails.mean()) / objective.sum_weights():
        critic_error = abs(model.lstd.value - model.estimate.value) + model.estimate.fit_error
        bounds[intervals.SHARED_BIAS] = tail_fraction * critic_error
    return {
        method: intervals.Estimate(
            float(x.mean()),
            {intervals.DATA_AND_FIT: intervals.compute_deviations(x)},
            bounds,
            diagnostics,
        )
        for method, x in returns.items()
    }


def _prepare_rows(
    dataset: Dataset, policy: LoggedPolicy, values: ValueFunction, rows: Tensor
) -> Tensor:
    """Return ρ, R, v(S′), q(S, A), and for first rows v(S), as [5, rows]."""
    chunk, steps = dataset.logs[rows], dataset.get_steps(rows)
    rho = policy.compute_ratios(chunk, dataset.seed + int(rows[0]))
    has_successor = ~chunk.terminated & (steps + 1 < (dataset.objective.horizon or math.inf))
    next_value = values(get_safe_next_obs(chunk), None, steps + 1).where(has_successor, 0)
    start_value = values(chunk.obs, None, steps) if steps[0] == 0 else 0 * next_value
    columns = rho, chunk.reward, next_value, values(chunk.obs, chunk.action, steps), start_value
    return torch.stack([x.double() for x in columns])
