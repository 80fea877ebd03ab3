"""Logs that are stored episode by episode: Minari datasets and the HDF5 files of d3rlpy 2."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from tdtorch._utils.spaces import get_subspaces
from tdtorch.data.observations import infer_space
from tdtorch.data.readers.arrays import (
    flatten_names,
    import_h5py,
    read_arrays,
    read_mapping,
    report_damage,
)
from tdtorch.data.readers.columns import assign_columns
from tdtorch.data.readers.raw_log import Array, RawLog, check_available_memory

_MINARI_HDF5_NAME = "main_data.hdf5"
_JPEG_SIGNATURE = [0xFF, 0xD8, 0xFF]


def get_minari_path(dataset_id: Path) -> Path:
    """Return the directory of a local Minari dataset. Minari's own function would create it."""
    root = os.environ.get("MINARI_DATASETS_PATH", Path.home() / ".minari/datasets")
    return Path(root, dataset_id)


def read_minari_directory(path: Path, log_prob: str | None) -> RawLog:
    """Read a dataset's directory, or the `data` directory in it."""
    from minari.dataset.minari_storage import MinariStorage

    path = path / "data" if (path / "data").is_dir() else path
    has_spaces = False
    if (path / "metadata.json").exists():
        with report_damage("a Minari dataset"):
            metadata = MinariStorage.read_raw_metadata(path)
            has_spaces = {"observation_space", "action_space"} <= metadata.keys()
    if (path / _MINARI_HDF5_NAME).exists():
        import_h5py()
        if not has_spaces:
            return _read_hdf5_file(path / _MINARI_HDF5_NAME, log_prob)
    if not has_spaces:  # Minari would get them by importing and running the metadata's env_spec
        raise ValueError(
            "it is a directory, but not a Minari dataset whose data/metadata.json has "
            "observation_space and action_space"
        )
    with report_damage("a Minari dataset"):
        storage = MinariStorage.read(path)
        indices, step_count = range(storage.total_episodes), int(storage.total_steps)
    return read_minari_storage(storage, indices, step_count, log_prob)


def read_minari_storage(
    storage: Any, indices: Iterable[int], step_count: int, log_prob: str | None
) -> RawLog:
    """Read the episodes at `indices` with Minari's decoder."""
    space = storage.observation_space
    check_available_memory(
        step_count * (2 * _get_byte_count(space) + _get_byte_count(storage.action_space))
    )

    def iterate_episodes() -> Iterator[tuple[Any, Any]]:
        with report_damage("a Minari dataset"):
            for episode in storage.get_episodes(indices):
                yield episode["id"], episode

    return _join_episodes(iterate_episodes(), log_prob, space)


def _get_byte_count(space: spaces.Space) -> int:
    """Return an upper estimate of the bytes of one stored element."""
    if subspaces := get_subspaces(space):
        return sum(max(_get_byte_count(x), 4 * spaces.flatdim(x)) for x in subspaces.values())
    if space.shape is None or space.dtype is None:
        raise ValueError(f"its space {space} does not hold arrays of numbers")
    return int(np.prod(space.shape)) * space.dtype.itemsize


def read_hdf5(path: Path, log_prob: str | None) -> RawLog:
    """Read flat arrays as D4RL stores them, or the episodes of Minari or d3rlpy 2."""
    if path.name == _MINARI_HDF5_NAME:
        return read_minari_directory(path.parent, log_prob)
    return _read_hdf5_file(path, log_prob)


def _read_hdf5_file(path: Path, log_prob: str | None) -> RawLog:
    h5py = import_h5py()
    with report_damage("an HDF5 file", (ValueError,)), h5py.File(path, "r") as file:
        if "num_episodes" in file and "rewards_0" in file:
            episodes = _iterate_d3rlpy_episodes(file)
        elif indices := [int(x[8:]) for x in file if x[:8] == "episode_" and x[8:].isdecimal()]:
            episodes = ((index, file[f"episode_{index}"]) for index in sorted(indices))
        else:
            return read_mapping(file, log_prob)
        sizes: list[int] = []
        file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
        check_available_memory(sum(sizes))
        log = _join_episodes(episodes, log_prob)
    obs = log.arrays["obs"]
    if obs.dtype == np.uint8 and obs.ndim == 2 and obs[0, :3].tolist() == _JPEG_SIGNATURE:
        raise ValueError("its observations are JPEG files, which need the dataset's metadata.json")
    return log


def _iterate_d3rlpy_episodes(file: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    for index in range(int(file["num_episodes"][()])):
        episode = {name: file[f"{name}_{index}"] for name in ("actions", "rewards")}
        if episode["actions"].dtype.kind == "i" and episode["actions"].shape[1:] == (1,):
            episode["actions"] = episode["actions"][:, 0]  # d3rlpy adds an axis to discrete ones
        parts: list[Any] = []
        while (name := f"observations_{index}_{len(parts)}") in file:
            parts.append(file[name])
        episode["observations"] = tuple(parts) or file[f"observations_{index}"]
        is_last = np.arange(1, len(episode["rewards"]) + 1) == len(episode["rewards"])
        terminated = is_last & bool(file[f"terminated_{index}"][()])
        yield index, episode | {"terminated": terminated, "truncated": is_last & ~terminated}


def _join_episodes(
    episodes: Iterable[tuple[Any, Any]], log_prob: str | None, space: spaces.Space | None = None
) -> RawLog:
    """Concatenate episodes of T steps. An episode may have T + 1 observations and infos."""
    parts: dict[str, list[Array]] = {}
    log, names, ids = RawLog({}, {}, observation_space=space), None, []
    for episode_id, episode in episodes:
        values = flatten_names(episode)
        if list(values) != names:
            names, log.columns = list(values), assign_columns(values, log_prob)
        name = log.get_label("obs")
        if log.observation_space is None and isinstance(values[name], tuple):
            log.observation_space = infer_space(name, values[name])
        log.arrays = {}
        read_arrays(log, values)
        # Minari stores T + 1 observations, so T of them means that one is missing.
        has_final_obs = "terminations" in values and "next_obs" not in log.arrays
        for field, array in _align_episode(log, episode_id, has_final_obs).items():
            parts.setdefault(field, []).append(array)
        ids.append(episode_id)
    if not ids:
        raise ValueError("it has no episodes")
    lengths = np.array([len(part) for part in parts["reward"]])
    log.arrays = {}
    for field in list(parts):
        arrays = parts.pop(field)
        if len(arrays) < len(ids) or len({array.shape[1:] for array in arrays}) > 1:
            raise ValueError(f"{field} is missing or has another shape in some episodes")
        log.arrays[field] = np.concatenate(arrays)
    log.arrays["episode"] = indices = np.repeat(np.arange(len(ids)), lengths)
    starts = np.cumsum(lengths) - lengths
    log.format_location = lambda row: (
        f"row {row - starts[indices[row]]} of episode {ids[indices[row]]}"
    )
    log.columns = {
        "next_obs": [f"next {log.get_label('obs')}"],
        "episode": ["its storage"],
    } | log.columns
    return log


def _align_episode(log: RawLog, episode_id: Any, has_final_obs: bool) -> dict[str, Array]:
    step_count, aligned = len(np.atleast_1d(log.arrays["reward"])), {}
    for field, array in log.arrays.items():
        name, array = log.get_label(field), np.atleast_1d(array)
        if name.startswith("infos/") and len(array) == step_count + 1:
            array = array[1:]  # Minari's collector stores the reset's info first
        if len(array) != (expected := step_count + (field == "obs" and has_final_obs)):
            raise ValueError(
                f"{name} of episode {episode_id} has {len(array)} rows, and its {step_count} "
                f"rewards need {expected}"
            )
        aligned[field] = array[:step_count]
    if has_final_obs:
        aligned["next_obs"] = log.arrays["obs"][1:]
    return aligned
