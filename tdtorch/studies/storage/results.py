"""results.csv: assigning its rows to jobs, finding missing rows, and adding new ones."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tdtorch.data.readers.csv_text import read_csv_table
from tdtorch.studies.study import (
    GYM_KINDS,
    Job,
    JobKey,
    Member,
    RowCounts,
    Shard,
    Study,
    format_label,
    has_shared_task,
    list_jobs,
)

COLUMNS = ["task", "method", "seed", "step", "metric", "value"]
# The further columns that distinguish the rows of a finite experiment.
GRID_COLUMNS = ["lr", "lam", "secondary_decay"]
FACET_COLUMNS = ["sampling", "step_sizes"]
_OPTIONAL_METRIC = "exact_emphasis"  # recorded only for seeds whose episodes never terminate
_SPREADSHEET_TOLERANCE = 1e-4  # a spreadsheet can save as few as six significant digits


class Results:
    """The rows of a study.

    Attributes:
        table: the cells as the user saved them, with any added rows and columns.
    """

    def __init__(self, table: pd.DataFrame, study: Study) -> None:
        self.table, self.study, self.jobs = table, study, list_jobs(study)

    @classmethod
    def read(cls, path: Path, study: Study) -> "Results":
        """Read a file as a spreadsheet saves it. A file that is absent or empty has no rows."""
        if not path.exists() or not path.stat().st_size:
            return cls(pd.DataFrame(columns=COLUMNS), study)
        table = read_csv_table(path, COLUMNS, _list_numeric_columns(study))
        labels = {"experiment", *FACET_COLUMNS, *(key for each in study for key in each.sweep)}
        absent = labels - set(table)
        spellings = {name: name.lower().replace(" ", "_") for name in table}
        return cls(table.rename(columns={k: x for k, x in spellings.items() if x in absent}), study)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The table with standard spellings, and `job`: an index into `jobs`, or −1 for none."""
        rows = self.table.reindex(columns=[*COLUMNS[1:], *GRID_COLUMNS, "mixing_time"])
        methods = {method.lower(): method for job in self.jobs for method in job.methods}
        rows["method"] = _map_text(rows["method"], lambda name: methods.get(name.lower(), name))
        for name in ("metric", *FACET_COLUMNS):
            rows[name] = _map_text(self._get_column(name), str.lower)
        for name in rows.columns.difference(["method", "metric", *FACET_COLUMNS]):
            rows[name] = pd.to_numeric(rows[name], errors="coerce").astype(float)
        is_measurement = self.table[COLUMNS[:-1]].notna().all(axis=1)
        rows["job"] = np.where(is_measurement, self._assign_jobs(), -1)
        # An empty value means divergence only where the `diverged` row beside it says so.
        # A relative error can also be 0/0.
        metrics = {"diverged", *(x.metric for x in self.study)} - {"relative_error"}
        if (is_empty := rows["value"].isna() & rows["metric"].isin(metrics)).any():
            keys = pd.MultiIndex.from_frame(rows[["job", "method", "seed", "step", *FACET_COLUMNS]])
            is_flag = rows["metric"] == "diverged"
            is_finite = keys.isin(keys[is_flag & (rows["value"] == 0)])
            rows.loc[is_empty & (is_flag | is_finite), "job"] = -1
        return rows

    def _get_column(self, name: str) -> pd.Series:
        return self.table.reindex(columns=[name])[name]

    def _assign_jobs(self) -> NDArray[np.int64]:
        """A row with no experiment belongs to the first that has its task."""
        indices, offset = np.full(len(self.table), -1), 0
        names = self._get_column("experiment")
        for experiment in self.study:
            is_match = (indices < 0) & ((_match(names, [experiment.name]) == 0) | names.isna())
            index = np.zeros_like(indices)
            for column, values in (*experiment.sweep.items(), ("task", experiment.tasks)):
                matches = _match(self._get_column(column), values)
                is_match, index = is_match & (matches >= 0), index * len(values) + matches
            indices = np.where(is_match, offset + index, indices)
            offset += len(experiment.variants) * len(experiment.tasks)
        return indices

    def extend_study(self, study: Study) -> "Results":
        """Return these rows under a larger study, each with its experiment's name if needed."""
        table = self.table
        if has_shared_task(study) and len(table):
            names = np.array([*(job.experiment.name for job in self.jobs), None])[self.rows["job"]]
            stored = self._get_column("experiment")
            if (stored.isna() & pd.notna(names)).any():
                table = table.assign(experiment=stored.astype(object).where(stored.notna(), names))
        return Results(table, study)

    def find_complete_members(self, plan: Sequence[Shard]) -> dict[JobKey, set[Member]]:
        """Return each job's members that have all of their rows.

        A finished shard records its row counts. Without those, a member must reach the last step
        and have as many rows as any other seed of its method.
        """
        rows = self.rows[self.rows["job"] >= 0].drop(columns="value").drop_duplicates()
        groups = rows.groupby(["job", "method", "seed", "metric"], observed=True, sort=False)
        statistics = groups["step"].agg(["size", "max"])
        counts: dict[Any, dict[str, int]] = defaultdict(dict)
        peer_counts: dict[Any, dict[str, int]] = defaultdict(dict)
        reached_end = set()
        for (index, method, seed, metric), count, last_step in statistics.itertuples():
            job = self.jobs[index]
            counts[index, method, seed][metric] = count
            if metric != _OPTIONAL_METRIC:
                peers = peer_counts[index, method]
                peers[metric] = max(count, peers.get(metric, 0))
                if metric in (job.experiment.metric, "diverged"):  # these come in pairs
                    peers[job.experiment.metric] = peers["diverged"] = max(
                        peers.get(job.experiment.metric, 0), peers.get("diverged", 0)
                    )
            if metric == job.experiment.metric and last_step >= job.settings["steps"]:
                reached_end.add((index, method, seed))
        recorded = {
            (shard.job.key, method, seed): shard.row_counts.get(method)
            for shard in plan
            if shard.row_counts
            for method, seed in shard.job.members
        }

        def is_complete(index: int, key: JobKey, method: str, seed: int) -> bool:
            member = index, method, float(seed)
            expected = recorded.get((key, method, seed)) or peer_counts[index, method]
            has_rows = all(counts[member].get(name, 0) >= x for name, x in expected.items())
            return has_rows and member in reached_end

        return {
            job.key: {member for member in job.members if is_complete(index, job.key, *member)}
            for index, job in enumerate(self.jobs)
        }

    def add_rows(self, additions: Sequence[tuple[Job, pd.DataFrame]]) -> "Results":
        """Return the table with the rows of `additions` that it lacks. Stored rows are unchanged.

        Rows are sorted by job, method and seed, so the order does not depend on the shards.
        """
        tables = [self.table] if len(self.table) else []
        tables += [self._label_rows(rows, job) for job, rows in additions]
        merged = Results(pd.concat(tables, ignore_index=True), self.study)
        keys, is_new = (
            merged.rows.drop(columns=["value", "mixing_time"]),
            slice(len(self.table), None),
        )
        for name in GRID_COLUMNS:
            keys[name] = _match(keys[name], keys[name][is_new].dropna().unique().tolist())
        identities = keys.groupby(list(keys), observed=True, sort=False, dropna=False).ngroup()
        order = identities.index.to_series().groupby(identities).transform("max").to_numpy()
        is_kept = np.ones(len(keys), bool)
        is_kept[is_new] = ~identities[is_new].isin(identities[: len(self.table)])
        ranks = np.full(len(keys), np.inf)  # the user's own rows go last
        for index, positions in keys.groupby("job").indices.items():
            if index >= 0:
                job, job_rows = self.jobs[index], keys.iloc[positions]
                method = pd.Index(job.methods).get_indexer(job_rows["method"])
                seed = _index_seeds(job.seeds).get_indexer(job_rows["seed"])
                rank = index + (method * len(job.seeds) + seed) / len(job.members)
                ranks[positions] = np.where((method >= 0) & (seed >= 0), rank, np.inf)
        positions = np.lexsort((order, ranks))
        table = merged.table.iloc[positions[is_kept[positions]]]
        return Results(table.reset_index(drop=True), self.study)

    def _label_rows(self, rows: pd.DataFrame, job: Job) -> pd.DataFrame:
        numeric = _list_numeric_columns(self.study)
        labels = {k: x if k in numeric else format_label(x) for k, x in job.variant.items()}
        if has_shared_task(self.study) or "experiment" in self.table:
            labels["experiment"] = job.experiment.name
        rows = rows.assign(task=job.task, **labels)
        return rows.astype(dict.fromkeys(rows.columns.intersection(numeric), float))

    def format_csv(self) -> bytes:
        """Return the content of results.csv. Floats keep every digit."""
        table = self.table[[*COLUMNS, *self.table.columns.difference(COLUMNS)]]
        swept = (item for experiment in self.study for item in experiment.sweep.items())
        integer_columns = {"seed", "step", "mixing_time"}
        integer_columns |= {key for key, values in swept if all(type(x) is int for x in values)}
        seeds = {float(seed): seed for each in self.study for seed in each.settings["seeds"]}

        def format_integer(value: float) -> str:  # a seed above 2**53 is not exact as a float
            return str(seeds.get(value, int(value)) if value.is_integer() else value)

        for name in integer_columns.intersection(table, _list_numeric_columns(self.study)):
            values = table[name].astype(float)
            table[name] = values.map({x: format_integer(x) for x in values.dropna().unique()})
        return table.to_csv(index=False, lineterminator="\n").encode()


def count_rows(rows: pd.DataFrame) -> RowCounts:
    """Return, for each method and metric of a shard's rows, the count that every seed has."""
    sizes = rows.groupby(["method", "metric", "seed"]).size().unstack(fill_value=0).min(axis=1)
    counts: RowCounts = {}
    for (method, metric), count in sizes.items():
        counts.setdefault(method, {})[metric] = count
    return counts


def _list_numeric_columns(study: Study) -> list[str]:
    has_finite = any(experiment.kind not in GYM_KINDS for experiment in study)
    swept = [item for experiment in study for item in experiment.sweep.items()]
    text = {key for key, values in swept if not all(type(x) in (int, float) for x in values)}
    columns = [*GRID_COLUMNS, "mixing_time"] if has_finite else []
    return ["seed", "step", "value", *columns, *(key for key, _ in swept if key not in text)]


def _index_seeds(seeds: Sequence[int]) -> pd.Index:
    return pd.Index(np.array(seeds, float))


def _map_text(column: pd.Series, function: Any) -> pd.Categorical:
    """Apply `function` once for each distinct cell. An empty cell becomes ""."""
    codes, cells = pd.factorize(column)
    mapped_codes, names = pd.factorize(np.array([*map(function, cells), ""], object))
    return pd.Categorical.from_codes(mapped_codes[codes], names)


def _match(column: pd.Series, values: Sequence[Any]) -> NDArray[np.int64]:
    """Return each cell's index in `values`, or −1. Letter case and rounding are ignored."""
    codes, cells = pd.factorize(column)
    by_text = {format_label(value): index for index, value in enumerate(values)}
    by_text = {text.lower(): index for text, index in by_text.items()} | by_text
    numbers = np.array([x if type(x) in (int, float) else np.inf for x in values], float)

    def find_index(cell: Any) -> int:
        if isinstance(cell, str):
            return by_text.get(cell, by_text.get(cell.lower(), -1))
        errors = np.abs(numbers - cell)
        is_close = errors.min(initial=np.inf) <= _SPREADSHEET_TOLERANCE * abs(cell) < np.inf
        return int(errors.argmin()) if is_close else -1

    return np.array([*map(find_index, cells), -1])[codes]
