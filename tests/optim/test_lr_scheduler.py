import math

import optimizer_loop
import pytest
import torch
from torch.optim.lr_scheduler import ConstantLR, ExponentialLR, LinearLR, SequentialLR

import tdtorch
from tdtorch import ExponentialHorizonLR, RegularizedExponentialLR

SCHEDULER_CLASSES = [ExponentialHorizonLR, RegularizedExponentialLR]


def build_optimizer(lr=1.0, **options):
    weights = [torch.ones(1, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    return tdtorch.TDRC(weights[:1], weights[1:], lr=lr, **options)


def record_applied_steps(optimizer, scheduler, updates):
    """Return the step size and ridge that each update applied to the primary weight."""
    weight, actual = optimizer.param_groups[0]["params"][0], []
    for _ in range(updates):
        weight.data.fill_(1.0)
        weight.grad = torch.zeros_like(weight)
        optimizer.step()
        lr = float(optimizer.param_groups[0]["lr"])
        actual.append((lr, round((1 - weight.item()) / lr, 6)))
        scheduler.step()
    return actual


@pytest.mark.parametrize("horizon", [1, 2, 16, 100.0])
@pytest.mark.parametrize("scheduler_class", SCHEDULER_CLASSES)
def test_rates_match_closed_form_and_stay_constant_after_horizon(scheduler_class, horizon):
    optimizer = build_optimizer(0.5, secondary_lr=2.0)
    scheduler = scheduler_class(optimizer, horizon=horizon)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    rates, ridges = zip(*record_applied_steps(optimizer, scheduler, 110), strict=True)
    factors = [math.exp(-math.log(horizon) * min(t / horizon, 1)) for t in range(110)]
    assert rates == pytest.approx([0.5 * factor for factor in factors], rel=1e-14)
    assert set(ridges) == {
        round(horizon**-0.5, 6) if scheduler_class is RegularizedExponentialLR else 0
    }
    assert optimizer.param_groups[1]["lr"] == pytest.approx(2 / horizon)
    assert optimizer.param_groups[1]["weight_decay"] == 1.0


def test_long_horizon_keeps_precision():
    optimizer = build_optimizer()
    scheduler = ExponentialHorizonLR(optimizer, 10**12)
    scheduler.last_epoch = 10**12 // 2 - 1
    assert record_applied_steps(optimizer, scheduler, 2)[1][0] == pytest.approx(1e-6, rel=1e-14)


SCHEDULES = {
    "plain": lambda optimizer: ExponentialHorizonLR(optimizer, 16),
    "regularized": lambda optimizer: RegularizedExponentialLR(optimizer, 16),
    "after a warm-up": lambda optimizer: SequentialLR(
        optimizer,
        [LinearLR(optimizer, 0.25, total_iters=3), RegularizedExponentialLR(optimizer, 16)],
        [3],
    ),
    "before a decay": lambda optimizer: SequentialLR(
        optimizer, [RegularizedExponentialLR(optimizer, 16), ExponentialLR(optimizer, 0.5)], [3]
    ),
    "twice": lambda optimizer: SequentialLR(
        optimizer,
        [RegularizedExponentialLR(optimizer, 16), RegularizedExponentialLR(optimizer, 4)],
        [3],
    ),
}


def test_sequential_phases_have_separate_step_counts_and_ridges():
    decay = [16 ** (-t / 16) for t in range(3)]
    expected = {
        "after a warm-up": ([0.25, 0.5, 0.75, *decay], [0.125] * 3 + [0.25] * 3),
        "before a decay": ([*decay, 1, 0.5, 0.25], [0.25] * 3 + [0.125] * 3),
        "twice": ([*decay, 1, 4**-0.25, 0.5], [0.25] * 3 + [0.5] * 3),
    }
    for name, (rates, ridges) in expected.items():
        optimizer = build_optimizer(weight_decay=0.125)
        actual_rates, actual_ridges = zip(
            *record_applied_steps(optimizer, SCHEDULES[name](optimizer), 6), strict=True
        )
        assert actual_rates == pytest.approx(rates)
        assert list(actual_ridges) == ridges


ORDERS = [
    ("build", "optimizer", "scheduler"),
    ("build", "scheduler", "optimizer"),
    ("optimizer", "build", "scheduler"),
    ("build", "scheduler"),
]


@pytest.mark.parametrize("lr", [1.0, torch.tensor(1.0, dtype=torch.float64)])
@pytest.mark.parametrize("saved_at", [0, 2, 3, 5, 20])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", SCHEDULES)
def test_resume_is_independent_of_load_order(name, order, saved_at, lr):
    optimizer = build_optimizer(lr)
    scheduler = SCHEDULES[name](optimizer)
    record_applied_steps(optimizer, scheduler, saved_at)
    saved = optimizer_loop.save_and_load(
        {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    )
    parts = {"optimizer": build_optimizer(lr)}
    for action in order:
        if action == "build":
            parts["scheduler"] = SCHEDULES[name](parts["optimizer"])
        else:
            parts[action].load_state_dict(saved[action])
    assert record_applied_steps(*parts.values(), 5) == record_applied_steps(optimizer, scheduler, 5)


@pytest.mark.parametrize("last_epoch", [2, 3])  # the last update made, or the saved `last_epoch`
@pytest.mark.parametrize("scheduler_class", SCHEDULER_CLASSES)
def test_resuming_by_last_epoch(scheduler_class, last_epoch):
    optimizer, resumed = build_optimizer(), build_optimizer()
    scheduler = scheduler_class(optimizer, 16)
    record_applied_steps(optimizer, scheduler, 3)
    resumed.load_state_dict(optimizer.state_dict())
    assert record_applied_steps(
        resumed, scheduler_class(resumed, 16, last_epoch), 4
    ) == record_applied_steps(optimizer, scheduler, 4)


def test_theorem_step_matches_lemma_constant():
    horizon, ridge = 10**6, 1e-3
    optimizer = build_optimizer()
    RegularizedExponentialLR(optimizer, horizon, theorem_step=True)
    step = optimizer.param_groups[0]["lr"]
    # Solve the theorem's formula for C, which the proof of Lemma 4.7 puts at 3,393 for λ = 0.
    c = (ridge / step - 10 * (3 + ridge) ** 2 - 8 - 2 * ridge**2) / math.log(horizon) ** 2
    assert c == pytest.approx(3393, rel=2e-3)
    with pytest.warns(UserWarning, match="float64"):
        RegularizedExponentialLR(
            tdtorch.TD([torch.ones(1, requires_grad=True)]), horizon, theorem_step=True
        )


def test_plain_torch_optimizer_is_scheduled():
    optimizer = torch.optim.SGD([torch.ones(1, dtype=torch.float64, requires_grad=True)], lr=1.0)
    phases = [ConstantLR(optimizer, 1.0), RegularizedExponentialLR(optimizer, 4)]
    assert record_applied_steps(optimizer, SequentialLR(optimizer, phases, [1]), 2) == [
        (1, 0),
        (1, 0.5),
    ]


@pytest.mark.parametrize("horizon", [0, -3, 0.5, 2.5, math.nan, math.inf, None, True])
@pytest.mark.parametrize("scheduler_class", SCHEDULER_CLASSES)
def test_invalid_horizon_raises(scheduler_class, horizon):
    with pytest.raises(ValueError, match="horizon must be an integer of at least 1"):
        scheduler_class(build_optimizer(), horizon)


def test_mismatched_state_raises():
    optimizer = build_optimizer()
    scheduler = ExponentialHorizonLR(optimizer, 10)
    with pytest.raises(ValueError, match="horizon 10, but this one has 20"):
        ExponentialHorizonLR(build_optimizer(), 20).load_state_dict(scheduler.state_dict())
    optimizer.add_param_group({"params": [torch.ones(1, requires_grad=True)]})
    with pytest.raises(ValueError, match=r"covers 2 param group\(s\), but the optimizer has 3"):
        record_applied_steps(optimizer, scheduler, 1)
    with pytest.raises(ValueError, match="ridge"):
        RegularizedExponentialLR(torch.optim.AdamW(optimizer.param_groups[0]["params"]), 10)
