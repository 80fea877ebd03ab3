"""The multi-step targets against explicit sums, on both implementations of the recursion."""

import math
from functools import partial

import numpy as np
import pytest
import reference_returns
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_returns import apply_per_stream, create_rollout

from tdtorch import returns

OPTIONS = {
    "compute_gae": {"lam": 0.8},
    "compute_lambda_returns": {"lam": 0.8},
    "compute_vtrace": {"lam": 0.9, "max_rho": 1.5, "max_trace_rho": 0.7},
    "compute_retrace": {"lam": 0.9},
    "compute_n_step_returns": {"n": 3},
}
EXACT = {"rtol": 0, "atol": 1e-12}


def to_tensors(rollout, requires_grad=False):
    return {
        name: torch.tensor(field, requires_grad=requires_grad and name != "truncated")
        for name, field in rollout.items()
    }


def compute_in_all_modes(name, rollout, **options):
    """Return the results of the fused loop, the differentiable loop and the parallel scan."""
    function = partial(getattr(returns, name), **options)
    batched = {key: field[None] for key, field in to_tensors(rollout).items()}
    return [
        function(**to_tensors(rollout)),
        function(**to_tensors(rollout, requires_grad=True)).detach(),
        torch.vmap(lambda fields: function(**fields))(batched)[0],
    ]


@pytest.mark.parametrize("name", OPTIONS)
@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 1000),
    length=st.integers(1, 19),
    trailing_shape=st.sampled_from([(), (1,), (9,), (2, 3)]),
    parameter=st.sampled_from([0, 0.1, 0.8, 1]),
)
def test_results_match_explicit_sums(name, seed, length, trailing_shape, parameter):
    rollout = create_rollout(seed, (length, *trailing_shape))
    rollout["next_value"][rollout["discount"] == 0] = np.nan
    changed = {"lam": parameter} if "lam" in OPTIONS[name] else {"n": 1 + int(10 * parameter)}
    options = OPTIONS[name] | changed
    expected = apply_per_stream(getattr(reference_returns, name), rollout, **options)
    for actual in compute_in_all_modes(name, rollout, **options):
        np.testing.assert_allclose(actual, expected, equal_nan=False, **EXACT)


def test_lambda_return_is_geometric_mixture_of_n_step_returns():
    rollout = to_tensors(create_rollout(0, (12, 4)))
    continues = ~rollout["truncated"][:-1]
    rollout["next_value"][:-1][continues] = rollout["value"][1:][continues]
    n_step = [returns.compute_n_step_returns(**rollout, n=n) for n in range(1, 13)]
    expected = sum(0.3 * 0.7**k * n_step[k] for k in range(11)) + 0.7**11 * n_step[11]
    torch.testing.assert_close(
        returns.compute_lambda_returns(**rollout, lam=0.7), expected, **EXACT
    )


@pytest.mark.parametrize("ending", ["discount", "truncated"])
@pytest.mark.parametrize("name", OPTIONS)
def test_nan_rows_do_not_cross_episode_end(name, ending):
    for end in range(6):
        rollout = create_rollout(end, (7, 2))
        rollout[ending][end] = ending == "truncated"
        episode = {key: field[: end + 1] for key, field in rollout.items()}
        expected = apply_per_stream(getattr(reference_returns, name), episode, **OPTIONS[name])
        for key in ("value", "next_value", "reward", "discount"):
            rollout[key][end + 1 :] = np.nan
        for actual in compute_in_all_modes(name, rollout, **OPTIONS[name]):
            np.testing.assert_allclose(actual[: end + 1], expected, equal_nan=False, **EXACT)
            assert actual[end + 1 :].isnan().all()


@pytest.mark.parametrize("name", OPTIONS)
def test_derivatives_match_finite_differences(name):
    rollout = create_rollout(1, (5, 2))
    rollout["discount"] = rollout["discount"].clip(0.1, 0.9)  # a termination is a discontinuity
    fields = to_tensors(rollout, requires_grad=True)
    truncated = fields.pop("truncated")

    def compute(*inputs):
        arguments = dict(zip(fields, inputs, strict=True))
        return getattr(returns, name)(**arguments, truncated=truncated, **OPTIONS[name])

    inputs = tuple(fields.values())
    checks = {"check_forward_ad": True, "check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(compute, inputs, **checks)
    assert torch.autograd.gradgradcheck(compute, inputs, fast_mode=True)
    parallel = torch.func.grad(lambda x: compute(*x).square().sum())(inputs)
    sequential = torch.autograd.grad(compute(*inputs).square().sum(), inputs)
    torch.testing.assert_close(parallel, sequential, **EXACT)


def test_scalar_lam_is_differentiable_at_zero():
    lam = torch.zeros((), requires_grad=True)
    returns.compute_gae(torch.zeros(2), 0.0, [1.0, 3.0], 0.5, lam)[0].backward()
    assert lam.grad == 1.5


@pytest.mark.parametrize("name", OPTIONS)
def test_compiled_function_matches_eager(name):
    torch.compiler.reset()
    fields = to_tensors(create_rollout(2, (3, 2)))
    function = partial(getattr(returns, name), **OPTIONS[name])
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(**fields), function(**fields), **EXACT)


def test_parallel_scan_saves_memory_linear_in_length():
    def count_saved_elements(length):
        sizes, value = [], torch.zeros(length, device="meta", requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), id):
            returns.compute_gae(value, value, 1.0, 0.9)
        return sum(sizes)

    assert count_saved_elements(2**14) < 1.01 * 2**6 * count_saved_elements(2**8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64])
@pytest.mark.parametrize("truncated", [[0.0, 1.0, 0.0], np.array([0, 1, 0]), [False, True, False]])
def test_inputs_are_promoted_to_float32(dtype, truncated):
    value = torch.ones(2, 3, dtype=dtype).T[:, 0]
    actual = returns.compute_gae(value, value, np.ones(3), 0.5, lam=1, truncated=truncated)
    torch.testing.assert_close(actual, torch.tensor([0.75, 0.5, 0.5]))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("compute_gae", {"reward": torch.ones(4, 1)}, r"reward has shape \[4, 1\].*\[4\]"),
        ("compute_gae", {"truncated": torch.ones(3)}, r"truncated has shape \[3\].*\[4\]"),
        ("compute_gae", {"lam": 1.5}, "lam must"),
        ("compute_retrace", {"discount": math.nan}, "discount must"),
        ("compute_lambda_returns", {"value": torch.ones(())}, "time axis"),
        ("compute_vtrace", {"max_rho": -1}, "max_rho must"),
        ("compute_n_step_returns", {"n": 0}, "n must"),
    ],
)
def test_invalid_argument_is_named(name, changes, message):
    arguments = {"value": torch.ones(4), "next_value": 0, "reward": 1, "discount": 0.9, "rho": 1}
    with pytest.raises(ValueError, match=message):
        getattr(returns, name)(**arguments | OPTIONS[name] | changes)
