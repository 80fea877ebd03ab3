import numpy as np
import pytest

from tdtorch import theory
from tdtorch.envs import BAIRD_FEATURES, baird, boyan, collision, kolter, random_walk


@pytest.mark.parametrize("p", [0.05, 0.1, 0.3, 1])
def test_baird_has_its_closed_form_answers(p):
    problem = baird(solid=p)
    np.testing.assert_allclose(problem.stationary, 1 / 7)
    np.testing.assert_allclose(problem.values, 100 * (1 - p), atol=1e-10)
    np.testing.assert_allclose(problem.emphasis, [1 + 115.5 * (1 - p)] * 6 + [1 + 693 * p])


def test_baird_features_are_those_of_the_appendix():
    second_and_last = {
        "original": [[0, 2, 0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 0, 1, 2]],
        "one-hot": [[0, 1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0, 1]],
        "zero-hot": [[1, 0, 1, 1, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0]],
        "aliased": [[0, 2, 0, 0, 0, 0], [0, 0, 0, 0, 0, 2]],
    }
    assert {n: baird(n).features[[1, 6]].tolist() for n in BAIRD_FEATURES} == second_and_last


def test_boyan_walk_and_collision_match_reference_values():
    assert theory.td_fixed_point(boyan()).tolist() == pytest.approx([-24, -16, -8, 0], abs=1e-9)
    walk = random_walk("dependent")
    assert (9 * walk.stationary).tolist() == pytest.approx([1, 2, 3, 2, 1])
    expected = [2 * (1 - (2 / 3) ** k) / (1 - (2 / 3) ** 6) - 1 for k in range(1, 6)]
    assert walk.values.tolist() == pytest.approx(expected)
    rows = [[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [0, 0, 1]]
    assert (walk.features > 0).int().tolist() == rows
    problem = collision(3)
    assert (problem.values**2 @ problem.stationary).sqrt() == pytest.approx(0.689, abs=1e-3)
    assert problem.features.sum(1).tolist() == [3] * 8


def test_kolter_matches_reference_errors_with_and_without_emphasis():
    problem = kolter()
    np.testing.assert_allclose(problem.values, [1, 1.05])
    np.testing.assert_allclose(problem.stationary, [0.71, 0.29])
    td_error, emphatic_error = (
        ((problem.features @ solve(problem) - problem.values) ** 2 @ problem.stationary).sqrt()
        for solve in (theory.td_fixed_point, theory.emphatic_fixed_point)
    )
    assert td_error == pytest.approx(2.72, abs=0.005)
    assert emphatic_error == pytest.approx(0.0012, abs=0.00005)
    learned = problem.features @ theory.emphasis_fixed_point(problem)
    error = problem.features @ theory.emphatic_fixed_point(problem, learned) - problem.values
    assert (error**2 @ problem.stationary).sqrt() == pytest.approx(0.31, abs=0.005)
    assert [theory.td_system(kolter(p))[0].item() > 0 for p in (0.711, 0.712)] == [True, False]
