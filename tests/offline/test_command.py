import json
import sys

import pytest
import torch
from logged_problems import FiniteProblem

import tdtorch
from tdtorch import cli

RUN = ["run", "quickstart", "--tasks", "CartPole-v1", "--steps", "500", "--seeds", "2"]
EVALUATE = ["evaluate", "logs.npz", "--policy"]
POLICIES = "def is_odd(obs):\n    return obs % 2\n\nalways_zero = lambda obs: 0 * obs\n"


@pytest.fixture(autouse=True)
def _write_inputs(in_process, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_policies", raising=False)
    tdtorch.Transitions(**FiniteProblem(0).collect(200, 5)).save("logs.npz")
    (tmp_path / "my_policies.py").write_text(POLICIES)


def test_evaluate_takes_the_logs_the_checkpoint_and_the_export_of_a_run(
    tmp_path, capsys, no_figures
):
    assert cli.main([*RUN, "--out", "run", "--save-logs"]) == 0
    logs, (checkpoint,) = "run/logs/CartPole-v1,seed=1.npz", tmp_path.glob("run/checkpoints/*")
    member, options = (
        ["--policy-method", "ace", "--policy-seed", "1"],
        ["--gamma", "0.8", "--steps", "5"],
    )
    outputs = ["--method", "PDIS", "--json", "out/report.json", "--figure", "out/report.svg"]
    assert (
        cli.main(["evaluate", logs, "--policy", str(checkpoint), *member, *options, *outputs]) == 0
    )
    policy = tdtorch.load_policy(checkpoint, "ace", 1)
    report = tdtorch.evaluate(logs, policy, 0.8, method="pdis", steps=5)
    assert str(report) in capsys.readouterr().out
    assert json.loads((tmp_path / "out/report.json").read_text()) == report.as_dict()
    assert "Coverage" in (tmp_path / "out/report.svg").read_text()

    assert cli.main(["export", str(checkpoint), *member, "--out", "policy.pt2"]) == 0
    assert cli.main(["evaluate", logs, "--policy", "policy.pt2", *options]) == 0
    assert str(tdtorch.evaluate(logs, policy.predict, 0.8, steps=5)) in capsys.readouterr().out


def test_policy_in_a_module_or_a_file(capsys):
    expected = tdtorch.evaluate("logs.npz", lambda obs: obs % 2, 1.0, horizon=5)
    for name in ("my_policies:is_odd", "./my_policies.py:is_odd"):
        assert cli.main([*EVALUATE, name, "--gamma", "1", "--horizon", "5"]) == 0
        assert capsys.readouterr().out == f"{expected}\n"


def test_rank_prints_saves_and_draws(tmp_path, capsys):
    policies = {
        "my_policies:is_odd": lambda obs: obs % 2,
        "my_policies:always_zero": torch.zeros_like,
    }
    outputs = ["--json", "ranking.json", "--figure", "ranking.svg"]
    assert cli.main(["rank", "logs.npz", "--policies", *policies, *outputs]) == 0
    expected = tdtorch.rank_policies("logs.npz", policies)
    assert capsys.readouterr().out == f"{expected}\n"
    assert json.loads((tmp_path / "ranking.json").read_text()) == expected.as_dict()
    assert "my_policies:always_zero" in (tmp_path / "ranking.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["my_policies.py"], "as in my_policies.py:policy"),
        (["my_policies:other"], "has no attribute other"),
        (["torch.nn:Linear"], "an instance of nn.Module"),
        (["absent.ckpt"], "No such file"),
        (["logs.npz"], " a checkpoint"),
        (["pickled.pt"], " a checkpoint"),
        (["my_policies:is_odd", "--json", "logs.npz"], "must end in .json"),
    ],
)
def test_invalid_commands_are_rejected(arguments, message, capsys):
    torch.save(torch.nn.Linear(4, 1), "pickled.pt")
    assert cli.main([*EVALUATE, *arguments]) == 1
    assert message in capsys.readouterr().err
