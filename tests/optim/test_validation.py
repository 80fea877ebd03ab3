"""Invalid arguments raise errors that name them, and unusual valid ones do not."""

import math
from functools import partial

import numpy as np
import optimizer_loop
import pytest
import reference
import torch
from optimizer_loop import build_critic, build_optimizer
from reference import ALL, CORRECTED, EMPHASES, TRACES

import tdtorch

ROW = reference.create_random_rows(0, 1, 4, 3)[0]


def call_loss(name, **changes):
    """Call `loss` on leaf predictions, with `learned` and `source` in the optimizer's order."""
    arguments = {key: torch.ones(4, requires_grad=True) for key in ("learned", "source", "h")}
    arguments |= {"reward": torch.ones(4), "discount": torch.full((4,), 0.9)} | changes
    learned, source, h = (arguments.pop(key) for key in ("learned", "source", "h"))
    secondary = [[torch.zeros(1, requires_grad=True)]] if name in CORRECTED else []
    optimizer = getattr(tdtorch, name)([torch.zeros(1, requires_grad=True)], *secondary)
    if name in CORRECTED:
        arguments["next_secondary" if name in EMPHASES else "secondary"] = h
    pair = (source, learned) if name in EMPHASES else (learned, source)
    return optimizer.loss(*pair, arguments.pop("reward"), **arguments)


@pytest.mark.parametrize("argument", ["source", "reward", "discount", "rho", "weight"])
@pytest.mark.parametrize("name", ALL)
def test_mismatched_shapes_raise(name, argument):
    with pytest.raises(ValueError, match=r"has shape \[4, 1\], but \w+ has shape \[4\]"):
        call_loss(name, **{argument: torch.ones(4, 1)})
    with pytest.raises(ValueError, match=r"has shape \[1\]"):
        call_loss(name, **{argument: np.ones(1)})


@pytest.mark.parametrize("name", CORRECTED)
def test_gradient_rule_rejects_detached_predictions(name):
    source = "emphasis" if name in EMPHASES else "next_value"
    with pytest.raises(ValueError, match=f"^{source} is detached"):
        call_loss(name, source=torch.ones(4))
    with pytest.raises(ValueError, match="secondary is detached"):
        call_loss(name, h=torch.ones(4))
    assert call_loss(name, source=0.0, discount=0.0).requires_grad
    with torch.no_grad():
        assert call_loss(name, source=torch.ones(4)).item() == pytest.approx(0.5 * 0.81)


@pytest.mark.parametrize("discount", [0.0, torch.zeros(4)])
@pytest.mark.parametrize("invalid_value", [math.nan, math.inf])
@pytest.mark.parametrize("name", [name for name in ALL if name not in TRACES])
def test_non_finite_bootstrap_is_ignored_at_zero_discount(name, invalid_value, discount):
    learned, source = (
        torch.ones(4, requires_grad=True),
        torch.full((4,), invalid_value).requires_grad_(),
    )
    loss = call_loss(name, learned=learned, source=source, reward=2.0, discount=discount)
    loss.backward()
    assert loss == 0.5
    assert learned.grad.tolist() == [-0.25] * 4
    assert source.grad is None or not source.grad.any()


@pytest.mark.parametrize("name", ALL)
def test_ratios_and_weights_are_constants(name):
    critic = build_critic(name)
    row = [field.requires_grad_() for field in optimizer_loop.to_tensors(ROW)]
    optimizer_loop.compute_loss(name, build_optimizer(name, critic), critic, row).backward()
    assert all(field.grad is None for field in row[2:])


@pytest.mark.parametrize("invalid_value", [-0.1, math.nan, math.inf, "0.1"])
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *[(name, "lr") for name in ALL],
        ("TD", "weight_decay"),
        ("TDRC", "secondary_lr"),
        ("TDERC", "secondary_decay"),
        ("ETD", "lam"),
    ],
)
def test_invalid_setting_is_named(name, setting, invalid_value):
    with pytest.raises(ValueError, match=f"^{setting} must"):
        build_optimizer(name, build_critic(name), **{setting: invalid_value})


@pytest.mark.parametrize(
    ("invalid_call", "error", "message"),
    [
        (lambda p: tdtorch.TD([{"params": p, "lr": -1}]), ValueError, "lr must"),
        (lambda p: tdtorch.TDLambda(p, lam=1.5), ValueError, "between 0 and 1"),
        (lambda p: tdtorch.TD(p, base=torch.optim.AdamW), ValueError, "decouples"),
        (lambda p: tdtorch.TD(p, base=torch.optim.LBFGS), ValueError, "objective"),
        (lambda p: tdtorch.TD(p, base=torch.optim.SGD(p)), TypeError, "optimizer class"),
        (lambda p: tdtorch.TDRC(p, []), ValueError, "secondary_params is empty"),
        (lambda p: tdtorch.TDRC(p, 0.1), TypeError, "secondary_params must"),
        (lambda p: tdtorch.TDRC(p, p), ValueError, "more than one parameter group"),
        (lambda _: call_loss("TD", discount=1.5), ValueError, "discount must"),
        (lambda _: call_loss("TD", discount=math.nan), ValueError, "discount must"),
        (lambda _: call_loss("GEM", rho=-1.0), ValueError, "rho must"),
        (lambda _: call_loss("TD", learned=torch.ones(0)), ValueError, "empty"),
        (
            lambda _: call_loss("TDC", h=torch.ones((), requires_grad=True)),
            ValueError,
            r"shape \[\]",
        ),
    ],
)
def test_invalid_argument_is_named(invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call([torch.zeros(1, requires_grad=True)])


def test_base_weight_decay_applies_to_primary_group_only():
    optimizer = build_optimizer(
        "TDC", build_critic("TDC"), base=partial(torch.optim.SGD, weight_decay=0.5)
    )
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.5, 0.0]


def test_load_state_dict_rejects_mismatched_shapes():
    critic = build_critic("TD")
    optimizer = build_optimizer("TD", critic, base=torch.optim.Adam)
    optimizer_loop.train_on_rows("TD", optimizer, critic, [ROW])
    wide_optimizer = build_optimizer("TD", tdtorch.nn.MLPCritic(3, (6,)), base=torch.optim.Adam)
    with pytest.raises(ValueError, match=r"shape \[5, 3\].*shape \[6, 3\]"):
        wide_optimizer.load_state_dict(optimizer.state_dict())


def test_numpy_settings_load_with_weights_only():
    w = torch.zeros(1, requires_grad=True)
    optimizer = tdtorch.ETD([w], np.float64(0.1), np.float32(0.5), weight_decay=np.float64(0.1))
    optimizer.loss(w, w, np.float64(1), np.float64(0.9), rho=np.float64(2), interest=np.float64(3))
    assert optimizer_loop.save_and_load(optimizer.state_dict())["param_groups"][0]["lr"] == 0.1


def test_boolean_weights_and_discounts_keep_float64_precision():
    w, flags = torch.zeros(3, dtype=torch.float64, requires_grad=True), torch.ones(3, dtype=bool)
    tdtorch.TD([w]).loss(w, w, 1.0, flags, weight=flags).backward()
    assert w.grad.tolist() == [-1 / 3] * 3
