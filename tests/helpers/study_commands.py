"""Running `tdtorch run` in the test's process and working directory."""

from pathlib import Path

import toy_tasks  # noqa: F401  It registers Counter-v0 and Fork-v0.

from tdtorch import cli

SMALL_GYM = "steps: 100, envs: 20, hidden: 4, episodes: 1, evaluations: 1, excursions: 0"


def run_study(text, output_directory, *flags):
    Path("study.yaml").write_text(text)
    return cli.main(["run", "study.yaml", "--out", str(output_directory), *flags])


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def assert_same_results(actual_directory, expected_directory):
    actual, expected = (Path(x, "results.csv") for x in (actual_directory, expected_directory))
    assert actual.read_bytes() == expected.read_bytes()
