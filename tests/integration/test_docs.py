"""Every code block of the manual and every notebook runs, with studies reduced to a few steps."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tdtorch import cli
from tdtorch.studies import config, runner

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TINY = {"steps": 50, "seeds": [0], "episodes": 1, "excursions": 0, "states": 2, "rollouts": 1}
TINY |= {"evaluations": 1, "envs": 1, "gamma": 0.5, "features": 0}


def get_code_blocks(page):
    return re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def small_studies(in_process, no_figures, monkeypatch):
    """Studies keep their last task, and Slurm's run here: tests/slurm has the real one."""
    run_study = runner.run_study

    def run_small_study(study, directory, options):
        for experiment in study:
            experiment.tasks = experiment.tasks[-1:]
            experiment.settings |= {
                name: x for name, x in TINY.items() if name in experiment.settings
            }
        run_study(study, directory, options.replace(device="cpu", slurm=None))

    monkeypatch.setattr(runner, "run_study", run_small_study)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("experiments/mujoco-control").mkdir(parents=True)
    for name in ("config.yaml", "results.csv"):
        Path("experiments/mujoco-control", name).symlink_to(
            ROOT / "experiments/mujoco-control" / name
        )
    yield
    for name in ("my_code", "my_module"):  # the pages write these, and other tests use the names
        sys.modules.pop(name, None)


def run_line(line):
    program, *arguments = shlex.split(line, comments=True)
    if program == "tdtorch":
        assert cli.main(arguments + ["--steps", "20"] * (arguments[0] == "evaluate")) == 0
    elif program == "make":  # one of them is what runs this test
        subprocess.run(["make", "--dry-run", "--directory", ROOT, *arguments], check=True)
    else:
        subprocess.run(line, shell=True, check=True)


@pytest.mark.parametrize("page", [x for x in PAGES if get_code_blocks(x)], ids=lambda x: x.name)
def test_code_blocks_run(page, small_studies):
    names = {"__name__": "page"}
    for language, code in get_code_blocks(page):
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            Path("study.yaml").write_text(code)
            assert config.load_study(Path("study.yaml"))
        else:
            assert language == "sh"
            for line in code.splitlines():
                run_line(line)


@pytest.mark.parametrize("page", PAGES, ids=lambda x: x.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ \[?([^\]\n]*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda x: x.stem)
def test_notebook_runs_and_draws(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    monkeypatch.setenv("NOTEBOOK_SCALE", "0.02")
    plt.switch_backend("agg")
    names, figure_count = {}, 0
    for cell in json.loads(path.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
            figure_count += bool(plt.get_fignums()) and plt.gca().has_data()
            plt.close("all")
    assert figure_count
