import numpy as np
import pandas as pd
import pytest
import torch
from sample_logs import assert_transitions_equal, make_arrays, make_table

from tdtorch.data import read_logs
from tdtorch.data.readers import csv_text


def format_csv(table=None, **options):
    return (make_table() if table is None else table).to_csv(index=False, **options)


def format_digit_groups(separator, marks):
    rewards = make_table()["reward"].map("{:,.2f}".format).str.translate(str.maketrans(",.", marks))
    return format_csv(make_table().assign(reward=rewards), sep=separator, decimal=marks[1])


def format_cells(convert):
    return format_csv(pd.DataFrame({k: list(map(convert, x)) for k, x in make_arrays().items()}))


def replace_cell(column, value):
    table = make_table(labelled=column == "episode").astype(object)
    table.loc[5, column] = value
    return format_csv(table)


def read_content(tmp_path, content, **options):
    path = tmp_path / "logs.CSV"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_logs(path, **options)


CLEAN = format_csv()
DIALECTS = {
    "clean": CLEAN,
    "semicolons and decimal commas": format_csv(sep=";", decimal=","),
    "quoted decimal commas": format_csv(decimal=","),
    "thousands": format_digit_groups(",", ",."),
    "German thousands": format_digit_groups(";", ".,"),
    "tabs in UTF-16": format_csv(sep="\t").encode("utf-16"),
    "Windows": format_csv(lineterminator="\r\n").encode("utf-8-sig"),
    "title": ("Rewards, états and actions\n,,\n\n" + CLEAN).encode("cp1252"),
    "sep line": "sep=;\n" + format_csv(sep=";"),
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,,\n,,\n", 3) + "\n \n",
    "full-width empty rows": CLEAN.replace("\n", "\n,,,,,,,,\n", 3),
    "letter case and spaces": CLEAN.upper().replace("_", " ").replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",,\n").replace(",,", "", 1),
    "numpy.savetxt": "# " + format_csv(make_table().astype(float), sep=" "),
    "other columns and order": format_csv(make_table().iloc[:, ::-1].assign(note='a, "b"\nc')),
    "named components": CLEAN.replace("_0", "_x").replace("_1", "_speed"),
    "sorted by step": format_csv(make_table(labelled=True).sort_values("step", kind="stable")),
    "lists in cells": format_cells(lambda x: x.tolist()),
    "arrays in cells": format_cells(lambda x: x),
}


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_read_logs_parses_csv_dialects(tmp_path, content):
    assert_transitions_equal(read_content(tmp_path, content))


@pytest.mark.parametrize("name", ["clean", "semicolons and decimal commas", "Windows", "title"])
def test_regular_files_are_not_read_as_text(tmp_path, monkeypatch, name):
    monkeypatch.delattr(csv_text, "read_cells")
    assert_transitions_equal(read_content(tmp_path, DIALECTS[name]))


def test_integer_columns_are_discrete_and_probabilities_become_logarithms(tmp_path):
    content = "state,action,reward,terminal,timeout,prob\n4,1.0,0,no,no,0.5\n7,0,1,yes,no,1\n"
    data = read_content(tmp_path, content)
    assert (data.obs.tolist(), data.next_obs[0], data.action.dtype) == ([4, 7], 7, torch.int64)
    assert data.log_prob.exp().tolist() == [0.5, 1]


def test_decimal_mark_is_determined_by_rows_after_the_sample(tmp_path):
    content = "obs;reward;terminated;truncated\n0;1.234;1;0\n" + "0;1;1;0\n" * 300
    for cell, expected in {"0,5": [1234, 0.5], "0.5": [1.234, 0.5]}.items():
        assert read_content(tmp_path, f"{content}0;{cell};1;0").reward[[0, -1]].tolist() == expected


ERRORS = {
    r"obs_1 is not finite in row 5 \(line 7\)": replace_cell("obs_1", ""),
    r"reward is not finite in row 5 \(line 10\)": "title\n"
    + replace_cell("reward", "inf").replace("\n", "\n\n,\n", 1),
    r"next_obs_0 is not finite in row 5": replace_cell("next_obs_0", "nan"),
    r"reward has '#DIV/0!' in row 5 \(line 7\), which is not a": replace_cell("reward", "#DIV/0!"),
    r"reward has '1_0' in row 5": replace_cell("reward", "1_0"),
    r"terminated is neither true nor false in row 5": replace_cell("terminated", 2),
    r"truncated is neither true nor false in row 5": replace_cell("truncated", ""),
    r"episode is empty in row 5": replace_cell("episode", ""),
    r"line 13 has 7 cells.*before column truncated": CLEAN.rsplit(",", 2)[0],
    r"line 7 has 10 cells, and the header has 9": replace_cell("reward", "0,5").replace('"', ""),
    r"'1,234' in row 0.*decimal mark or a thousands": "obs;reward;done\n1;1,234;1",
    r"'1.234' in row 0.*decimal mark or a thousands": "obs;reward;done\n1;1.234;1",
    r"the header has the column 'reward' twice": CLEAN.replace("log_prob", "reward"),
    r"no line names its columns": format_csv(header=False),
    r"no rows below its header": format_csv(make_table()[:0]),
    r"line 1 has more than 100,000 columns": "obs,reward" + ",x" * 100_000,
    r"line 2 has 4,194,304 characters or more": "obs,reward\n" + "1" * 5_000_000,
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_the_column_and_the_line(tmp_path, message):
    with pytest.raises(ValueError, match=rf"logs\.CSV: .*{message}"):
        read_content(tmp_path, ERRORS[message])


def test_rows_and_lines_are_counted_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_text, "_MIN_BLOCK_BYTES", 1)
    # The first rows are longer than the rest, so the row count is underestimated.
    rows = [f"0.125{'0' * 20 * (row < 300)},1,{row},1,0" for row in range(5_000)]
    rows[10], rows[3_000] = "", ",,,,"
    content = "\n".join(["obs,action,reward,terminal,timeout", *rows])
    expected = np.delete(np.arange(5_000), [10, 3_000])
    assert read_content(tmp_path, content).reward.tolist() == expected.tolist()
    for cell in ("x", "inf"):
        with pytest.raises(ValueError, match=r"row 4996 \(line 5000\)"):
            read_content(tmp_path, content.replace(",4998,", f",{cell},"))
