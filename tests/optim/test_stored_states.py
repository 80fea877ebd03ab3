"""States written in format 1 load, and resume to the weights that their release reached."""

from pathlib import Path

import pytest
import torch
from stored_optimizers import CASES, FINAL_STEP, SAVED_STEP, build_run, train_steps

from tdtorch.metrics import RMSValueError

FIXTURES = torch.load(Path(__file__).parents[1] / "fixtures/optimizers-1/states.pt")


@pytest.mark.parametrize("name", CASES)
def test_format_1_state_resumes_to_released_weights(name):
    run = build_run(name)
    for component, state in zip(run, FIXTURES[name]["states"], strict=True):
        component.load_state_dict(state)
    train_steps(name, run, range(SAVED_STEP, FINAL_STEP))
    expected = FIXTURES[name]["final_weights"]
    torch.testing.assert_close(run[0].state_dict(), expected, rtol=0, atol=1e-13)


def test_format_1_metric_state_resumes():
    metric = RMSValueError()
    metric.load_state_dict(FIXTURES["metric"])
    metric.update(torch.tensor([5.0, 5.0]), torch.zeros(2))
    assert metric.compute() == 5.0
