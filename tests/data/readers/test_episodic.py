import json
import shutil
import sys

import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from sample_logs import (
    assert_transitions_equal,
    derive_next_obs,
    generate_episodes,
    make_arrays,
    omit,
)

from tdtorch.data import read_logs

pytestmark = pytest.mark.filterwarnings("ignore:::minari")


@pytest.fixture
def create_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))

    def create(data_format, episodes=None, space=None):
        if data_format == "hdf5":
            pytest.importorskip("h5py")
        buffers = []
        for episode in episodes or generate_episodes():
            log_prob = [0.0, *episode.pop("log_prob").tolist()]  # the reset's info comes first
            infos = {"mu": log_prob, "prob": [1.0] * len(log_prob)}
            buffers.append(EpisodeBuffer(**episode, infos=infos))
        return minari.create_dataset_from_buffers(
            "own/toy-v0",
            buffers,
            data_format=data_format,
            observation_space=space or spaces.Box(-9, 9, (2,), float),
            action_space=spaces.Box(-9, 9, (1,), float),
        )

    return create


def edit_metadata(directory, *removed, **changes):
    path = directory / "own/toy-v0/data/metadata.json"
    path.write_text(json.dumps(omit(json.loads(path.read_text()), *removed) | changes))


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
def test_minari_datasets_by_object_id_and_directory(tmp_path, create_dataset, data_format):
    dataset = create_dataset(data_format)
    for source in (dataset, "own/toy-v0", tmp_path / "own/toy-v0"):
        assert_transitions_equal(read_logs(source, log_prob="mu"))
    assert read_logs(dataset).log_prob is None  # info["prob"] belongs to the environment
    assert len(read_logs(dataset.filter_episodes(lambda episode: len(episode) == 4))) == 8


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_jpeg_and_dict_observations_match_minari(create_dataset, data_format, is_nested):
    space = spaces.Box(0, 255, (48, 48, 3), np.uint8)
    if is_nested:
        space = spaces.Dict([("pixels", space), ("goal", spaces.Discrete(3, start=1))])
    space.seed(0)
    episodes = list(generate_episodes([2], [False]))
    episodes[0]["observations"] = gymnasium.vector.utils.batch_space(space, 3).sample()
    stored = create_dataset(data_format, episodes, space)[0].observations
    if is_nested:
        samples = [{key: values[i] for key, values in stored.items()} for i in range(3)]
        stored = np.stack([spaces.flatten(space, sample) for sample in samples]).astype(np.uint8)
    data = read_logs("own/toy-v0")
    assert data.observation_space == space
    np.testing.assert_array_equal(data.obs.numpy(), stored[:-1], strict=True)
    np.testing.assert_array_equal(data.next_obs.numpy(), stored[1:], strict=True)


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
@pytest.mark.parametrize("removed", [None, "observation_space", "action_space"])
def test_env_spec_is_never_imported(tmp_path, monkeypatch, create_dataset, data_format, removed):
    create_dataset(data_format)
    (tmp_path / "named_by_metadata.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    spec = gymnasium.envs.registration.EnvSpec("Toy-v0", "named_by_metadata:Env")
    edit_metadata(tmp_path, removed, env_spec=spec.to_json())
    if removed and data_format == "arrow":
        with pytest.raises(ValueError, match="has observation_space and action_space"):
            read_logs("own/toy-v0")
    else:
        assert_transitions_equal(read_logs("own/toy-v0", log_prob="mu"))
    assert "named_by_metadata" not in sys.modules


def test_missing_dataset_is_neither_downloaded_nor_created(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    monkeypatch.delattr(minari.storage.hosting, "download_dataset")
    with pytest.raises(FileNotFoundError, match="no such file or local Minari dataset"):
        read_logs("own/absent-v0")
    assert not list(tmp_path.iterdir())


def test_only_hdf5_datasets_need_h5py(tmp_path, monkeypatch, create_dataset):
    create_dataset("arrow")
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert len(read_logs("own/toy-v0")) == 12
    (tmp_path / "own/toy-v0/data/main_data.hdf5").touch()
    with pytest.raises(ValueError, match="reading HDF5 requires h5py"):
        read_logs("own/toy-v0")


def test_damaged_and_huge_datasets_are_rejected(tmp_path, create_dataset):
    create_dataset("arrow")
    shutil.rmtree(tmp_path / "own/toy-v0/data/2")
    with pytest.raises(ValueError, match="toy-v0: it is truncated, damaged or not a Minari"):
        read_logs("own/toy-v0")
    edit_metadata(tmp_path, total_steps=10**12)
    with pytest.raises(ValueError, match=r"declares [\d,.]+ GB"):
        read_logs("own/toy-v0")


def test_errors_name_the_episode(tmp_path, create_dataset):
    create_dataset("hdf5")
    h5py, path = pytest.importorskip("h5py"), tmp_path / "own/toy-v0/data/main_data.hdf5"
    with h5py.File(path, "r+") as file:
        file["episode_1/rewards"][2] = np.nan
    with pytest.raises(ValueError, match="hdf5: rewards is not finite in row 2 of episode 1"):
        read_logs(path)
    with h5py.File(path, "r+") as file:
        file["episode_1/observations"].resize(4, axis=0)
    with pytest.raises(ValueError, match="observations of episode 1 has 4 rows"):
        read_logs(path)


def test_jpeg_bytes_without_metadata_are_rejected(tmp_path, create_dataset):
    episodes = list(generate_episodes([2], [False]))
    episodes[0]["observations"] = np.zeros((3, 32, 32), np.uint8)
    create_dataset("hdf5", episodes, spaces.Box(0, 255, (32, 32), np.uint8))
    with pytest.raises(ValueError, match="JPEG files"):
        read_logs(shutil.copy(tmp_path / "own/toy-v0/data/main_data.hdf5", tmp_path))


@pytest.mark.parametrize("is_tuple", [False, True])
def test_d3rlpy_2_files(tmp_path, is_tuple):
    with pytest.importorskip("h5py").File(tmp_path / "logs.h5", "w") as file:
        file["num_episodes"] = 4
        for index, episode in enumerate(generate_episodes()):
            obs = episode["observations"][:-1]
            for suffix, values in (
                {"_0": obs[:, :1], "_1": obs[:, 1:]} if is_tuple else {"": obs}
            ).items():
                file[f"observations_{index}{suffix}"] = values
            file[f"actions_{index}"] = episode["actions"].astype(int)
            file[f"rewards_{index}"] = episode["rewards"][:, None]
            file[f"terminated_{index}"] = episode["terminations"][-1]
    expected = derive_next_obs(omit(make_arrays(), "log_prob"))
    expected["action"] = expected["action"][:, 0].astype(int)
    assert_transitions_equal(read_logs(tmp_path / "logs.h5"), expected)
