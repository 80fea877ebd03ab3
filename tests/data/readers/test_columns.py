import numpy as np
import pytest
from sample_logs import assert_transitions_equal, make_arrays, make_table, omit

from tdtorch.data import read_logs
from tdtorch.data.readers.columns import assign_columns

ARRAYS = make_arrays()
OBS, ACTION, REWARD, NEXT_OBS, TERMINATED, TRUNCATED, LOG_PROB = ARRAYS.values()
DONE, UNSET = TERMINATED | TRUNCATED, np.zeros((12, 1), bool)
EPISODE = np.cumsum(np.roll(DONE, 1))


def rename(names):
    return dict(zip(names.split(), ARRAYS.values(), strict=True))


LAYOUTS = {
    "camel case": rename("Obs Action Reward nextObs isTerminal isTruncated logProb"),
    "RLlib": rename("obs actions rewards new_obs terminateds truncateds action_logp")
    | {"eps_id": -EPISODE, "agent_index": 0 * EPISODE, "action_prob": np.exp(LOG_PROB)}
    | dict.fromkeys(["prev_actions", "prev_rewards", "action_dist_inputs", "weights"], OBS),
    "Tianshou": omit(rename("obs act rew obs_next terminated truncated _"), "_")
    | {"done": DONE, "policy": {"logp": LOG_PROB}, "info": {"env_id": 0 * EPISODE, "prob": REWARD}},
    "TorchRL": {"observation": OBS, "action": ACTION, "sample_log_prob": LOG_PROB}
    | {"reward": np.roll(REWARD, 1), "done": UNSET, "terminated": UNSET, "truncated": UNSET}
    | {"collector": {"traj_ids": EPISODE}, "is_init": np.roll(DONE, 1)[:, None]}
    | {
        "next": {"observation": NEXT_OBS, "reward": REWARD[:, None], "done": DONE[:, None]}
        | {"terminated": TERMINATED[:, None], "truncated": TRUNCATED[:, None]}
    },
    "Stable-Baselines3 buffer": {
        name: np.concatenate([values, np.zeros_like(values)])[:, None]
        for name, values in (
            rename("observations actions rewards next_observations dones timeouts log_probs")
            | {"dones": DONE}
        ).items()
    }
    | {"pos": 12, "full": False, "obs_shape": (2,), "action_dim": 1, "action_space": None},
    "imitation": omit(rename("obs acts rews next_obs _ _2 log_probs"), "_", "_2")
    | {"dones": DONE, "infos": [{"TimeLimit.truncated": True} if x else {} for x in TRUNCATED]},
    "masks": omit(ARRAYS, "terminated", "truncated")
    | {"masks": 1.0 - TERMINATED, "dones_float": 1.0 * DONE},
    "discount": omit(ARRAYS, "terminated") | {"discount": 0.99 * ~TERMINATED},
    "equal duplicates": ARRAYS | {"is_terminal": 1.0 * TERMINATED, "logp": LOG_PROB},
    "metadata": ARRAYS | {"env_id": "Toy-v0", "episodes": 4, "discount": 0.9, "obs_mean": [0, 0]},
    "text labels": ARRAYS | {"episode": [f"run {x}" for x in EPISODE]},
    "text in t": ARRAYS | {"episode": EPISODE, "t": [f"t{row}" for row in range(12)]},
    "dict of columns": make_table().to_dict("list"),
    "next_reward beside reward": ARRAYS | {"next_reward": np.roll(REWARD, -1)},
}


@pytest.mark.parametrize("arrays", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts_of_other_libraries_give_the_same_transitions(arrays):
    assert_transitions_equal(read_logs(arrays))


def test_discrete_stable_baselines3_buffer_has_one_integer_per_row():
    arrays = {name: np.arange(3).reshape(3, 1, 1) for name in ("observations", "actions")}
    arrays |= {"rewards": np.ones((3, 1)), "dones": np.ones((3, 1)), "timeouts": np.zeros((3, 1))}
    data = read_logs(arrays)
    assert data.obs.tolist() == data.action.tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["ratio", "Importance ratio", "rho"])
def test_ratio_column_is_read_as_rho(name):
    data = read_logs(make_table().assign(**{name: np.exp(LOG_PROB)}))
    assert data.rho.tolist() == np.exp(LOG_PROB).tolist()


def test_log_prob_argument_selects_a_column_and_keeps_the_meaning_of_prob():
    arrays = ARRAYS | {"mu": REWARD, "infos": {"prob": np.full(12, 0.25)}}
    assert read_logs(arrays, log_prob="MU").log_prob.tolist() == REWARD.tolist()
    assert read_logs(arrays, log_prob="prob").log_prob.tolist() == [np.log(0.25)] * 12
    with pytest.raises(ValueError, match="there is no 'pi' among"):
        read_logs(arrays, log_prob="pi")


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("state_value obs_x obs_speed", {"obs": "obs_x obs_speed"}),
        ("state_1 state_0 state_value", {"obs": "state_0 state_1"}),
        (
            "state state_value next_state next_state_value",
            {"obs": "state", "next_obs": "next_state"},
        ),
        ("obs_time obs_value", {"obs": "obs_time obs_value"}),
        ("obs action_value", {"obs": "obs", "action": "action_value"}),
        ("obs action action_value action_name action_q_0", {"obs": "obs", "action": "action"}),
        (
            "obs action_x action_logprob action_mask_0 action_logits action_prob_0 action_x_logp",
            {"obs": "obs", "action": "action_x", "log_prob": "action_logprob"},
        ),
        (
            "obs_x obs_y obs_y_next obs_x_next",
            {"obs": "obs_x obs_y", "next_obs": "obs_x_next obs_y_next"},
        ),
        ("obs[0] state_prime_0", {"obs": "obs[0]", "next_obs": "state_prime_0"}),
        (
            "obs eps log aspect_ratio end_effector terminal_observation trend deterministic",
            {"obs": "obs"},
        ),
    ],
)
def test_only_components_become_part_of_a_vector(names, expected):
    columns = assign_columns([*names.split(), "reward"], is_table=True)
    assert columns == {field: x.split() for field, x in (expected | {"reward": "reward"}).items()}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("state_x state_value", "'state_value' may or may not be a component of obs"),
        ("obs action_x action_mean", "'action_mean' may or may not be a component of action"),
        ("obs_x state_id", "'obs_x' and 'state_id' are both read as obs"),
        ("obs_0 obs_x", "all numbered or all named"),
        ("obs state", "'obs' and 'state' mean the same"),
        ("obs_0 obs_2", "column 1 of obs is missing"),
        ("obs_x obs_y next_obs_x next_obs_z", "'obs_y' is unpaired"),
        ("obs trunctaed", "'trunctaed'; the nearest is 'truncated'"),
        ("obs truncated game_over", "'game_over' is ambiguous, since there is no terminated"),
        ("obs terminal hit_time_limit", "'hit_time_limit' is ambiguous, since there is no trunc"),
        ("prev_state state", "'prev_state' is ambiguous, since there is no next_obs"),
        ("observation step_type discount", "'step_type' is ambiguous"),
    ],
)
def test_ambiguous_names_are_rejected(names, message):
    with pytest.raises(ValueError, match=message):
        assign_columns([*names.split(), "reward"], is_table=True)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (ARRAYS | {"Rewards": -REWARD}, "'reward' and 'Rewards' mean the same but differ"),
        (omit(ARRAYS, "next_obs") | {"obs2": NEXT_OBS}, "'obs2' is ambiguous"),
        (ARRAYS | {"action": np.arange(12)}, "log_prob is a probability above 1"),
        (ARRAYS | {"discount": np.linspace(1, 0.5, 12)}, "discount is not constant.*row 1"),
        (ARRAYS | {"discount": np.zeros(12)}, "discount is 0, but the episode does not end"),
        (
            ARRAYS | {"mask": np.arange(12) != 5},
            "mask is 0, but the episode does not end, in row 5",
        ),
        (ARRAYS | {"prob": np.full(12, 0.5)}, r"prob is not exp\(log_prob\); select one"),
        (ARRAYS | {"valid": np.arange(12) != 5}, "valid is false.*row 5"),
    ],
)
def test_columns_that_would_change_the_result_are_not_ignored(arrays, message):
    with pytest.raises(ValueError, match=message):
        read_logs(arrays)
