import copy
import dataclasses
import multiprocessing

import gymnasium
import numpy as np
import pytest

from tdtorch.envs import Collector, GymStream, SimulationError, Simulators, returns, visited_states
from tdtorch.envs.mujoco_simulator import THREAD_LIMIT_VARIABLE, select_thread_count
from tdtorch.envs.mujoco_tasks import MUJOCO_TASKS

# Random actions end an episode of the others within about 40 steps.
STEPS = {"Ant-v5": 120, "Reacher-v5": 110, "Pusher-v5": 110}


@pytest.mark.parametrize("task_id", MUJOCO_TASKS)
def test_steps_equal_gymnasium_across_resets_and_restores(task_id, monkeypatch):
    monkeypatch.setenv(THREAD_LIMIT_VARIABLE, "2")
    envs = [gymnasium.make(task_id) for _ in range(3)]
    simulator, generator = Simulators(task_id, 3), np.random.default_rng(0)
    space = envs[0].action_space
    assert simulator.releases_gil
    assert (simulator.observation_space, simulator.action_space) == (
        envs[0].observation_space,
        space,
    )

    def reset(indices):
        seeds = generator.integers(2**32, size=len(indices)).tolist()
        simulator.reset(np.array(indices), seeds)
        for index, seed in zip(indices, seeds, strict=True):
            np.testing.assert_array_equal(simulator.obs[index], envs[index].reset(seed=seed)[0])

    reset([0, 1, 2])
    end_count = 0
    for step in range(STEPS.get(task_id, 60)):
        if step % 17 == 16:  # continue in a new simulator, with the copies in another order
            states = [simulator.get_state(index) for index in (2, 0, 1)]
            simulator, envs = Simulators(task_id, 3), [envs[2], envs[0], envs[1]]
            simulator.restore(np.arange(3), states)
        indices = np.array([0, 2]) if step % 5 == 4 else np.arange(3)
        actions = 1.2 * generator.uniform(space.low, space.high, (len(indices), *space.shape))
        outcomes = zip(indices, actions, *simulator.step(actions, indices), strict=True)
        for index, action, reward, terminated, truncated in outcomes:
            expected = envs[index].step(action.clip(space.low, space.high).astype(np.float32))
            np.testing.assert_array_equal(simulator.obs[index], expected[0])
            assert (reward, terminated, truncated) == expected[1:4]
            if terminated or truncated:
                end_count += 1
                reset([index])
        if step == 5:
            reset([1])
    assert end_count or task_id in ("HalfCheetah-v5", "HumanoidStandup-v5", "Swimmer-v5")


@pytest.mark.parametrize(
    ("task_id", "field", "index", "value"),
    [
        ("Hopper-v5", "qpos", 1, 0.6),
        ("Hopper-v5", "qvel", 0, 150.0),
        ("Walker2d-v5", "qpos", 1, 2.1),
        ("Walker2d-v5", "qpos", 2, -1.1),
        ("Ant-v5", "qpos", 2, -1.0),
        ("Humanoid-v5", "qpos", 2, 2.1),
        ("HumanoidStandup-v5", "qvel", 2, -60.0),  # the impact cost reaches its maximum
        ("InvertedDoublePendulum-v5", "qpos", 0, 1.1),  # the joint limit exerts a force
    ],
)
def test_rare_states_equal_gymnasium(task_id, field, index, value):
    env, simulator = gymnasium.make(task_id), Simulators(task_id, 1)
    env.reset(seed=0)
    simulator.reset(np.array([0]), [0])
    getattr(env.unwrapped.data, field)[index] = getattr(simulator._data, field)[0, index] = value
    action = np.zeros(env.action_space.shape, np.float32)
    for step in range(3):
        obs, reward, terminated = env.step(action)[:3]
        actual_reward, actual_terminated, _ = simulator.step(action[None])
        np.testing.assert_array_equal(simulator.obs[0], obs)
        assert (actual_reward, actual_terminated) == (reward, terminated), step


@pytest.mark.parametrize("task_id", ["Ant-v5", "Hopper-v5"])
def test_results_are_independent_of_thread_count(task_id, monkeypatch):
    rollouts = []
    for thread_count in (1, 3):
        monkeypatch.setenv(THREAD_LIMIT_VARIABLE, str(thread_count))
        with Collector(task_id, [0, 1], 3) as collector:
            assert collector.simulator.thread_count == thread_count
            rollouts.append(collector.rollout(40))
    np.testing.assert_equal(*rollouts)


def test_thread_count_follows_the_work_and_the_limit(monkeypatch):
    monkeypatch.setenv(THREAD_LIMIT_VARIABLE, "16")
    counts = [
        select_thread_count(*work) for work in [(20, 1), (20, 3), (20, 10), (400, 5), (70, 50)]
    ]
    assert counts == [1, 1, 5, 5, 16]
    monkeypatch.setenv(THREAD_LIMIT_VARIABLE, "all")
    with pytest.raises(ValueError, match=f"{THREAD_LIMIT_VARIABLE} must be an integer"):
        select_thread_count(20, 1)


def test_returns_past_the_time_limit_equal_gymnasium():
    def act(obs):
        return np.tanh(obs[:, :2])

    def task():
        return gymnasium.make("Reacher-v5")

    states = visited_states(task, 2)  # which the batched simulator restores by their actions
    for gamma in (0.95, None):
        expected = returns(Simulators(task, 3), act, [5, *states], gamma)
        actual = returns(Simulators("Reacher-v5", 4), act, [5, *states], gamma)
        np.testing.assert_array_equal(actual, expected)


def test_modified_registration_goes_through_gymnasium(monkeypatch):
    spec = dataclasses.replace(gymnasium.spec("Hopper-v5"), kwargs={"healthy_reward": 100.0})
    monkeypatch.setitem(gymnasium.registry, "Hopper-v5", spec)
    assert GymStream("Hopper-v5").rollout(1).reward > 90


def test_state_of_a_task_with_equal_shapes_is_rejected():
    with pytest.raises(ValueError, match="'Walker2d-v5', not 'HalfCheetah-v5'"):
        GymStream("HalfCheetah-v5").load_state_dict(GymStream("Walker2d-v5").state_dict())


def test_copied_stream_has_the_same_future():
    stream = GymStream("Hopper-v5", envs=2)
    stream.rollout(7)
    np.testing.assert_equal(copy.deepcopy(stream).rollout(30), stream.rollout(30))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_process_has_the_same_future(monkeypatch):
    monkeypatch.setenv(THREAD_LIMIT_VARIABLE, "2")
    stream = GymStream("Ant-v5", envs=2)
    stream.rollout(7)
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    context.Process(target=lambda: sender.send(stream.rollout(5).obs), daemon=True).start()
    assert receiver.poll(60)
    np.testing.assert_array_equal(receiver.recv(), stream.rollout(5).obs)


def test_instability_raises(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo logs its warning to a file
    collector = Collector("HalfCheetah-v5", [0], 3)
    collector.simulator._data.qvel[1] = 1e30
    with pytest.raises(SimulationError, match="unstable"):
        collector.rollout(1)
