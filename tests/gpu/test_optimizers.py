"""The multi-step targets and the optimizers on CUDA, against the CPU."""

import copy

import numpy as np
import pytest
import torch
from optimizer_loop import (
    build_critic,
    build_optimizer,
    compute_loss,
    flatten_params,
    to_tensors,
    train_on_rows,
)
from reference import ALL, create_random_rows
from reference_returns import create_rollout

from tdtorch import returns

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("float64")]
ROWS = create_random_rows(0, 11, 3, 3)


def capture_graph(function):
    """Return the outputs of a replayed CUDA graph of `function`, which fails on any host read."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        outputs = function()
    graph.replay()
    return outputs


@pytest.mark.parametrize("name", returns.__all__)
def test_captured_returns_and_gradients_match_cpu(name):
    options = {"n": 3} if name == "compute_n_step_returns" else {"lam": 0.9}

    def build_function(device):
        fields = {k: torch.tensor(x, device=device) for k, x in create_rollout(0, (37, 5)).items()}

        def compute_result():
            next_value = fields["next_value"].clone().requires_grad_()
            result = getattr(returns, name)(**fields | {"next_value": next_value}, **options)
            return result.detach(), *torch.autograd.grad(result.square().sum(), next_value)

        return compute_result

    actual, expected = capture_graph(build_function("cuda")), build_function("cpu")()
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("name", [name for name in ALL if name != "ETD"])
def test_captured_sequence_loss_matches_cpu(name):
    critic = build_critic(name)
    rollout = [np.stack(fields) for fields in zip(*ROWS, strict=True)]

    def build_function(critic, device):
        optimizer, fields = build_optimizer(name, critic), to_tensors(rollout, device=device)
        options = {"truncated": fields[2] > 1, "huber_delta": 1.0}

        def compute_gradients():
            loss = compute_loss(name, optimizer, critic, fields, "sequence_loss", **options)
            return loss.detach(), *torch.autograd.grad(loss, list(critic.parameters()))

        return compute_gradients

    actual = capture_graph(build_function(copy.deepcopy(critic).cuda(), "cuda"))
    torch.testing.assert_close(actual, build_function(critic, "cpu")(), check_device=False)


@pytest.mark.parametrize("name", [*ALL, "TDRCLambda"])
def test_training_matches_cpu(name):
    critics = [critic := build_critic(name), copy.deepcopy(critic).cuda()]
    for critic in critics:
        train_on_rows(name, build_optimizer(name, critic), critic, ROWS)
    expected, actual = (flatten_params(critic.parameters()).cpu() for critic in critics)
    torch.testing.assert_close(actual, expected)
