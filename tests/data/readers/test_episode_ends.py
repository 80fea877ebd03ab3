import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sample_logs import (
    TIME_LIMIT,
    assert_transitions_equal,
    derive_next_obs,
    make_arrays,
    make_table,
    omit,
)

from tdtorch import Transitions
from tdtorch.data import read_logs


def encode_ends(arrays, names):
    """Replace `terminated` and `truncated` by the columns `names`."""
    done = arrays["terminated"] | arrays["truncated"]
    starts = np.roll(done, 1)
    rows = np.arange(len(done))
    step = rows - np.maximum.accumulate(rows * starts)
    columns = arrays | {
        "done": done,
        "not_done": 1.0 - done,
        "episode_terminals": 1.0 * done,
        "terminal_or_timeout": done,
        "is_terminal": arrays["terminated"],
        "TimeLimit.truncated": np.where(arrays["truncated"], 1, np.nan),
        "episode_starts": starts,
        "episode": np.cumsum(starts),
        "step": step,
        "t": step + 1,
    }
    encoded = {name.partition("=")[0]: columns[name.rpartition("=")[2]] for name in names.split()}
    return omit(arrays, "terminated", "truncated") | encoded


UNAMBIGUOUS = [
    "terminated truncated",
    "terminated done",
    "truncated done",
    "done=terminated truncated",
    "terminated episode_terminals",
    "is_terminal episode",
    "is_terminal episode_starts",
    "terminated step",
    "done TimeLimit.truncated",
    "terminal=done TimeLimit.truncated",
]
NEED_TIME_LIMIT = ["done", "not_done", "episode", "episode_starts", "step", "episode truncated"]
EPISODES = st.lists(st.one_of(st.tuples(st.integers(1, 3), st.just(True)), st.just((4, False))))


@pytest.mark.parametrize("names", UNAMBIGUOUS + NEED_TIME_LIMIT)
@settings(max_examples=15, derandomize=True, deadline=None)
@given(episodes=EPISODES, has_next_obs=st.booleans())
def test_every_encoding_of_episode_ends_gives_the_true_flags(names, episodes, has_next_obs):
    if "step" in names:  # a step that stays at 0 is indistinguishable from a duplicated row
        episodes = [episode for episode in episodes if episode[0] > 1]
    arrays = make_arrays(*zip((2, True), (4, False), *episodes, (4, False), strict=True))
    encoded = encode_ends(arrays, names)
    time_limit = TIME_LIMIT if names in NEED_TIME_LIMIT else None
    data = read_logs(encoded if has_next_obs else omit(encoded, "next_obs"), time_limit=time_limit)
    data.truncated[-1] = True  # a last row with no flag counts as truncated
    assert_transitions_equal(data, arrays if has_next_obs else derive_next_obs(arrays))


@pytest.mark.parametrize("names", NEED_TIME_LIMIT)
def test_ends_of_unknown_kind_require_the_time_limit(names):
    message = rf"{names.split()[0]} alone cannot tell.*--time-limit.*longest here has 4"
    with pytest.raises(ValueError, match=message):
        read_logs(encode_ends(make_arrays([3, 4, 2], [True, False, True]), names))


@pytest.mark.parametrize("names", UNAMBIGUOUS + NEED_TIME_LIMIT)
def test_time_limit_below_an_episode_length_is_rejected(names):
    with pytest.raises(ValueError, match="past the time limit of 3 steps in row 6"):
        read_logs(encode_ends(make_arrays([3, 4, 2], [True, False, True]), names), time_limit=3)


LONG = make_arrays([19, 7, 19, 19, 19, 12, 19], [False, True, False, False, False, True, False])


@pytest.mark.parametrize("omitted", ["next_obs", None])
@pytest.mark.parametrize("time_limit", [5, 18, 20, 38, 1000])
def test_time_limit_that_the_observations_contradict_is_rejected(time_limit, omitted):
    arrays = omit(LONG, "truncated", omitted)
    with pytest.raises(ValueError, match=r"show a reset every 19 steps\. Give time_limit=19"):
        read_logs(arrays, time_limit=time_limit)
    expected = derive_next_obs(LONG) if omitted else LONG
    assert_transitions_equal(read_logs(arrays, time_limit=19), expected)


def test_time_limit_is_contradicted_by_returns_to_the_start_that_are_no_jumps():
    obs = np.random.default_rng(0).normal(size=(8, 19, 4))
    obs[:, 0] *= 0.01
    arrays = {"obs": obs.reshape(-1, 4), "reward": np.ones(152), "terminated": np.zeros(152)}
    assert len(read_logs(arrays, time_limit=19)) == 8 * 18
    with pytest.raises(ValueError, match="show a reset every 19 steps"):
        read_logs(arrays, time_limit=20)


def test_time_limit_is_inferred_from_periodic_breaks_in_next_obs():
    data = read_logs(omit(LONG, "truncated"))
    assert data.truncated[:-1].tolist() == LONG["truncated"][:-1].tolist()


@pytest.mark.parametrize(
    ("arrays", "time_limit", "message"),
    [
        (encode_ends(LONG, "done"), 20, "no episode reaches time_limit=20.*5 end after 19 steps"),
        (encode_ends(LONG, "terminals=done"), 19, "terminals is set in every episode that reaches"),
        (omit(LONG, "truncated", "next_obs"), None, "terminated does not show where a time limit"),
        (omit(LONG, "terminated", "truncated"), 19, "episode ends are missing"),
        (LONG | {"done": np.ones(114)}, None, "done is set, but the row is not terminated"),
        (
            make_table().assign(truncated=False),
            None,
            "next_obs_0 is not the following row's.*episode end is missing.*row 6",
        ),
        (make_table(labelled=True).drop(index=4), None, "step is not one more than before.*row 4"),
        (
            {"obs": [1, 2], "reward": [1, 1], "terminated": [0, 0], "truncated": [0, 0]},
            None,
            "no row is terminated or truncated",
        ),
    ],
)
def test_contradictory_or_missing_episode_ends_are_rejected(arrays, time_limit, message):
    with pytest.raises(ValueError, match=message):
        read_logs(arrays, time_limit=time_limit)


def test_time_limit_is_checked_against_transitions_too():
    data = Transitions(**LONG)
    assert read_logs(data, time_limit=19) is data
    with pytest.raises(ValueError, match="past the time limit of 18"):
        read_logs(data, time_limit=18)


def make_labelled_table():
    return make_table(labelled=True).drop(columns=["next_obs_0", "next_obs_1"])


def interleave_environments(table):
    table = table.assign(env_id=np.repeat([7, 3], [7, 5]), episode=table.episode.isin(["e1", "e3"]))
    return table.iloc[table.groupby("env_id").cumcount().argsort(kind="stable")]


ORDERINGS = {
    "shuffled with t": lambda x: x.rename(columns={"step": "t"}).iloc[
        [2, 0, 6, 4, 7, 1, 9, 3, 11, 5, 8, 10]
    ],
    "interleaved episodes": lambda x: x.sort_values("step", kind="stable").drop(columns="step"),
    "interleaved environments": lambda x: interleave_environments(x).drop(
        columns=["episode", "step"]
    ),
    "episode labels per environment": interleave_environments,
    "reused labels": lambda x: x.assign(episode=x.episode.isin(["e1", "e3"])),
    "reused labels without step": lambda x: x.assign(episode=x.episode.isin(["e1", "e3"])).drop(
        columns="step"
    ),
    "labels in the index": lambda x: x.sort_values("step", kind="stable").set_index(
        ["episode", "step"]
    ),
    "t is a temperature": lambda x: x.drop(columns="step").assign(T=x.obs_0),
    "t is a date": lambda x: x.drop(columns="step").assign(t="2020-01-01"),
}


@pytest.mark.parametrize("reorder", ORDERINGS.values(), ids=ORDERINGS)
def test_rows_are_sorted_into_episodes(reorder):
    data = read_logs(reorder(make_labelled_table()))
    assert_transitions_equal(data, derive_next_obs(make_arrays()))


def test_label_that_may_or_may_not_be_reused_is_rejected():
    table = make_labelled_table().drop(columns=["step", "truncated"])
    with pytest.raises(ValueError, match=r"episode is a label that reappears later.*row 2"):
        read_logs(pd.concat([table, table]))
