"""Each optimizer against its equations."""

import copy

import numpy as np
import optimizer_loop
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import ALL, CORRECTED, EMPHASES, TRACES

import tdtorch
from tdtorch.nn import LinearCritic, extract_member

pytestmark = pytest.mark.usefixtures("float64")
EXACT = {"rtol": 0, "atol": 1e-12}


def assert_matches_reference(name, rows, lr=0.05, ridge=0.0, lam=0.7, **secondary):
    critic = LinearCritic(rows[0].phi.shape[1])
    torch.nn.init.normal_(critic.head.weight)
    expected = reference.Learner(
        name, critic.head.weight[0].tolist(), lr, *secondary.values(), ridge=ridge, lam=lam
    )
    options = {"lam": lam} if name in TRACES else secondary if name in CORRECTED else {}
    optimizer = optimizer_loop.build_optimizer(name, critic, lr, weight_decay=ridge, **options)
    for row in rows:
        optimizer_loop.train_on_rows(name, optimizer, critic, [row])
        expected.step(row)
        np.testing.assert_allclose(
            optimizer_loop.flatten_params(critic.primary_parameters()), expected.w, **EXACT
        )
        np.testing.assert_allclose(
            optimizer_loop.flatten_params(critic.secondary_parameters()), expected.u, **EXACT
        )


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("name", ALL)
def test_defaults_match_the_equations(name, streams):
    assert issubclass(getattr(tdtorch, name), torch.optim.Optimizer)
    assert_matches_reference(name, reference.create_random_rows(0, 60, streams, 5))


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(ALL),
    seed=st.integers(0, 1000),
    streams=st.sampled_from([1, 2, 3, 70]),
    d=st.integers(1, 4),
    lam=st.sampled_from([0, 0.3, 1]),
    rates=st.tuples(*[st.floats(0, 0.1)] * 4),
)
def test_any_settings_match_the_equations(name, seed, streams, d, lam, rates):
    lr, ridge, secondary_lr, decay = rates
    rows = reference.create_random_rows(seed, 6, streams, d)
    assert_matches_reference(
        name, rows, lr, ridge, lam, secondary_lr=secondary_lr, secondary_decay=10 * decay
    )


@pytest.mark.parametrize("xi", [0.3, 1.0])
def test_tderc_is_the_appendix_matrix_form(xi):
    d, zeta = 4, 0.05
    critic = LinearCritic(d)
    optimizer = optimizer_loop.build_optimizer("TDERC", critic, zeta, secondary_decay=xi)
    y = np.zeros(2 * d)
    for row in reference.create_random_rows(1, 100, 1, d):
        phi, after, interest, gamma, rho = (field[0] for field in row[:5])
        drift = np.outer(after, gamma * rho * phi - after)
        matrix = np.block(
            [
                [-(np.outer(after, after) + xi * np.eye(d)), drift],
                [-gamma * rho * np.outer(phi, after), drift],
            ]
        )
        y = y + zeta * (matrix @ y + np.tile(interest * after, 2))
        optimizer_loop.train_on_rows("TDERC", optimizer, critic, [row._replace(weight=np.ones(1))])
    weights = optimizer_loop.flatten_params(
        [*critic.secondary_parameters(), *critic.primary_parameters()]
    )
    np.testing.assert_allclose(weights, y, **EXACT)


def evaluate_tanh_network(theta, x):
    """Return v, its analytic gradient and the hidden features of a 3-4-1 tanh network."""
    inner, outer = theta[:12].reshape(4, 3), theta[12:]
    hidden = np.tanh(inner @ x)
    gradient = np.concatenate([np.outer(outer * (1 - hidden**2), x).ravel(), hidden])
    return outer @ hidden, gradient, hidden


@pytest.mark.parametrize("name", ["TDRC", "TDERC", "TDLambda"])
def test_neural_critic_matches_the_equations(name):
    body = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), torch.nn.Tanh())
    critic = tdtorch.nn.Critic(body, 4, bias=False)
    torch.nn.init.normal_(critic.head.weight)
    optimizer = optimizer_loop.build_optimizer(name, critic, 0.1)
    theta, u = optimizer_loop.flatten_params(critic.primary_parameters()).numpy(), np.zeros(4)
    traces, incoming = np.zeros((2, 16)), np.zeros(2)
    rows = reference.create_random_rows(2, 20, 2, 3)
    for row in rows:
        d_theta, d_u = np.zeros(16), -2 * u
        for b, (x, y, r, gamma, rho, weight, i) in enumerate(zip(*row, strict=True)):
            (v, dv, f), (v2, dv2, f2) = (
                evaluate_tanh_network(theta, x),
                evaluate_tanh_network(theta, y),
            )
            delta = (
                r + gamma * (rho * v if name == "TDERC" else v2) - (v2 if name == "TDERC" else v)
            )
            if name == "TDRC":
                d_theta += weight * rho * (delta * dv - gamma * (f @ u) * dv2)
                d_u += weight * (rho * delta - f @ u) * f
            elif name == "TDERC":
                d_theta += weight * (delta * dv2 - gamma * rho * (f2 @ u) * dv)
                d_u += weight * (delta - f2 @ u) * f2
            else:
                traces[b] = rho * (incoming[b] * 0.7 * traces[b] + weight * i * dv)
                d_theta += delta * traces[b]
        theta, u, incoming = theta + 0.05 * d_theta, u + 0.05 * d_u, row.discount
    optimizer_loop.train_on_rows(name, optimizer, critic, rows)
    np.testing.assert_allclose(
        optimizer_loop.flatten_params(critic.primary_parameters()), theta, **EXACT
    )
    np.testing.assert_allclose(
        optimizer_loop.flatten_params(critic.secondary_parameters()), u, **EXACT
    )


@pytest.mark.parametrize("name", ALL)
def test_loss_is_half_the_mean_weighted_squared_error(name):
    critic = optimizer_loop.build_critic(name)
    phi, next_phi, reward, discount, rho, weight, _ = row = optimizer_loop.to_tensors(
        reference.create_random_rows(3, 1, 6, 3)[0]
    )
    if name in EMPHASES:
        error = reward + discount * rho * critic(phi) - critic(next_phi)
    else:
        error = reward + discount * critic(next_phi) - critic(phi)
    loss = optimizer_loop.compute_loss(
        name, optimizer_loop.build_optimizer(name, critic), critic, row
    )
    torch.testing.assert_close(loss, 0.5 * (weight * error**2).mean(), **EXACT)


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, shape) for name in ALL for shape in [(), (1,), (6, 1), (1, 6)]]
    + [(name, (2, 3)) for name in ALL if name not in TRACES],
)
def test_update_is_independent_of_batch_shape(name, shape):
    critic = optimizer_loop.build_critic(name)
    critic_copy = copy.deepcopy(critic)
    rows = reference.create_random_rows(4, 4, int(np.prod(shape)), 3)
    shaped = [[field.reshape(shape + field.shape[1:]) for field in row] for row in rows]
    optimizer_loop.train_on_rows(name, optimizer_loop.build_optimizer(name, critic), critic, rows)
    optimizer_loop.train_on_rows(
        name, optimizer_loop.build_optimizer(name, critic_copy), critic_copy, shaped
    )
    torch.testing.assert_close(critic_copy.state_dict(), critic.state_dict(), **EXACT)


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("name", ALL)
def test_population_member_matches_single_critic(name, streams):
    population = optimizer_loop.build_critic(name, seeds=[0, 1, 2])
    singles = [extract_member(population, index) for index in range(3)]
    member_rows = [reference.create_random_rows(seed, 5, streams, 3) for seed in range(3)]
    stacked = [map(np.stack, zip(*step, strict=True)) for step in zip(*member_rows, strict=True)]
    optimizer_loop.train_on_rows(
        name, optimizer_loop.build_optimizer(name, population, population=True), population, stacked
    )
    for index, (single, rows) in enumerate(zip(singles, member_rows, strict=True)):
        optimizer_loop.train_on_rows(
            name, optimizer_loop.build_optimizer(name, single), single, rows
        )
        trained = extract_member(population, index)
        torch.testing.assert_close(trained.state_dict(), single.state_dict(), **EXACT)


@pytest.mark.parametrize(
    ("name", "options", "last_weight", "value_error", "bellman_error"),
    [
        ("TD", {"lr": 0.01}, 335.0012, None, None),
        ("TDC", {"lr": 0.005, "secondary_lr": 0.05}, None, 1.93546, 0.007379),
    ],
)
def test_expected_updates_on_the_textbook_counterexample(
    name, options, last_weight, value_error, bellman_error
):
    problem = tdtorch.envs.baird(solid=1, dashed_reward=0)
    critic = LinearCritic(8)
    critic.head.weight.data[0] = torch.tensor([1, 1, 1, 1, 1, 1, 10, 1])
    phi = problem.features
    row = phi, phi[[6] * 7], 0.0, 0.99, 1.0, 1.0, 1.0
    optimizer_loop.train_on_rows(
        name, optimizer_loop.build_optimizer(name, critic, **options), critic, [row] * 1000
    )
    if last_weight:
        assert critic.head.weight[0, 7].item() == pytest.approx(last_weight, abs=1e-4)
        return
    values = critic(phi).detach()
    errors = problem.compute_expected_td_error(values)
    assert tdtorch.metrics.RMSValueError()(values, 0.0) == pytest.approx(value_error, abs=1e-5)
    projected = tdtorch.metrics.RMSProjectedBellmanError()(errors, phi)
    assert projected == pytest.approx(bellman_error, abs=1e-6)
