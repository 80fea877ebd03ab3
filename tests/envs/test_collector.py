import copy
import io
import logging
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gym_tasks import CloseCounter, Curriculum, Sampler, Series, create_noisy, create_normalized
from gymnasium import spaces
from gymnasium.envs.mujoco.hopper_v5 import HopperEnv
from gymnasium.wrappers import (
    FrameStackObservation,
    RecordEpisodeStatistics,
    TimeLimit,
    TransformReward,
)
from torch.distributions import Categorical, Normal
from toy_tasks import Corridor, Counter

from tdtorch._utils.trees import map_leaves
from tdtorch.envs import Collector, GymStream, SimulationError, migrate_stream_states, tasks

IMAGE = spaces.Box(0, 255, (4, 5, 3), np.uint8)
NESTED = spaces.Dict(
    image=IMAGE, rest=spaces.Tuple([spaces.Discrete(3, start=2), spaces.Box(-1, 1, (2,))])
)


def save_and_load(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def create_gaussian_behaviour(obs_size):
    network = torch.nn.Linear(obs_size, 1)  # float32
    return lambda obs: Normal(network(obs), 1.0)


class LazyConnection(Series):
    """Its flag describes a resource that a new environment does not have."""

    def __init__(self):
        self.is_connected, self.connection = False, None

    def reset(self, *, seed=None, options=None):
        if not self.is_connected:
            self.is_connected, self.connection = True, io.StringIO()
        self.connection.write("reset")
        return super().reset(seed=seed)


class CustomHopper(HopperEnv):
    """Changes its physics on each reset, and has attributes that cannot be saved."""

    def __init__(self):
        super().__init__()
        self.gravity, self.data_set = -9.0, np.zeros(10**6)
        self.logger, self.weights = logging.getLogger("hopper"), torch.ones(2, dtype=torch.bfloat16)
        self.cycle = [self.logger]
        self.cycle.append(self.cycle)

    def reset_model(self):
        self.gravity -= 0.5
        self.model.opt.gravity[2] = self.gravity
        return super().reset_model()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("steps", [1, 12, 27])  # 12 ends the episodes of Series and Curriculum
@pytest.mark.parametrize(
    "task",
    [
        "CartPole-v1",
        "Blackjack-v1",
        "Hopper-v5",
        Series,
        Curriculum,
        LazyConnection,
        create_normalized,
        lambda: RecordEpisodeStatistics(TimeLimit(CustomHopper(), 10)),
        lambda: FrameStackObservation(create_normalized("CartPole-v1"), 3),
    ],
)
def test_resume_is_exact(task, steps):
    collector, resumed = Collector(task, [1, 4], 2), Collector(task, [2, 3], 2)
    collector.rollout(steps)
    state = save_and_load(collector.state_dict())
    expected = collector.rollout(30)
    for _ in range(2):  # into new environments, and then into used ones
        resumed.load_state_dict(state)
        np.testing.assert_equal(resumed.rollout(30), expected)


def test_resume_keeps_objects_that_the_copies_share():
    log = []
    stream = GymStream(lambda: Curriculum(shared_log=log))
    stream.rollout(6)
    state = stream.state_dict()
    stream.rollout(3)
    stream.load_state_dict(state)
    stream.rollout(2)
    assert len(log) == 11


@pytest.mark.parametrize(
    ("saved_task", "task"),
    [
        (lambda: gymnasium.make("Pendulum-v1", g=5.0), "Pendulum-v1"),
        (lambda: Curriculum(scale=2.0), Curriculum),
    ],
)
def test_stream_rejects_state_of_another_task(saved_task, task):
    stream = GymStream(saved_task)
    stream.rollout(5)
    with pytest.raises(ValueError, match="led to another state"):
        GymStream(task).load_state_dict(stream.state_dict())
    with pytest.raises(ValueError, match="`envs` differ"):
        GymStream(saved_task, envs=2).load_state_dict(stream.state_dict())


def test_unrestorable_task_resumes_with_a_warning_and_new_episodes():
    collector = Collector(create_noisy, [0], 2)
    collector.rollout(3)
    with pytest.warns(RuntimeWarning, match="2 of 2 environments cannot be restored"):
        collector.load_state_dict(collector.state_dict())
    assert collector.rollout(6).elapsed[:, 0, 0].tolist() == [0, 1, 2, 3, 4, 0]


@pytest.mark.parametrize(
    ("name", "task", "start"),
    [("cartpole", "CartPole-v1", 0), ("hopper", "Hopper-v5", 0), ("corridor", Corridor, 5)],
)
def test_format_1_state_continues_as_it_did(name, task, start):
    stored = torch.load(Path(__file__).parents[1] / "fixtures" / "streams-1" / f"{name}.pt")
    collector, stream = Collector(task, [3, 8], 2), GymStream(task, envs=2)
    collector.load_state_dict(migrate_stream_states(stored["states"], collector.action_space))
    collector.load_state_dict(save_and_load(collector.state_dict()))
    stream.load_state_dict(stored["states"][0])
    rollout = collector.rollout(30)
    assert rollout.terminated.any()
    np.testing.assert_array_equal(stream.rollout(30).obs, rollout.obs[:, 0])
    for index, future in enumerate(stored["futures"]):
        future["action"] += start
        for field, expected in future.items():
            np.testing.assert_array_equal(getattr(rollout, field)[:, index], expected)


@pytest.mark.parametrize(
    ("task", "behaviour"),
    [("Hopper-v5", None), ("Taxi", None), ("Pendulum-v1", create_gaussian_behaviour(3))],
)
def test_seed_data_is_independent_of_other_seeds(task, behaviour):
    generator_state = torch.get_rng_state()
    together = Collector(task, [0, 7, 2], 3, behaviour).rollout(40)
    alone = GymStream(task, seed=7, envs=3, behaviour=behaviour).rollout(40)
    np.testing.assert_equal(map_leaves(lambda x: x[:, 1], tuple(together)), tuple(alone))
    assert len(np.unique(together.obs[0].reshape(9, -1), axis=0)) == 9
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_act_replaces_the_behaviour():
    def act(obs, step):
        obs[:] = -1  # which must not reach the rollout
        return np.full((2, 3, 1), step / 4)

    rollout = Collector(Counter, [0, 1], 3).rollout(3, act)
    assert rollout.log_prob is None
    assert rollout.reward[:, 1, 2].tolist() == [0, 0.25, 0.5]
    assert rollout.obs[:, 1, 2, 0].tolist() == [0, 1, 2]


def test_closed_collector_continues_exactly():
    task = CloseCounter(create_normalized)
    collector, uninterrupted = Collector(task, [0], 2), Collector(create_normalized, [0], 2)
    collector.rollout(25)
    uninterrupted.rollout(25)
    collector.close()
    collector.close()
    assert collector.state_dict() == uninterrupted.state_dict()
    assert task.open_count == 0
    np.testing.assert_equal(collector.rollout(20), uninterrupted.rollout(20))


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (IMAGE, spaces.Box(-1, 2, (2, 3))),
        (spaces.Box(0, 1, ()), spaces.Box(0, 1, ())),
        (spaces.Discrete(4, start=-1), spaces.Discrete(3, start=-1)),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiDiscrete([[2, 3]], start=[[-4, 1]])),
        (spaces.MultiBinary([2, 2]), spaces.MultiBinary(3)),
        (NESTED, spaces.Discrete(2)),
    ],
)
def test_spaces_keep_their_values(observation_space, action_space):
    def task():
        return Sampler(copy.deepcopy(observation_space), action_space)

    stream, resumed = GymStream(task, envs=2), GymStream(task, envs=2)
    state = save_and_load(stream.state_dict())
    rollout = stream.rollout(20)
    resumed.load_state_dict(state)
    np.testing.assert_equal(resumed.rollout(7).action, rollout.action[:7])
    np.testing.assert_allclose(rollout.reward, rollout.action.reshape(20, 2, -1).sum(2), atol=1e-6)

    resumed.load_state_dict(state)
    data = resumed.collect(20)
    env = task()
    expected = env.reset(seed=stream.collector._reset_keys[1, 0].item())[0]
    np.testing.assert_equal(map_leaves(lambda x: x[0, 1], rollout.obs), expected)
    is_nested = observation_space is NESTED
    np.testing.assert_array_equal(
        data.obs[20], spaces.flatten(observation_space, expected) if is_nested else expected
    )
    assert data.observation_space == observation_space
    if observation_space is IMAGE or is_nested:
        assert data.obs.dtype == (torch.float32 if is_nested else torch.uint8)


def test_collect_concatenates_the_copies():
    data = GymStream(Corridor, envs=2).collect(4)
    assert data.obs.argmax(1).tolist() == [0, 1, 2, 0] * 2
    assert data.terminated.tolist() == [False, False, True, False] * 2
    assert data.truncated.tolist() == [False, False, False, True] * 2
    assert torch.equal(data.reward, data.action.double() - 5)
    assert data.log_prob.exp().tolist() == pytest.approx([0.5] * 8)


def test_float32_policy_acts_in_a_discrete_space_with_a_start():
    network = torch.nn.Linear(3, 2)
    data = GymStream(Corridor, behaviour=lambda obs: Categorical(logits=network(obs))).collect(30)
    expected = Categorical(logits=network(data.obs.float())).log_prob(data.action - 5)
    torch.testing.assert_close(data.log_prob.float(), expected)


def test_uniform_actions_fill_the_action_space():
    data = GymStream("Pendulum-v1").collect(500)
    assert (data.action.min(), data.action.max()) == pytest.approx((-2, 2), abs=0.05)
    assert data.log_prob.exp().tolist() == pytest.approx([0.25] * 500)


@pytest.mark.parametrize(
    ("task", "action", "error", "message"),
    [
        (Counter, [[np.nan]], SimulationError, "action is not finite"),
        (Counter, [0.0], ValueError, r"shape \[1\], not \[1, 1\]"),
        (Corridor, [1], ValueError, "integers in Discrete"),
        (Corridor, [5.5], ValueError, "integers in Discrete"),
        (lambda: TransformReward(Counter(), lambda _: np.nan), [[0.0]], SimulationError, "reward"),
    ],
)
def test_invalid_values_raise(task, action, error, message):
    with pytest.raises(error, match=message):
        Collector(task, [0], 1).rollout(1, lambda obs, step: [action])


def test_mujoco_instability_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warning to a file
    env = gymnasium.make("Hopper-v5")
    stream = GymStream(lambda: env)
    env.unwrapped.data.qvel[:] = 1e30
    with pytest.raises(SimulationError, match="unstable"):
        stream.rollout(1)


@pytest.mark.parametrize("typed", ["Reacher-v5", "reacher-v5", "Reacher", "reacher"])
def test_task_ids_resolve_to_the_newest_version(typed):
    assert tasks.resolve_task_id(typed) == "Reacher-v5"
    assert tasks.resolve_task_id("Reacher-v4") == "Reacher-v4"


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("Reecher-v5", "the nearest is 'Reacher-v5'"),
        ("Hopper-v9", "the nearest is 'Hopper-v5'"),
        ("Hopper-v3", "retired; use 'Hopper-v5'"),
        ("no_such_module:Task-v0", "cannot build"),
    ],
)
def test_invalid_task_ids_raise(task, message):
    with pytest.raises(ValueError, match=message):
        GymStream(task)


@pytest.mark.parametrize(
    ("observation_space", "action_space", "message"),
    [
        (spaces.Text(3), spaces.Discrete(2), "unsupported space Text"),
        (IMAGE, IMAGE, "unsupported action space Box"),
        (IMAGE, spaces.Box(-np.inf, np.inf, (1,)), "needs bounded actions"),
    ],
)
def test_unsupported_spaces_raise_and_close(observation_space, action_space, message):
    task = CloseCounter(lambda: Sampler(observation_space, action_space))
    with pytest.raises(ValueError, match=message):
        GymStream(task, envs=2)
    assert task.open_count == 0
