import pytest
import yaml

from tdtorch.lightning.settings import OnlineSettings
from tdtorch.studies import config, presets
from tdtorch.studies.experiments import gym_settings
from tdtorch.studies.storage import config_file
from tdtorch.studies.study import list_jobs

CLEAN = "control:\n  tasks: [Reacher-v5]\n  seeds: 10\n  steps: 100000\n  critic_lr: 0.002\n"


def load_text(tmp_path, content, **flags):
    path = tmp_path / "study.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.load_study(path, **flags)


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "# my study\n---\n\n" + CLEAN + "\n\n",
        CLEAN.replace("100000", "1e5").replace("0.002", "2e-3").replace(": 10\n", ": 010\n"),
        CLEAN.replace("100000", "100_000").replace("0.002", "2.E-3"),
        CLEAN.replace("[Reacher-v5]", "reacher-v5").replace("control", "Control"),
        CLEAN.replace("steps", "STEPS"),
    ],
)
def test_file_variants_load_as_the_clean_file(tmp_path, variant):
    assert load_text(tmp_path, variant) == load_text(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("control", "contrl"), "the nearest is 'control'"),
        (CLEAN.replace("steps", "stepz"), "the nearest is 'steps'"),
        (CLEAN + "  steps: 5\n", "'steps' is given twice"),
        (CLEAN.replace("0.002", ".nan"), "control: critic_lr must be finite"),
        (CLEAN.replace("0.002", "0,002"), "critic_lr must be a number"),
        (CLEAN.replace("100000", "1.5"), "steps must be an integer"),
        (CLEAN.replace("  tasks: [Reacher-v5]\n", ""), "at least one task"),
        (CLEAN.replace("Reacher-v5", "baird-original"), "cannot run the task"),
        ("versions: {kind: values, tasks: boyan}", "is reserved"),
        (CLEAN.replace("10\n", "!!python/object/apply:os.getpid []\n"), "not valid YAML"),
        (CLEAN.replace("  ", "\t"), "line 2"),
        (CLEAN.replace("[Reacher-v5]", "[Reacher-v5, Reacher]"), "'Reacher-v5' is given twice"),
        (CLEAN + "  sweep: {actor_rl: [1]}", "the nearest is 'actor_lr'"),
        (CLEAN + "  sweep: {seeds: [1, 2]}", "unknown swept setting"),
        (CLEAN + "  sweep: {gamma: [0.5, 2]}", "gamma must be below 1"),
        (CLEAN + "  sweep: {gamma: [0.5, 5e-1]}", "given twice"),
        (CLEAN + "  sweep: [gamma]", "sweep must map settings to lists"),
        (CLEAN + "  actor_lr: {tdrec: 0.1}", "unknown method in actor_lr"),
        ("evaluation: {tasks: Hopper, rollouts: 0}", "rollouts must"),
        ("../up: {kind: emphasis, tasks: boyan}", "experiment's name"),
        ("values: {tasks: boyan-p0.5}", "takes no probability"),
        ("values: {tasks: baird-aliased-p2}", "between 0 and 1"),
        ("control:\n", "must hold settings"),
        ("description: nothing\n", "no experiment"),
        ("", "must hold keys"),
        pytest.param("#" * 1_000_001, "too large", id="oversized"),
        pytest.param(
            "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "more than 25 aliases",
            id="alias",
        ),
    ],
)
def test_invalid_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path, content)


@pytest.mark.parametrize("name", presets.list_presets() | presets.list_checkout_studies())
def test_stored_config_loads_as_the_same_study(name, tmp_path):
    study = config.load_study(presets.find_study_file(name))
    assert load_text(tmp_path, config_file.format_config(study, tmp_path / "absent")) == study


def test_flags_select_the_experiments_that_support_them():
    def select(**flags):
        study = config.load_study(presets.find_study_file("quickstart"), **flags)
        return [(experiment.tasks, experiment.methods) for experiment in study]

    assert select(methods=["gem", "ace"]) == [
        (["baird-original"], ["gem"]),
        (["Reacher-v5"], ["gem", "ace"]),
    ]
    assert select(tasks=["Hopper"], methods=["tderc"]) == [(["Hopper-v5"], ["tderc"])]
    with pytest.raises(ValueError, match="runs the method 'follow-on'"):
        select(tasks=["Hopper"], methods=["tderc", "follow-on"])


TWO_EXPERIMENTS = """
p0.1: {kind: control, tasks: Hopper, actor_lr: {ace: 0.1}, sweep: {gamma: [0.5, 0.6]}}
values: {tasks: boyan}
"""


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("Steps=1e3 hidden=[8,8] lr=0.5", "steps: 1000, hidden: [8, 8]|steps: 1000, lr: 0.5"),
        ("P0.1.secondary_decay=2", "secondary_decay: 2|"),
        ("gamma=0.9", "gamma: 0.9, sweep: {}|"),
        ("actor_lr.GEM=2e-1", "actor_lr: {ace: 0.1, gem: 0.2}|"),
        ("sweep.max_grad_norm=[null,1]", "sweep: {gamma: [0.5, 0.6], max_grad_norm: [null, 1]}|"),
        ("values.tasks=[collision] sensitivity=yes", "|tasks: collision, sensitivity: true"),
    ],
)
def test_overrides_equal_the_edited_file(tmp_path, overrides, expected):
    document = yaml.safe_load(TWO_EXPERIMENTS)
    for section, changes in zip(document.values(), expected.split("|"), strict=True):
        section |= yaml.safe_load(f"{{{changes}}}")
    actual = load_text(tmp_path, TWO_EXPERIMENTS, overrides=overrides.split())
    assert (
        actual == load_text(tmp_path, yaml.dump(document)) != load_text(tmp_path, TWO_EXPERIMENTS)
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("gama=0.9", "the nearest is 'gamma'"),
        ("values.gamma=0.9", "unknown --set key 'gamma'"),
        ("gamma", "takes KEY=VALUE"),
        ("gamma=2", "gamma must be below 1"),
        ("hidden=[8", "not valid YAML"),
        ("encoder=MyEncoder", "encoder must have the form module:name"),
        ("encoder=absent_module:Encoder", "cannot import absent_module"),
        ("encoder=math:pi", "must be a function or a class"),
        ("critic_optimizer=math:sin", "must be a subclass of a tdtorch optimizer"),
    ],
)
def test_invalid_override_names_the_cause(tmp_path, override, message):
    with pytest.raises(ValueError, match=message):
        load_text(tmp_path, TWO_EXPERIMENTS, overrides=[override])


def test_default_that_depends_on_a_swept_setting_is_resolved_per_job(tmp_path):
    def get_settings(job):
        return gym_settings.build_module_settings(job.kind, job.settings)

    text = "online: {tasks: Hopper, sweep: {architecture: [mlp, normalized]}}"
    jobs = list_jobs(load_text(tmp_path, text))
    for job in jobs:
        assert get_settings(job) == OnlineSettings.from_dict(job.variant)
    assert get_settings(jobs[0]).schedule != get_settings(jobs[1]).schedule
