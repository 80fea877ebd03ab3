"""Every base optimizer gets the caller's step size, and applies weight decay as a ridge."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from optimizer_loop import save_and_load
from torch import optim

import tdtorch

pytestmark = pytest.mark.usefixtures("float64")


class DecoupledSGD(optim.SGD):
    """A third-party optimizer that decouples its decay and has no flag that says so."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for param in group["params"]:
                param.mul_(1 - group["lr"] * group["weight_decay"])
                param.sub_(group["lr"] * param.grad.sign())


def create_matrices():
    return [torch.randn(3, 2).requires_grad_() for _ in range(2)]


@pytest.mark.parametrize(
    "base",
    [
        *[optim.SGD, optim.ASGD, optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Adam],
        *[optim.Adamax, optim.NAdam, optim.RAdam, optim.Adafactor, optim.Rprop, DecoupledSGD],
        partial(optim.AdamW, weight_decay=0),
        partial(optim.Muon, weight_decay=0),
        partial(optim.NAdam, decoupled_weight_decay=True),
    ],
)
def test_decay_is_added_to_gradient_under_every_base(base):
    params = create_matrices()
    expected = copy.deepcopy(params)
    reference_optimizer = base(expected, lr=0.1)
    state = None
    for _ in range(4):
        optimizer = tdtorch.TDRC(
            params[:1], params[1:], 0.1, secondary_decay=3.0, weight_decay=0.5, base=base
        )
        if state:
            optimizer.load_state_dict(state)
        gradients = torch.randn(2, 3, 2)
        for index, decay in enumerate([0.5, 3.0]):
            params[index].grad = gradients[index].clone()
            expected[index].grad = gradients[index] + decay * expected[index].detach()
        optimizer.step()
        reference_optimizer.step()
        state = save_and_load(optimizer.state_dict())
        assert torch.equal(params[1].grad, gradients[1])
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("base", "expected_lr"),
    [
        (partial(optim.Adam, lr=0.05), 0.05),
        (lambda params, lr=0.05: optim.Adam(params, lr), 0.05),
        (lambda params, **_: optim.Adam(params, 0.05), 0.05),
        (lambda params, lr: optim.Adam(params, lr), 1e-3),
        (partial(optim.RMSprop, momentum=0.5), 1e-3),
    ],
)
def test_lr_bound_to_base_applies_to_all_groups(base, expected_lr):
    params = create_matrices()
    optimizer = tdtorch.TDRC(params[:1], params[1:], base=base)
    optimizer.add_param_group({"params": create_matrices()})
    assert [group["lr"] for group in optimizer.param_groups] == [expected_lr] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": 0.1, "base": partial(optim.Adam, lr=0.05)}, "lr=0.1 conflicts with lr=0.05"),
        ({"lr": 0.1, "base": lambda params, **_: optim.SGD(params, 0.05)}, "conflicts"),
        ({"weight_decay": 0.1, "base": partial(optim.SGD, weight_decay=0.2)}, "conflicts"),
        ({"base": optim.Muon}, "decouples"),
        ({"base": optim.AdamW, "weight_decay": 0.1}, "decouples"),
        ({"base": partial(optim.Adafactor, weight_decay=0.1)}, "decouples"),
        ({"base": partial(optim.SGD, maximize=True)}, "maximize"),
        ({"base": optim.Adafactor, "population": True}, "mixes members"),
        ({"base": tdtorch.ObGD}, "needs eligibility traces"),
    ],
)
def test_base_that_would_change_the_algorithm_raises(options, message):
    with pytest.raises(ValueError, match=message):
        tdtorch.TD(create_matrices(), **options)


def test_adamw_with_zero_decay_is_adam():
    results = []
    for base in (optim.Adam, optim.AdamW):
        w = torch.ones(2, requires_grad=True)
        optimizer = tdtorch.TD([w], 0.1, weight_decay=0, base=base)
        optimizer.loss(w, 0.0, [3.0, 1.0], 0.0).backward()
        optimizer.step()
        results.append(w.tolist())
    assert results[0] == results[1] == pytest.approx([1.1, 1.0])


@pytest.mark.parametrize("base", [optim.Adafactor, optim.Rprop, optim.Muon])
def test_regularized_scheduler_rejects_optimizer_without_ridge(base):
    with pytest.raises(ValueError, match="ridge"):
        tdtorch.RegularizedExponentialLR(base(create_matrices()), 10)


def train_embedding(name, stream_count, sparse, base):
    tables = [
        torch.nn.Embedding(3, 1, sparse=sparse, _weight=torch.tensor([[0.5], [1.0], [-1.0]]))
        for _ in range(2)
    ]
    has_secondary = name.startswith("TDRC")
    groups = [table.parameters() for table in tables[: 1 + has_secondary]]
    optimizer = getattr(tdtorch, name)(*groups, lr=0.1, base=base)
    states = torch.tensor([[0, 2], [1, 0], [2, 2], [0, 1]])[:, :stream_count]
    for step, reward in enumerate([1.0, -2.0, 0.5]):
        options = {"secondary": tables[1](states[step])} if has_secondary else {}
        values = tables[0](states[step]), tables[0](states[step + 1])
        optimizer.zero_grad()
        optimizer.loss(*values, reward, 0.9, **options).backward()
        optimizer.step()
    return torch.cat([table.weight.detach() for table in tables])


@pytest.mark.parametrize("base", [optim.SGD, optim.Adam, optim.Adagrad])
@pytest.mark.parametrize("stream_count", [1, 2])
@pytest.mark.parametrize("name", ["TD", "TDRC", "TDLambda", "ETD", "TDRCLambda"])
def test_sparse_gradients_match_dense_ones(name, stream_count, base):
    dense, sparse = (train_embedding(name, stream_count, x, base) for x in (False, True))
    np.testing.assert_allclose(sparse, dense, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["TD", "TDRC", "TDLambda"])
def test_sparse_adam_moves_visited_rows_by_lr(name):
    actual = train_embedding(name, 2, True, optim.SparseAdam)[:3, 0]
    distance = (actual - torch.tensor([0.5, 1.0, -1.0])).abs()
    assert ((distance > 0.01) & (distance < 0.301)).all()
