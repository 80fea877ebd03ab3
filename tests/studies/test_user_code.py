"""Optimizers, networks and tasks that a study file names as `module:name`."""

import sys
from pathlib import Path

import fake_slurm
import numpy as np
import pandas as pd
import pytest
import torch
from study_commands import SMALL_GYM, assert_same_results, run_study

import tdtorch
from tdtorch import cli

pytestmark = pytest.mark.usefixtures("no_figures")

MODULE = """
import gymnasium, torch, tdtorch

class MyTDERC(tdtorch.TDERC): pass
class MyTDRC(tdtorch.TDRC): pass

def build_encoder(space):
    return torch.nn.Sequential(torch.nn.Linear(space.shape[0], 3), torch.nn.Tanh())

def build_task():
    return gymnasium.make("CartPole-v1", max_episode_steps=5)

if "MyTask-v0" not in gymnasium.registry:
    gymnasium.register("MyTask-v0", build_task)
"""
CONTROL = f"""
control: {{tasks: "my_code:build_task", methods: [tderc, "my_code:MyTDERC"], {SMALL_GYM},
           encoder: "my_code:build_encoder", critic_optimizer: "my_code:MyTDRC",
           actor_lr: {{tderc: 0.1, MyTDERC: 0.1}}}}
"""


@pytest.fixture(autouse=True)
def _user_module():
    Path("project").mkdir()
    Path("project/my_code.py").write_text(MODULE)
    Path("project/study.yaml").write_text(CONTROL)
    yield
    sys.modules.pop("my_code", None)


def run_project(output_directory, *flags):
    return cli.main(["run", "project/study.yaml", "--out", output_directory, *flags])


def assert_same_values(rows, method, other):
    actual, expected = (rows.query("method == @name")["value"] for name in (method, other))
    assert len(actual)
    np.testing.assert_array_equal(actual, expected)


def test_user_code_runs_locally_and_on_slurm_and_exports(monkeypatch, capsys):
    assert run_project("local", "--methods", "tderc") == 0
    assert run_project("local") == 0
    assert_same_values(pd.read_csv("local/results.csv"), "mytderc", "tderc")
    assert set(pd.read_csv("local/summary.csv")["task"]) == {"my_code:build_task"}

    fake_slurm.install_commands("bin", monkeypatch)
    assert run_project("cluster", "--launcher", "slurm") == 0
    assert_same_results("cluster", "local")

    checkpoint = "local/checkpoints/my_code%3Abuild_task.ckpt"
    export = ["export", checkpoint, "--out", "policy.pt2", "--policy-method", "mytderc"]
    assert cli.main(export) == 1
    assert "loading never imports code" in capsys.readouterr().err
    assert cli.main([*export, "--encoder", "project/my_code.py:build_encoder"]) == 0
    policy = tdtorch.load_policy(checkpoint, encoder=sys.modules["my_code"].build_encoder)
    obs = torch.randn(50, 4)
    actual = torch.export.load("policy.pt2").module()(obs)
    np.testing.assert_array_equal(actual, policy.predict(obs.numpy(), deterministic=True))


def test_user_optimizers_match_their_base_classes_on_finite_problems():
    Path("my_code.py").write_text(MODULE)
    flags = ["--methods", "tderc", "tdrc", "my_code:MyTDERC", "my_code.py:MyTDRC"]
    study = "emphasis: &x {tasks: boyan, steps: 200, lr: [0.1, 0.01]}\nvalues: *x"
    assert run_study(study, "out", *flags) == 0
    rows = pd.read_csv("out/results.csv")
    assert_same_values(rows, "mytderc", "tderc")
    assert_same_values(rows, "mytdrc", "tdrc")
    assert set(rows.query("experiment == 'emphasis'")["method"]) == {"tderc", "mytderc"}


@pytest.mark.parametrize(
    ("setting", "flags"),
    [
        ("tasks: 'my_code:MyTask-v0'", "--tasks my_code:MyTask-v0"),
        ("tasks: Fork, methods: 'my_code:MyTDERC'", "--methods my_code:MyTDERC"),
        ("tasks: Fork, encoder: 'my_code:build_encoder'", "--set encoder=my_code:build_encoder"),
        (
            "tasks: Fork, sweep: {critic_optimizer: ['my_code:MyTDRC']}",
            "--set sweep.critic_optimizer=[my_code:MyTDRC]",
        ),
    ],
)
def test_run_directory_never_causes_an_import(setting, flags, capsys):
    Path("my_code.py").write_text(MODULE)
    assert run_study(f"control: {{{setting}, {SMALL_GYM}}}", "out") == 0
    del sys.modules["my_code"]
    assert cli.main(["plot", "out"]) == 0
    commands = [["run", "out/config.yaml", "--out", name] for name in ("out", "copy")]
    if "my_code:MyTask" not in setting:  # the stored value fills in what this file leaves out
        Path("plain.yaml").write_text(f"control: {{tasks: Fork, {SMALL_GYM}}}")
        commands.append(["run", "plain.yaml", "--out", "out", "--seeds", "2"])
    for command in commands:
        assert cli.main(command) == 1
        assert "name it again" in capsys.readouterr().err
    assert "my_code" not in sys.modules
    assert cli.main([*commands[0], *flags.split()]) == 0
