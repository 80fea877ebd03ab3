"""The tables and figures of directories with given results, and of the committed studies."""

import re
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import yaml

from tdtorch import cli
from tdtorch.studies import config, presets
from tdtorch.studies.reporting import figures, panels
from tdtorch.studies.storage.run_directory import RunDirectory
from tdtorch.studies.study import merge_studies

EXPERIMENTS = Path(__file__).parents[3] / "experiments"
COMMITTED = {x.parent.name: x.parent for x in EXPERIMENTS.glob("**/config.yaml")}


def write_directory(methods, compute_value, sweep=None):
    section = {"kind": "control", "tasks": ["A"], "methods": methods[:1], "seeds": 2, "steps": 9}
    sweep = sweep or {}
    Path("config.yaml").write_text(yaml.dump({"format": 2, "c": section | {"sweep": sweep}}))
    keys = product(["A"], methods, [0, 1], [0, 9], ["return"], *sweep.values())
    table = pd.DataFrame(keys, columns=["task", "method", "seed", "step", "metric", *sweep])
    table.assign(value=compute_value).to_csv("results.csv", index=False)


def test_user_method_names_stay_text_in_tables_and_figures(capsys):
    names = ["tderc", "=1+1", "-x", "run $a_$ b", "SAC, decay 0.1", "_hidden", "None", "007"]
    write_directory(names, lambda table: table.index)
    assert cli.main(["plot", ".", "--format", "svg"]) == 0
    summary = pd.read_csv("summary.csv", keep_default_na=False, dtype=str)
    assert summary["method"].tolist() == ["tderc", "'=1+1", "'-x", *names[3:]]
    assert summary["paired difference"].tolist() == ["", *map(str, range(4, 32, 4))]
    for name in ("c", "c-differences"):  # Matplotlib writes each text as a comment
        assert set(names[1:]) < set(
            re.findall("<!-- (.*) -->", Path(f"figures/{name}.svg").read_text())
        )


def test_pdf_is_reproducible_and_has_no_type_3_fonts():
    write_directory(["tderc"], 1.0)
    contents = []
    for _ in range(2):
        assert cli.main(["plot", ".", "--format", "PDF"]) == 0
        contents.append(Path("figures/c.pdf").read_bytes())
    assert contents[0] == contents[1]
    assert contents[0].startswith(b"%PDF")
    assert b"/Type3" not in contents[0]


def test_large_sweep_has_one_panel_per_setting_at_the_best_of_the_others(monkeypatch):
    sweep = {"actor_lr": [2.0**-k for k in range(50)], "critic": ["action", "state"]}
    write_directory(["tderc"], lambda x: x["actor_lr"] + (x["critic"] == "state"), sweep)
    draw_curves, drawn = figures.draw_curves, []

    def record_panels(panels, *arguments, **options):
        drawn.extend(panels)
        draw_curves(panels, *arguments, **options)

    monkeypatch.setattr(figures, "draw_curves", record_panels)
    assert cli.main(["plot", "."]) == 0
    by_rate, by_critic = drawn
    assert by_rate.curves[0].mean.tolist() == [1 + rate for rate in sorted(sweep["actor_lr"])]
    assert (by_critic.ticks, by_critic.curves[0].mean.tolist()) == (sweep["critic"], [1, 2])
    assert len(pd.read_csv("summary.csv")) == 100


@pytest.mark.parametrize(
    ("preset", "setting", "choose"),
    [("mujoco-control", "actor_lr", max), ("mujoco-evaluation", "critic_lr", min)],
)
def test_presets_use_the_step_sizes_that_tuning_chose(preset, setting, choose):
    directory = RunDirectory(COMMITTED[f"{preset}-tuning"])
    (tuning,) = study = directory.read_study()
    groups, scores = panels.group_rows(directory.read_results(study))[tuning.name], {}
    for panel in panels.build_panels(groups, tuning.metric, aggregate=True):
        for curve in panel.curves if panel.task == panels.ALL_TASKS else ():
            scores.setdefault(curve.method, {})[panel.variant[setting]] = curve.mean[1:].mean()
    small, full = (config.load_study(presets.find_study_file(preset + x))[0] for x in ("", "-full"))
    assert small.settings[setting] == {method: choose(x, key=x.get) for method, x in scores.items()}
    assert not set(full.settings["seeds"]) & set(tuning.settings["seeds"])


@pytest.mark.parametrize("name", COMMITTED)
def test_committed_tables_come_from_the_current_study_files(name):
    path = COMMITTED[name]
    stored = config.load_stored_study(path / "config.yaml")
    assert (
        merge_studies(stored, config.load_study(presets.find_study_file(name), stored=stored))
        == stored
    )
    if (path / "results.csv").exists():
        results, summary = (pd.read_csv(path / x) for x in ("results.csv", "summary.csv"))
        finals = results[results["step"] == results.groupby("task")["step"].transform("max")]
        keys = [key for key in summary if key in results and key != "seed"]
        means = finals.groupby(keys, dropna=False)["value"].mean().reset_index()
        table = summary.merge(means, on=keys)
        assert len(table) >= len(stored)
        assert table["final"].astype(float).tolist() == pytest.approx(table["value"].tolist(), 0.01)
