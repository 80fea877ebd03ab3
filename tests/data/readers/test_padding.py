import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode
from sample_logs import (
    assert_transitions_equal,
    derive_next_obs,
    generate_episodes,
    make_arrays,
    make_table,
    omit,
)

from tdtorch import Transitions
from tdtorch.data import read_logs

HORIZON, GOAL_STEPS = 20, [12, 20, 5, 14, 20, 9, 16, 11]  # 20 means that the goal is not reached


def make_maze_logs(leaves_goal=False):
    """Return episodes that run on at the goal until the timeout, and their true transitions."""
    arrays = make_arrays([HORIZON] * 8, [False] * 8)
    step, goal_step = np.tile(np.arange(HORIZON), 8), np.repeat(GOAL_STEPS, HORIZON)
    arrays["terminated"] = (step >= goal_step) & ~(leaves_goal & (step == goal_step + 2))
    return arrays, {name: values[step <= goal_step] for name, values in arrays.items()}


@pytest.mark.parametrize("leaves_goal", [False, True])
@pytest.mark.parametrize("has_next_obs", [False, True])
@pytest.mark.parametrize("boundary", ["timeouts", "episode", "episode_terminals", "time_limit"])
def test_rows_after_a_repeated_terminal_flag_are_dropped(boundary, has_next_obs, leaves_goal):
    arrays, expected = make_maze_logs(leaves_goal)
    timeouts = arrays.pop("truncated")
    arrays[boundary] = np.repeat(range(8), HORIZON) if boundary == "episode" else timeouts
    arrays = omit(arrays, "time_limit", None if has_next_obs else "next_obs")
    data = read_logs(arrays, time_limit=HORIZON if boundary == "time_limit" else None)
    assert_transitions_equal(data, expected if has_next_obs else derive_next_obs(expected))


@pytest.mark.parametrize("has_next_obs", [False, True])
def test_repeated_flags_without_timeouts_are_resolved_by_the_observations(has_next_obs):
    lengths = [9, 12, 8, 10, 11]
    arrays = make_arrays(lengths, [True] * 5)
    steps_left = np.concatenate([np.arange(length)[::-1] for length in lengths])
    arrays["terminated"] = steps_left <= 2
    expected = {name: values[steps_left >= 2] for name, values in arrays.items()}
    data = read_logs(arrays if has_next_obs else omit(arrays, "next_obs"))
    assert_transitions_equal(data, expected if has_next_obs else derive_next_obs(expected))


def test_repeated_flags_in_transitions_are_dropped_but_load_keeps_them(tmp_path):
    arrays, expected = make_maze_logs()
    assert_transitions_equal(read_logs(Transitions(**arrays)), expected)
    Transitions(**arrays).save(tmp_path / "logs.npz")
    assert_transitions_equal(Transitions.load(tmp_path / "logs.npz"), arrays)


@pytest.mark.parametrize("fraction", [0.1, 0.5, 0.9, 1])
@pytest.mark.parametrize("seed", range(5))
def test_one_step_episodes_are_kept(fraction, seed):
    rng = np.random.default_rng(seed)
    lengths = np.where(rng.random(60) < fraction, 1, rng.integers(2, 7, 60))
    arrays = make_arrays(lengths, lengths < 6, seed)
    assert_transitions_equal(read_logs(arrays), arrays)
    assert_transitions_equal(read_logs(omit(arrays, "next_obs")), derive_next_obs(arrays))


def test_end_flag_inside_a_labelled_episode_is_rejected():
    table = make_table(labelled=True)
    table.loc[4, "terminated"] = True
    with pytest.raises(ValueError, match=r"terminated is set, but by episode the same.*row 4"):
        read_logs(table)


def make_step_rows(final_reward):
    """Return RLDS's layout, in which each episode has one more row for its final observation."""
    rows = []
    for index, episode in enumerate(generate_episodes()):
        last = len(episode["rewards"])
        for step, obs in enumerate(episode["observations"]):
            row = {"episode": index, "observation": obs, "is_first": step == 0}
            row |= {"is_last": step == last, "discount": 1.0 * (step < last)}
            row["is_terminal"] = step == last and episode["terminations"][-1]
            for name in ("actions", "rewards", "log_prob"):
                row[name] = (
                    episode[name][step] if step < last else final_reward + 0 * episode[name][0]
                )
            rows.append(row)
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


@pytest.mark.parametrize(
    ("final_reward", "omitted"),
    [
        (0, ["episode"]),
        (0, []),
        (np.nan, ["is_first"]),
        (np.nan, ["is_first", "is_last", "discount"]),
    ],
)
def test_final_observation_rows_become_next_obs(final_reward, omitted):
    assert_transitions_equal(read_logs(omit(make_step_rows(final_reward), *omitted)))


def test_is_last_with_a_reward_in_every_row_marks_transitions():
    arrays = make_arrays()
    flags = {
        "is_terminal": arrays["terminated"],
        "is_last": arrays["terminated"] | arrays["truncated"],
    }
    data = read_logs(omit(arrays, "next_obs", "terminated", "truncated") | flags)
    assert_transitions_equal(data, derive_next_obs(arrays))


def test_rewards_that_may_belong_to_the_previous_row_are_rejected():
    rows = make_step_rows(0)
    with pytest.raises(ValueError, match="reward for arriving in a row or for leaving it"):
        read_logs(rows | {"rewards": np.roll(rows["rewards"], 1)})


def test_zero_padding_after_an_episode_end_is_dropped():
    table = make_table(labelled=True).set_index(["episode", "step"]).astype(float)
    index = [(f"e{episode}", step) for episode in range(4) for step in range(6)]
    assert_transitions_equal(read_logs(table.reindex(index, fill_value=0)))


@pytest.mark.parametrize("column", ["step", "episode_starts"])
def test_episode_whose_first_rows_are_missing_is_dropped(column):
    step = make_table(labelled=True)["step"].to_numpy()
    arrays = make_arrays() | {column: step if column == "step" else step == 0}
    data = read_logs({name: values[1:] for name, values in arrays.items()})
    assert_transitions_equal(data, {name: values[3:] for name, values in make_arrays().items()})


def collect_vector_logs(task, mode, step_count=300):
    """Return a naive loop's log of two environments, and the set of their true transitions."""
    transitions = set()

    class Recorder(gymnasium.Wrapper):
        def reset(self, **options):
            self.obs, info = self.env.reset(**options)
            self.is_start = True
            return self.obs, info

        def step(self, action):
            result = self.env.step(action)
            transitions.add(describe(self.obs, result[0], result[1], result[2], self.is_start))
            self.obs, self.is_start = result[0], False
            return result

    factories = [lambda: Recorder(gymnasium.make(task, max_episode_steps=20))] * 2
    envs = gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=mode)
    obs, rows = envs.reset(seed=0)[0], []
    envs.action_space.seed(0)
    for _ in range(step_count):
        next_obs, reward, terminated, truncated, _ = envs.step(envs.action_space.sample())
        rows.append((obs, next_obs, reward, terminated, truncated, np.arange(2)))
        obs = next_obs
    envs.close()
    names = "obs", "next_obs", "reward", "terminated", "truncated", "env"
    return dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True)), transitions


def describe(obs, next_obs, reward, terminated, is_start):
    next_obs = None if terminated else tuple(np.ravel(next_obs).tolist())
    return tuple(np.ravel(obs).tolist()), next_obs, float(reward), bool(is_start)


@pytest.mark.parametrize("omitted", ["next_obs", None])
@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_autoreset_logs_give_only_true_transitions(task, mode, omitted):
    arrays, expected = collect_vector_logs(task, mode)
    data = read_logs(omit(arrays, omitted))
    fields = data.obs, data.next_obs, data.reward, data.terminated, data.done.roll(1)
    fields[-1][0] = True
    assert set(map(describe, *(field.numpy() for field in fields))) <= expected
    assert len(data) >= 600 - 2 * (arrays["terminated"] | arrays["truncated"]).sum() - 2


@pytest.mark.parametrize("episode_count", [4, 10, 200])
def test_first_steps_without_reward_are_not_mistaken_for_resets(episode_count):
    """Each episode walks from one of states 0 to 3 to state 7, with random features."""
    for rng in map(np.random.default_rng, range(40)):
        states = np.concatenate([np.arange(x, 8) for x in rng.integers(4, size=episode_count)])
        arrays = {"obs": rng.normal(size=(8, 2))[states], "reward": 1.0 * (states == 7)}
        data = read_logs(arrays | {"terminated": states == 7, "truncated": states < 0})
        assert len(data) == len(states)


@pytest.mark.parametrize("seed", range(5))
def test_continuous_stream_in_segments_keeps_every_row(seed):
    rows = np.arange(200)
    arrays = make_arrays([200], [False], seed)
    arrays |= {"truncated": rows % 10 == 9, "terminated": rows % 50 == 3}
    assert_transitions_equal(read_logs(arrays), arrays)
