import math

import numpy as np
import pytest
import torch
from torch.distributions import AffineTransform, Normal, TanhTransform, TransformedDistribution

from tdtorch import nn


@pytest.mark.parametrize("critic", [nn.LinearCritic(3), nn.MLPCritic(3), nn.MLPCritic(3, ())])
def test_critics_start_at_zero_and_partition_their_parameters(critic):
    value, secondary = critic(torch.randn(5, 3), with_secondary=True)
    assert value.tolist() == secondary.tolist() == [0.0] * 5
    primary, secondary_params = set(critic.primary_parameters()), set(critic.secondary_parameters())
    assert primary | secondary_params == set(critic.parameters())
    secondary.sum().backward()
    assert (
        {p for p in critic.parameters() if p.grad is not None}
        == secondary_params
        == secondary_params - primary
    )


def test_missing_secondary_head_raises():
    with pytest.raises(ValueError, match="secondary=False"):
        nn.MLPCritic(3, secondary=False).secondary_parameters()


def test_member_weights_depend_on_its_seed_only():
    def create_population(seeds):
        return nn.TanhGaussianPolicy(3, [-1, 0], [1, 4], seeds=seeds)

    population, obs = create_population([4, 7, 9]), torch.randn(3, 5, 3)
    single = nn.extract_member(population, 1)
    torch.testing.assert_close(
        single.state_dict(), nn.extract_member(create_population([7]), 0).state_dict()
    )
    torch.testing.assert_close(single(obs[1]).loc, population(obs).loc[1])
    assert not torch.equal(population(obs[[0, 0, 0]]).loc[0], population(obs[[0, 0, 0]]).loc[1])


def test_log_prob_matches_torch_and_integrates_to_one(float64):
    loc, scale = torch.tensor([0.4]), torch.tensor([0.7])
    policy = nn.SquashedNormal(loc, scale, action_bias=1.0, action_scale=3.0)
    transforms = [TanhTransform(), AffineTransform(1.0, 3.0)]
    grid = torch.linspace(-2, 4, 20_001)[1:-1, None]
    expected = TransformedDistribution(Normal(loc, scale), transforms).log_prob(grid)[:, 0]
    torch.testing.assert_close(policy.log_prob(grid), expected)
    assert torch.trapezoid(policy.log_prob(grid).exp(), grid[:, 0]) == pytest.approx(1, abs=1e-6)
    assert policy.log_prob(torch.tensor([4.1])) == -math.inf


def test_samples_stay_in_bounds_and_ratios_have_mean_one():
    low, high = torch.tensor([-0.4, 0.0]), torch.tensor([0.4, 3.0])
    policy = nn.TanhGaussianPolicy(3, low, high)(torch.randn(3))
    samples = policy.rsample((10_000,))
    assert samples.requires_grad
    assert policy.support.check(samples).all()
    uniform = low + (high - low) * torch.rand(100_000, 2)
    rho = policy.log_prob(uniform).exp() * (high - low).prod()
    assert rho.mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("low", "high"), [([-math.inf], [1]), ([1], [1]), ([0, 0], [1])])
def test_invalid_bounds_raise(low, high):
    with pytest.raises(ValueError, match=r"bounds must be finite|one length"):
        nn.TanhGaussianPolicy(3, low, high)


def test_standardize_matches_moments_of_all_batches():
    rows = torch.randn(2, 90, 3) * torch.tensor([1e-4, 1e4, 0.0]) + torch.tensor([0.0, 5e4, 0.3])
    layer = nn.Standardize(3, members=2)
    for part in rows.split([1, 59, 30], dim=1):
        layer.update(part)
    varying = rows.double().numpy()[..., :2]
    expected = (varying - varying.mean(1, keepdims=True)) / varying.std(1, keepdims=True)
    np.testing.assert_allclose(layer(rows)[..., :2], expected, atol=1e-4)
    assert layer(rows)[..., 2].abs().max() < 1e-6
    torch.testing.assert_close(layer.extract_member(1)(rows[1]), layer(rows)[1])


def test_sampled_action_value_is_unbiased():
    critic = nn.LinearCritic(2)
    critic.head.weight.data[0, 1] = 1.0  # q is the action itself
    obs = torch.zeros(20_000, 1)
    values = nn.expected_action_value(critic, obs, Normal(obs + 3, 1.0))
    assert values.mean().item() == pytest.approx(3, abs=0.03)


def test_log_prob_of_a_saturated_policy_is_finite_at_the_bound():
    policy = nn.SquashedNormal(torch.tensor([[30.0], [8.32]]), torch.full((2, 1), 0.05))
    far, at_limit = policy.log_prob(torch.ones(2, 1)).tolist()
    assert far == pytest.approx(at_limit, abs=0.1)
    assert 10 < far < 20
