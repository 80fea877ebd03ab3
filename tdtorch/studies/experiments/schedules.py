"""The schedule experiment: every row of Table 1 in Li et al., beside implicit TD, fit and LSTD."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from tdtorch import linear, optim, rules, theory
from tdtorch.envs import FiniteProblem, FiniteStream, Steps
from tdtorch.envs.finite.sampling import SAMPLINGS
from tdtorch.studies.experiments import problems
from tdtorch.studies.experiments.checkpointing import CheckpointStore
from tdtorch.studies.experiments.finite_settings import ScheduleSettings
from tdtorch.studies.experiments.rows import DIVERGENCE_FACTOR, build_rows

_MIN_HORIZON = 10
_SOLVERS = {"fit": linear.fit, "lstd": linear.lstd}


class Schedule(NamedTuple):
    """TD with the step `initial` · `decay(t)`.

    Attributes:
        averaged: the last fraction of the iterates, which the estimate averages.
        stride: learn from one transition in this many.
    """

    initial: float
    decay: Callable[[np.ndarray], Any] = lambda _: 1.0
    averaged: float = 0.0
    projected: bool = False
    stride: int = 1
    ridge: float = 0.0
    implicit: bool = False


def build_schedules(problem: FiniteProblem, sampling: str, horizon: int) -> dict[str, Schedule]:
    """Return the paper's schedules with their theorems' steps, and the others with constant 1."""
    omega, iid = theory.omega(problem), sampling == "iid"
    mixing, root = 1 if iid else theory.mixing_time(problem), 1 / math.sqrt(horizon)
    theorem_step = theory.iid_step(problem) if iid else theory.markov_step(problem, horizon)

    def decay_exponentially(t: np.ndarray) -> Any:
        return rules.compute_exponential_decay(t, horizon)

    return {
        "constant": Schedule(omega),
        "polynomial": Schedule(1, lambda t: 1 / np.sqrt(t + 1)),
        "sqrt-horizon": Schedule(root, averaged=1),
        "harmonic": Schedule(1, lambda t: 1 / (1 + omega * t)),
        "tail-averaged": Schedule(1, averaged=0.5),
        "projected-sqrt": Schedule(root, averaged=1, projected=True),
        "projected-constant": Schedule(1 / omega, projected=True),
        "projected-harmonic": Schedule(1 / omega, lambda t: 1 / (t + 1), 1, projected=True),
        "data-drop": Schedule(1, averaged=0.5, stride=mixing),
        "mixing-averaged": Schedule(omega / mixing, averaged=1),
        "exponential": Schedule(theorem_step, decay_exponentially),
        "regularized": Schedule(theory.regularized_step(horizon), decay_exponentially, ridge=root),
        "implicit": Schedule(1, lambda t: 1 / np.sqrt(t + 1), implicit=True),
    }


def compute_rows(task: str, settings: ScheduleSettings, store: CheckpointStore) -> pd.DataFrame:
    """Return each method's error at each horizon, with its stated first step and a tuned one."""
    problem = problems.build_problem(task)
    shorter = (round(settings.steps / 10 ** (k / 2)) for k in range(1, settings.evaluations))
    horizons = sorted({settings.steps, *(each for each in shorter if each >= _MIN_HORIZON)})
    tables, done_steps, total_steps = [], 0, sum(horizons) * len(SAMPLINGS)

    def compute_cached(key: tuple[Any, ...], compute: Callable[[], Tensor]) -> Tensor:
        if (errors := store.entries.get(key)) is None:
            store.set_entry(key, errors := compute(), settings.steps * done_steps / total_steps)
        return errors

    for sampling in SAMPLINGS:
        results = []
        for horizon in horizons:
            results.append(_compare_methods(problem, sampling, horizon, settings, compute_cached))
            done_steps += horizon
        labels = {"sampling": sampling, "mixing_time": theory.mixing_time(problem)}
        for name, (index, choice) in product(settings.methods, enumerate(("stated", "tuned"))):
            errors = torch.stack([errors[name][:, index] for errors, _ in results], 1).numpy()
            rates = [rates[name][index] if name in rates else math.nan for _, rates in results]
            table = build_rows(settings.metric, errors, settings.seeds, horizons, **labels)
            lr = table["step"].map(dict(zip(horizons, rates, strict=True)))
            tables.append(table.assign(method=name, step_sizes=choice, lr=lr))
    return pd.concat(tables)


def _compare_methods(
    problem: FiniteProblem,
    sampling: str,
    horizon: int,
    settings: ScheduleSettings,
    compute_cached: Callable[..., Tensor],
) -> tuple[dict[str, Tensor], dict[str, list[float]]]:
    """Return each method's errors [seeds, 2] and its two first steps: the stated and the tuned."""
    schedules = build_schedules(problem, sampling, horizon)
    solution = theory.td_fixed_point(problem)
    exact, radius = problem.features @ solution, 2 * solution.norm().item()
    max_error = DIVERGENCE_FACTOR**2 * (exact**2 @ problem.stationary)

    def compute_error(values: Tensor) -> Tensor:
        error = (values - exact) ** 2 @ problem.stationary
        return error.where(error <= max_error, torch.nan)

    @lru_cache(maxsize=1)
    def sample_steps(seed: int) -> Steps:
        return FiniteStream(problem, [seed], sampling).take(horizon)

    def run_method(seed: int, name: str, rates: Sequence[float]) -> Tensor:
        if name in _SOLVERS:
            data = sample_steps(seed).transitions(problem.features)
            critic = _SOLVERS[name](data, gamma=problem.discount.max().item())
            return compute_error(critic(problem.features).detach()).expand(2)
        weights = learn_weights(
            schedules[name], rates, sample_steps(seed), problem.features, radius
        )
        return compute_error(weights @ problem.features.T)

    def run_methods(seeds: list[int], rates: dict[str, Any]) -> dict[str, Tensor]:
        errors: dict[str, list[Tensor]] = {name: [] for name in rates}
        for seed, name in product(seeds, rates):
            key = sampling, horizon, seed, name, tuple(rates[name])
            errors[name].append(compute_cached(key, partial(run_method, *key[2:])))
        return {name: torch.stack(x) for name, x in errors.items()}

    candidates = {name: settings.lr for name in settings.methods if name in schedules}
    rates = {
        name: [schedules[name].initial, settings.lr[int(x.mean(0).nan_to_num(torch.inf).argmin())]]
        for name, x in run_methods(settings.derive_tuning_seeds(), candidates).items()
    }
    return run_methods(settings.seeds, {x: rates.get(x, ()) for x in settings.methods}), rates


def learn_weights(
    schedule: Schedule, rates: Sequence[float], steps: Steps, features: Tensor, radius: float
) -> Tensor:
    """Return the estimate for each first step in `rates`, as [rates, d]."""
    if schedule.implicit and len(rates) > 1:  # its factor on each row depends on the rate
        return torch.cat([learn_weights(schedule, [x], steps, features, radius) for x in rates])
    columns: list[Any] = [column[:, :: schedule.stride] for column in steps]
    count, weight = columns[0].shape[1], 1.0
    if schedule.implicit:
        norms = features.square().sum(1).numpy()[columns[0]]
        weight = 1 / (1 + rates[0] * schedule.decay(np.arange(count)) * norms)
    sweep = linear.Sweep(
        optim.TD,
        features,
        rates,
        weight_decay=schedule.ridge,
        schedule=schedule.decay,
        radius=radius if schedule.projected else None,
    )
    if not schedule.averaged:
        sweep.update(*columns, weight=weight)
        return sweep.weight[0]
    tail_length = math.ceil(schedule.averaged * count)
    sweep.update(*(column[:, :-tail_length] for column in columns))
    tail = (column[:, -tail_length:] for column in columns)
    return sweep.update(*tail, record_every=tail_length, average=True)[0, :, 0]
