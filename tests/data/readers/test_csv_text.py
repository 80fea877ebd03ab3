import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from tdtorch.data.readers.csv_text import read_csv_table

METHODS = ["None", "N/A", "007", "a,b", "=1+1", "nan", 'say "x"', "a;b", "1,5", "café"]
TABLE = pd.DataFrame(
    {
        "method": METHODS,
        "step": np.arange(10) * 1000.0,
        "value": [*np.random.default_rng(0).normal(size=7), 5e-324, np.inf, np.nan],
        "note": ["0.10", *[None] * 9],
    }
)
CLEAN = TABLE.to_csv(index=False)
DIALECTS = {
    "clean": CLEAN,
    "decimal commas": TABLE.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": TABLE.to_csv(index=False, decimal=","),
    "sep line": "sep=|\n" + TABLE.to_csv(index=False, sep="|"),
    "title": "Value by method, first step\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,\n,\n"),
    "short rows": CLEAN.replace(",\n", "\n", 3),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "header case": CLEAN.replace("method,step", " Method , STEP"),
    "utf-16": TABLE.to_csv(index=False, sep="\t").encode("utf-16"),
    "utf-8-sig": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cp1252": CLEAN.encode("cp1252"),
}


def read_content(tmp_path, content):
    path = tmp_path / "results.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_csv_table(path, ["method", "step", "value"], numeric=["step", "value", "lr"])


@pytest.mark.parametrize("content", DIALECTS.values(), ids=DIALECTS)
def test_dialects_preserve_text_and_floats(tmp_path, content):
    pd.testing.assert_frame_equal(read_content(tmp_path, content), TABLE, check_exact=True)


@pytest.mark.parametrize("method", ["λ→β", "метод", "日本語"])
def test_utf_8_is_preferred_to_other_encodings(tmp_path, method):
    assert read_content(tmp_path, f"method,step,value\n{method},1,2\n")["method"][0] == method


@pytest.mark.parametrize("ending", ["", "\n"])
def test_header_without_rows_gives_an_empty_table(tmp_path, ending):
    table = read_content(tmp_path, "method,step,value" + ending)
    assert (list(table), len(table)) == (["method", "step", "value"], 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("method,step\na,1", "the header in line 1 lacks value"),
        ("title\nmethod,step,value\n\na,1,x", "value has 'x' in line 4, which is not a number"),
        ("method;step;value\na;1;1,234", "value has '1,234'.*decimal mark or a thousands"),
        ("method;step;value\na;1.000;0.5", "step has '1.000'.*decimal mark or a thousands"),
        ("method,step,value\na,1,2\nb,1", "line 3 has 2 cells.*before column value"),
        ("method,step,value\na,1,2\nb,1,2,5", "line 3 has 4 cells"),
        ("method,step,value,Value\na,1,2,3", "the header has the column 'value' twice"),
        ("", "no line names its columns"),
    ],
)
def test_errors_name_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=rf"results\.csv: {message}"):
        read_content(tmp_path, content)


def test_import_does_not_load_torch():
    code = "import sys, tdtorch.data.readers.csv_text; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
