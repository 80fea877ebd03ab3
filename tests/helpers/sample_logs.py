"""Small logs whose transitions are known, in the forms that the readers' tests start from."""

import numpy as np
import pandas as pd
import torch

from tdtorch import Transitions

TIME_LIMIT = 4
LENGTHS, TERMINATED = (3, 4, 1, 4), (True, False, True, False)


def generate_episodes(lengths=LENGTHS, terminated=TERMINATED, seed=0):
    """Yield episodes with Minari's names. Observations are random walks, so resets are jumps."""
    rng = np.random.default_rng(seed)
    for length, is_terminated in zip(lengths, terminated, strict=True):
        is_last = np.arange(length) == length - 1
        walk = rng.normal(size=2) + 0.01 * rng.normal(size=(length + 1, 2)).cumsum(0)
        yield {
            "observations": walk.round(6),
            "actions": rng.normal(size=(length, 1)).round(4),
            "rewards": (2000 * rng.normal(size=length)).round(2),
            "terminations": is_last & is_terminated,
            "truncations": is_last & (not is_terminated),
            "log_prob": rng.normal(size=length).round(4),
        }


def make_arrays(*arguments):
    episodes = list(generate_episodes(*arguments))
    flat = {name: np.concatenate([x[name] for x in episodes]) for name in episodes[0]}
    return {
        "obs": np.concatenate([x["observations"][:-1] for x in episodes]),
        "action": flat["actions"],
        "reward": flat["rewards"],
        "next_obs": np.concatenate([x["observations"][1:] for x in episodes]),
        "terminated": flat["terminations"],
        "truncated": flat["truncations"],
        "log_prob": flat["log_prob"],
    }


def make_table(*arguments, labelled=False):
    """Return one column per number, with `episode` and `step` if `labelled`."""
    columns = {}
    for name, values in make_arrays(*arguments).items():
        is_vector = values.ndim > 1
        columns |= (
            {f"{name}_{i}": x for i, x in enumerate(values.T)} if is_vector else {name: values}
        )
    if labelled:
        lengths = arguments[0] if arguments else LENGTHS
        columns["episode"] = np.repeat([f"e{i}" for i in range(len(lengths))], lengths)
        columns["step"] = np.concatenate([np.arange(length) for length in lengths])
    return pd.DataFrame(columns)


def omit(arrays, *names):
    return {name: values for name, values in arrays.items() if name not in names}


def derive_next_obs(arrays):
    """Return what a log without `next_obs` determines: truncated episodes lose their last row."""
    is_lost = arrays["truncated"] & ~arrays["terminated"]
    result = arrays | {
        "next_obs": np.where(arrays["terminated"][:, None], arrays["obs"], arrays["next_obs"]),
        "truncated": np.roll(is_lost, -1) & ~arrays["terminated"],
    }
    return {name: values[~is_lost] for name, values in result.items()}


def assert_transitions_equal(data, expected=None):
    expected = Transitions(**(make_arrays() if expected is None else expected))
    torch.testing.assert_close(vars(data), vars(expected), rtol=0, atol=0)
