"""The Gymnasium experiments through the command line, at a small size."""

from pathlib import Path

import gymnasium
import pandas as pd
import pytest
import torch
from PIL import Image
from study_commands import SMALL_GYM, assert_same_results, run_study

import tdtorch
from tdtorch import cli
from tdtorch.data import read_logs
from tdtorch.studies.experiments import targets

pytestmark = pytest.mark.usefixtures("no_figures")


def test_control_preset_reports_baselines_and_ratios_and_saves_a_video():
    arguments = "run mujoco-control --out . --tasks Fork --methods tderc --seeds 2 --steps 2000"
    assert cli.main([*arguments.split(), "--video", "--set", "evaluations=1"]) == 0
    summary = pd.read_csv("summary.csv").set_index(["metric", "method"])
    assert summary["final"]["return", "random"] == pytest.approx(1.5, abs=0.8)
    assert summary["final"]["return", "tderc"] > 2.5
    assert summary["exact_emphasis"]["return", "tderc"] == pytest.approx(1.99, abs=0.05)
    with Image.open("videos/Fork-v0.gif") as video:
        assert video.n_frames > 1


def test_evaluation_reports_the_error_of_its_monte_carlo_reference():
    study = "evaluation: {tasks: Hopper-v5, methods: td, steps: 100, states: 20, evaluations: 1}"
    assert run_study(study, ".") == 0
    values = pd.read_csv("results.csv").query("step == 0").set_index("metric")["value"]
    assert 0 < values["monte_carlo_error"] < values["constant_error"] < values["value_error"]
    ratio = values["value_error"] / values["constant_error"]
    assert values["relative_error"] == pytest.approx(ratio**2)


@pytest.mark.parametrize(("task", "baseline"), [("Reacher-v5", -9), ("HalfCheetah-v5", 300)])
def test_shipped_policies_are_trained(task, baseline):
    policy, total = tdtorch.load_policy(targets.get_policy_path(task)), 0
    with gymnasium.make(task) as env:
        obs, truncated = env.reset(seed=0)[0], False
        while not truncated:
            obs, reward, _, truncated, _ = env.step(policy.predict(obs, deterministic=True))
            total += reward
    assert total > baseline


def test_results_are_independent_of_thread_count_and_shards():
    study = "online: {tasks: Hopper-v5, steps: 30, warm_up: 0, evaluations: 1}"
    assert run_study(study, "together", "--seeds", "2") == 0
    torch.set_num_threads(2)
    try:
        assert [run_study(study, "apart", "--seeds", seeds) for seeds in "12"] == [0, 0]
    finally:
        torch.set_num_threads(1)
    assert_same_results("apart", "together")


def test_logger_and_logs_are_written(capsys):
    study = f"control: {{tasks: Counter-v0, methods: gem, {SMALL_GYM}}}"
    assert run_study(study, "out", "--logger", "CSV", "--save-logs") == 0
    logged = pd.read_csv("out/loggers/Counter-v0/version_0/metrics.csv")["return/gem"].dropna()
    results = pd.read_csv("out/results.csv").query("metric == 'return'")
    assert logged.tolist() == pytest.approx(results["value"].tolist())
    assert len(read_logs("out/logs/Counter-v0,seed=0.npz")) == 100

    assert run_study(study, "board", "--logger", "tensorboard") == 0
    assert b"return/gem" in next(Path("board/loggers").rglob("events.*")).read_bytes()
    assert run_study(study, "board", "--save-logs") == 1
    assert "finished without --save-logs" in capsys.readouterr().err
