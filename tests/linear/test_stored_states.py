from pathlib import Path

import pytest
import torch
from optimizer_loop import save_and_load
from stored_linear import advance_objects, create_objects

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "linear-1.pt"


def load_objects(states):
    objects = create_objects()
    for name, state in states.items():
        objects[name].load_state_dict(state)
    return objects


def test_format_1_states_resume_to_the_released_outputs():
    stored = torch.load(FORMAT_1, weights_only=True)
    actual = advance_objects(load_objects(stored["states"]))
    for name, expected in stored["next_outputs"].items():
        tolerance = 1e-6 if expected.dtype == torch.float32 else 1e-13
        torch.testing.assert_close(actual[name], expected, rtol=tolerance, atol=tolerance)


def test_current_states_resume_exactly():
    objects = create_objects()
    advance_objects(objects)
    states = save_and_load({name: value.state_dict() for name, value in objects.items()})
    expected = advance_objects(objects)
    torch.testing.assert_close(advance_objects(load_objects(states)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 99}, "has format 99"), ({"weight": torch.zeros(3, 1, 3)}, "shape=")],
)
def test_incompatible_state_raises(change, message):
    sweep = create_objects()["etd"]
    with pytest.raises(ValueError, match=message):
        sweep.load_state_dict(sweep.state_dict() | change)
