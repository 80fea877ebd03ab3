"""A check of continuous actions by nearest neighbours.

A network's features are smooth, so their leverage misses a hole between the logged actions.
"""

import torch
from torch import Tensor

from tdtorch._utils import seeding
from tdtorch.envs.policy_adapters import LoggedPolicy
from tdtorch.offline.dataset import Dataset
from tdtorch.offline.diagnostics import Diagnostic
from tdtorch.offline.estimators.encoding import StateCodec

_MAX_ROWS, _QUERY_COUNT, _QUERIES_PER_CALL, _SAMPLE_COUNT = 2**15, 400, 50, 8
_NEIGHBOUR_FRACTION, _MIN_NEIGHBOURS = 0.01, 20
_MAX_GAP = 0.5  # in standard deviations of the logged actions
_COVERAGE_PURPOSE = "coverage"


def check_action_gaps(dataset: Dataset, codec: StateCodec, policy: LoggedPolicy) -> Diagnostic:
    """Return the discounted fraction of logged states with no logged action near the policy's.

    A gap counts beyond the distances among the logged actions, and among the policy's own: with
    many components, even an action in their midst is far from every one.
    """
    assert dataset.sample.action is not None
    generator = dataset.create_generator(_COVERAGE_PURPOSE)
    rows = torch.randperm(len(dataset.sample), generator=generator)[:_MAX_ROWS]
    states, logged = codec.states[rows], dataset.sample.action[rows].reshape(len(rows), -1).float()
    seed = seeding.derive_seed(dataset.seed, _COVERAGE_PURPOSE)
    count = _SAMPLE_COUNT if policy.stochastic else 1
    samples = policy.sample_actions(dataset.sample.obs[rows], count, seed)
    # Offsets from the policy's mean, since the neighbours' states, and so their actions, differ.
    unit = logged.std(0, correction=0) + 1e-4 * logged.abs().amax(0) + 1e-12
    logged, first, last = ((x - samples.mean(0)) / unit for x in (logged, samples[0], samples[-1]))
    weights = dataset.objective.compute_weights(dataset.get_steps(dataset.rows[rows])) + 1e-300
    queries = torch.multinomial(weights, _QUERY_COUNT, True, generator=generator)
    count = min(len(rows), max(_MIN_NEIGHBOURS, int(_NEIGHBOUR_FRACTION * len(rows))))
    gaps = []
    for chunk in queries.split(_QUERIES_PER_CALL):
        near = torch.cdist(states[chunk], states).topk(count, largest=False).indices
        to_others = logged[near] - logged[chunk, None]
        among_logged = _find_distances(
            to_others.masked_fill((near == chunk[:, None])[..., None], 1e9)
        )
        among_policy = _find_distances(last[near] - first[chunk, None])
        to_logged = _find_distances(logged[near] - first[chunk, None])
        gaps.append((to_logged - among_logged.maximum(among_policy)).amax(0))
    return Diagnostic("action_gap", float((torch.cat(gaps) > _MAX_GAP).float().mean()))


def _find_distances(differences: Tensor) -> Tensor:
    """Return the nearest neighbour's distance over all components, and in the worst one alone."""
    distances = differences.abs()
    return torch.stack([distances.square().mean(-1).amin(1).sqrt(), distances.amin(1).amax(-1)])
