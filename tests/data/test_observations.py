import copy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from tdtorch import Transitions
from tdtorch._utils.spaces import unflatten_batch
from tdtorch.data import read_logs

IMAGE = spaces.Box(0, 255, (4, 4), np.uint8)
SPACES = {
    "dict": spaces.Dict([("z", spaces.Box(-1, 1, (2,))), ("a", spaces.Discrete(3, start=-1))]),
    "tuple": spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Dict(image=IMAGE)]),
}
FIELDS = {"reward": [1.0, 2, 3], "terminated": [0, 0, 1], "truncated": [0, 0, 0]}


def sample_fields(space):
    space.seed(0)
    samples = [space.sample() for _ in range(4)]
    obs, next_obs = (
        concatenate(space, rows, create_empty_array(space, 3))
        for rows in (samples[:3], samples[1:])
    )
    return samples, FIELDS | {"obs": obs, "next_obs": next_obs}


@pytest.mark.parametrize("space", SPACES.values(), ids=SPACES)
def test_nested_observations_are_stored_in_gymnasium_flatten_order(tmp_path, space):
    samples, fields = sample_fields(space)
    expected = [spaces.flatten(space, sample).tolist() for sample in samples]
    data = Transitions(**fields, observation_space=space)
    data.save(tmp_path / "logs.npz")
    for result in (
        data,
        copy.deepcopy(data).to("cpu"),
        Transitions.join([data[:1], data[1:]]),
        Transitions(**vars(data), observation_space=space),
        Transitions.load(tmp_path / "logs.npz"),
        read_logs(fields | {"observation_space": space}),
    ):
        assert (result.obs.tolist(), result.next_obs.tolist()) == (expected[:3], expected[1:])
        assert repr(result.observation_space) == repr(space)


@pytest.mark.parametrize(
    ("extra", "dtype"),
    [
        (np.array([0, 1, 200]), torch.uint8),
        (np.array([True, False, True]), torch.uint8),
        (np.array([0, -1, 300]), torch.float32),
        (np.array([0, 1, 2**24 + 1]), torch.float64),
        (np.full((3, 2), 0.1, np.float32), torch.float32),
        (np.full((3, 2), 0.1), torch.float64),
    ],
)
def test_inferred_space_restores_the_arrays_from_the_narrowest_dtype(tmp_path, extra, dtype):
    obs = {"image": np.arange(48, dtype=np.uint8).reshape(3, 4, 4), "extra": extra}
    Transitions(obs=obs, next_obs=obs, **FIELDS).save(tmp_path / "logs.npz")
    for data in (Transitions.load(tmp_path / "logs.npz"), read_logs(FIELDS | {"obs": obs})):
        assert data.obs.dtype == dtype
        expected = {key: torch.from_numpy(value) for key, value in obs.items()}
        restored = unflatten_batch(data.observation_space, data.obs)
        torch.testing.assert_close(restored, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"next_obs": {"z": np.ones((3, 2))}}, r"next_obs has the keys \['z'\]"),
        ({"obs": {"z": np.ones((3, 2)), "a": [0, 2, 0]}}, r"obs\['a'\] is outside.*row 1"),
        ({"obs": {"z": np.ones((3, 2)), "a": [0, 0]}}, r"obs\['a'\] has 2 rows"),
        ({"obs": {"z": np.ones((3, 1)), "a": [0, 0, 0]}}, r"obs\['z'\] has shape \[3, 1\]"),
        ({"obs": np.ones((3, 3)), "next_obs": np.ones((3, 3))}, r"requires \[5\]"),
    ],
)
def test_observations_outside_the_space_are_rejected(changes, message):
    fields = sample_fields(SPACES["dict"])[1] | changes
    with pytest.raises(ValueError, match=message):
        Transitions(**fields, observation_space=SPACES["dict"])


def test_join_rejects_different_spaces():
    data = Transitions(**sample_fields(SPACES["dict"])[1])
    with pytest.raises(ValueError, match="same observation_space"):
        Transitions.join([data, Transitions(**vars(data))])
