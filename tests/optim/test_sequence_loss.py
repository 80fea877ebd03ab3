"""The forward view against NumPy, and the backward view against the forward view."""

import numpy as np
import pytest
import reference_returns
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optimizer_loop import (
    build_critic,
    build_optimizer,
    compute_loss,
    flatten_params,
    to_tensors,
)
from reference import ALL, CORRECTED, EMPHASES, TRACES, VALUES, Row, create_random_rows

import tdtorch

pytestmark = pytest.mark.usefixtures("float64")
EXACT = {"rtol": 0, "atol": 1e-12}


def create_rollout(seed, length, stream_count):
    """Return the fields as [T, N, ...], and the truncation flags."""
    rows = Row(*map(np.stack, zip(*create_random_rows(seed, length, stream_count, 3), strict=True)))
    return rows, np.random.default_rng(seed).random((length, stream_count)) < 0.2


def compute_expected_update(name, w, u, rows, truncated, lam, huber_delta):
    """Return the errors and the summed updates of one stream's linear critic."""
    x, y, reward, discount, rho, weight, _ = rows
    if name in EMPHASES:
        x, y, discount, rho = y, x, discount * rho, np.ones_like(rho)
        x, y, reward, discount, weight = (a[::-1] for a in (x, y, reward, discount, weight))
        truncated = np.append(truncated[:-1][::-1], True)

    def sum_errors(weights, reward):
        """Return the λ-return minus the value, which is affine in the weights."""
        trace_weight = lam * np.append(rho[1:], 0)
        transition = x @ weights, y @ weights, reward, discount
        return reference_returns.sum_errors(*transition, truncated, 1, trace_weight)

    error, h = sum_errors(w, reward), x @ u
    advantage = rho * error.clip(-huber_delta, huber_delta)
    advantage_gradient = np.stack([rho * sum_errors(unit, 0) for unit in np.eye(3)], 1)
    if name in ("TD", "EmphasisTD"):
        w_update = (weight * advantage) @ x
    elif name in ("GTD2", "GEM"):
        w_update = -(weight * h) @ advantage_gradient
    else:
        w_update = (weight * advantage) @ x - (weight * h) @ (rho[:, None] * x + advantage_gradient)
    u_update = (weight * (advantage - h)) @ x * (name in CORRECTED)
    return error[::-1] if name in EMPHASES else error, np.concatenate([w_update, u_update])


def get_gradient(critic):
    return flatten_params(0 * p if p.grad is None else p.grad for p in critic.parameters())


@pytest.mark.parametrize("name", VALUES + EMPHASES)
@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    length=st.integers(1, 9),
    lam=st.sampled_from([0.6, 1.0]),
    huber_delta=st.sampled_from([None, 0.5]),
)
def test_update_and_errors_match_equations(name, seed, length, lam, huber_delta):
    critic = tdtorch.nn.LinearCritic(3)
    w, u = (torch.nn.init.normal_(p).detach().numpy()[0] for p in critic.parameters())
    rows, truncated = create_rollout(seed, length, 2)
    streams = [([field[:, i] for field in rows], truncated[:, i]) for i in range(2)]
    errors, updates = zip(
        *(compute_expected_update(name, w, u, *x, lam, huber_delta or np.inf) for x in streams),
        strict=True,
    )
    options = {"lam": lam, "truncated": truncated, "huber_delta": huber_delta}
    optimizer, fields = build_optimizer(name, critic), to_tensors(rows)
    loss, error = compute_loss(
        name, optimizer, critic, fields, "sequence_loss", return_td_error=True, **options
    )
    loss.backward()
    np.testing.assert_allclose(error, np.stack(errors, 1), **EXACT)
    np.testing.assert_allclose(get_gradient(critic), -sum(updates) / (2 * length), **EXACT)


@pytest.mark.parametrize("huber_delta", [None, 0.3])
@pytest.mark.parametrize("name", [name for name in ALL if name != "ETD"])
def test_zero_lam_equals_one_step_loss(name, huber_delta):
    critic = build_critic(name)
    rows, truncated = create_rollout(0, 6, 1)
    results = []
    for method, options in (("loss", {}), ("sequence_loss", {"lam": 0, "truncated": truncated})):
        critic.zero_grad()
        options |= {"huber_delta": huber_delta, "return_td_error": True}
        optimizer = build_optimizer(name, critic)
        loss, error = compute_loss(name, optimizer, critic, to_tensors(rows), method, **options)
        loss.backward()
        results.append([loss, error, get_gradient(critic)])
    torch.testing.assert_close(*results, rtol=0, atol=1e-15)


@pytest.mark.parametrize("name", ["TD", "TDRC", "TDERC", "TDLambda"])
def test_huber_loss_value_matches_torch(name):
    critic, row = build_critic(name), to_tensors(create_random_rows(0, 1, 9, 3)[0])
    options = {"huber_delta": 0.5, "return_td_error": True}
    loss, error = compute_loss(name, build_optimizer(name, critic), critic, row, **options)
    assert error.abs().min() < 0.5 < error.abs().max()
    assert not error.requires_grad
    expected = torch.nn.functional.huber_loss(error, 0 * error, reduction="none", delta=0.5)
    torch.testing.assert_close(loss, (row[5] * expected).mean(), **EXACT)


@pytest.mark.parametrize("seeds", [None, [0, 1]])
@pytest.mark.parametrize("lam", [0.0, 0.8])
@pytest.mark.parametrize("name", [*TRACES, "TDRCLambda"])
def test_backward_view_sums_to_forward_view_with_frozen_weights(name, lam, seeds):
    critic = build_critic(name, seeds=seeds)
    rows, truncated = create_rollout(1, 8, 3 if seeds is None else 6)
    truncated[3] = name != "ETD"  # ETD's follow-on trace continues between the two calls
    fields, truncated = to_tensors(rows), torch.tensor(truncated)
    if seeds:
        fields = [field.unflatten(1, (2, 3)) for field in fields]
        truncated = truncated.unflatten(1, (2, 3))
    options = {"lam": lam, "population": bool(seeds)}
    optimizer = build_optimizer(name, critic, **options)
    for step in range(8):
        (compute_loss(name, optimizer, critic, [x[step] for x in fields]) / 8).backward()
        optimizer.reset(truncated[step])
    backward_view = get_gradient(critic)

    def predict(obs, **options):
        if not seeds:
            return critic(obs, **options)
        outputs = critic(obs.flatten(1, 2), **options)
        return torch.utils._pytree.tree_map(lambda x: x.view(obs.shape[:-1]), outputs)

    critic.zero_grad()
    optimizer = build_optimizer(name, critic, **options)
    call_count = 1 if name == "ETD" and lam else 2
    for *chunk, flags in zip(*(x.chunk(call_count) for x in (*fields, truncated)), strict=True):
        *chunk, flags = (x.transpose(0, 1) if seeds else x for x in (*chunk, flags))
        loss = compute_loss(name, optimizer, predict, chunk, "sequence_loss", truncated=flags)
        (loss / call_count).backward()
    torch.testing.assert_close(get_gradient(critic), backward_view, **EXACT)


@pytest.mark.parametrize("name", ["TD", "TDRC", "TDERC"])
def test_population_member_matches_single_critic(name):
    learned, source, secondary = (torch.randn(2, 5, 3, requires_grad=True) for _ in range(3))
    reward, discount, rho = torch.rand(3, 2, 5, 3)
    truncated = torch.rand(2, 5, 3) < 0.3
    groups = [[learned, source], [secondary]] if name in CORRECTED else [[learned]]
    results = []
    for index in (slice(None), 1):
        optimizer = getattr(tdtorch, name)(*groups, population=index != 1)
        optimizer.zero_grad()
        pair = (source, learned) if name in EMPHASES else (learned, source)
        keyword = "next_secondary" if name in EMPHASES else "secondary"
        loss, error = optimizer.sequence_loss(
            *(x[index] for x in (*pair, reward, discount)),
            truncated=truncated[index],
            rho=rho[index],
            return_td_error=True,
            **({keyword: secondary[index]} if name in CORRECTED else {}),
        )
        loss.backward()
        gradients = [p.grad[1] for group in groups for p in group]
        results.append([error if index == 1 else error[1], *gradients])
    torch.testing.assert_close(*results, **EXACT)


@pytest.mark.parametrize("name", ALL)
def test_sequence_loss_makes_no_host_read(name):
    critic = build_critic(name).to("meta")
    rows, truncated = create_rollout(0, 2, 2)
    fields, truncated = to_tensors(rows, device="meta"), torch.tensor(truncated, device="meta")
    optimizer = build_optimizer(name, critic)
    compute_loss(name, optimizer, critic, fields, "sequence_loss", truncated=truncated).backward()
    assert all(p.grad.is_meta for p in critic.parameters())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lam": 1.5}, "lam must"),
        ({"truncated": [True]}, r"truncated has shape \[1\]"),
        ({"huber_delta": 0}, "huber_delta must"),
    ],
)
def test_invalid_argument_is_named(options, message):
    w = torch.zeros(3, requires_grad=True)
    with pytest.raises(ValueError, match=message):
        tdtorch.TD([w]).sequence_loss(w, w, 1.0, 0.9, **options)
    with pytest.raises(ValueError, match=r"must be \[members, T, ...\]"):
        tdtorch.TD([w], population=True).sequence_loss(w, w, 1.0, 0.9)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"lam": torch.tensor([0.5, 0.25, 1.0])}, [2.5, 3.0, 4.0]),
        ({"lam": torch.tensor(0.5)}, [3.0, 4.0, 4.0]),
        ({"truncated": True}, [1.0, 2.0, 4.0]),
    ],
)
def test_lam_may_vary_by_row_and_truncated_may_be_scalar(options, expected):
    w = torch.zeros(3, requires_grad=True)
    _, error = tdtorch.TD([w]).sequence_loss(w, w, [1, 2, 4], 1, return_td_error=True, **options)
    assert error.tolist() == expected
