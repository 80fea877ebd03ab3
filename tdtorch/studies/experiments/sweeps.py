"""The emphasis and value experiments: learning curves of linear learners on a finite problem."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from tdtorch.envs import FiniteStream
from tdtorch.studies.experiments import estimators
from tdtorch.studies.experiments.checkpointing import CheckpointStore
from tdtorch.studies.experiments.estimators import Settings
from tdtorch.studies.experiments.rows import build_rows
from tdtorch.studies.study import get_method_name

Grids = dict[str, pd.DataFrame]  # each method's settings, one row per run

_CHUNK_TRANSITIONS = 600_000  # over all seeds, so that memory does not grow with the run


def compute_rows(task: str, settings: Settings, store: CheckpointStore) -> pd.DataFrame:
    """Return each method's curves at its tuned setting, and its sensitivity if requested."""
    decays = [settings.secondary_decay]
    grids = {method: estimators.build_grid(method, settings, decays) for method in settings.methods}
    if candidates := {method: grid for method, grid in grids.items() if len(grid) > 1}:
        for method, errors in _learn_curves(task, settings, store, candidates, True)[1].items():
            grids[method] = grids[method].iloc[[int(_average_over_run(errors).mean(0).argmin())]]
    if settings.sensitivity:
        decays += settings.other_decays
        for method, best in grids.items():  # the tuned setting stays first
            extended = pd.concat([best, estimators.build_grid(method, settings, decays)])
            grids[method] = extended.drop_duplicates() if extended.size else best
    steps, curves = _learn_curves(task, settings, store, grids, False)
    tables, seeds, metric = [], settings.seeds, settings.metric
    for method, grid in grids.items():
        name, errors = get_method_name(method), curves[method]
        tuned = grid.iloc[0].to_dict()
        tables.append(build_rows(metric, errors[:, 0].numpy(), seeds, steps, method=name, **tuned))
        if settings.sensitivity:
            table = grid.iloc[np.tile(np.arange(len(grid)), len(seeds))]
            labels = {"method": name, "step": settings.steps, "metric": f"mean_{metric}"}
            means = _average_over_run(errors).flatten().numpy()
            tables.append(table.assign(seed=np.repeat(seeds, len(grid)), value=means, **labels))
    return pd.concat(tables)


def _average_over_run(errors: Tensor) -> Tensor:
    """Return the mean over the steps, which is infinite for a run that diverged."""
    return errors[..., 1:].mean(-1).nan_to_num(torch.inf, torch.inf)


def _learn_curves(
    task: str, settings: Settings, store: CheckpointStore, grids: Grids, is_tuning: bool
) -> tuple[list[int], dict[str, Tensor]]:
    """Return the steps measured, and each method's errors there, as [seeds, settings, steps].

    An error is the mean since the previous measurement, and NaN once the run has diverged.
    """
    seeds = settings.derive_tuning_seeds() if is_tuning else settings.seeds
    evaluator = estimators.ErrorEvaluator(task, seeds, settings.metric)
    stream = FiniteStream(evaluator.problem, seeds)
    running = {x: estimators.build_estimator(x, grids[x], settings, evaluator) for x in grids}
    points = np.unique(np.linspace(0, settings.steps, settings.evaluations + 1).round()).astype(int)
    lengths = np.diff(points)
    # Each point's sum of errors over its steps; the first point has one, before any step.
    totals = {
        method: functional.pad(estimator.compute_initial_error()[..., None], (0, len(lengths)))
        for method, estimator in running.items()
    }
    components: list[Any] = [stream, *(estimator.learner for estimator in running.values())]
    step, totals, states = store.entries.get(is_tuning, (0, totals, []))
    for component, state in zip(components, states, strict=False):
        component.load_state_dict(state)
    # The errors' sampling must not depend on the number of seeds, so a chunk is whole strides.
    stride = max(1, int(lengths.min()) // 100)
    chunk_size = max(1, min(_CHUNK_TRANSITIONS // len(seeds) // stride, 100)) * stride
    while step < settings.steps:
        index = int(points.searchsorted(step, "right"))
        steps = stream.take(count := min(chunk_size, int(points[index]) - step))
        for method, estimator in running.items():
            totals[method][..., index] += count * estimator.update(steps, min(stride, count))
        step += count
        states = [component.state_dict() for component in components]
        store.set_entry(is_tuning, (step, totals, states), 0 if is_tuning else step)
    counts = torch.tensor([1, *lengths])
    return points.tolist(), {x: evaluator.mask_diverged(totals[x] / counts) for x in totals}
