import copy

import pytest
import torch

from tdtorch import nn
from tdtorch.nn.layers import enable_fused_kernels


@pytest.mark.parametrize("layer_norm", [True, False])
@pytest.mark.parametrize("hidden", [[], [5], [64, 19]])
def test_kernels_match_torch_values_and_gradients(hidden, layer_norm, float64):
    plain = nn.MLPCritic(3, hidden, layer_norm=layer_norm, seeds=[0, 1])
    for param in plain.parameters():
        torch.nn.init.normal_(param)
    obs, directions = torch.randn(2, 7, 3, requires_grad=True), torch.randn(2, 2, 7)

    def compute_outputs(critic):
        outputs = critic(obs, with_secondary=True)
        gradients = torch.autograd.grad(outputs, [obs, *critic.parameters()], list(directions))
        with torch.no_grad():
            return outputs, gradients, critic(obs)

    fused = enable_fused_kernels(copy.deepcopy(plain))
    torch.testing.assert_close(
        compute_outputs(fused), compute_outputs(plain), rtol=1e-10, atol=1e-10
    )
    torch.testing.assert_close(nn.extract_member(fused, 1)(obs[1]), plain(obs)[1])


def test_fused_policy_matches_and_propagates_nan():
    plain = nn.TanhGaussianPolicy(3, [-1, 0], [1, 4], seeds=[0, 1])
    obs = torch.randn(2, 5, 3)
    obs[0, 0, 0] = torch.nan
    torch.testing.assert_close(
        enable_fused_kernels(copy.deepcopy(plain))(obs).loc, plain(obs).loc, equal_nan=True
    )


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_kernel_matches_torch(training, float64):
    plain = nn.NormalizedBackbone(3, [5, 7, 5], seeds=[0, 1]).train(training)
    for parameter in plain.parameters():
        torch.nn.init.normal_(parameter)
    x, direction = torch.randn(2, 19, 3, requires_grad=True), torch.randn(2, 19, 5)

    def compute_outputs(backbone):
        output = backbone(x)
        return (
            output,
            torch.autograd.grad(output, [x, *backbone.parameters()], direction),
            backbone.state_dict(),
        )

    fused = enable_fused_kernels(copy.deepcopy(plain))
    torch.testing.assert_close(compute_outputs(fused), compute_outputs(plain), rtol=1e-9, atol=1e-9)
