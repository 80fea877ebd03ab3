"""Statistics of the importance ratios and the emphasis, on replayed rows."""

import torch
from gymnasium import spaces

from tdtorch._utils.statistics import compute_effective_sample_fraction
from tdtorch.algorithms.base import Metrics
from tdtorch.algorithms.emphatic_actor_critic import EmphaticActorCritic
from tdtorch.algorithms.policy_evaluation import PolicyEvaluation
from tdtorch.training.replay_source import ReplaySource

_ROW_COUNT, _MAX_ELEMENTS_PER_PASS = 4_000, 2**21


def measure_ratios_and_emphasis(
    algorithm: EmphaticActorCritic | PolicyEvaluation, source: ReplaySource
) -> Metrics:
    """Return the mean ratio, its effective sample size, and the learned and exact mean emphasis."""
    indices, parts = source.sample_for_measurement(_ROW_COUNT), []
    rows_per_pass = max(1, _MAX_ELEMENTS_PER_PASS // spaces.flatdim(source.observation_space))
    for part in indices.split(rows_per_pass, dim=1):
        batch = source.gather(part)
        rho = algorithm.compute_ratios(batch)
        parts.append((rho, algorithm.state_weighting(batch, rho)[0], batch.elapsed))
    rho, emphasis, elapsed = (torch.cat(field, dim=-1) for field in zip(*parts, strict=True))
    exact = algorithm.state_weighting.compute_exact_mean(elapsed).expand(rho.shape[:2])
    return {
        "ratio": rho.double().mean(-1),
        "effective_sample_share": compute_effective_sample_fraction(rho),
        "emphasis": emphasis.mean(-1),
        "exact_emphasis": exact.masked_fill(source.termination_count > 0, torch.nan),
    }
