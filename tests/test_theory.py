"""The papers' results, checked on random problems against simulation and plain NumPy."""

import math

import numpy as np
import optimizer_loop
import pytest
import torch
from toy_tasks import two_states

import tdtorch
from tdtorch import theory
from tdtorch.envs import (
    FiniteProblem,
    FiniteStream,
    baird,
    boyan,
    mean_path,
    random_mdp,
)
from tdtorch.linear import Sweep

pytestmark = pytest.mark.usefixtures("float64")
SEEDS = range(5)


def create_off_policy_problem(seed):
    """Create a small problem with a distant target, on which TD's matrix is often indefinite."""
    rng = np.random.default_rng(seed)
    return FiniteProblem(
        transition=0.95 * rng.dirichlet([0.1] * 4, (4, 2)) + 0.05 / 4,
        reward=rng.random((4, 2, 4)),
        discount=0.95,
        behaviour=[[0.9, 0.1]] * 4,
        target=[[0, 1]] * 4,
        features=rng.random((4, 2)),
    )


def compute_mean_update(name, problem, primary, secondary=0.0, weight=1.0, **options):
    """Compute the exact expected update of the optimizer, secondary weights first."""
    (state, next_state, reward, discount, rho), probability = mean_path(problem)
    critic = tdtorch.nn.LinearCritic(problem.features.shape[1])
    critic.head.weight.data[0], critic.secondary_head.weight.data[0] = primary, secondary
    params = [*critic.secondary_parameters(), *critic.primary_parameters()]
    before, phi = optimizer_loop.flatten_params(params), problem.features
    weight = probability * torch.as_tensor(weight).expand(len(phi))[state]
    reward = 1.0 if name in ("GEM", "TDEC", "TDERC") else reward
    row = phi[state], phi[next_state], reward, discount, rho, weight, 1.0
    optimizer_loop.train_on_rows(
        name, optimizer_loop.build_optimizer(name, critic, 1.0, **options), critic, [row]
    )
    return optimizer_loop.flatten_params(params) - before


@pytest.mark.parametrize("seed", SEEDS)
def test_mean_update_is_zero_at_fixed_points(seed):
    problem = random_mdp(seed, distance=1.0, ending=0.1)
    updates = [
        compute_mean_update("TD", problem, theory.td_fixed_point(problem)),
        compute_mean_update("TD", problem, theory.td_fixed_point(problem, 0.1), weight_decay=0.1),
        compute_mean_update(
            "TD", problem, theory.emphatic_fixed_point(problem), weight=problem.emphasis
        ),
    ]
    assert torch.cat(updates).abs().max() < 1e-12


def test_omega_and_noise_variance_match_samples():
    problem = random_mdp(0, distance=0.5)
    state, next_state, reward, discount, rho = (
        x[0] for x in FiniteStream(problem, sampling="iid").take(300_000)
    )
    phi = problem.features.numpy()
    values = phi @ theory.td_fixed_point(problem).numpy()
    updates = (rho * (reward + discount * values[next_state] - values[state]))[:, None] * phi[state]
    assert theory.noise_variance(problem) == pytest.approx((updates**2).sum(1).mean(), rel=0.02)
    sampled = np.linalg.eigvalsh(phi[state].T @ phi[state] / len(state))[0]
    assert theory.omega(problem) == pytest.approx(sampled, rel=0.02)
    assert abs(np.corrcoef(next_state[:-1], state[1:])[0, 1]) < 0.01


@pytest.mark.parametrize("stay", [0, 0.5, 0.97])
def test_mixing_time_is_the_first_step_within_tolerance(stay):
    problem = random_mdp(1, stay=stay)
    chain, d = problem.behaviour_chain.numpy(), theory.stationary_distribution(problem).numpy()
    distances = (np.abs(np.linalg.matrix_power(chain, t) - d).sum(1).max() / 2 for t in range(999))
    assert theory.mixing_time(problem, 0.1) == next(t for t, x in enumerate(distances) if x <= 0.1)


def test_violated_assumptions_raise():
    with pytest.raises(ValueError, match="periodic"):
        theory.mixing_time(random_mdp(states=4, branching=1))
    with pytest.raises(ValueError, match="discount below 1"):
        theory.iid_step(boyan())


@pytest.mark.parametrize("seed", SEEDS)
def test_theorem_3_4_bounds_the_last_iterate(seed):
    problem, horizon = random_mdp(seed, features=3, gamma=0.5), 100_000
    assert theory.iid_step(problem) == 0.0625
    sweep = Sweep(tdtorch.TD, problem.features, theory.iid_step(problem), 8, horizon=horizon)
    sweep.update(*FiniteStream(problem, 8, "iid").take(horizon))
    solution = theory.td_fixed_point(problem)
    error = (sweep.weight - solution).square().sum(-1).mean()
    assert error < theory.iid_bound(problem, horizon) < solution.square().sum()


def test_markovian_step_sizes_violate_the_horizon_condition():
    problem = random_mdp(0)
    expected = 0.1 * theory.omega(problem) / (2 * (3393 * math.log(1e6) ** 2 + 90))
    assert theory.markov_step(problem, 10**6) == pytest.approx(expected, rel=1e-3)
    assert all(theory.regularized_step(10**k) * 10**k < 1 for k in range(1, 11))


@pytest.mark.parametrize("ridge", [1e-3, 0.1, 10])
@pytest.mark.parametrize("seed", SEEDS)
def test_lemma_e_3_bounds_the_ridges_bias(seed, ridge):
    problem = random_mdp(seed)
    unregularized = theory.td_fixed_point(problem)
    bias = (unregularized - theory.td_fixed_point(problem, ridge)).norm()
    assert 0 < bias <= ridge * unregularized.norm() / (ridge + 0.1 * theory.omega(problem))


@pytest.mark.parametrize("seed", SEEDS)
def test_tderc_system_matches_optimizer_mean_update(seed):
    problem, y = create_off_policy_problem(seed), torch.randn(4)
    matrix, vector = theory.tderc_system(problem, xi=0.3, step_ratio=2.0)
    update = compute_mean_update(
        "TDERC", problem, y[2:], y[:2], secondary_decay=0.3, secondary_lr=2.0
    )
    torch.testing.assert_close(update, matrix @ y + vector)


def test_theorem_1_tderc_is_stable_below_the_corrected_limit():
    finite_limit_count = 0
    for problem in map(create_off_policy_problem, range(150)):
        limit, matrix = theory.xi_limit(problem), theory.compute_emphasis_system(problem)[0].numpy()
        roots = np.linalg.eigvals(np.linalg.solve((matrix + matrix.T) / 2, matrix @ matrix.T)).real
        assert limit == pytest.approx(min(-roots[roots < 0], default=math.inf))
        if theory.xi_limit_applies(problem):
            finite_limit_count += limit < math.inf
            assert all(theory.tderc_is_stable(problem, f * min(limit, 10)) for f in (0, 0.5, 0.99))
    assert finite_limit_count > 20


@pytest.mark.parametrize("seed", SEEDS)
def test_theorem_1_tderc_converges_to_the_solution_of_g(seed):
    problem = random_mdp(seed, features=3, gamma=0.5, distance=0.5)
    assert theory.tderc_is_stable(problem)
    sweep = Sweep(tdtorch.TDERC, problem.features, 0.2, horizon=500_000)
    sweep.update(*FiniteStream(problem, [seed]).take(500_000)._replace(reward=1.0))
    solution = -torch.linalg.solve(*theory.tderc_system(problem))
    actual = torch.cat([sweep.secondary_weight, sweep.weight]).flatten()
    assert (actual - solution).norm() < 0.02 * solution.norm()


def test_xi_limit_is_insufficient_with_equal_step_sizes():
    problem = two_states()
    assert theory.xi_limit(problem) == pytest.approx(8.8, abs=0.05)
    assert not theory.xi_limit_applies(problem)
    assert theory.tderc_eigenvalues(problem)[0].abs() == pytest.approx(abs(2.9 + 7.8j), abs=0.1)
    assert [theory.tderc_is_stable(problem, 1, ratio) for ratio in (1, 10)] == [False, True]
    assert [theory.tderc_is_stable(baird(solid=0.9), xi) for xi in (0.1, 1)] == [False, True]


@pytest.mark.parametrize("seed", SEEDS)
def test_theorem_2_the_three_learners_share_a_fixed_point(seed):
    problem = create_off_policy_problem(seed)
    shared = theory.emphasis_fixed_point(problem)
    for name in ("GEM", "TDEC", "TDERC"):
        assert compute_mean_update(name, problem, shared).abs().max() < 1e-10
    for xi in (0, 0.5, 3):  # and it is the only one
        torch.testing.assert_close(
            -torch.linalg.solve(*theory.tderc_system(problem, xi))[2:], shared
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_lemma_2_a_close_emphasis_keeps_the_matrix_positive_definite(seed):
    problem = create_off_policy_problem(seed)
    d, emphasis = problem.stationary, theory.true_emphasis(problem)
    bellman = torch.eye(4) - problem.discounted_chain
    key = (d * emphasis).diag() @ bellman
    threshold = torch.linalg.eigvalsh(key + key.T)[0] / 2 / torch.linalg.matrix_norm(bellman, 2)
    assert threshold > 0
    for signs in torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 4):
        matrix, _ = theory.td_system(problem, emphasis + 0.99 * threshold * signs / d)
        assert torch.linalg.eigvalsh(matrix + matrix.T)[0] > 0


@pytest.mark.parametrize("seed", SEEDS)
def test_proposition_1_the_value_error_is_linear_in_the_emphasis_error(seed):
    problem = create_off_policy_problem(seed)
    phi, weights = problem.features, problem.stationary * problem.emphasis
    root = weights.sqrt()
    best = phi @ torch.linalg.lstsq(root[:, None] * phi, root * problem.values).solution
    emphatic_values = phi @ theory.emphatic_fixed_point(problem)
    # The projected Bellman operator contracts by √γ in the emphasis's norm.
    projection_error = (root * (best - problem.values)).norm()
    assert (root * (emphatic_values - problem.values)).norm() <= projection_error / (1 - 0.95**0.5)
    direction = torch.randn(4)
    slopes = [
        (
            phi @ theory.emphatic_fixed_point(problem, problem.emphasis + size * direction)
            - emphatic_values
        )
        .norm()
        .item()
        / size
        for size in (1e-1, 1e-3, 1e-5)
    ]
    assert max(slopes) < 1.2 * min(slopes)
