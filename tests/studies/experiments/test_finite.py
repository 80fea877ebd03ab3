from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import tdtorch
from tdtorch import theory
from tdtorch.studies.experiments import problems, schedules, sweeps
from tdtorch.studies.experiments.finite_settings import (
    EmphasisSettings,
    ScheduleSettings,
    ValueSettings,
)


def compute_rows(task, settings):
    return sweeps.compute_rows(task, settings, Mock(entries={}))


def compute_mean_errors(task, settings):
    rows = compute_rows(task, settings).query("metric == @settings.metric and step > 0")
    return rows.groupby("method")["value"].mean(skipna=False).to_dict()


def test_baird_errors_match_independent_computation():
    options = {"seeds": 4, "steps": 10**6}
    settings = EmphasisSettings(methods=list(EmphasisSettings.METHODS), **options)
    errors = compute_mean_errors("baird-original", settings)
    expected = {"follow-on": 65, "semi-gradient": 6.7, "gem": 18, "tdec": 17, "tderc": 6.8}
    assert errors == pytest.approx(expected, rel=0.2)
    assert errors["tderc"] < errors["gem"] / 2


@pytest.mark.parametrize(
    ("task", "method", "halvings", "expected", "tolerance"),
    [
        ("walk-tabular", "td", 5, 0.060, 0.003),
        ("walk-tabular", "tdc", 4, 0.075, 0.003),
        ("walk-tabular", "tdrc", 5, 0.063, 0.003),
        ("collision", "td", 5, 0.33, 0.05),
        ("collision", "td-lambda", 9, 0.11, 0.025),
        ("collision", "etd", 8, 0.13, 0.025),
    ],
)
def test_value_errors_match_independent_computation(task, method, halvings, expected, tolerance):
    walk = {"metric": "bellman_error", "seeds": 200, "steps": 3000}
    size = walk if task.startswith("walk") else {"seeds": 50, "steps": 20_000}
    settings = ValueSettings(methods=method, lr=2**-halvings, lam=1, start="zero", **size)
    assert compute_mean_errors(task, settings)[method] == pytest.approx(expected, abs=tolerance)


def test_kolter_td_approaches_its_distant_fixed_point_and_etd_stays_accurate():
    size = {"start": "zero", "seeds": 2, "evaluations": 4}
    td, etd = (
        compute_rows("kolter", ValueSettings(methods=method, lr=lr, steps=steps, **size))
        .query(f"step == {steps} and metric == 'value_error'")["value"]
        .mean()
        for method, lr, steps in [("td", 0.01, 5 * 10**6), ("etd", 1e-5, 10**6)]
    )
    assert td == pytest.approx(2.72, rel=0.3)
    assert etd < 0.3


def test_semi_gradient_emphasis_diverges_on_baird_and_tderc_improves():
    settings = EmphasisSettings(methods=["semi-gradient", "tderc"], lr=0.001, steps=500_000)
    errors = compute_mean_errors("baird-original-p0.7", settings)
    assert pd.isna(errors["semi-gradient"])
    assert errors["tderc"] < 85  # from 100


def test_seed_is_independent_of_other_seeds_and_of_sensitivity(monkeypatch):
    monkeypatch.setattr(sweeps, "_CHUNK_TRANSITIONS", 600)
    wide = {"seeds": 5, "sensitivity": True, "other_decays": [0.1]}
    population = compute_rows(
        "collision", ValueSettings(methods=["tdrc", "tderc"], steps=3_000, **wide)
    )
    alone = compute_rows("collision", ValueSettings(methods=["tderc"], seeds=[2], steps=3_000))
    member = population.query("method == 'tderc' and seed == 2 and metric != 'mean_value_error'")
    pd.testing.assert_frame_equal(
        member[alone.columns].reset_index(drop=True), alone.reset_index(drop=True), rtol=1e-9
    )
    assert len(population.query("seed == 0 and metric == 'mean_value_error'")) == 3 * 12


def test_semi_gradient_learner_diverges_where_tderc_learns():
    settings = EmphasisSettings(methods=["semi-gradient", "tderc"], seeds=3, steps=10**6, lr=0.001)
    rows = compute_rows("baird-original-p0.8", settings)
    means = rows.groupby(["metric", "method", "step"])["value"].mean()
    assert means["diverged", :, 10**6].to_dict() == {"semi-gradient": 1, "tderc": 0}
    assert np.isnan(means["emphasis_error", "semi-gradient", 10**6])
    assert means["emphasis_error", "tderc", 10**6] < means["emphasis_error", "tderc", 0] / 2


@pytest.mark.parametrize("name", ScheduleSettings.METHODS[:-2])
def test_schedule_matches_numpy_loop(name):
    problem, horizon = problems.build_problem("random-p0.5"), 300
    phi, omega, tau = problem.features.numpy(), theory.omega(problem), theory.mixing_time(problem)
    steps = tdtorch.envs.FiniteStream(problem).take(horizon)
    root, w, iterates = horizon**-0.5, np.zeros(5), []
    rows = list(zip(*(column[0] for column in steps), strict=True))
    for t, (s, next_state, reward, gamma, _) in enumerate(
        rows[:: tau if name == "data-drop" else 1]
    ):
        step = {
            "constant": omega,
            "polynomial": (t + 1) ** -0.5,
            "harmonic": 1 / (1 + t * omega),
            "projected-constant": 1 / omega,
            "projected-harmonic": 1 / (omega * (t + 1)),
            "mixing-averaged": omega / tau,
            "exponential": theory.markov_step(problem, horizon) * horizon ** (-t / horizon),
            "regularized": theory.regularized_step(horizon) * horizon ** (-t / horizon),
            "implicit": 1 / ((t + 1) ** 0.5 + phi[s] @ phi[s]),
        }.get(name, root if "sqrt" in name else 1)
        error = reward + (gamma * phi[next_state] - phi[s]) @ w
        w = w + step * (error * phi[s] - root * w * (name == "regularized"))
        iterates.append(w := w / max(1, np.linalg.norm(w) / 2 * name.startswith("projected")))
    if name in ("tail-averaged", "data-drop"):
        w = np.mean(iterates[len(iterates) // 2 :], axis=0)
    elif name in ("sqrt-horizon", "projected-sqrt", "projected-harmonic", "mixing-averaged"):
        w = np.mean(iterates, axis=0)
    schedule = schedules.build_schedules(problem, "markov", horizon)[name]
    actual = schedules.learn_weights(
        schedule, [schedule.initial], steps, problem.features, radius=2
    )
    np.testing.assert_allclose(actual[0], w, rtol=1e-8)
