"""`tdtorch.evaluate`: run estimators that fail differently, and report their evidence."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from tdtorch._utils import runtime, validation
from tdtorch._utils.methods import EVALUATION_METHODS
from tdtorch.data import read_logs
from tdtorch.envs.policy_adapters import LoggedPolicy, Policy, PolicyError
from tdtorch.nn import NetworkFactories
from tdtorch.offline import combination
from tdtorch.offline.dataset import Dataset, Objective
from tdtorch.offline.estimators import importance, td
from tdtorch.offline.estimators.base import Model
from tdtorch.offline.estimators.dynamics import NeuralModel
from tdtorch.offline.estimators.encoding import LatentStateCodec, StateCodec
from tdtorch.offline.estimators.tabular import TabularModel
from tdtorch.offline.report import Report

METHODS = "auto", "model", "corrected", "lstd", *EVALUATION_METHODS, *importance.METHODS
_MAX_STATE_SIZE = 256  # wider observations are modelled by their principal components
_MIN_MODEL_STEPS, _MAX_MODEL_STEPS, _ROWS_PER_MODEL_STEP = 400, 2_400, 6
_PROBE_ROWS, _PROGRESS_DELAY_SECONDS = 4_096, 5


def evaluate(
    data: Any,
    policy: Policy,
    gamma: float = 0.99,
    *,
    horizon: int | None = None,
    method: str = "auto",
    seed: int = 0,
    steps: int | None = None,
    encoder: Callable[..., nn.Module] | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    time_limit: int | None = None,
    log_prob: str | None = None,
) -> Report:
    """Estimate the policy's expected return from the logs' start states, with no simulator.

    Read the report's `trusted` and `reasons` before using its value.

    Args:
        data: logs in any form that `tdtorch.data.read_logs` takes.
        policy: a function or an `nn.Module` from observations to actions or a torch distribution,
            an object with `predict`, or an exported program.
        gamma: the discount. It may be 1 only with a `horizon`.
        horizon: the number of steps in the return. A time limit does not end the return.
        method: "auto" selects among the others. "model" simulates a learned model, and
            "corrected" adds the worth of its held-out errors. "lstd", "td", "tdrc", "tdc" and
            "gtd2" learn action values. With the behaviour's probabilities, "pdis", "wpdis" and "dr"
            use importance sampling, and "etd", "semi-gradient", "gem", "tdec" and "tderc" learn
            emphatic state values.
        seed: of every random draw.
        steps: updates per fit. By default they follow from the logs' size and the horizon.
        encoder: `encoder(observation_space)` builds a module from observations to features [N, n].
        device: where networks are fitted.
        progress: whether a fit that takes over five seconds shows its progress on stderr.
        time_limit: the environment's, for logs that do not mark truncations.
        log_prob: the column of the behaviour's log-probabilities, if it has an unusual name.

    Returns:
        The value, its 95% interval, the verdict, and each estimator's result.

    Raises:
        ValueError: an argument or the logs are invalid, or the policy does not match the logs.

    >>> logs = dict(obs=[0, 1] * 50, action=[0, 1] * 50, reward=[1, 2] * 50,
    ...             terminated=[False, True] * 50, truncated=[False] * 100)
    >>> evaluate(logs, lambda obs: obs, gamma=0.5).value
    2.0
    """
    evaluator = Evaluator(
        data, gamma, horizon, method, seed, steps, encoder, device, progress, time_limit, log_prob
    )
    return evaluator.evaluate(evaluator.adapt_policy(policy))


class Evaluator:
    """Evaluates policies on one set of logs, with one model of the environment for all of them.

    The arguments are those of `evaluate`.
    """

    def __init__(
        self,
        data: Any,
        gamma: float,
        horizon: int | None,
        method: str,
        seed: int,
        steps: int | None,
        encoder: Callable[..., nn.Module] | None,
        device: str | torch.device,
        progress: bool,
        time_limit: int | None,
        log_prob: str | None,
    ) -> None:
        self._method = validation.resolve_choice("method", method, METHODS)
        seed = validation.validate_int("seed", seed, minimum=0)
        self._steps = None if steps is None else validation.validate_int("steps", steps)
        objective, self._networks = Objective.validate(gamma, horizon), NetworkFactories(encoder)
        self._device, self._progress = _resolve_device(device), progress
        self._source = f"{data}: " if isinstance(data, str | os.PathLike) else ""
        with self._configure_fit_context(seed):
            logs = read_logs(data, time_limit=time_limit, log_prob=log_prob)
            self.dataset = Dataset(logs, objective, seed)
        self.needs_ratios = self._method in importance.METHODS or bool(
            EVALUATION_METHODS.get(self._method)
        )
        self._has_images = logs.obs.ndim > 3 or logs.obs[0].numel() > _MAX_STATE_SIZE
        self._models: dict[bool, Model] = {}  # by whether the actions are discrete

    @contextmanager
    def _configure_fit_context(self, seed: int) -> Iterator[None]:
        """Use one thread, since more only slow networks this small, and name the logs in errors."""
        try:
            with (
                runtime.use_single_thread(),
                runtime.flush_denormals(),
                runtime.seed_global_generators(seed % 2**63, self._device),
                torch.inference_mode(False),
                torch.no_grad(),
            ):
                yield
        except PolicyError as error:
            raise ValueError(f"{self._source}{error}") from error.__cause__

    def adapt_policy(self, policy: Policy) -> LoggedPolicy:
        """Check the policy against the logs, before any fit."""
        dataset = self.dataset
        with self._configure_fit_context(dataset.seed):
            adapter = LoggedPolicy(policy, dataset.logs)
            rows = dataset.rows[:: math.ceil(len(dataset.rows) / _PROBE_ROWS)]
            adapter.sample_actions(dataset.logs.obs[rows], 1, dataset.seed, rows)
            if self.needs_ratios:
                adapter.compute_ratios(dataset.logs[:2], dataset.seed)
        return adapter

    def _create_progress_bar(self, description: str, total: int) -> tqdm:
        return tqdm(
            range(total),
            description,
            leave=False,
            disable=not self._progress,
            delay=_PROGRESS_DELAY_SECONDS,
            mininterval=0.5 if sys.stderr.isatty() else 10,
        )

    def _fit_model(self, policy: LoggedPolicy, codec: StateCodec) -> NeuralModel:
        steps = min(
            max(len(self.dataset) // _ROWS_PER_MODEL_STEP, _MIN_MODEL_STEPS), _MAX_MODEL_STEPS
        )
        steps = round(steps * self.dataset.size_factor)
        if self._steps is not None:  # for a TD method, the model is only a check
            steps = min(steps, self._steps) if self._method in EVALUATION_METHODS else self._steps
        with self._create_progress_bar("dynamics model", steps) as updates:
            return NeuralModel(self.dataset, codec, policy.choices, updates, steps, self._device)

    def _fit_critics(self, policy: LoggedPolicy, method: str) -> td.TDResult:
        steps = self._steps or td.get_default_steps(self.dataset)
        with self._create_progress_bar(f"{method} critics", steps) as progress:
            return td.evaluate(self.dataset, policy, method, self._networks, self._device, progress)

    def evaluate(self, policy: LoggedPolicy) -> Report:
        """Return the report on a policy from `adapt_policy`."""
        with self._configure_fit_context(self.dataset.seed):
            return self._evaluate(policy)

    def _evaluate(self, policy: LoggedPolicy) -> Report:
        dataset, method, key = self.dataset, self._method, policy.choices is not None
        model = self._models.get(key) or TabularModel.create(dataset, policy.choices)
        is_latent = model is None and self._has_images
        td_method, critics = method if method in EVALUATION_METHODS else "td", None
        if method in EVALUATION_METHODS or is_latent or self._networks.encoder:
            critics = self._fit_critics(policy, td_method)
        if is_latent:  # its features may be those of this policy's critic, so it is not kept
            model = self._fit_model(policy, LatentStateCodec(dataset, critics and critics.encode))
        else:
            model = self._models[key] = model or self._fit_model(policy, StateCodec(dataset))
        result = model.evaluate(policy)
        estimates = {"model": result.estimate, "lstd": result.lstd}
        if not isinstance(model, TabularModel) or method == "corrected":
            estimates["corrected"] = combination.apply_correction(result)
        if critics is not None:
            estimates[td_method] = critics.estimate
        if self.needs_ratios or (dataset.logs.log_prob is not None and policy.has_probabilities):
            estimates |= importance.evaluate(dataset, policy, result)
        estimates = {name: combination.check_value(x, dataset) for name, x in estimates.items()}
        if method == "auto":
            method = combination.select_method(estimates, "td" if is_latent else "model")
        combined = combination.cross_check(method, estimates, result.absolute_return, dataset)
        critic = critics.critic if critics is not None and method == td_method else result.critic
        objective = dataset.objective
        return Report(
            combined,
            estimates,
            method,
            objective.gamma,
            objective.horizon,
            len(dataset.starts),
            len(dataset),
            critic,
        )


def _resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {name!r} is not available: {error}") from None
