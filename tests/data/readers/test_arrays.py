import io
import json
import pickle
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from sample_logs import assert_transitions_equal, make_arrays, make_table

from tdtorch import Transitions
from tdtorch.data import read_logs

HUGE_SHAPE = 10**12, 2


def write_d4rl(path, **changes):
    h5py = pytest.importorskip("h5py")
    names = ["observations", "actions", "rewards", "next_observations", "terminals", "timeouts"]
    stored = dict(zip([*names, "infos/action_log_probs"], make_arrays().values(), strict=True))
    with h5py.File(path, "w") as file:
        for name, values in {**stored, "infos/qpos": np.ones(3), **changes}.items():
            if values is not None:
                file[name] = values
    return path


WRITERS = {
    "npz": Transitions(**make_arrays()).save,
    "h5": write_d4rl,
    "parquet": make_table().to_parquet,
    "csv": make_table().to_csv,
}


def test_d4rl_files_with_and_without_timeouts(tmp_path):
    path, rewards = tmp_path / "logs.hdf5", make_arrays()["reward"].astype(">f8")[:, None]
    assert_transitions_equal(read_logs(write_d4rl(path, rewards=rewards)))
    assert_transitions_equal(read_logs(write_d4rl(path, timeouts=None), time_limit=4))


def test_hdf5_group_is_a_dict_observation(tmp_path):
    arrays, changes = make_arrays(), {"observations": None, "next_observations": None}
    for name in ("obs", "next_obs"):
        changes |= {f"{name}/a": arrays[name][:, 0], f"{name}/b/c": arrays[name][:, 1:]}
    data = read_logs(write_d4rl(tmp_path / "logs.h5", **changes))
    assert_transitions_equal(data)
    assert data.observation_space["b"]["c"].shape == (1,)


def test_missing_h5py_is_explained(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "logs.h5").touch()
    with pytest.raises(ValueError, match=r"logs\.h5: reading HDF5 requires h5py.*Python 3\.15"):
        read_logs(tmp_path / "logs.h5")


def test_errors_name_the_array(tmp_path):
    path, obs = tmp_path / "logs.h5", make_arrays()["obs"]
    with pytest.raises(ValueError, match=r"h5: rewards has shape \[3\], but observations has 12"):
        read_logs(write_d4rl(path, rewards=np.ones(3)))
    with pytest.raises(ValueError, match=r"rewards has shape \[12, 2\].*parallel environments"):
        read_logs(write_d4rl(path, rewards=obs))
    obs[7, 1] = np.inf
    with pytest.raises(ValueError, match=r"logs\.h5: observations\[1\] is not finite in row 7"):
        read_logs(write_d4rl(path, observations=obs))


@pytest.mark.parametrize("suffix", ["npz", "h5", "parquet"])
@pytest.mark.parametrize("fraction", [0, 0.5, 0.99])
def test_truncated_files_are_rejected(tmp_path, suffix, fraction):
    WRITERS[suffix](path := tmp_path / f"logs.{suffix}")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"logs\.{suffix}: it is truncated"):
        read_logs(path)


@pytest.mark.parametrize("suffix", WRITERS)
def test_files_larger_than_half_the_available_memory_are_rejected(tmp_path, monkeypatch, suffix):
    WRITERS[suffix](path := tmp_path / f"logs.{suffix}")
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=1_000, total=10**12)
    )
    with pytest.raises(ValueError, match=r"declares [\d,.]+ GB"):
        read_logs(path)


def test_small_npz_that_declares_a_huge_array_or_space_is_rejected(tmp_path):
    header = io.BytesIO()
    description = {"descr": "<f8", "fortran_order": False, "shape": HUGE_SHAPE}
    np.lib.format.write_array_header_1_0(header, description)
    with zipfile.ZipFile(tmp_path / "arrays.npz", "w") as archive:
        for name in make_arrays():
            archive.writestr(f"{name}.npy", header.getvalue())
    space = {"type": "Box", "low": 0, "high": 1, "shape": HUGE_SHAPE, "dtype": "float32"}
    np.savez(tmp_path / "space.npz", **make_arrays(), observation_space=json.dumps(space))
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=r"declares [\d,.]+ GB"):
            read_logs(path)


@pytest.mark.parametrize("name", ["observations", "observations/image", "episode_0/observations"])
def test_small_hdf5_file_that_declares_a_huge_array_is_rejected(tmp_path, name):
    path = write_d4rl(tmp_path / "logs.h5", observations=None)
    with pytest.importorskip("h5py").File(path, "r+") as file:
        file.create_dataset(name, HUGE_SHAPE, "f8", chunks=True)
    with pytest.raises(ValueError, match=r"declares [\d,.]+ GB"):
        read_logs(path)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled(tmp_path):
    payload = TouchOnUnpickle(tmp_path / "unpickled")
    np.savez(tmp_path / "logs.npz", **make_arrays() | {"reward": np.array([payload] * 12)})
    (tmp_path / "logs.pkl").write_bytes(pickle.dumps(payload))
    for name, message in {"logs.npz": "reward cannot be read", "logs.pkl": "not read"}.items():
        with pytest.raises(ValueError, match=message):
            read_logs(tmp_path / name)
    assert not payload.path.exists()
