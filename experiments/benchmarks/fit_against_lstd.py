"""The error of `linear.fit`, and of the best constant step size, as multiples of LSTD's.

LSTD is written here in NumPy, in float64. The error is the d_μ-weighted squared distance to the
TD(0) fixed point's values, averaged over Markovian trajectories. A trajectory whose features do
not span those of the problem leaves LSTD undefined, and is left out. The constant step size is the
best in hindsight. `fit` was developed with FIRST_SEED = 0, and the table has other problems.
"""

import sys

import numpy as np
import pandas as pd
import scipy.linalg
import torch

import tdtorch
from tdtorch import linear, theory
from tdtorch.envs import FiniteProblem, FiniteStream, random_mdp

FIRST_SEED = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
STEP_SIZES = 2.0 ** -np.arange(16)
TRAJECTORY_COUNT = 3


def create_radial_features(state_count, d, width=1.0):
    offsets = np.linspace(0, 1, state_count)[:, None] - np.linspace(0, 1, d)
    return np.exp(-((d * offsets / width) ** 2))


def create_mdp(rng, features):
    """Return a problem that is on- or off-policy, continuing or episodic, and may mix slowly."""
    mdp = random_mdp(
        int(rng.integers(2**31)),
        states=len(features),
        branching=int(rng.choice([2, 5])),
        gamma=rng.choice([0.9, 0.95, 0.99]),
        distance=rng.choice([0, rng.uniform(0.5, 1)]),
        stay=rng.choice([0, 0, 0.5, 0.9]),
        ending=rng.choice([0, 0.05, 0.2]),
    )
    names = ("transition", "reward", "discount", "behaviour", "target")
    return {name: getattr(mdp, name) for name in names} | {"features": features}


def create_narrow(rng):
    state_count, d = rng.choice([30, 100]), rng.choice([4, 10, 30])
    tables = [
        rng.normal(size=(state_count, d)),
        np.eye(state_count),
        rng.random((state_count, d)) < 0.3,
        create_radial_features(state_count, d),
    ]
    return create_mdp(rng, tables[rng.integers(4)]), rng.choice([1_000, 10_000, 100_000])


def create_wide(rng):
    d = rng.integers(300, 600)
    features = rng.normal(size=(800, d)) if rng.random() < 0.7 else np.eye(d)
    return create_mdp(rng, features), d * rng.choice([10, 30, 60])


def create_collinear(rng):
    d = rng.choice([20, 100, 400])
    common = rng.normal(size=(d + 100, 3)) @ rng.normal(size=(3, d))
    features = common + 10.0 ** -rng.integers(1, 5) * rng.normal(size=common.shape)
    return create_mdp(rng, features), d * rng.choice([10, 30, 100])


def create_corridor(rng):
    """Return a walk to the right end of a corridor, which ends the episode."""
    length, forward = rng.integers(100, 400), rng.choice([0.55, 0.7, 0.95])
    state = np.arange(length)
    transition = np.zeros((length, 2, length))
    transition[state, 0, (state - 1).clip(0)] = transition[state, 1, (state + 1) % length] = 1
    discount = np.full_like(transition, rng.choice([0.99, 0.999, 1.0]))
    discount[-1, 1] = 0
    policy = [[1 - forward, forward]] * length
    features = np.eye(length) if rng.random() < 0.6 else create_radial_features(length, 50, 2.0)
    tables = {"transition": transition, "discount": discount, "reward": -1.0, "features": features}
    return tables | {"behaviour": policy, "target": policy}, length * rng.choice([30, 100])


FAMILIES = {
    "narrow": (create_narrow, 24),
    "wide": (create_wide, 8),
    "collinear": (create_collinear, 12),
    "corridor": (create_corridor, 12),
}


def solve_numpy_lstd(data, gamma):
    phi, next_phi, rho = data.obs.numpy(), data.next_obs.numpy(), data.rho.numpy()
    difference = phi - gamma * ~data.terminated.numpy()[:, None] * next_phi
    weighted = phi.T * rho
    return np.linalg.lstsq(weighted @ difference, weighted @ data.reward.numpy(), rcond=1e-14)[0]


def compute_error_ratios(tables, row_count):
    table = tables["features"] / np.linalg.norm(tables["features"], axis=1).max()
    # With a constant column, every method has the same fixed point.
    features = torch.from_numpy(np.column_stack([table, np.ones(len(table))]))
    # An orthonormal basis of the features gives that fixed point without rounding error.
    problem = FiniteProblem(**tables | {"features": scipy.linalg.orth(features.numpy())})
    expected = problem.features @ theory.td_fixed_point(problem)
    gamma = problem.discount.max().item()
    steps = FiniteStream(problem, TRAJECTORY_COUNT).take(row_count)
    sweep = linear.Sweep(tdtorch.TD, features, STEP_SIZES, TRAJECTORY_COUNT)
    sweep.update(*steps)
    rank, errors = problem.features.shape[1], []
    for seed, state in enumerate(steps.state):
        if torch.linalg.matrix_rank(features[np.unique(state)]) == rank:
            data = steps.transitions(features, seed)
            lstd_values = features @ torch.from_numpy(solve_numpy_lstd(data, gamma))
            fit_values = linear.fit(data, gamma=gamma)(features)
            values = torch.vstack([lstd_values, fit_values, sweep.weight[seed] @ features.T])
            errors.append((values - expected) ** 2 @ problem.stationary)
    if not errors:
        return features.shape[1], 0, np.nan, np.nan
    error = torch.stack(errors).mean(0).nan_to_num(torch.inf).numpy()
    return features.shape[1], len(errors), error[1] / error[0], error[2:].min() / error[0]


def main():
    rows = []
    for family, (create_problem, count) in FAMILIES.items():
        for seed in range(FIRST_SEED, FIRST_SEED + count):
            tables, row_count = create_problem(np.random.default_rng(seed))
            rows.append((family, seed, row_count, *compute_error_ratios(tables, row_count)))
    methods = ["fit", "best_constant_step"]
    columns = ["family", "problem", "transitions", "features", "trajectories", *methods]
    table = pd.DataFrame(rows, columns=columns)
    table.to_csv(sys.stdout, index=False, float_format="%.4g")
    statistics = ["count", ("geometric mean", lambda x: np.exp(np.log(x).mean())), "max"]
    summary = table.groupby("family", sort=False)[methods].agg(statistics)
    print(summary.round(3).to_string(), file=sys.stderr)


if __name__ == "__main__":
    main()
