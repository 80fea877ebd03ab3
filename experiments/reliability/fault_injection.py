"""Kill studies at random moments, and check that nothing is lost or changed.

Each preset is shrunk to seconds, with control on Ant, whose state is the hardest to restore and
which steps on the threaded simulator. The case `user-code` has an encoder and an optimizer from
user_code.py. Each runs once uninterrupted, and then under SIGKILL, SIGTERM and SIGINT until it has
had its part of the kills. Commands are forked from this process, so that few kills fall within the
imports. It prints one line of CSV per case, and stops at the first fault.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import yaml

from tdtorch.studies import process

os.environ["OMP_NUM_THREADS"] = "1"  # a thread pool would not survive the fork
process.configure()

import torch._dynamo  # noqa: E402, F401

from tdtorch import cli  # noqa: E402
from tdtorch._utils import serialization  # noqa: E402
from tdtorch.studies import config, presets, runner  # noqa: E402, F401
from tdtorch.studies.experiments import schedules, sweeps, training  # noqa: E402, F401
from tdtorch.studies.reporting import report  # noqa: E402, F401

GYM_SIZE = {"steps": 3000, "hidden": [16], "batch_size": 16, "episodes": 1, "evaluations": 2}
CONTROL_SIZE = GYM_SIZE | {"tasks": ["Ant-v5"], "excursions": 0, "seeds": 2}
SIZES = {
    "control": CONTROL_SIZE,
    "online": CONTROL_SIZE | {"warm_up": 500, "seeds": 1},
    "evaluation": GYM_SIZE | {"states": 4, "rollouts": 2},
    "schedules": {"steps": 30_000, "evaluations": 2},
}
USER_CODE = Path(__file__).with_name("user_code.py").absolute()
USER_SETTINGS = {
    "methods": ["off-pac", f"{USER_CODE}:MyTDERC"],
    "encoder": f"{USER_CODE}:build_encoder",
    "sweep": {"critic": ["action", "state"]},
}
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
WORKER_PROBABILITY, WORKER_START_SECONDS = 0.15, 10


def build_document(case):
    if case == "user-code":
        return {"control": CONTROL_SIZE | USER_SETTINGS}
    document = {x.name: x.to_dict() for x in config.load_study(presets.find_study_file(case))}
    for section in document.values():
        steps = min(section["steps"], 100_000)
        section |= {"tasks": section["tasks"][:1], "seeds": 2, "steps": steps}
        own_task = {"tasks": section["tasks"]} if section.get("behaviour") == "task" else {}
        section |= SIZES.get(section["kind"], {}) | own_task
    return document


def run_command(study, directory, worker_count, ready):
    os.setsid()  # so that a signal reaches its workers too, as a terminal's would
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream in (1, 2):
        os.dup2(os.open(f"{directory}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    ready.set()
    flags = ["--device", "cpu", "--save-every", "0.2", "--workers", str(worker_count)]
    sys.exit(cli.main(["run", str(study), "--out", str(directory), *flags]))


def run_until_signal(study, directory, worker_count=1, timeout=None, signal_number=None):
    """Run the command, and return whether the signal stopped it."""
    context = multiprocessing.get_context("fork")
    arguments = study, directory, worker_count, (ready := context.Event())
    child = context.Process(target=run_command, args=arguments)
    child.start()
    ready.wait()
    child.join(timeout)
    if is_signalled := child.is_alive():
        os.killpg(child.pid, signal_number)
        child.join()
    assert is_signalled or child.exitcode == 0, Path(f"{directory}.log").read_text()
    return child.exitcode != 0


def read_progress(directory):
    """Return the row count of the results and each module's transitions. Every file must load."""
    paths, results = directory.glob("checkpoints/*.ckpt"), directory / "results.csv"
    checkpoints = {path.name: serialization.load_checkpoint(path) for path in paths}
    row_count = len(results.read_bytes().splitlines()) if results.exists() else 0
    states = {name: x["state_dict"] for name, x in checkpoints.items() if "tdtorch" in x}
    replays = {name: x["data_source._extra_state"]["replay"] for name, x in states.items()}
    return {"rows": row_count} | {name: x["insert_count"] for name, x in replays.items()}


def run_case(case, kill_count, generator, scratch):
    """Return the number of studies that were finished under `kill_count` signals."""
    (study := scratch / "study.yaml").write_text(yaml.dump(build_document(case), sort_keys=False))
    start, expected = time.perf_counter(), scratch / "uninterrupted"
    run_until_signal(study, expected)
    max_seconds, study_count = 2 * (time.perf_counter() - start) / (kill_count + 1), 0
    while kill_count:
        directory, progress = scratch / f"interrupted-{study_count}", {}
        study_count += 1
        while kill_count:
            worker_count = 1 + (generator.random() < WORKER_PROBABILITY)
            timeout = generator.uniform(0, max_seconds + WORKER_START_SECONDS * (worker_count - 1))
            signal_number = generator.choice(SIGNALS)
            if not run_until_signal(study, directory, worker_count, timeout, signal_number):
                break
            kill_count, previous, progress = kill_count - 1, progress, read_progress(directory)
            assert all(progress[name] >= x for name, x in previous.items()), (previous, progress)
        else:
            run_until_signal(study, directory)
        for name in ("results.csv", "summary.csv"):
            is_equal = (directory / name).read_bytes() == (expected / name).read_bytes()
            assert is_equal, f"{case}: {name} differs from the uninterrupted run's"
        assert not list(directory.rglob("*.partial")), f"{case}: a temporary file remains"
    return study_count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*presets.list_presets(), "user-code"])
    parser.add_argument("--kills", type=int, default=100)
    arguments, generator = parser.parse_args(), random.Random(0)
    print("case,kills,identical_studies", flush=True)
    for index, case in enumerate(arguments.cases):
        kill_count = len(range(index, arguments.kills, len(arguments.cases)))
        with tempfile.TemporaryDirectory() as scratch:
            study_count = run_case(case, kill_count, generator, Path(scratch))
        print(f"{case},{kill_count},{study_count}", flush=True)


if __name__ == "__main__":
    main()
