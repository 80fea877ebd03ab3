import tracemalloc
from unittest.mock import patch

import numpy as np
import pytest
import torch
from toy_tasks import two_states

from tdtorch import Transitions, theory
from tdtorch.envs import FiniteStream, baird, boyan, random_mdp, random_walk
from tdtorch.linear import fit, fit_emphasis, lstd, lstd_emphasis, solvers
from tdtorch.linear.td_system import TDSystem

pytestmark = pytest.mark.filterwarnings("error")
VALUE_SOLVERS = [fit, lstd]


def sample_data(problem, steps=50_000, seed=0, features=None):
    table = problem.features if features is None else features
    return FiniteStream(problem, [seed]).take(steps).transitions(table)


def compute_rms_error(problem, values, expected):
    return ((values - expected) ** 2 @ problem.stationary).sqrt().item()


@pytest.mark.parametrize("backward", [False, True])
def test_lstd_solves_the_sample_equations(backward):
    data = sample_data(random_mdp(1, distance=0.5, ending=0.1), 5000)
    x, y, r, rho = (f.numpy() for f in (data.obs, data.next_obs, data.reward, data.rho))
    gamma = 0.9 * ~data.terminated.numpy()
    if backward:
        incoming = np.append(0, (gamma * rho)[:-1])[:, None]
        matrix, vector = x.T @ (x - incoming * np.roll(x, 1, 0)), x.T @ r
        critic = lstd_emphasis(data, gamma=0.9, interest=r)
    else:
        matrix, vector = (x.T * rho) @ (x - gamma[:, None] * y), (x.T * rho) @ r
        critic = lstd(data, gamma=0.9)
    np.testing.assert_allclose(critic(data.obs), x @ np.linalg.solve(matrix, vector), rtol=1e-9)


@pytest.mark.parametrize(
    ("problem", "gamma"),
    [
        (random_mdp(7, gamma=0.99), 0.99),
        (random_mdp(8, ending=0.1, distance=1.0), 0.9),
        (random_walk("inverted"), 1.0),
        (boyan(), 1.0),
    ],
)
def test_fit_approaches_td_fixed_point(problem, gamma):
    expected = problem.features @ theory.td_fixed_point(problem)
    actual = fit(sample_data(problem), gamma=gamma)(problem.features)
    assert compute_rms_error(problem, actual, expected) < 0.1 * compute_rms_error(
        problem, 0, expected
    )


def create_transitions(obs, reward, terminated=None, rho=None):
    flags = np.zeros(len(reward), bool)
    terminated = flags if terminated is None else terminated
    return Transitions(
        obs=obs[:-1],
        next_obs=obs[1:],
        reward=reward,
        rho=rho,
        terminated=terminated,
        truncated=flags,
    )


def solve_numpy_lstd(data, gamma):
    """Return LSTD's values at `data.obs`, solved in an orthonormal basis of the features."""
    x, y = (np.column_stack([z.double(), np.ones(len(z))]) for z in (data.obs, data.next_obs))
    _, singular_values, axes = np.linalg.svd(x, full_matrices=False)
    basis = (axes.T / singular_values.clip(1e-30))[:, singular_values > 1e-10 * singular_values[0]]
    x, y = x @ basis, y @ basis * gamma * ~data.terminated.numpy()[:, None]
    weighted = x.T * (1 if data.rho is None else data.rho.numpy())
    return x @ np.linalg.solve(weighted @ (x - y), weighted @ data.reward.numpy())


def create_wide_data(kind, rng, d=150, row_count=3000):
    state = rng.choice([-3, -1, 1, 2], row_count + 1).cumsum() % (2 * d)
    reward, rho = rng.normal(1, size=row_count), rng.uniform(0.9, 1.1, row_count)
    if kind == "corridor":
        state = (rng.random(row_count + 1) < 0.9).cumsum() % d
        return create_transitions(np.eye(d)[state], reward, np.diff(state) < 0), 1.0
    noise = rng.normal(size=(2 * d, d))
    features = {
        "independent": rng.normal(size=(row_count + 1, d)),
        "tiles": (rng.random((2 * d, d)) < 0.03)[state] * 1.0,
        "collinear": (noise[:, :1] + 1e-4 * noise)[state],
        "one_near_duplicate": rng.normal(size=(row_count + 1, d)),
        "repeated": np.tile(noise[:, : d // 3], 3)[state],
    }[kind]
    if kind == "one_near_duplicate":  # the reward depends on a direction with almost no variance
        features[:, 1] = features[:, 0] + 1e-4 * np.append(reward, 0)
    return create_transitions(features, reward, rho=rho), 0.99


@pytest.mark.parametrize("solver", ["adaptive", "gmres"])
@pytest.mark.parametrize(
    "kind", ["independent", "corridor", "tiles", "collinear", "one_near_duplicate", "repeated"]
)
def test_fit_matches_numpy_lstd_on_wide_problems(kind, solver, monkeypatch):
    if solver == "gmres":
        monkeypatch.setattr(solvers, "MAX_DIRECT_SIZE", 0)
    data, gamma = create_wide_data(kind, np.random.default_rng(0))
    expected = solve_numpy_lstd(data, gamma)
    actual = fit(data, gamma=gamma)(data.obs).numpy()
    assert np.abs(actual - expected).max() < 1e-3 * expected.std()


@pytest.mark.parametrize(
    ("dtype", "noise", "offset", "tolerance"),
    [
        (np.float64, 1e-5, 0, 1e-4),
        (np.float64, 1e-7, 0, 1e-3),
        (np.float32, 1e-4, 0, 0.03),
        (np.float32, 0, 300, 1e-3),
    ],
)
def test_fit_resolves_collinearity_down_to_the_data_precision(dtype, noise, offset, tolerance):
    rng = np.random.default_rng(0)
    common, specific = rng.normal(size=(60, 3)), rng.normal(size=(60, 30))
    state, reward, rho = rng.integers(60, size=3001), rng.normal(size=60), rng.random(3000)
    features = common @ rng.normal(size=(3, 30)) + noise * specific + offset
    features = np.hstack([features, features[:, :2]]).astype(dtype)
    data = create_transitions(features[state], reward[state[1:]], rng.random(3000) < 0.1, rho)
    actual = fit(data, gamma=0.9)(data.obs).numpy()
    if not noise:  # the features' rounding errors are not signal
        data.obs, data.next_obs = torch.tensor(common[state[:-1]]), torch.tensor(common[state[1:]])
    expected = solve_numpy_lstd(data, 0.9)
    assert np.abs(actual - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.parametrize("seed", range(20))
def test_fit_matches_numpy_lstd_on_random_shapes(seed):
    rng = np.random.default_rng(seed)
    d, density, gamma = rng.integers(1, 60), rng.choice([0.05, 0.5, 1]), rng.choice([0, 0.9, 0.999])
    row_count = d + rng.choice([60, 2100])
    features = rng.normal(size=(row_count + 1, d)) * (rng.random((row_count + 1, d)) < density)
    features[-1] = features[0]
    reward, rho = rng.random((2, row_count))
    data = create_transitions(features, reward, rng.random(row_count) < 0.1, rho)
    actual = fit(data, gamma=gamma)(data.obs)
    np.testing.assert_allclose(actual, solve_numpy_lstd(data, gamma), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("correlation", "matrix_count"), [(0, 0), (0.99, 1)])
def test_fit_builds_the_matrix_only_if_gmres_converges_slowly(correlation, matrix_count):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(8001, 500)) @ correlation ** np.abs(
        np.subtract.outer(range(500), range(500))
    )
    data = create_transitions(features, rng.random(8000))
    with (
        patch.object(
            TDSystem, "compute_matrix", autospec=True, side_effect=TDSystem.compute_matrix
        ) as compute_matrix,
        patch.object(
            TDSystem, "multiply", autospec=True, side_effect=TDSystem.multiply
        ) as multiply,
    ):
        actual = fit(data, gamma=0.9)(data.obs)
    assert (compute_matrix.call_count, 0 < multiply.call_count < 35) == (matrix_count, True)
    torch.testing.assert_close(actual, lstd(data, gamma=0.9)(data.obs), rtol=1e-6, atol=0)


def test_fit_of_more_features_than_rows_needs_no_matrix():
    rng = np.random.default_rng(0)
    data = create_transitions(rng.standard_normal((41, 30_000), np.float32), rng.random(40))
    fit(data[:2], gamma=0.9)  # compiles the kernels
    tracemalloc.start()
    critic = fit(data, gamma=0.9)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 3 * (data.obs.nbytes + data.next_obs.nbytes)
    td_error = data.reward + 0.9 * critic(data.next_obs) - critic(data.obs)
    assert td_error.abs().max() < 1e-4
    with pytest.raises(ValueError, match="features must be at most 20,000"):
        lstd(data, gamma=0.9)


@pytest.mark.parametrize(
    "problem", [baird(solid=0.05), baird(solid=1), baird("aliased", solid=0.9), two_states()]
)
def test_fit_is_accurate_under_large_ratios(problem):
    data = sample_data(problem, 200_000)
    values = fit(data, gamma=0.99)(problem.features)
    assert compute_rms_error(problem, values, problem.values) < 0.5


@pytest.mark.parametrize(
    ("problem", "gamma", "tolerance"),
    [
        (baird(solid=0.1), 0.99, 0.02),
        (baird(solid=0.8), 0.99, 0.2),
        (random_walk(), 1.0, 0.03),
    ],
)
def test_fit_emphasis_approaches_true_emphasis(problem, gamma, tolerance):
    emphasis = fit_emphasis(sample_data(problem, 500_000), gamma=gamma)(problem.features)
    assert compute_rms_error(problem, emphasis, problem.emphasis) < tolerance * compute_rms_error(
        problem, 0, problem.emphasis
    )


@pytest.mark.parametrize("seed", range(4))
def test_fit_emphasis_is_accurate_where_tderc_is_unstable(seed):
    problem = two_states()
    emphasis = fit_emphasis(sample_data(problem, 500_000, seed), gamma=0.99)(problem.features)
    assert compute_rms_error(problem, emphasis, problem.emphasis) < 0.2 * compute_rms_error(
        problem, 0, problem.emphasis
    )


def test_fit_finds_fixed_point_where_td_diverges():
    # Two states that the target keeps to, seen rarely, at twice the common states' features.
    table = torch.tensor([[1.0], [2], [-1], [-2]], dtype=torch.float64)
    state = np.tile([0] * 9 + [1] + [2] * 9 + [3], 5000)
    flags = np.zeros(len(state), bool)
    data = Transitions(
        obs=table[state],
        next_obs=table[state | 1],
        reward=table[state, 0],
        terminated=flags,
        truncated=flags,
    )
    np.testing.assert_allclose(fit(data, gamma=0.99)(data.obs), solve_numpy_lstd(data, 0.99))


@pytest.mark.parametrize("solve", [*VALUE_SOLVERS, fit_emphasis])
def test_result_is_invariant_to_scale_offset_and_redundant_columns(solve):
    problem = random_mdp(3, distance=0.3)
    features = problem.features
    rescaled = features * torch.tensor([1, 1e-30, 1e30, 1, 1], dtype=torch.float64)
    rescaled[:, 3] += 1e6
    rounding = torch.linspace(0.1, 1, 20, dtype=torch.float64)[:, None]
    rescaled = torch.cat(
        [rescaled, -2 * features[:, 4:], 0 * features[:, :1], rounding * 0.3 / rounding], 1
    )
    expected = solve(sample_data(problem), gamma=0.9)(features)
    data = sample_data(problem, features=rescaled)
    data.reward = 1e-20 * data.reward
    unit = 1 if solve is fit_emphasis else 1e-20
    torch.testing.assert_close(solve(data, gamma=0.9)(rescaled) / unit, expected, rtol=2e-3, atol=0)


@pytest.mark.parametrize("seed", range(6))
def test_rare_states_with_dependent_features_get_bounded_values(seed):
    rng = np.random.default_rng(seed)
    probability = np.arange(1, 13) ** -4.0
    state = rng.choice(12, 20_001, p=probability / probability.sum())
    data = create_transitions((rng.random((12, 30)) < 0.3)[state] * 1.0, rng.random(20_000))
    # Every state's value is 5, and one visit's reward is off by at most 0.5.
    assert (fit(data, gamma=0.9)(data.obs) - 5).abs().max() < 1


def test_rare_feature_spike_barely_changes_values():
    problem = random_mdp(4)
    data = sample_data(problem, 40_000)
    spike = torch.full((40_001, 1), 1e-25, dtype=torch.float64) * torch.rand(40_001, 1)
    spike[[777, 20_002]] = 1.0
    expected = fit(data, gamma=0.9)(data.obs)
    data.obs, data.next_obs = (
        torch.cat(x, 1) for x in ([data.obs, spike[:-1]], [data.next_obs, spike[1:]])
    )
    assert (fit(data, gamma=0.9)(data.obs) - expected).abs().mean() < 0.01


@pytest.mark.parametrize("solve", VALUE_SOLVERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_single_row_is_solved_in_its_dtype(solve, dtype):
    obs = torch.ones(1, 2, dtype=dtype)
    data = Transitions(obs=obs, next_obs=obs, reward=[1], terminated=[0], truncated=[1])
    value = solve(data, gamma=0.5)(obs)
    assert (value.tolist(), value.dtype) == ([2.0], dtype)
    assert torch.equal(data.obs, torch.ones(1, 2, dtype=dtype))


@pytest.mark.parametrize("solve", VALUE_SOLVERS)
def test_unsolvable_data_raise(solve):
    data = sample_data(baird(), 100)
    with pytest.raises(ValueError, match="never ends"):
        solve(data, gamma=1.0)
    with pytest.raises(ValueError, match="gamma must"):
        solve(data, gamma=1.5)
    with pytest.raises(ValueError, match=r"got shape \[0, 8\]"):
        solve(data[:0], gamma=0.9)
    with pytest.raises(FloatingPointError, match="overflow"):
        solve(create_transitions(np.array([[0], [1e200], [0]]), np.ones(2)), gamma=0.9)
    data.rho = 0 * data.rho
    with pytest.raises(ValueError, match="every ratio is 0"):
        solve(data, gamma=0.9)


def test_gamma_is_not_rounded_to_the_data_dtype():
    data = create_transitions(np.ones((2, 1), np.float32), np.ones(1, np.float32))
    assert fit(data, gamma=1 - 1e-7)(data.obs).item() == pytest.approx(1e7)
