"""A study that is stopped, short of disk or extended ends with the results of a plain run."""

import errno
import resource
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from study_commands import SMALL_GYM, assert_same_results, read_files, run_study

import tdtorch
from tdtorch import cli
from tdtorch._utils import files, serialization
from tdtorch.lightning.settings import ControlSettings
from tdtorch.studies import runner
from tdtorch.studies.experiments.checkpointing import CheckpointTimer
from tdtorch.studies.storage import config_file

pytestmark = pytest.mark.usefixtures("no_figures")
CONTROL = """
control: {tasks: Counter-v0, steps: 3000, envs: 100, hidden: 4, episodes: 1, evaluations: 3,
          excursions: 0, methods: [ace, gem]}
"""
VALUES = """
values: {tasks: walk-tabular, steps: 90, evaluations: 3, methods: [etd, gem], lr: [0.1, 0.01],
         sensitivity: true}
"""
STUDY = f"""{CONTROL}{VALUES}
emphasis: {{tasks: baird-original, steps: 90, evaluations: 2, methods: [follow-on, tdec], lr: 0.01}}
schedules: {{tasks: random, steps: 30, evaluations: 1, lr: [1, 0.1], tuning_seeds: 1,
            methods: [exponential]}}
"""


@pytest.fixture
def executed(monkeypatch):
    """The task, methods and seeds of each shard that runs."""
    execute, shards = runner.execute, []

    def record_shard(shard, **options):
        shards.append((shard.job.task, shard.job.methods, shard.job.seeds))
        return execute(shard, **options)

    monkeypatch.setattr(runner, "execute", record_shard)
    return shards


def test_signals_save_every_kind_of_experiment(monkeypatch):
    update, updates, period = CheckpointTimer.update, [], 0

    def update_with_signal(timer, *arguments, **options):
        updates.append(timer.path.stem)
        if period and len(updates) % period == 0:
            signal.raise_signal(signal.SIGINT if len(updates) % 2 else signal.SIGTERM)
        update(timer, *arguments, **options)

    monkeypatch.setattr(CheckpointTimer, "update", update_with_signal)
    assert run_study(STUDY, "expected") == 0
    update_count, updates, period = len(updates), [], 3
    previous = {
        x: signal.signal(x, signal.default_int_handler) for x in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        while status := run_study(STUDY, "out"):
            assert status == 130
            assert len(updates) <= update_count + 1  # only a finished module's last block repeats
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    assert len(set(updates[period - 1 :: period])) >= 3
    assert_same_results("out", "expected")


def test_full_disk_is_an_error_that_keeps_the_last_checkpoint(monkeypatch, capsys):
    assert run_study(CONTROL, "expected") == 0
    update, limits = CheckpointTimer.update, resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_disk(timer, step, *arguments, **options):
        if step == 2000:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        update(timer, step, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(CheckpointTimer, "update", fill_disk)
        try:
            assert run_study(CONTROL, "out", "--save-every", "0") == 1
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"[Errno {errno.EFBIG}] File too large: 'out/checkpoints/Co" in capsys.readouterr().err
    assert serialization.load_checkpoint("out/checkpoints/Counter-v0.ckpt")["global_step"] == 1
    assert not list(Path("out").rglob("*.partial"))
    assert run_study(CONTROL, "out") == 0
    assert_same_results("out", "expected")


def test_temporary_files_of_killed_writers_are_removed():
    names = "results.csv", "figures/values.png", "checkpoints/walk-tabular.ckpt", "other.txt"
    assert run_study(VALUES, "out") == 0
    Path("out/results.csv").unlink()
    writers = [files.atomic_write(Path("out", name)) for name in names]
    paths = [Path(writer.__enter__().name) for writer in writers]
    assert run_study(VALUES, "out") == 0
    assert [path.exists() for path in paths] == [False, False, False, True]


def test_only_added_seeds_methods_and_experiments_run(executed):
    flags = ["--seeds", "3", "--methods", "ace", "off-pac", "etd", "td", "tdec", "fit"]
    assert run_study(STUDY, "expected", *flags) == 0
    assert run_study(STUDY, "grown", "--seeds", "2", "--methods", "off-pac", "etd", "tdec") == 0
    executed.clear()
    assert run_study(STUDY, "grown", *flags) == 0
    assert sorted(executed) == [
        ("Counter-v0", ["ace"], [0, 1, 2]),
        ("Counter-v0", ["off-pac", "tdec"], [2]),
        ("baird-original", ["tdec"], [2]),
        ("random", ["fit"], [0, 1, 2]),
        ("walk-tabular", ["etd", "tdec"], [2]),
        ("walk-tabular", ["td"], [0, 1, 2]),
    ]
    tables = [pd.read_csv(f"{name}/results.csv") for name in ("grown", "expected")]
    pd.testing.assert_frame_equal(*tables, rtol=1e-12)
    pd.testing.assert_frame_equal(*(x[x["task"] == "Counter-v0"] for x in tables), check_exact=True)
    for member in [("off-pac", 0), ("off-pac", 2), ("ace", 1)]:
        paths = (f"{name}/checkpoints/Counter-v0.ckpt" for name in ("grown", "expected"))
        torch.testing.assert_close(*(tdtorch.load_policy(x, *member).state_dict() for x in paths))

    stored = read_files("grown")
    assert run_study(STUDY, "grown", "--seeds", "2", "--methods", "etd") == 0
    assert run_study(STUDY, "grown", *flags, "--steps", "60") == 1
    assert read_files("grown") == stored


@pytest.mark.parametrize("keeps_plan", [True, False])
def test_deleted_rows_are_recomputed_from_a_spreadsheet_copy(keeps_plan):
    assert run_study(CONTROL + VALUES, "out", "--seeds", "2") == 0
    expected = pd.read_csv("out/results.csv")
    expected["Notes"] = ["None", "N/A", "=1+1", "0,5", *[None] * (len(expected) - 4)]
    edited = expected.drop(expected.index[[9, -1, -30]])
    edited = edited.assign(lr=edited["lr"] * (1 + 1e-6), task=edited["task"].str.upper())
    text = "sep=;\nMy results\n" + edited.to_csv(index=False, sep=";", decimal=",")
    Path("out/results.csv").write_text(text, encoding="utf-16")
    if not keeps_plan:
        Path("out/shards.json").unlink()
    assert cli.main(["plot", "out"]) == 0
    assert run_study(CONTROL + VALUES, "out", "--seeds", "2") == 0
    actual = pd.read_csv("out/results.csv", keep_default_na=False, na_values=[""])
    for table in (actual, expected):
        table["task"] = table["task"].str.lower()
    pd.testing.assert_frame_equal(actual, expected, check_like=True, check_dtype=False, rtol=1e-5)
    assert next(Path("out").glob("results-edited-*.csv")).read_text("utf-16") == text


def test_cleared_value_is_recomputed_and_not_reported_as_divergence(capsys):
    assert run_study(VALUES, "out", "--seeds", "2") == 0
    expected = pd.read_csv("out/results.csv")
    edited = expected.assign(value=expected["value"].mask(expected.index == 3))
    edited.rename(columns={"lr": "LR"}).to_csv("out/results.csv", index=False)
    assert cli.main(["plot", "out"]) == 0
    output = capsys.readouterr().out
    assert "values: 1 of its runs" in output
    assert "diverged" not in output
    assert run_study(VALUES, "out", "--seeds", "2") == 0
    pd.testing.assert_frame_equal(pd.read_csv("out/results.csv")[: len(expected)], expected)


def test_damaged_checkpoint_is_named(capsys):
    assert run_study(CONTROL, ".") == 0
    Path("results.csv").unlink()
    Path("checkpoints/Counter-v0.ckpt").write_bytes(b"half a file")
    assert run_study(CONTROL, ".") == 1
    assert "Counter-v0.ckpt is damaged" in capsys.readouterr().err


def test_versions_and_notes_accumulate(monkeypatch):
    assert run_study(VALUES, "out") == 0
    path = Path("out/config.yaml")
    first_versions = yaml.safe_load(path.read_text())["versions"]
    text = path.read_text().replace("start: normal", "start: normal  # as in the paper")
    path.write_text(f"# mine\ndescription: 'run #1'\n{text}", encoding="utf-16")
    monkeypatch.setattr(config_file, "version", lambda name: "99")
    assert [run_study(VALUES, "out", "--seeds", seeds) for seeds in "23"] == [0, 0]
    document = yaml.safe_load(text := path.read_text())
    assert (document["versions"], document["description"]) == (first_versions, "run #1")
    assert [versions["torch"] for versions in document["later_versions"]] == ["99"]
    assert text.startswith("# mine\n# as in the paper\nformat: 2\n")


def test_old_command_resumes_after_a_default_changes(monkeypatch, caplog, capsys):
    study = f"control: {{tasks: Counter-v0, {SMALL_GYM}}}"
    assert run_study(study, "expected", "--seeds", "2") == 0
    assert run_study(study, "out") == 0
    changes = {"batch_size": 9, "methods": ["ace"]}
    monkeypatch.setattr(ControlSettings, "DEFAULTS", ControlSettings.DEFAULTS | changes)
    assert run_study(study, "out", "--seeds", "2") == 0
    assert_same_results("out", "expected")
    assert "control keeps its stored methods=['tderc'], batch_size=" in caplog.text
    assert run_study(study, "out", "--set", "batch_size=9") == 1
    assert "stored, but 9 requested" in capsys.readouterr().err
