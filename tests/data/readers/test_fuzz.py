"""Every input gives the right transitions, or a `ValueError` that names the file and the cause."""

import csv
import io

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sample_logs import assert_transitions_equal, make_arrays, make_table

from tdtorch.data import read_logs
from tdtorch.data.readers.csv_text import read_csv_table

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
fuzz = settings(
    max_examples=100,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
TEXT = st.text('ab,;|\t "\n07.=é-', max_size=6).map(str.strip)


@st.composite
def write_csv(draw, header, rows):
    """Return the bytes of a table in a random dialect. Some number must determine its mark."""
    separator, mark = draw(st.sampled_from(",;\t|")), draw(st.sampled_from(".,"))
    booleans = draw(st.sampled_from([("0", "1"), ("FALSE", "TRUE"), ("no", "Yes")]))
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=separator,
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        lineterminator=draw(st.sampled_from(["\n", "\r\n", "\r"])),
    )
    writer.writerows(
        draw(st.lists(st.sampled_from([[], ["Résumé of rewards"], ["", ""]]), max_size=2))
    )
    writer.writerow(map(draw(st.sampled_from([str, str.upper, " {} ".format])), header))
    empty_rows = draw(
        st.dictionaries(st.integers(0, len(rows)), st.integers(0, len(header)), max_size=2)
    )
    for index, row in enumerate(rows):
        if index in empty_rows:
            writer.writerow([""] * empty_rows[index])
        cells = [booleans[x] if isinstance(x, bool) else x for x in row]
        writer.writerow(repr(x).replace(".", mark) if isinstance(x, float) else x for x in cells)
    return text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))


def read_or_explain(path, time_limit=None):
    """Return the transitions, or None after an error that is not a library's bare message."""
    try:
        return read_logs(path, time_limit=time_limit)
    except ValueError as error:
        message = str(error)
    assert message.startswith(f"{path}: ")
    assert not any(
        word in message[: len(str(path)) + 40] for word in ("broadcast", "array", "axis")
    )
    return None


@fuzz
@given(st.data(), st.lists(FLOATS, min_size=12, max_size=12), TEXT)
def test_random_dialects_give_exact_transitions(tmp_path, data, rewards, note):
    table = make_table(labelled=True).assign(reward=rewards, note=note)
    table = table[data.draw(st.permutations(list(table)))]
    path = tmp_path / "logs.csv"
    path.write_bytes(data.draw(write_csv(list(table), table.astype(object).to_numpy().tolist())))
    assert_transitions_equal(read_logs(path), make_arrays() | {"reward": np.array(rewards)})


@fuzz
@given(st.data(), st.lists(st.tuples(TEXT, FLOATS), max_size=4))
def test_random_dialects_preserve_text_and_floats(tmp_path, data, rows):
    rows, path = [*rows, ("x", 0.5)], tmp_path / "results.csv"
    path.write_bytes(data.draw(write_csv(["method", "value"], rows)))
    table = read_csv_table(path, ["method", "value"], ["value"])
    assert list(zip(table["method"].fillna(""), table["value"], strict=True)) == rows


@fuzz
@given(
    st.integers(0, 11),
    st.sampled_from(["reward", "action_0", "log_prob"]),
    st.text('019.,-+e x"[(_', max_size=5),
)
def test_edited_cell_is_read_as_its_number_or_rejected(tmp_path, row, column, cell):
    table = make_table().astype(object)
    table.loc[row, column] = cell
    table.to_csv(path := tmp_path / "logs.csv", index=False)
    if (data := read_or_explain(path)) is not None:
        arrays = make_arrays()
        arrays[column.removesuffix("_0")][row] = float(
            cell.strip('" ').replace(",", "").replace(" ", "")
        )
        assert_transitions_equal(data, arrays)


@pytest.mark.parametrize("suffix", ["csv", "npz", "parquet"])
@fuzz
@given(position=st.floats(0, 1), removed=st.integers(0, 8), inserted=st.binary(max_size=8))
def test_damaged_bytes_give_valid_transitions_or_an_error(
    tmp_path, suffix, position, removed, inserted
):
    table, path = make_table(), tmp_path / f"logs.{suffix}"
    writers = {"csv": table.to_csv, "parquet": table.to_parquet}
    writers.get(suffix, lambda path: np.savez(path, **make_arrays()))(path)
    content = path.read_bytes()
    start = int(position * len(content))
    stop = start + (removed if suffix == "csv" else len(inserted))
    path.write_bytes(content[:start] + inserted + content[stop:])
    if (data := read_or_explain(path)) is not None:
        assert_transitions_equal(data, vars(data))
        if suffix == "npz":  # its checksums leave no doubt, unless an optional array is renamed
            assert_transitions_equal(data, {name: make_arrays()[name] for name in vars(data)})


NAMES = (
    "next_obs action terminated truncated done is_last is_first episode env step t discount mask "
    "TimeLimit.truncated prob"
)


@settings(fuzz, max_examples=300)
@given(st.data(), st.integers(0, 9), st.sampled_from([None, 1, 2, 3]))
def test_arbitrary_columns_give_a_subset_of_the_rows_or_an_error(
    tmp_path, data, length, time_limit
):
    names = ["obs", *data.draw(st.lists(st.sampled_from(NAMES.split()), unique=True, max_size=4))]
    arrays = {}
    for name in names:
        values = st.sampled_from(
            data.draw(st.sampled_from([[0, 1], [0, 1], [0, 1], [0, 1, 2, np.nan]]))
        )
        arrays[name] = np.array(data.draw(st.lists(values, min_size=length, max_size=length)))
    rewards = np.arange(length) * data.draw(st.sampled_from([0.0, 1.0]))
    np.savez(path := tmp_path / "logs.npz", **arrays, reward=rewards)
    if (result := read_or_explain(path, time_limit)) is not None:
        assert 0 < len(result) <= length
        if rewards.any():
            rows = result.reward.long().tolist()
            assert len(set(rows)) == len(rows)
            assert result.obs.tolist() == arrays["obs"][rows].tolist()
