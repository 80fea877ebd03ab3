"""The optimizers with the rest of torch: bases, schedulers, saving, clipping, AMP, compile, DDP."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import optimizer_loop
import pytest
import reference
import torch
from optimizer_loop import build_critic, build_optimizer, flatten_params, train_on_rows
from reference import ALL
from torch.optim import SGD, Adagrad, Adam, RMSprop, lr_scheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

import tdtorch

BASES = [SGD, partial(SGD, momentum=0.9), Adam, RMSprop, Adagrad]
ROWS = reference.create_random_rows(0, 10, 3, 3)
REPRESENTATIVES = ["TD", "TDRC", "ETD", "TDERC"]


def accumulate_gradient(
    name, critic, rows=ROWS[:3], backward=torch.Tensor.backward, wrap=lambda f: f
):
    """Return the gradient accumulated over a few steps at fixed weights."""
    critic.zero_grad()
    loss = wrap(partial(optimizer_loop.compute_loss, name, build_optimizer(name, critic), critic))
    for row in rows:
        backward(loss(optimizer_loop.to_tensors(row)))
    return flatten_params(p.grad for p in critic.parameters())


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_step_matches_base_optimizer(name, base):
    critic = build_critic(name)
    critic_copy = copy.deepcopy(critic)
    train_on_rows(name, build_optimizer(name, critic, base=base), critic, ROWS)
    source = build_optimizer(name, critic_copy)
    groups = [{k: g[k] for k in ("params", "weight_decay")} for g in source.param_groups]
    plain = base(groups, lr=0.05)
    for row in ROWS:
        plain.zero_grad()
        optimizer_loop.compute_loss(
            name, source, critic_copy, optimizer_loop.to_tensors(row)
        ).backward()
        plain.step()
    assert torch.equal(
        flatten_params(critic.parameters()), flatten_params(critic_copy.parameters())
    )


@pytest.mark.parametrize("base", BASES)
@pytest.mark.parametrize("name", [*ALL, "TDRCLambda"])
def test_saving_and_loading_resumes_bitwise(name, base):
    def build_run():
        critic = build_critic(name)
        optimizer = build_optimizer(name, critic, base=base)
        return critic, optimizer, tdtorch.ExponentialHorizonLR(optimizer, 20)

    uninterrupted, resumed = build_run(), build_run()
    train_on_rows(name, uninterrupted[1], uninterrupted[0], ROWS[:5], uninterrupted[2])
    for part, source in zip(resumed, uninterrupted, strict=True):
        part.load_state_dict(optimizer_loop.save_and_load(source.state_dict()))
    for critic, optimizer, scheduler in (uninterrupted, resumed):
        train_on_rows(name, optimizer, critic, ROWS[5:], scheduler)
    assert torch.equal(
        flatten_params(uninterrupted[0].parameters()), flatten_params(resumed[0].parameters())
    )


@pytest.mark.parametrize("copy_method", ["deepcopy", "live state"])
@pytest.mark.parametrize("name", REPRESENTATIVES)
def test_copy_shares_no_state_with_source(name, copy_method):
    critic = build_critic(name)
    optimizer = build_optimizer(name, critic, base=Adam)
    train_on_rows(name, optimizer, critic, ROWS[:5])
    critic_copy, copied_optimizer = copy.deepcopy((critic, optimizer))
    if copy_method == "live state":
        copied_optimizer = build_optimizer(name, critic_copy, base=Adam)
        copied_optimizer.load_state_dict(optimizer.state_dict())
    train_on_rows(name, optimizer, critic, ROWS[5:])
    train_on_rows(name, copied_optimizer, critic_copy, ROWS[5:])
    assert torch.equal(
        flatten_params(critic.parameters()), flatten_params(critic_copy.parameters())
    )


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.StepLR, step_size=2),
        partial(lr_scheduler.CosineAnnealingLR, T_max=10),
        partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=11),
    ],
)
@pytest.mark.filterwarnings("error")
def test_torch_schedulers_control_base_optimizer(schedule):
    critic = build_critic("TD")
    critic_copy = copy.deepcopy(critic)
    optimizer = build_optimizer("TD", critic, base=Adam)
    train_on_rows("TD", optimizer, critic, ROWS, schedule(optimizer))
    plain = Adam(critic_copy.parameters(), lr=0.05)
    plain.loss = build_optimizer("TD", critic_copy).loss
    train_on_rows("TD", plain, critic_copy, ROWS, schedule(plain))
    assert torch.equal(
        flatten_params(critic.parameters()), flatten_params(critic_copy.parameters())
    )


@pytest.mark.parametrize("name", ALL)
def test_clipping_bounds_the_step(name):
    critic = build_critic(name)
    before = flatten_params(critic.primary_parameters())
    optimizer = build_optimizer(name, critic, lr=1.0)
    optimizer_loop.compute_loss(
        name, optimizer, critic, optimizer_loop.to_tensors(ROWS[0])
    ).backward()
    torch.nn.utils.clip_grad_norm_(critic.primary_parameters(), 0.01)
    optimizer.step()
    assert (flatten_params(critic.primary_parameters()) - before).norm() == pytest.approx(
        0.01, rel=1e-3
    )


@pytest.mark.parametrize("name", ALL)
def test_closure_gives_same_step_and_returns_loss(name):
    critic = build_critic(name)
    critic_copy = copy.deepcopy(critic)
    train_on_rows(name, build_optimizer(name, critic), critic, ROWS)
    optimizer, losses = build_optimizer(name, critic_copy), []

    def closure(row):
        optimizer.zero_grad()
        losses.append(
            optimizer_loop.compute_loss(
                name, optimizer, critic_copy, optimizer_loop.to_tensors(row)
            )
        )
        losses[-1].backward()
        return losses[-1]

    for row in ROWS:
        assert optimizer.step(partial(closure, row)) is losses[-1]
    assert torch.equal(
        flatten_params(critic.parameters()), flatten_params(critic_copy.parameters())
    )


@pytest.mark.parametrize("name", ALL)
def test_step_without_gradients_is_no_op(name):
    critic = build_critic(name)
    optimizer = build_optimizer(name, critic, weight_decay=0.1, base=Adam)
    train_on_rows(name, optimizer, critic, ROWS[:2])
    before = flatten_params(critic.parameters())
    optimizer.zero_grad()
    optimizer.step()
    assert torch.equal(flatten_params(critic.parameters()), before)


@pytest.mark.parametrize("name", [*ALL, "TDRCLambda"])
def test_autocast_and_loss_scaling_keep_the_gradient(name):
    critic = build_critic(name, layer_norm=False)
    exact = accumulate_gradient(name, critic)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaled = accumulate_gradient(
        name,
        critic,
        backward=lambda loss: scaler.scale(loss).backward(),
        wrap=torch.autocast("cpu", torch.bfloat16),
    )
    assert 0 < (scaled / 1024 - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("name", ["TD", "GTD2", "EmphasisTD", "TDERC"])
def test_one_step_losses_compile_with_fullgraph(name):
    torch.compiler.reset()
    critic = build_critic(name)
    optimizer, row = build_optimizer(name, critic), optimizer_loop.to_tensors(ROWS[0])
    results = []
    for wrap in (lambda f: f, torch.compile(fullgraph=True, backend="aot_eager")):
        critic.zero_grad()
        loss = wrap(lambda row: optimizer_loop.compute_loss(name, optimizer, critic, row))(row)
        loss.backward()
        results.append([loss.detach(), flatten_params(p.grad for p in critic.parameters())])
    torch.testing.assert_close(*results)


def test_compiled_loss_accepts_changing_scalars():
    w = torch.ones(2, requires_grad=True)
    loss = torch.compile(tdtorch.TD([w]).loss, fullgraph=True, backend="aot_eager")
    for discount in (0.9, 0.5, 0.0):
        assert loss(w[0], w[1], 2.0, discount, rho=0.5).item() == pytest.approx(
            0.5 * (1 + discount) ** 2
        )


def test_step_compiles():
    w = torch.zeros(1, requires_grad=True)
    optimizer = tdtorch.TD([w], lr=0.5)
    optimizer.loss(w, 0.0, 1.0, 0.0).backward()
    torch.compile(optimizer.step, backend="aot_eager")()
    assert w.item() == 0.5


def test_step_hooks_run_once():
    calls, optimizer = [], build_optimizer("TD", build_critic("TD"))
    with register_optimizer_step_pre_hook(lambda o, *_: calls.append(o)):
        optimizer.step()
    assert calls == [optimizer]


def test_tensor_lr_is_cloned_per_group():
    lr = torch.tensor(0.5)
    optimizer = build_optimizer("TDRC", build_critic("TDRC"), lr=lr)
    optimizer.param_groups[0]["lr"].fill_(0.1)
    assert (lr, optimizer.param_groups[1]["lr"]) == (0.5, 0.5)


def test_groups_can_be_given_and_added():
    a, b, c, h = (torch.ones(1, requires_grad=True) for _ in range(4))
    optimizer = tdtorch.TDRC([{"params": [a]}, {"params": [b], "lr": 0.25}], [h], lr=0.5)
    optimizer.add_param_group({"params": [c], "lr": 1.0})
    (a + b + c + 0 * h).backward()
    optimizer.step()
    assert flatten_params([a, b, c, h]).tolist() == [0.5, 0.75, 0.0, 0.5]


@pytest.mark.parametrize("name", ALL)
def test_update_makes_no_host_read(name):
    critic = build_critic(name).to("meta")
    optimizer = build_optimizer(name, critic)
    train_on_rows(name, optimizer, critic, ROWS[:2])
    assert all(p.grad.is_meta for p in critic.parameters())


def test_two_ddp_ranks_match_one_process_with_both_batches(tmp_path, float64):
    script = Path(__file__).parents[1] / "helpers" / "ddp_rank.py"
    ranks = [subprocess.Popen([sys.executable, script, tmp_path, str(rank)]) for rank in (0, 1)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    results = [torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)]
    assert [result["metric"].tolist() for result in results] == [[5.0, 2.0]] * 2
    for name in [*ALL, "TDRCLambda"]:
        torch.manual_seed(0)
        critic = build_critic(name)
        train_on_rows(
            name, build_optimizer(name, critic), critic, reference.create_random_rows(0, 5, 4, 3)
        )
        assert torch.equal(results[0][name], results[1][name])
        torch.testing.assert_close(
            results[0][name], flatten_params(critic.parameters()), rtol=0, atol=1e-12
        )
