"""The normalized backbone, the categorical critic and the return normalizer."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from tdtorch import nn
from tdtorch.nn.factories import Architecture, NetworkBuilder

pytestmark = pytest.mark.usefixtures("float64")


def test_backbone_matches_plain_layers_with_a_residual_block():
    backbone, x = nn.NormalizedBackbone(3, [4, 6, 4], seeds=[0, 1]), torch.randn(2, 9, 3)
    layers = []
    for layer in backbone.layers:
        layer.scale.data.normal_(), layer.shift.data.normal_()
        norm = torch.nn.BatchNorm1d(layer.weight.shape[1], momentum=0.05)
        norm.weight.data, norm.bias.data = layer.scale[1], layer.shift[1]
        layers.append(
            lambda x, norm=norm, layer=layer: norm.train(layer.training)(
                x @ layer.weight[1].T
            ).relu()
        )
    for training in (True, False):
        output = backbone.train(training)(x)[1]
        embedding = layers[0](x[1])
        torch.testing.assert_close(output, embedding + layers[2](layers[1](embedding)))
    torch.testing.assert_close(nn.extract_member(backbone, 1)(x[1, 0]), output[0])


def test_projection_gives_unit_rows_and_keeps_the_function():
    backbone, x = nn.NormalizedBackbone(3, [4, 5]), torch.randn(50, 3)
    for layer in backbone.layers:
        layer.weight.data *= 1 + 9 * torch.rand_like(layer.weight[..., :1])
    before = backbone(x)
    nn.project_weights(backbone)
    assert all(torch.allclose(x.weight.norm(dim=-1), torch.ones(())) for x in backbone.layers)
    torch.testing.assert_close(backbone(x), before, atol=1e-3, rtol=1e-3)


def test_categorical_projection_matches_the_triangular_kernel():
    critic = nn.CategoricalCritic(torch.nn.Identity(), 1, atoms=11, max_value=2)
    probs, reward, discount = (
        torch.randn(200, 11).softmax(-1),
        2 * torch.randn(200),
        torch.rand(200),
    )
    reward[:3], discount[:3] = torch.tensor([0.4, 2.0, -9.0]), 0  # on an atom, an end, and beyond
    support = np.linspace(-2, 2, 11)
    shifted = np.clip(reward.numpy()[:, None] + discount.numpy()[:, None] * support, -2, 2)
    kernel = np.clip(1 - np.abs(shifted[:, :, None] - support) / 0.4, 0, None)
    expected = np.einsum("ni,nij->nj", probs.numpy(), kernel)
    np.testing.assert_allclose(critic.project(probs, reward, discount), expected, atol=1e-12)
    assert critic.project(probs[:1], torch.tensor([torch.nan]), discount[:1]).isnan().any()


def test_categorical_td_learns_the_values_of_a_chain():
    critic, states = nn.CategoricalCritic(torch.nn.Identity(), 3, atoms=21), torch.eye(3)
    optimizer = torch.optim.Adam(critic.parameters(), lr=0.2)
    for _ in range(300):
        logits = critic.compute_logits(states)
        target = critic.project(
            logits.softmax(-1).roll(-1, 0), torch.ones(3), torch.tensor([0.9, 0.9, 0])
        )
        optimizer.zero_grad()
        critic.compute_loss(logits, target).mean().backward()
        optimizer.step()
    np.testing.assert_allclose(critic(states).detach(), [2.71, 1.9, 1], atol=0.03)


@pytest.mark.parametrize("mean_reward", [0, 30])  # the deviation decides, or the maximum
def test_return_normalizer_matches_a_loop(mean_reward):
    reward = mean_reward + torch.randn(2, 20, 3)
    discount = 0.9 * (torch.rand(2, 20, 3) > 0.1 * (mean_reward == 0))
    normalizer = nn.ReturnNormalizer(2, 3)
    assert normalizer(torch.ones(2, 1)).tolist() == [[1], [1]]
    for rows in (slice(21), slice(21, 60)):
        normalizer.update(reward.flatten(1)[:, rows], discount.flatten(1)[:, rows])
    returns = reward.numpy().copy()
    for step in range(1, 20):
        returns[:, step] += discount[:, step - 1].numpy() * returns[:, step - 1]
    expected = np.maximum(returns.std((1, 2)), np.abs(returns).max((1, 2)) / 5)
    np.testing.assert_allclose(normalizer.scale[:, 0], expected)


@pytest.mark.parametrize("row_count", [1, 3, 5])
def test_actor_output_is_independent_of_the_population(row_count):
    torch.set_default_dtype(torch.float32)
    builder = NetworkBuilder(Box(-1, 1, (17,)), Architecture([64, 64], normalized=True))
    alone, population = (builder.build_actor(Box(-1, 1, (6,)), x).eval() for x in ([1], [0, 1, 2]))
    obs = torch.randn(3, row_count, 17)
    assert torch.equal(alone(obs[1:2].clone()).loc[0], population(obs).loc[1])
