"""Intervals, comparisons and findings, on results whose answers are known."""

import numpy as np
import pytest
from scipy import stats

from tdtorch.studies.reporting import comparison, findings
from tdtorch.studies.reporting.curves import Curve, build_curve
from tdtorch.studies.reporting.panels import Group, Panel, build_panels


def build_curves(**finals):
    return [
        Curve(method, np.arange(len(x)), np.array([9.0]), np.array(x, float)[:, None])
        for method, x in finals.items()
    ]


def test_interval_matches_scipy_bootstrap():
    values = np.random.default_rng(1).exponential(size=(12, 3))
    expected = stats.bootstrap((values,), np.mean, n_resamples=50_000, method="percentile", rng=1)
    actual = Curve("a", np.arange(12), np.arange(3), values).interval
    np.testing.assert_allclose(actual, expected.confidence_interval, rtol=0.05)


@pytest.mark.parametrize(("metric", "transform"), [("return", np.asarray), ("value_error", np.log)])
def test_difference_matches_scipy_paired_test_on_common_seeds(metric, transform):
    first, second = np.random.default_rng(0).exponential(size=(2, 8))
    _, mean, *interval = comparison.compute_difference(*build_curves(a=first, b=second[:6]), metric)
    pair = transform(first[:6]), transform(second[:6])
    np.testing.assert_allclose(transform(interval), stats.ttest_rel(*pair).confidence_interval())
    assert transform(mean) == pytest.approx(np.subtract(*pair).mean())


def test_absent_rows_are_not_divergence_and_conflicts_are_errors():
    seeds, x = np.array([0, 0, 0, 1, 1, 1, 2]), np.array([0, 1, 2, 0, 2, 2, 0])
    values = np.array([1, 2, 3, 4, 6, 6, 7.0])
    curve = build_curve("a", seeds, x, values)
    assert (curve.values.tolist(), curve.diverged_count) == ([[1, 3], [4, 6]], 0)
    values[4] = 5
    with pytest.raises(ValueError, match="two rows for a, seed 1 have different values at 2"):
        build_curve("a", seeds, x, values)


def test_equal_methods_are_rarely_said_to_differ():
    trials = np.random.default_rng(0).normal(size=(200, 6, 10))
    curves = (build_curves(**dict(zip("abcdef", trial, strict=True))) for trial in trials)
    assert (
        np.mean(["worse" in comparison.compute_standings(x, "return").values() for x in curves])
        < 0.07
    )


@pytest.mark.parametrize(
    ("metric", "expected"),
    [("return", {"b": "best", "a": "worse"}), ("value_error", {"a": "best", "b": "worse"})],
)
def test_pairing_detects_a_gap_below_the_noise_of_seeds(metric, expected):
    shared = np.array([1, 50, 20, 80, 5, 33])
    second = shared * 1.01 + 3 if metric == "return" else shared * np.linspace(1.2, 1.3, 6)
    curves = build_curves(a=shared, b=second, c=[np.nan, *shared[1:]])
    assert comparison.compute_standings(curves, metric) == expected
    assert "c diverged on 1 of 6 seeds." in findings.format_findings(Panel("x", {}, curves), metric)


def test_aggregate_scores_from_the_higher_baseline_and_keeps_divergence():
    def build_group(task, random, zero, **finals):
        levels = {"random_return": random, "zero_action_return": zero}
        curves = {metric: build_curves(a=[level] * 2) for metric, level in levels.items()}
        return Group(task, {}, curves | {"return": build_curves(**finals)})

    groups = [
        build_group("x", 0, 10, a=[30, 30], b=[20, 15], only_here=[1, 1]),
        build_group("y", -8, -50, a=[-6, -2], b=[-8, np.nan]),
    ]
    *tasks, aggregate = build_panels(groups, "return", aggregate=True)
    assert [curve.method for curve in tasks[0].references] == ["random", "zero_action"]
    a, b = aggregate.curves
    np.testing.assert_allclose(a.values[:, 0], [0.75, 1.25])
    np.testing.assert_allclose(b.values[:, 0], [0.25, np.nan])


def test_findings_name_unreliable_emphases():
    metrics = {
        "ratio": build_curves(gem=[1], tdec=[0.2], tderc=[1], ace=[0.1]),
        "effective_sample_share": build_curves(gem=[0.5], tdec=[0.5], tderc=[0.5], ace=[0.5]),
        "emphasis": build_curves(gem=[3], tdec=[3], tderc=[20], ace=[1]),
        "exact_emphasis": build_curves(gem=[22], tdec=[22], tderc=[22], ace=[22]),
    }
    panel = Panel("x", {}, metrics["ratio"], metrics=metrics)
    unsupported, inaccurate = findings.format_findings(panel, "return")
    assert unsupported.startswith("The ratios cannot support an emphasis for tdec:")
    assert inaccurate.endswith("from the exact 22 for gem (3).")
