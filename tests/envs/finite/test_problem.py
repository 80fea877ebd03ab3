import numpy as np
import pytest
import torch

from tdtorch.envs import FiniteProblem, FiniteStream, baird
from tdtorch.linear import FollowOn


def create_random_problem(seed, **changes):
    rng = np.random.default_rng(seed)
    parts = {
        "transition": rng.dirichlet(np.ones(4), (4, 2)),
        "reward": rng.normal(size=(4, 2, 4)),
        "discount": rng.choice([0, 0.6], (4, 2, 4)),
        "behaviour": rng.dirichlet([9, 9], 4),
        "target": rng.dirichlet([9, 9], 4),
        "features": rng.normal(size=(4, 2)),
        "interest": rng.random(4),
    }
    return FiniteProblem(**parts | changes)


@pytest.mark.parametrize("seed", range(3))
def test_exact_answers_agree_with_monte_carlo(seed):
    problem = create_random_problem(seed)
    steps = FiniteStream(problem, [seed]).take(300_000)
    state = steps.state[0]
    visits = np.bincount(state)
    np.testing.assert_allclose(visits / len(state), problem.stationary, atol=0.005)
    trace = FollowOn().update(steps.discount, steps.rho, problem.interest[steps.state])
    np.testing.assert_allclose(np.bincount(state, trace[0]) / visits, problem.emphasis, rtol=0.02)
    returns = np.zeros(len(state) + 1)
    for _ in range(30):  # per-decision importance sampling, 30 steps deep
        returns[:-1] = steps.rho[0] * (steps.reward[0] + steps.discount[0] * returns[1:])
    np.testing.assert_allclose(np.bincount(state, returns[:-1]) / visits, problem.values, atol=0.03)
    assert problem.compute_expected_td_error(problem.values).abs().max() < 1e-12


def test_trajectory_is_independent_of_other_seeds_and_call_sizes():
    together = FiniteStream(baird(), [3, 5]).take(50)
    single = FiniteStream(baird(), [5])
    for joined, *parts in zip(together, single.take(20), single.take(30), strict=True):
        np.testing.assert_array_equal(joined[1:], np.concatenate(parts, axis=1))
    assert not np.array_equal(*together.state)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": [[0.5, 0.5]] * 3 + [[0.5, 0.6]]}, r"target\[3\] does not sum to 1"),
        ({"behaviour": [[1, 0]] * 4}, r"target\[0, 1\] takes an action"),
        ({"discount": 1.5}, "discount.* is outside"),
        ({"features": np.ones((3, 2))}, r"features has shape \[3, 2\]"),
        ({"reward": np.nan}, "reward.* is not finite"),
        ({"discount": 1.0}, "undefined"),
        ({"transition": torch.eye(4)[:, None].expand(4, 2, 4)}, "more than one stationary"),
    ],
)
def test_invalid_problem_raises(changes, message):
    with pytest.raises(ValueError, match=message):
        _ = create_random_problem(0, **changes).emphasis
