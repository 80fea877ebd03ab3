"""Each example trains, under both critic updates, and TDRC's result ignores the reward's scale."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
OPTIONS = {
    "ddpg": "--steps 200 --warmup-steps 150 --batch-size 16",
    "dqn": "--steps 300 --warmup-steps 50 --batch-size 16",
    "ppo": "--steps 256 --envs 2 --rollout-length 32 --sequence-length 8 --epochs 1",
    "streaming_actor_critic": "--steps 120 --width 16",
}


def train_example(name, *options):
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    args = example["parser"].parse_args([*OPTIONS[name].split(), *options])
    return np.array(list(example["train_agent"](args)))


@pytest.mark.parametrize("name", OPTIONS)
def test_example_is_short_and_its_updates_change_returns(name):
    assert len((EXAMPLES / f"{name}.py").read_text().splitlines()) < 150
    variant = ("--lam", "0") if name == "streaming_actor_critic" else ("--critic", "td")
    results = train_example(name), train_example(name, *variant)
    assert all(len(result) and np.isfinite(result).all() for result in results)
    assert not np.array_equal(*results)


@pytest.mark.parametrize("name", ["ddpg", "dqn"])
def test_returns_are_independent_of_reward_scale(name):
    # Powers of two change no rounding, which training would amplify.
    small, large = (train_example(name, "--reward-scale", str(2.0**power)) for power in (-7, 7))
    np.testing.assert_array_equal(small, large)
