"""No sequence of commands, kills and edits leaves a run directory that cannot resume and plot."""

import errno
import shutil
import tempfile
import zlib
from itertools import product
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import yaml
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from study_commands import run_study

from tdtorch import cli
from tdtorch.studies import runner
from tdtorch.studies.storage import run_directory
from tdtorch.studies.storage.run_directory import Outcome

# Two experiments share a task, and the third has a sweep.
EXPERIMENTS = {
    "a": {"kind": "values", "tasks": ["boyan"], "steps": 2},
    "b": {"kind": "values", "tasks": ["boyan"], "steps": 2, "start": "zero"},
    "c": {"kind": "control", "tasks": ["Fork-v0"], "steps": 2, "sweep": {"gamma": [0.5, 0.9]}},
}
REQUESTS = st.tuples(
    st.lists(st.sampled_from(list(EXPERIMENTS)), min_size=1, unique=True),
    st.lists(st.sampled_from(["gem", "tdec", "tderc"]), min_size=1, max_size=2, unique=True),
    st.integers(1, 3),
)


class Killed(BaseException):
    pass


def list_rows(name, gamma, methods, seeds):
    """Each value identifies its row, so the values alone show what is missing or repeated."""
    metrics = ["return" if name == "c" else "value_error", "diverged"]
    return [
        (*key, float(zlib.crc32(repr((name, gamma, key)).encode())))
        for key in product(methods, seeds, range(3), metrics)
    ]


def execute_fake(shard, **_):
    job = shard.job
    rows = list_rows(job.experiment.name, job.variant.get("gamma"), job.methods, job.seeds)
    columns = ["method", "seed", "step", "metric", "value"]
    return Outcome(pd.DataFrame(rows, columns=columns), {"seconds": 1.0})


class RunDirectoryMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp(dir="."))
        self.required_values, self.notes, self.requests = set(), {}, []
        self.origins, self.members = {}, set()

    def read_results(self):
        path = self.directory / "results.csv"
        options = {"keep_default_na": False, "na_values": [""]}
        return pd.read_csv(path, **options) if path.exists() else pd.DataFrame({"value": []})

    def run_command(self, request):
        names, methods, seed_count = request
        self.requests.append(request)
        # A file with none of the stored experiments is refused as another study.
        text = yaml.dump({name: EXPERIMENTS[name] for name in ["a", *names]}, sort_keys=False)
        return run_study(text, self.directory, "--methods", *methods, "--seeds", str(seed_count))

    @initialize(request=REQUESTS, write_count=st.integers(0, 12))
    def start_study(self, request, write_count):
        self.interrupt_command(request, write_count, Killed)

    @rule(request=REQUESTS)
    def add_seeds_methods_and_experiments(self, request):
        assert self.run_command(request) == 0
        names, methods, seed_count = request
        for name in ["a", *names]:
            for gamma in EXPERIMENTS[name].get("sweep", {}).get("gamma", [None]):
                rows = list_rows(name, gamma, methods, range(seed_count))
                self.required_values |= {row[-1] for row in rows}
                self.origins |= {row[-1]: name for row in rows}
            self.members |= set(product([name], methods, range(seed_count)))

    @rule(
        request=REQUESTS,
        write_count=st.integers(0, 8),
        error=st.sampled_from([Killed, KeyboardInterrupt, OSError]),
    )
    def interrupt_command(self, request, write_count, error):
        """After `write_count` writes, Ctrl-C stops the next; a kill or a full disk stops all."""
        atomic_write, writes = run_directory.atomic_write, []

        def write_or_fail(path):
            writes.append(path)
            excess = len(writes) - write_count
            if excess == 1 or (excess > 1 and error is not KeyboardInterrupt):
                raise error(errno.ENOSPC, "No space left on device")
            return atomic_write(path)

        with mock.patch.object(run_directory, "atomic_write", write_or_fail):
            try:
                status = self.run_command(request)
            except Killed:
                return
        assert status == (0 if len(writes) <= write_count else 1 if error is OSError else 130)

    @precondition(lambda self: len(self.read_results()))
    @rule(start=st.integers(0, 200), length=st.integers(1, 20), stride=st.integers(1, 9))
    def delete_rows_and_add_note(self, start, length, stride):
        table = self.read_results()
        deleted = table.iloc[start % len(table) :: stride][:length]
        table = table.drop(deleted.index)
        self.required_values -= set(deleted["value"])
        if len(table):
            self.notes[table["value"].iloc[-1]] = "N/A"
        self.notes = {value: "N/A" for value in table["value"] if value in self.notes}
        table["Notes"] = table["value"].map(self.notes)
        table.to_csv(self.directory / "results.csv", index=False)

    @rule()
    def plot_results(self):
        table = self.read_results()
        has_final = len(table) and len(table.query("step == 2 and metric != 'diverged'"))
        assert cli.main(["plot", str(self.directory)]) == (0 if has_final else 1)

    @invariant()
    def check_rows_and_notes(self):
        table = self.read_results()
        assert table["value"].is_unique
        assert self.required_values <= set(table["value"])
        if "experiment" in table:
            labels = table.set_index("value")["experiment"]
            assert all(labels[value] == self.origins[value] for value in self.required_values)
        if self.members:
            config = yaml.safe_load((self.directory / "config.yaml").read_text())
            for name, method, seed in self.members:
                assert (method, seed) in product(config[name]["methods"], config[name]["seeds"])
        if self.notes:
            assert table.set_index("value")["Notes"].dropna().to_dict() == self.notes

    def teardown(self):
        """Repeating the commands completes the directory, whose own config then adds nothing."""
        for request in self.requests[-2:]:
            self.add_seeds_methods_and_experiments(request)
        if self.requests:
            command = ["run", str(self.directory / "config.yaml"), "--out", str(self.directory)]
            assert cli.main(command) == 0
            self.check_rows_and_notes()
            findings = self.directory / "findings.txt"
            assert not findings.exists() or "lack rows" not in findings.read_text()
        shutil.rmtree(self.directory)


@pytest.mark.usefixtures("no_figures")
def test_command_sequences_lose_nothing(monkeypatch):
    monkeypatch.setattr(runner, "execute", execute_fake)
    options = {"derandomize": True, "deadline": None, "suppress_health_check": list(HealthCheck)}
    profile = settings(max_examples=5, stateful_step_count=6, **options)
    run_state_machine_as_test(RunDirectoryMachine, settings=profile)
