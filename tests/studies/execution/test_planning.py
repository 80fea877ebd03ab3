import json
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from study_commands import SMALL_GYM, assert_same_results, run_study

from tdtorch.studies import config, presets
from tdtorch.studies.execution import planning
from tdtorch.studies.study import Experiment, list_jobs
from tdtorch.training import memory

METHODS = st.lists(st.sampled_from(["off-pac", "ace", "gem"]), min_size=1, unique=True)
SEEDS = st.lists(st.integers(0, 9), min_size=1, unique=True)


def plan_shards(plan, kind, tasks, methods, seeds, worker_count):
    values = {"methods": list(methods), "seeds": list(seeds), "steps": 100_000, "envs": 10}
    jobs = list_jobs([Experiment(kind, kind, list(tasks), values)])
    parts = planning.split_for_workers(planning.list_unplanned_jobs(jobs, plan, {}), worker_count)
    return plan + planning.name_shards(parts, plan, with_experiment=False)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    st.sampled_from(["control", "online"]),
    st.lists(st.tuples(METHODS, SEEDS, st.integers(1, 16)), min_size=1, max_size=3),
)
def test_each_member_is_in_one_shard_with_unique_files(kind, stages):
    plan, methods, seeds = [], {}, {}
    for more_methods, more_seeds, worker_count in stages:
        methods, seeds = methods | dict.fromkeys(more_methods), seeds | dict.fromkeys(more_seeds)
        plan = plan_shards(plan, kind, "ab", methods, seeds, worker_count)
    members = [(shard.job.task, *member) for shard in plan for member in shard.job.members]
    assert sorted(members) == sorted(product("ab", methods, seeds))
    assert len({shard.name for shard in plan}) == len(plan)
    stems = {(shard.job.task, method, shard.stem) for shard in plan for method in shard.job.methods}
    assert len(stems) == 2 * len(methods)  # so `load_policy` finds every seed of a method
    assert kind == "control" or all(len(shard.job.methods) == 1 for shard in plan)


def test_only_the_job_that_would_leave_a_core_idle_is_cut():
    plan = plan_shards([], "online", "abc", ["off-pac"], range(3), 2)
    seeds = {shard.name: shard.job.seeds for shard in plan}
    assert seeds == {"a": [0, 1, 2], "b": [0, 1, 2], "c": [0, 1], "c,part=2": [2]}


def test_job_that_dominates_the_study_is_cut():
    jobs = list_jobs(config.load_study(presets.find_study_file("quickstart")))
    parts = [(job.task, len(job.seeds)) for job in planning.split_for_workers(jobs, 2)]
    assert parts == [("Reacher-v5", 2), ("Reacher-v5", 1), ("baird-original", 30)]


@pytest.mark.usefixtures("no_figures")
def test_job_that_exceeds_memory_runs_in_shards_that_fit(monkeypatch, capsys):
    study = f"control: {{tasks: Counter-v0, seeds: 5, {SMALL_GYM}}}"
    assert run_study(study, "together") == 0

    def estimate_memory(task, settings):
        return memory.MemoryEstimate(0, 0, simulators=2**27 * len(settings.seeds))

    monkeypatch.setattr(memory, "estimate_memory", estimate_memory)
    monkeypatch.setattr(memory, "get_total_host_bytes", lambda: 2**29 + 2 * 2**27)
    assert run_study(study, "apart") == 0
    plan = json.loads(Path("apart/shards.json").read_text())["shards"]
    assert [shard["seeds"] for shard in plan] == [[0, 1], [2, 3], [4]]
    assert_same_results("apart", "together")

    monkeypatch.setattr(memory, "get_total_host_bytes", lambda: 2**29)
    assert run_study(study, "refused") == 1
    assert "need about 0.7 GB" in capsys.readouterr().err
    assert not Path("refused").exists()
