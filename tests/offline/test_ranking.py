import json

import numpy as np
import pytest
import torch
from logged_problems import FiniteProblem, LinearGaussianProblem
from torch.distributions import Categorical

import tdtorch

GAMMA = 0.8


def test_paired_differences_cover_exact_ones_and_are_narrower():
    covered, width_ratios = [], []
    for seed in range(20):
        problem = FiniteProblem(seed)
        shifted = 0.8 * problem.probabilities + 0.2 * np.eye(2)[0]
        policies = {
            "a": problem.policy,
            "b": lambda obs, x=shifted: Categorical(torch.tensor(x)[obs]),
        }
        ranking = tdtorch.rank_policies(
            problem.collect(500, 8, seed), policies, GAMMA, method="model"
        )
        difference = ranking.get_difference("a", "b")
        expected = problem.compute_value(GAMMA) - problem.compute_value(GAMMA, None, shifted)
        covered.append(difference.interval[0] < expected < difference.interval[1])
        width_ratios.append(difference.half_width / ranking.reports["a"].estimate.half_width)
    assert sum(covered) >= 18
    assert np.median(width_ratios) < 0.6


def test_ranking_is_sorted_and_equals_separate_evaluations(tmp_path):
    logs = LinearGaussianProblem(0).collect(400, 10)
    policies = {f"${x}$": lambda obs, x=x: 0 * obs[:, :1] + x for x in (0.5, 0.0, 9.0)}
    ranking = tdtorch.rank_policies(logs, policies, GAMMA, steps=20)
    table = ranking.table
    assert table.columns.tolist() == ["policy", "value", "low", "high", "trusted"]
    assert table["policy"].tolist() == ["$0.0$", "$0.5$", "$9.0$"]
    assert table["trusted"].tolist() == [True, True, False]
    alone = tdtorch.evaluate(logs, policies["$0.0$"], GAMMA, steps=20)
    assert ranking.reports["$0.0$"].as_dict() == alone.as_dict()
    assert "$9.0$: The logs do not cover" in str(ranking)
    ranking.save_json(tmp_path / "ranking.json")
    saved = json.loads((tmp_path / "ranking.json").read_text())["policies"]
    assert saved[1]["difference"]["value"] == pytest.approx(table["value"][1] - table["value"][0])
    with pytest.raises(ValueError, match="unknown policy 'c'"):
        ranking.get_difference("$0.0$", "c")


def test_invalid_policies_are_rejected_by_name():
    logs = FiniteProblem(0).collect(20, 4)
    with pytest.raises(ValueError, match=r"policy 'b': .*as a Categorical"):
        tdtorch.rank_policies(logs, {"a": torch.zeros_like, "b": lambda obs: 0 * obs + 0.7})
    with pytest.raises(ValueError, match="must map at least one name"):
        tdtorch.rank_policies(logs, [torch.zeros_like])
    logs["rho"] = logs.pop("log_prob") ** 2
    with pytest.raises(ValueError, match="describes only one"):
        tdtorch.rank_policies(logs, {"a": torch.zeros_like, "b": torch.ones_like}, method="dr")
