"""shards.json: how the jobs were cut, which stays fixed on every machine that continues them."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tdtorch._utils.serialization import FORMAT_VERSION, check_format_version
from tdtorch.studies.study import Job, Shard, Study, list_jobs


def read_plan(path: Path, study: Study) -> list[Shard]:
    """Return the stored shards of `study`.

    The plan is written before config.yaml, so a kill can leave shards that are not in the study.
    They have not started, and are ignored.
    """
    if not path.exists():
        return []
    jobs = {job.key: job for job in list_jobs(study)}
    try:
        document = json.loads(path.read_bytes())
        if isinstance(document, list):
            document = _migrate_format_1(document, list(jobs.values()))
        check_format_version(document["format"], "it")
        plan = []
        for entry in document["shards"]:
            job = jobs.get((entry["experiment"], entry["task"], frozenset(entry["sweep"].items())))
            methods, seeds = entry["methods"], entry["seeds"]
            if job and set(methods) <= set(job.methods) and set(seeds) <= set(job.seeds):
                job = job.select_members(methods, seeds)
                plan.append(Shard(job, str(entry["stem"]), entry["part"], entry.get("row_counts")))
        return plan
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} cannot be read: {type(error).__name__}: {error}") from None


def format_plan(plan: Sequence[Shard]) -> bytes:
    """Return the content that stores `plan`."""
    entries = [
        _describe_job(shard.job)
        | {"methods": shard.job.methods, "seeds": shard.job.seeds}
        | {"stem": shard.stem, "part": shard.part, "row_counts": shard.row_counts}
        for shard in plan
    ]
    return json.dumps({"format": FORMAT_VERSION, "shards": entries}).encode()


def _describe_job(job: Job) -> dict[str, Any]:
    return {"experiment": job.experiment.name, "task": job.task, "sweep": job.variant}


def _migrate_format_1(entries: list[Any], jobs: list[Job]) -> dict[str, Any]:
    """Format 1 stored a job's name, which lacks the experiment if no task was shared then."""
    by_name = {job.format_name(x): job for job in reversed(jobs) for x in (False, True)}
    shards = [entry | _describe_job(by_name[entry["job"]]) for entry in entries]
    return {"format": FORMAT_VERSION, "shards": shards}
