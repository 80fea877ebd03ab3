"""Run directories that release 0.1.0 wrote open, plot, resume and grow."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import toy_tasks  # noqa: F401  It registers the tasks of the stored directories.
import yaml

from tdtorch import cli
from tdtorch._utils import serialization

FIXTURES = Path(__file__).parents[1] / "fixtures"
RUN = ["run", "old/config.yaml", "--out", "old", "--workers", "1"]
pytestmark = pytest.mark.usefixtures("no_figures")


def test_finished_directory_plots_and_grows_in_format_2():
    stored = FIXTURES / "runs-1/finished"
    shutil.copytree(stored, "old")
    assert cli.main(RUN) == 0
    assert Path("old/config.yaml").read_bytes() == (stored / "config.yaml").read_bytes()
    expected = pd.read_csv(stored / "summary.csv")
    pd.testing.assert_frame_equal(pd.read_csv("old/summary.csv")[expected.columns], expected)

    assert cli.main([*RUN, "--seeds", "3"]) == 0
    results = pd.read_csv("old/results.csv")
    assert results["seed"].value_counts().nunique() == 1
    pd.testing.assert_frame_equal(
        results.query("seed < 2").reset_index(drop=True), pd.read_csv(stored / "results.csv")
    )
    old, new = (yaml.safe_load(Path(x, "config.yaml").read_text()) for x in (stored, "old"))
    assert (new["format"], new["versions"]) == (2, old["versions"])
    expected = old["online"] | {"architecture": "mlp", "seeds": [0, 1, 2]}  # not today's default
    assert expected.items() <= new["online"].items()
    assert json.loads(Path("old/shards.json").read_text())["format"] == 2
    assert Path("old/checkpoints/Fork-v0,experiment=control,critic=state,part=3.ckpt").exists()


def test_interrupted_finite_directory_plots_and_resumes_to_stored_results(capsys):
    shutil.copytree(FIXTURES / "runs-1/interrupted", "old")
    assert cli.main(["plot", "old"]) == 0
    assert "values: 3 of its runs (a task, method and seed) lack rows" in capsys.readouterr().out
    assert cli.main(RUN) == 0
    expected = pd.read_csv(FIXTURES / "runs-1/expected.csv")
    pd.testing.assert_frame_equal(pd.read_csv("old/results.csv"), expected, rtol=1e-6)
    assert not Path("old/findings.txt").exists()


def test_interrupted_gym_directory_continues_its_checkpoints():
    def read_records(directory):
        paths = Path(directory).glob("checkpoints/*-v0,experiment=*[!y].ckpt")
        return {x.name: serialization.load_checkpoint(x)["tdtorch"]["records"] for x in paths}

    shutil.copytree(FIXTURES / "format-1", "old")
    assert cli.main(RUN) == 0
    before, after = (pd.read_csv(Path(x, "results.csv")) for x in (FIXTURES / "format-1", "old"))
    assert len(before.merge(after)) == len(before) < len(after)
    stored, resumed = read_records(FIXTURES / "format-1"), read_records("old")
    assert len(stored) == 3
    for name, records in stored.items():
        assert repr(resumed[name][: len(records)]) == repr(records) != repr(resumed[name])


def test_directory_blocked_by_added_experiments_resumes():
    """Release 0.1.0 could add experiments that share a task without relabelling its plan."""
    shutil.copytree(FIXTURES / "runs-1/interrupted", "old")
    document = yaml.safe_load(Path("old/config.yaml").read_text())
    document["again"] = document["emphasis"] | {"start": "zero"}
    Path("old/config.yaml").write_text(yaml.dump(document, sort_keys=False))
    assert cli.main(RUN) == 0
    results = pd.read_csv("old/results.csv").query("experiment != 'again'")
    expected = pd.read_csv(FIXTURES / "runs-1/expected.csv")
    pd.testing.assert_frame_equal(results[expected.columns], expected, rtol=1e-6)
