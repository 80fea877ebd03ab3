import numpy as np
import pytest
import reference
import torch
from reference import ALL, CORRECTED, TRACES

import tdtorch
from tdtorch.envs import FiniteStream, baird
from tdtorch.linear import Sweep

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(6, 5)) / 2
STREAMS = {
    "state": RNG.integers(6, size=(2, 40)),
    "next_state": RNG.integers(6, size=(2, 40)),
    "reward": RNG.normal(size=(2, 40)),
    "discount": RNG.choice([0, 0.5, 0.9], (2, 40)),
    **{name: RNG.uniform(0, 2, (2, 40)) for name in ("rho", "weight", "interest")},
}


def update_sweep(sweep, steps=slice(None), **options):
    streams = {name: stream[:, steps] for name, stream in STREAMS.items()}
    if sweep.optimizer.__name__ not in TRACES:
        del streams["interest"]
    return sweep.update(**streams | options)


def get_row(seed, t, features=FEATURES):
    state, next_state, *columns = (stream[seed, t : t + 1] for stream in STREAMS.values())
    return reference.Row(features[state], features[next_state], *columns)


def run_reference(name, seed, start=(0,) * 5, horizon=None, **settings):
    learner = reference.Learner(name, start, **settings)
    for t in range(40):
        scale = horizon ** -min(t / horizon, 1) if horizon else 1
        learner.step(get_row(seed, t), scale)
    return learner


@pytest.mark.parametrize("name", ALL)
def test_one_run_matches_the_equations(name):
    sweep = Sweep(getattr(tdtorch, name), torch.tensor(FEATURES), lr=[0.05], seeds=2)
    update_sweep(sweep)
    assert (sweep.weight.shape, sweep.weight.dtype) == ((2, 1, 5), torch.float64)
    for seed in range(2):
        learner = run_reference(name, seed, lr=0.05, lam=0.9 * (name == "TDLambda"))
        np.testing.assert_allclose(sweep.weight[seed, 0], learner.w, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"),
    [*[(name, np.float64, 1e-12) for name in ("ETD", "GEM")], ("TDRC", np.float32, 1e-5)],
)
def test_every_setting_matches_the_equations_across_calls(name, dtype, tolerance):
    lr, ridge, secondary_lr, decay, lam = np.random.default_rng(1).uniform(0, 0.1, (5, 19))
    options = {"secondary_lr": secondary_lr, "secondary_decay": decay} if name in CORRECTED else {}
    options |= {"lam": 10 * lam} if name in TRACES else {}
    optimizer = getattr(tdtorch, name)
    sweep = Sweep(
        optimizer, FEATURES.astype(dtype), lr, 2, weight_decay=ridge, horizon=30, **options
    )
    sweep.weight = start = np.linspace(-1, 1, 5)
    update_sweep(sweep, slice(13))
    update_sweep(sweep, slice(13, None))
    assert sweep.weight.numpy().dtype == dtype
    for seed, k in np.ndindex(2, 19):
        learner = run_reference(
            name, seed, start, 30, lr=lr[k], ridge=ridge[k], secondary_lr=secondary_lr[k],
            decay=decay[k], lam=10 * lam[k],
        )  # fmt: skip
        np.testing.assert_allclose(sweep.weight[seed, k], learner.w, rtol=0, atol=tolerance)
        if name in CORRECTED:
            np.testing.assert_allclose(sweep.secondary_weight[seed, k], learner.u, atol=tolerance)


@pytest.mark.parametrize("run_count", [1, 3, 11])
@pytest.mark.parametrize("d", [1, 2, 7, 8, 9, 16, 21, 200])
def test_every_lane_layout_matches_equations_for_any_call_sizes(d, run_count):
    features = np.random.default_rng(d).normal(size=(6, d)) / d**0.5
    lr = np.linspace(0.01, 0.1, run_count)
    one_call, three_calls = (Sweep(tdtorch.TDRC, features, lr, 2) for _ in range(2))
    update_sweep(one_call)
    for steps in (slice(1), slice(1, 12), slice(12, None)):
        update_sweep(three_calls, steps, record_every=3)
    assert torch.equal(one_call.weight, three_calls.weight)
    learner = reference.Learner("TDRC", [0] * d, lr[-1])
    for t in range(40):
        learner.step(get_row(1, t, features))
    np.testing.assert_allclose(one_call.weight[1, -1], learner.w, rtol=0, atol=1e-12)


def test_records_equal_intermediate_weights():
    sweep, stepped = (Sweep(tdtorch.TD, FEATURES, lr=0.05, seeds=2) for _ in range(2))
    records = update_sweep(sweep, record_every=15)
    assert records.shape == (2, 1, 2, 5)
    for index in range(2):
        update_sweep(stepped, slice(15 * index, 15 * index + 15))
        assert torch.equal(records[:, :, index], stepped.weight)


def test_reset_cuts_the_chosen_seeds_trace():
    sweep = Sweep(tdtorch.TDLambda, np.eye(2), lr=1.0, seeds=2, lam=0.5)
    sweep.update([[1], [1]], [[0], [0]], 0.0, 1.0)
    sweep.reset([True, False])
    sweep.update([[0], [0]], [[1], [1]], 1.0, 1.0)
    assert sweep.weight[:, 0].tolist() == [[1, 0], [1, 0.5]]


def test_dense_features_and_any_schedule_match_a_table_and_a_horizon():
    tabular = Sweep(tdtorch.TDERC, FEATURES, 0.05, 2, horizon=40)
    dense = Sweep(tdtorch.TDERC, 5, 0.05, 2, schedule=lambda t: 40 ** (-t / 40))
    update_sweep(tabular)
    for part in (slice(7), slice(7, None)):
        update_sweep(
            dense, part, **{x: FEATURES[STREAMS[x][:, part]] for x in ("state", "next_state")}
        )
    torch.testing.assert_close(dense.weight, tabular.weight, rtol=0, atol=1e-12)
    with pytest.raises(ValueError, match=r"must be \[2 seeds, steps, 5 features\]"):
        update_sweep(dense)


def test_learned_emphasis_is_read_before_its_update():
    sweep = Sweep(tdtorch.TD, FEATURES, 0.01, 2, emphasis=Sweep(tdtorch.TDERC, FEATURES, 0.1, 2))
    update_sweep(sweep, next_interest=STREAMS["interest"])
    values, emphasis = (
        reference.Learner("TD", [0] * 5, 0.01),
        reference.Learner("TDERC", [0] * 5, 0.1),
    )
    for t in range(40):
        row = get_row(1, t)
        values.step(row._replace(weight=row.weight * (row.phi @ emphasis.w)))
        emphasis.step(row._replace(reward=row.interest, weight=[1]))
    np.testing.assert_allclose(sweep.weight[1, 0], values.w, rtol=0, atol=1e-12)
    np.testing.assert_allclose(sweep.emphasis.weight[1, 0], emphasis.w, rtol=0, atol=1e-12)
    with pytest.raises(ValueError, match="transition into the next start state"):
        update_sweep(sweep, truncated=True)
    with pytest.raises(ValueError, match="one setting"):
        Sweep(tdtorch.TD, FEATURES, 0.01, 2, emphasis=Sweep(tdtorch.GEM, FEATURES, [0.1, 0.2], 2))


def test_projection_and_averaging_match_equations():
    sweep = Sweep(tdtorch.TDRC, FEATURES, 0.1, 2, radius=[0.2, 9])
    records = update_sweep(sweep, record_every=8, average=True)
    for k, radius in enumerate([0.2, 9]):
        learner, iterates = reference.Learner("TDRC", [0] * 5, 0.1), []
        for t in range(40):
            learner.step(get_row(1, t))
            learner.w = learner.w / max(1, np.linalg.norm(learner.w) / radius)
            iterates.append(learner.w)
        expected = np.reshape(iterates, (5, 8, 5)).mean(1)
        np.testing.assert_allclose(records[1, k], expected, rtol=0, atol=1e-12)


def test_truncation_cuts_traces_as_reset_does():
    truncated, reset = (Sweep(tdtorch.ETD, FEATURES, 0.05, 2, lam=0.8) for _ in range(2))
    update_sweep(truncated, truncated=np.arange(80).reshape(2, 40) == 9)
    update_sweep(reset, slice(10))
    reset.reset([True, False])
    update_sweep(reset, slice(10, None))
    assert STREAMS["discount"][0, 9] > 0
    assert torch.equal(truncated.weight, reset.weight)


def test_results_are_on_the_requested_device():
    emphasis = Sweep(tdtorch.TDERC, FEATURES, 0.1, 2, device="meta")
    sweep = Sweep(tdtorch.TDRC, FEATURES, 0.05, 2, emphasis=emphasis, device="meta")
    records = update_sweep(sweep, record_every=8)
    results = records, sweep.weight, sweep.secondary_weight, sweep.diverged, emphasis.weight
    assert all(result.is_meta for result in results)


def test_runs_are_independent_of_divergent_runs_and_thread_count():
    problem = baird(solid=1)
    steps = FiniteStream(problem, 4).take(50_000)
    sweeps = []
    for threads, first_lr in ((1, 1e-4), (3, 5.0)):
        sweeps.append(Sweep(tdtorch.TDRC, problem.features, [first_lr, *[1e-3] * 5], seeds=4))
        sweeps[-1].weight = 1.0
        torch.set_num_threads(threads)
        try:
            sweeps[-1].update(*steps)
        finally:
            torch.set_num_threads(1)
    assert sweeps[1].diverged.tolist() == [[True] + [False] * 5] * 4
    assert torch.equal(sweeps[0].weight[:, 1:], sweeps[1].weight[:, 1:])


def corrupt_stream(name, value):
    stream = STREAMS[name].copy()
    stream[1, 7] = value
    return {name: stream}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (corrupt_stream("state", 6), r"state\[1, 7\] is 6"),
        (corrupt_stream("next_state", -1), r"next_state\[1, 7\] is -1"),
        (corrupt_stream("reward", np.nan), r"reward\[1, 7\] is nan"),
        (corrupt_stream("rho", np.inf), r"rho\[1, 7\] is inf"),
        ({"discount": 1.1}, "discount is 1.1"),
        ({"reward": np.ones(40)}, r"reward has shape \[40\]"),
        ({"state": np.zeros((3, 40), int)}, r"must be \[2 seeds, steps\]"),
        ({"state": np.zeros((2, 40))}, "row indices"),
        ({"interest": 1.0}, "TD takes no interest"),
    ],
)
def test_invalid_streams_raise_and_leave_state_unchanged(change, message):
    sweep = Sweep(tdtorch.TD, FEATURES, lr=0.1, seeds=2)
    with pytest.raises(ValueError, match=message):
        update_sweep(sweep, **change)
    assert (sweep.steps, sweep.weight.any()) == (0, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": [0.1, np.nan]}, "lr must be finite"),
        ({"lr": []}, "lr must be a number or a list"),
        ({"lr": [1, 2], "secondary_lr": [1, 2, 3]}, "one length"),
        ({"lam": 0.5}, "TDC has no setting lam"),
        ({"seeds": 0}, "seeds must"),
        ({"seeds": 10**10}, "at most"),
        ({"features": [[1, np.inf]]}, r"features\[0, 1\] is inf"),
    ],
)
def test_invalid_settings_raise(options, message):
    with pytest.raises(ValueError, match=message):
        Sweep(tdtorch.TDC, **{"features": FEATURES, "lr": 0.1} | options)
