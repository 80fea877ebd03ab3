import io
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from study_commands import read_files, run_study

from tdtorch import cli

pytestmark = pytest.mark.usefixtures("in_process")


def test_run_writes_its_directory_and_plot_redraws_it(capsys):
    assert cli.main(["run", "smoke", "--out", "out", "--steps", "200"]) == 0
    output = capsys.readouterr()
    assert "100%" in output.err
    assert len(output.out.splitlines()) < 20
    results = pd.read_csv("out/results.csv")
    assert ",".join(results) == "task,method,seed,step,metric,value,lr,secondary_decay"
    final = results.query("metric == 'return' and step == 200 and method == 'tderc'")
    assert f"{final['value'].mean():.3g}" in output.out
    assert "torch" in yaml.safe_load(Path("out/config.yaml").read_text())["versions"]
    suffixes = ["", "-differences", "-excursion", "-emphasis", "-effective-sample-share"]
    expected = {"emphasis", "emphasis-differences", *(f"control{suffix}" for suffix in suffixes)}
    assert {path.stem for path in Path("out/figures").iterdir()} == expected

    Path("copy").mkdir()
    Path("copy/config.yaml").write_bytes(Path("out/config.yaml").read_bytes())
    results.query("task != 'Reacher-v5'").to_csv("copy/results.csv", index=False, sep="\t")
    assert cli.main(["plot", "copy"]) == 0
    actual, expected = (Path(name, "figures/emphasis.png") for name in ("copy", "out"))
    assert actual.read_bytes() == expected.read_bytes()

    stored = read_files("out")
    assert cli.main(["run", "smoke", "--out", "out", "--steps", "3000"]) == 1
    assert "control.steps=200 stored, but 3000 requested" in capsys.readouterr().err
    assert cli.main(["run", "walks", "--out", "out"]) == 1
    assert "holds another study" in capsys.readouterr().err
    assert read_files("out") == stored


def test_schedule_study_has_a_panel_per_sampling_and_step_size_choice():
    study = "mine: {kind: schedules, tasks: random, steps: 3000, evaluations: 2, lr: [1, 1e-6]}"
    assert run_study(study, "out") == 0
    summary = pd.read_csv("out/summary.csv").set_index(["method", "sampling", "step_sizes"])
    assert len(summary) == 3 * 2 * 2
    stated, tuned = summary.sort_index().loc["exponential", "markov"]["final"]
    assert tuned < stated / 2
    assert Path("out/figures/mine.png").exists()


def test_divergence_is_reported_on_a_cp1252_stdout(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    study = (
        "γ: {kind: emphasis, tasks: baird-aliased, lr: 9, steps: 9000, seeds: 2, sensitivity: on}"
    )
    Path("unstable.yaml").write_text(study, encoding="utf-8")
    assert cli.main(["run", "unstable.yaml"]) == 0
    stdout.flush()
    assert b"2 diverged" in stdout.buffer.getvalue()
    assert Path("runs/unstable/figures/γ-sensitivity.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run quickstrat", "the nearest is 'quickstart'"),
        ("run missing.yaml", "no file missing.yaml"),
        ("run smoke --methods offpac", "the nearest is 'off-pac'"),
        ("run smoke --tasks Reacher-v5 Hoper-v5", "the nearest is 'Hopper-v5'"),
        ("run smoke --tasks baird-onehot", "the nearest is 'baird-one-hot'"),
        ("run smoke --tasks Hopper-v3", "is retired; use 'Hopper-v5'"),
        ("run smoke --tasks math:sin", "cannot build task"),
        ("run smoke --tasks builtins:dict", "must return a gymnasium.Env"),
        ("run smoke --workers 0", "workers must"),
        ("run smoke --steps -5", "steps must"),
        ("run smoke --seeds nan", "seeds must"),
        ("run smoke --device gpu", "unknown device"),
        ("run smoke --device cuda:99", "not available"),
        ("run smoke --logger tensorbord", "the nearest is 'tensorboard'"),
        ("run smoke --logger nowhere:Logger", "cannot be loaded"),
        ("run smoke --slurm partition=gpu", "needs --launcher slurm"),
        ("run smoke --launcher slurm --slurm gpu", "takes NAME=VALUE"),
        ("run smoke --tasks Humanoid --steps 1e9 --set replay_size=1e9", "need about 5,"),
        ("plot nowhere", "not a run directory"),
        ("export agent.ckpt --out agent.ckpt", "must end in .pt2"),
        ("export agent.ckpt --out policy.pt2", "No such file"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(arguments, message, capsys):
    assert cli.main(arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(Path().iterdir())


@pytest.mark.parametrize("arguments", ["", "run smoke --steps many", "run nothing"])
def test_process_exits_non_zero_with_one_line(arguments):
    command = [sys.executable, "-m", "tdtorch", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode
    assert len((result.stdout + result.stderr).splitlines()) == 1


@pytest.mark.parametrize("name", ["results.csv", "config.yaml"])
def test_foreign_files_are_not_overwritten(name):
    Path(name).write_text("mine: 1")
    assert cli.main(["run", "smoke", "--out", "."]) == 1
    assert read_files(".") == {Path(name): b"mine: 1"}


def test_list_names_presets_and_checkout_studies(capsys):
    assert cli.main(["list"]) == 0
    assert {"quickstart", "mujoco-control-tuning"} < set(capsys.readouterr().out.split())


HEAVY = {"lightning", "mujoco", "numba", "matplotlib", "gymnasium", "torchmetrics", "pandas"}


@pytest.mark.parametrize(
    ("code", "banned"),
    [
        ("import tdtorch.cli; tdtorch.cli.main(['list'])", HEAVY | {"torch", "numpy"}),
        ("import tdtorch.studies.reporting.report", {"torch", "gymnasium", "scipy.stats"}),
        ("import tdtorch as t; t.TDERC, t.ExponentialHorizonLR, t.nn", HEAVY),
    ],
)
def test_imports_load_only_what_they_need(code, banned):
    script = f"{code}; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not banned & set(loaded)
