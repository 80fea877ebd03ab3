"""Checkpoints written by each released format open, and resume to that release's results."""

from pathlib import Path

import pytest
import torch
from stored_modules import (
    BUILDERS,
    categorical_policy,
    compute_outputs,
    create_logs,
    evaluate_policy,
    get_probe_obs,
)
from toy_tasks import counter

import tdtorch
from tdtorch.lightning import ActorCritic, OffPolicyEvaluation

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "modules-1"
FINAL_OUTPUTS = torch.load(FORMAT_1 / "final_outputs.pt")


@pytest.mark.parametrize("name", BUILDERS)
def test_format_1_checkpoint_resumes_to_released_result(name, fit):
    saved_records = torch.load(FORMAT_1 / f"{name}.ckpt")["tdtorch"]["records"]
    fit(module := BUILDERS[name](), FORMAT_1 / f"{name}.ckpt")
    assert module.transitions == module.settings.steps
    assert repr(module._records[: len(saved_records)]) == repr(saved_records)
    # Online, the behaviour's noise is drawn differently, so the last 100 transitions differ.
    tolerance = 0.1 if name == "online" else 1e-4
    outputs = compute_outputs(name, module)
    torch.testing.assert_close(outputs, FINAL_OUTPUTS[name], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["control", "discrete"])
def test_format_1_policy_state_loads(name):
    policy = tdtorch.load_policy(FORMAT_1 / f"{name}-policy.pt")
    torch.testing.assert_close(
        evaluate_policy(policy, get_probe_obs(name)), FINAL_OUTPUTS[name][-1]
    )


def test_format_1_checkpoints_open_without_a_trainer():
    agent = ActorCritic.load_from_checkpoint(FORMAT_1 / "online.ckpt", task=lambda: counter(3))
    policy, obs = tdtorch.load_policy(FORMAT_1 / "online.ckpt", seed=1), get_probe_obs("online")
    assert torch.equal(policy(obs).loc, agent.policy(seed=1)(obs).loc)
    assert len(agent.logs()) == 1000
    path = FORMAT_1 / "logs-emphasis.ckpt"
    module = OffPolicyEvaluation.load_from_checkpoint(
        path, task=create_logs(), policy=categorical_policy
    )
    saved_value = module.results.query("metric == 'value'")["value"].iloc[-1]
    assert module.critic("tderc", 1)(torch.eye(3)[:1]).item() == pytest.approx(
        saved_value, abs=1e-5
    )


def test_newer_format_is_rejected(tmp_path):
    checkpoint = torch.load(FORMAT_1 / "control.ckpt")
    checkpoint["tdtorch"]["format"] = 99
    torch.save(checkpoint, tmp_path / "new.ckpt")
    with pytest.raises(ValueError, match="has format 99"):
        tdtorch.load_policy(tmp_path / "new.ckpt")
