"""Streams, resets, ObGD and the saved state of the trace optimizers."""

import copy
from functools import partial

import numpy as np
import optimizer_loop
import pytest
import reference
import torch
from optimizer_loop import build_critic, build_optimizer, flatten_params, train_on_rows
from reference import TRACES
from torch.distributed import checkpoint
from torch.distributed.checkpoint import state_dict

import tdtorch

ROWS = reference.create_random_rows(0, 8, 3, 3)


@pytest.mark.parametrize("name", TRACES)
def test_reset_cuts_only_the_masked_streams(name, float64):
    critic = tdtorch.nn.LinearCritic(3)
    optimizer, expected = (
        build_optimizer(name, critic),
        reference.Learner(name, [0] * 3, 0.05, lam=0.7),
    )
    for t, row in enumerate(ROWS):
        shared = row._replace(discount=0.9) if t % 2 else row
        phi, next_phi, *rest = (x if np.isscalar(x) else torch.tensor(x) for x in shared)
        optimizer.zero_grad()
        optimizer_loop.compute_loss(name, optimizer, critic, [phi, next_phi, *rest]).backward()
        optimizer.step()
        optimizer.reset([stream == t % 3 for stream in range(3)])
        expected.step(row._replace(discount=np.broadcast_to(shared.discount, 3)))
        del expected.memory[t % 3]
    np.testing.assert_allclose(
        flatten_params(critic.primary_parameters()), expected.w, rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("name", TRACES)
def test_validation_and_reused_buffers_do_not_modify_traces(name):
    critic = build_critic(name)
    critic_copy = copy.deepcopy(critic)
    train_on_rows(name, build_optimizer(name, critic), critic, ROWS)
    optimizer = build_optimizer(name, critic_copy)
    for row in ROWS:
        with torch.inference_mode():
            optimizer_loop.compute_loss(
                name, optimizer, critic_copy, optimizer_loop.to_tensors(field[:2] for field in row)
            )
        buffers = optimizer_loop.to_tensors(row)
        train_on_rows(name, optimizer, critic_copy, [buffers])
        for buffer in buffers:
            buffer.zero_()
    assert torch.equal(
        flatten_params(critic.parameters()), flatten_params(critic_copy.parameters())
    )


def test_summed_losses_match_separate_backward_passes():
    gradients = []
    for is_summed in (False, True):
        torch.manual_seed(0)
        critic = build_critic("ETD")
        optimizer = build_optimizer("ETD", critic)
        losses = (
            optimizer_loop.compute_loss("ETD", optimizer, critic, optimizer_loop.to_tensors(row))
            for row in ROWS
        )
        for loss in [sum(losses)] if is_summed else losses:
            loss.backward()
        gradients.append(flatten_params(p.grad for p in critic.parameters()))
    torch.testing.assert_close(*gradients)


def test_embedding_critic_matches_tabular_update():
    table = torch.nn.Embedding(3, 1, _weight=torch.zeros(3, 1))
    optimizer = tdtorch.TDLambda(table.parameters(), lr=1.0, lam=0.5)
    for states, reward in (([0, 1], 0.0), ([2, 2], 1.0)):
        optimizer.zero_grad()
        optimizer.loss(table(torch.tensor(states)), 0.0, reward, 1.0).backward()
        optimizer.step()
    assert table.weight.flatten().tolist() == [0.25, 0.25, 1.0]


def test_changing_stream_count_requires_reset():
    critic = build_critic("ETD")
    optimizer = build_optimizer("ETD", critic)
    train_on_rows("ETD", optimizer, critic, ROWS[:1])
    two_stream_rows = reference.create_random_rows(0, 1, 2, 3)
    with pytest.raises(ValueError, match=r"shape \[2\].*shape \[3\]; call reset"):
        train_on_rows("ETD", optimizer, critic, two_stream_rows)
    with pytest.raises(ValueError, match=r"mask has shape \[2\]"):
        optimizer.reset([True, False])
    with pytest.raises(TypeError, match="boolean"):
        optimizer.reset([0, 1, 2])
    optimizer.reset()
    train_on_rows("ETD", optimizer, critic, two_stream_rows)
    assert optimizer.follow_on.tolist() == pytest.approx(two_stream_rows[0].interest)


@pytest.mark.parametrize("name", [*TRACES, "TDRCLambda"])
def test_time_major_rollout_given_to_loss_raises(name):
    critic = build_critic(name)
    rollout = [np.stack(fields) for fields in zip(*ROWS, strict=True)]
    with pytest.raises(ValueError, match=r"shape \[8, 3\].*call sequence_loss"):
        train_on_rows(name, build_optimizer(name, critic), critic, [rollout])


@pytest.mark.parametrize("lam", [0.0, 0.8])
@pytest.mark.parametrize("stream_count", [1, 3])
@pytest.mark.parametrize("name", ["TDLambda", "TDRCLambda"])
def test_obgd_matches_equation(name, stream_count, lam, float64):
    critic = tdtorch.nn.LinearCritic(3)
    base = partial(tdtorch.ObGD, kappa=1.5)
    optimizer = build_optimizer(name, critic, None, lam=lam, weight_decay=0.1, base=base)
    w, u = np.zeros((2, 3))
    traces, (h_traces, incoming_discount) = np.zeros((stream_count, 3)), np.zeros((2, stream_count))
    rows, bounds = reference.create_random_rows(1, 30, stream_count, 3), []
    rows = [row._replace(interest=1.0) for row in rows]
    for x, y, reward, discount, rho, weight, _ in rows:
        error, h = reward + discount * (y @ w) - x @ w, x @ u
        decay, gain = rho * incoming_discount * lam, rho * weight
        traces, h_traces = decay[:, None] * traces + gain[:, None] * x, decay * h_traces + gain * h
        bounds.append(1.5 * np.maximum(abs(error), 1) * abs(traces).sum(1))
        steps = 1 / np.maximum(1, bounds[-1]) / stream_count
        correction = (h_traces - gain * h)[:, None] * x - (discount * h_traces)[:, None] * y
        w = w + steps @ (error[:, None] * traces + correction - 0.1 * w)
        if name == "TDRCLambda":
            u = u + steps @ (error[:, None] * traces - (weight * h)[:, None] * x - u)
        incoming_discount = discount
    train_on_rows(name, optimizer, critic, rows)
    assert np.min(bounds) < 1 < np.max(bounds)
    np.testing.assert_allclose(flatten_params(critic.parameters()), [*w, *u], rtol=0, atol=1e-12)


@pytest.mark.parametrize("stream_count", [1, 3])
def test_obgd_bounds_each_population_member_separately(stream_count, float64):
    population = build_critic("TDRCLambda", seeds=[0, 1])
    single = tdtorch.nn.extract_member(population, 1)
    member_rows = [reference.create_random_rows(seed, 4, stream_count, 3) for seed in (0, 1)]
    stacked = [map(np.stack, zip(*step, strict=True)) for step in zip(*member_rows, strict=True)]
    for critic, rows in ((population, stacked), (single, member_rows[1])):
        options = {"base": tdtorch.ObGD, "population": critic is population}
        train_on_rows(
            "TDRCLambda", build_optimizer("TDRCLambda", critic, 1, **options), critic, rows
        )
    torch.testing.assert_close(
        tdtorch.nn.extract_member(population, 1).state_dict(), single.state_dict()
    )


def test_obgd_without_traces_raises():
    w = torch.zeros(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="needs eligibility traces"):
        tdtorch.ObGD([w]).step()
    with pytest.raises(ValueError, match="sequence_loss keeps no traces"):
        tdtorch.TDLambda([w], base=tdtorch.ObGD).sequence_loss(w, w, 1.0, 0.9)


def test_apply_td_error_updates_along_traces_of_output():
    w = torch.zeros(2, requires_grad=True)
    optimizer = tdtorch.TDLambda([w], lr=1.0, lam=0.5)
    for index, td_error in enumerate([1.0, 4.0]):
        optimizer.apply_td_error(3 * w[index], td_error, discount=0.5)
    assert w.tolist() == [3 + 4 * 0.25 * 3, 4 * 3]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("name", ["TDRC", "ETD", "TDRCLambda"])
def test_distributed_checkpoint_resumes_bitwise(name, flatten, tmp_path):
    options = state_dict.StateDictOptions(flatten_optimizer_state_dict=flatten)
    critic = build_critic(name)
    optimizer = build_optimizer(name, critic, base=torch.optim.Adam)
    train_on_rows(name, optimizer, critic, ROWS[:4])
    saved = state_dict.get_optimizer_state_dict(critic, optimizer, options=options)
    checkpoint.save(saved, checkpoint_id=tmp_path)
    resumed = build_critic(name)
    resumed.load_state_dict(critic.state_dict())
    resumed_optimizer = build_optimizer(name, resumed, base=torch.optim.Adam)
    loaded = state_dict.get_optimizer_state_dict(resumed, resumed_optimizer, options=options)
    checkpoint.load(loaded, checkpoint_id=tmp_path)
    state_dict.set_optimizer_state_dict(resumed, resumed_optimizer, loaded, options=options)
    train_on_rows(name, optimizer, critic, ROWS[4:])
    train_on_rows(name, resumed_optimizer, resumed, ROWS[4:])
    assert torch.equal(flatten_params(critic.parameters()), flatten_params(resumed.parameters()))


def test_compiled_sweep_rejects_gradient_traces():
    with pytest.raises(ValueError, match="does not implement TDRCLambda"):
        tdtorch.linear.Sweep(tdtorch.TDRCLambda, np.eye(2), lr=0.1)
