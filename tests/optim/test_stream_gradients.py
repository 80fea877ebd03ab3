"""Per-stream gradients equal one backward pass per stream, and usual layers cost linear work."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tdtorch
from tdtorch.optim import stream_gradients

pytestmark = pytest.mark.usefixtures("float64")
STREAM_COUNT = 4  # also a layer's width, so that a transposed axis has a plausible size


class Composite(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.vector = nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.function(x, self.vector, *self.layers)


def build_mlp(*middle_layers):
    return nn.Sequential(nn.Linear(4, 4), *middle_layers, nn.Linear(4, 1))


def build_composite(function):
    return lambda: Composite(function, nn.Linear(4, 4))


def to_indices(x):
    return (x.abs() * 7).long() % 4


ROW_WISE_NETWORKS = {
    "critic": lambda: tdtorch.nn.MLPCritic(4, (4, 5)),
    "activations": lambda: build_mlp(nn.SiLU(), nn.GELU(), nn.ELU(), nn.LeakyReLU(), nn.Tanh()),
    "layer norm": lambda: build_mlp(nn.LayerNorm(4), nn.Dropout(0.2)),
    "convolution": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)),
        nn.Conv2d(1, 2, 2, padding=1),
        nn.Conv2d(2, 4, 2, groups=2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(4, 1, bias=False),
    ),
    "reused layer": build_composite(lambda x, v, f: (x + f(f(x).relu())) @ v),
    "dueling": build_composite(
        lambda x, v, f: (f(x) - f(x).mean(-1, True)).gather(1, to_indices(x[:, :1]))
    ),
    "scale and offset": build_composite(lambda x, v, f: (v * f(x) * v + v).softmax(-1)[:, 0]),
    "tokens": build_composite(lambda x, v, f: f(torch.stack([f(x), x], 1)).sum((1, 2))),
    "table": build_composite(lambda x, v, f: v[to_indices(x[:, 0]) - 1]),
    "embedding": lambda: Composite(
        lambda x, v, f: f(to_indices(x)).flatten(1).square().sum(1), nn.Embedding(4, 2, sparse=True)
    ),
}
OTHER_NETWORKS = {
    "batch norm": lambda: build_mlp(nn.BatchNorm1d(4), nn.Tanh()),
    "softmax over rows": lambda: build_mlp(nn.Softmax(0)),
    "negative row axis": lambda: build_mlp(nn.Softmax(-2)),
    "layer norm over rows": lambda: build_mlp(nn.LayerNorm((4, 4))),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 1)),
    "transposed rows": build_composite(lambda x, v, f: f(x).T @ v),
    "mixed rows": build_composite(lambda x, v, f: (x @ f(x))[:, 0]),
    "broadcast rows": build_composite(lambda x, v, f: (f(x) * f(x)[:, 0]).sum(1)),
    "permuted rows": build_composite(lambda x, v, f: f(x)[to_indices(x[:, 0])][:, 0]),
    "joint pass": build_composite(lambda x, v, f: f(torch.cat([-x, x]))[4:, 0]),
    "parameter per row": build_composite(lambda x, v, f: v + f(x)[:, 0]),
    "matrix per row": build_composite(lambda x, v, f: f.weight @ v),
    "padded sparse embedding": lambda: Composite(
        lambda x, v, f: f(to_indices(x)).sum((1, 2)), nn.Embedding(4, 2, 1, sparse=True)
    ),
}


@pytest.mark.parametrize("name", ROW_WISE_NETWORKS | OTHER_NETWORKS)
def test_gradients_match_one_backward_pass_per_stream(name, monkeypatch):
    if name in ROW_WISE_NETWORKS:
        monkeypatch.delattr(stream_gradients, "_differentiate_batch")
    network = (ROW_WISE_NETWORKS | OTHER_NETWORKS)[name]()
    params = [nn.init.normal_(p) for p in network.parameters()]
    output = network(torch.randn(STREAM_COUNT, 4))
    gain = torch.rand_like(output)
    with torch.no_grad():
        actual = stream_gradients.compute_stream_gradients(output, gain, params, 4, False)
    for stream, term in enumerate(gain * output):
        expected = torch.autograd.grad(term, params, retain_graph=True, materialize_grads=True)
        for gradients, expected_gradient in zip(actual, expected, strict=True):
            torch.testing.assert_close(
                gradients[stream], expected_gradient.to_dense(), rtol=1e-11, atol=1e-11
            )


@pytest.mark.parametrize("seeds", [None, [0, 1]])
def test_trace_update_flops_are_linear_in_stream_count(seeds):
    def count_flops(stream_count):
        critic = tdtorch.nn.MLPCritic(4, (8, 8), seeds=seeds)
        groups = critic.primary_parameters(), critic.secondary_parameters()
        optimizer = tdtorch.TDRCLambda(*groups, population=bool(seeds))
        obs = torch.randn(*([2] if seeds else []), stream_count, 4)
        value, secondary = critic(obs, with_secondary=True)
        with FlopCounterMode(display=False) as counter:
            optimizer.loss(value, value, 1.0, 0.9, secondary=secondary).backward()
        return counter.get_total_flops()

    assert count_flops(64) == 16 * count_flops(4) > 0
