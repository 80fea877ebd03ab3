import numpy as np
import pandas as pd
import pytest
import torch
from sample_logs import assert_transitions_equal, make_arrays, make_table

from tdtorch.data import read_logs
from tdtorch.data.readers import tables


def make_list_table(**changes):
    return pd.DataFrame({name: list(x) for name, x in (make_arrays() | changes).items()})


def make_struct_table():
    table = make_list_table()
    infos = [{"TimeLimit.truncated": bool(x), "prob": 0.5} for x in table.pop("truncated")]
    return table.assign(info=infos, obs=[{"x": x, "y": y} for x, y in table["obs"]])


@pytest.mark.parametrize("make", [make_table, make_list_table, make_struct_table])
def test_frames_and_parquet_files_give_the_same_transitions(tmp_path, monkeypatch, make):
    monkeypatch.setattr(tables, "_BATCH_VALUES", 1)
    make().to_parquet(tmp_path / "logs.parquet", row_group_size=5)
    for source in (make(), tmp_path / "logs.parquet"):
        assert_transitions_equal(read_logs(source))


def test_parquet_batches_are_joined_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BATCH_VALUES", 1)
    episodes = [30, 5, 30], [False, True, False]
    make_table(*episodes, labelled=True).to_parquet(tmp_path / "logs.pq", row_group_size=23)
    assert_transitions_equal(read_logs(tmp_path / "logs.pq"), make_arrays(*episodes))


def test_images_keep_their_shape_and_dtype(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (12, 84, 84, 3), np.uint8)
    table = make_list_table(obs=images, next_obs=np.roll(images, -1, 0))[:3]
    np.savez(tmp_path / "logs.npz", **{name: np.stack(x) for name, x in table.items()})
    for source in (table, tmp_path / "logs.npz"):
        torch.testing.assert_close(read_logs(source).obs, torch.from_numpy(images[:3]))


def test_ragged_lists_are_rejected(tmp_path):
    table = make_list_table()
    table.at[4, "obs"] = np.ones(3)
    table.to_parquet(tmp_path / "logs.parquet")
    with pytest.raises(ValueError, match="obs has 3 entries in row 4"):
        read_logs(tmp_path / "logs.parquet")
    with pytest.raises(ValueError, match="obs is not a column of numbers or equal arrays"):
        read_logs(table)
