"""The Lightning side that both modules share: the loop's hooks, logging and checkpoints."""

import math
import signal
import time
from collections.abc import Mapping
from itertools import product
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from tdtorch._utils import migrations, runtime, seeding, validation
from tdtorch._utils.serialization import FORMAT_VERSION
from tdtorch.algorithms.base import Metrics
from tdtorch.data import Transitions
from tdtorch.envs.tasks import Task
from tdtorch.lightning.settings import LogSettings, OnlineSettings, Settings
from tdtorch.nn import NetworkFactories
from tdtorch.training.diagnostics import measure_ratios_and_emphasis
from tdtorch.training.memory import estimate_memory
from tdtorch.training.replay_source import ReplaySource
from tdtorch.training.schedule import Schedule
from tdtorch.training.update_runner import UpdateRunner

_NETWORK_NOISE_PURPOSE = "network noise"
_IDENTITY_KEYS = ("task", "behaviour", "rows")


class PopulationModule(LightningModule):
    """Trains every method on every seed. A subclass builds the data source and the algorithm.

    A run is one epoch. One `training_step` covers `settings.block_size` transitions per seed, so
    `global_step` counts blocks. Each measurement is followed by a validation run that logs it,
    which is when `ModelCheckpoint` and `EarlyStopping` act.

    Args:
        task: None on logs.
        identity: what a checkpoint must match, besides the settings.
        arguments: the settings, with None for those not given. The subclass calls `_configure`.

    Attributes:
        cuda_graphs: whether a GPU replays the updates as graphs. Set it before `fit`.
        measuring_seconds: the time spent on measurements in this process.
    """

    cuda_graphs = True
    data_source: Any  # a `ReplaySource` or a `LoggedSource`
    algorithm: Any

    def __init__(
        self,
        task: Task | None,
        identity: Mapping[str, Any],
        networks: NetworkFactories,
        arguments: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.task: Any = task
        self.networks, self._identity = networks, dict(identity)
        self._given = {name: value for name, value in arguments.items() if value is not None}
        self._records: list[tuple[str, int, int, str, float]] = []
        self._latest_means: dict[str, float] = {}
        self._trainer_overrides: dict[str, Any] = {}
        self._train_metrics: Metrics = {}
        self.measuring_seconds, self._block_in_progress = 0.0, False

    def _configure(self, settings: Settings) -> None:
        """Build everything that depends on the settings."""
        self.settings, self.seeds = settings, settings.seeds
        self.hparams.clear()
        self._set_hparams(self._identity | settings.to_dict())
        self._hparams_initial = dict(self.hparams)
        if self.task is not None:  # the replay is allocated later, when its device is known
            estimate = estimate_memory(self.task, settings)._replace(replay=0)
            estimate.check_available(torch.device("cpu"))
        if hasattr(self, "data_source"):
            self._close()
        self._build()
        self.to(self.device, self.dtype)
        self._schedule = self._create_schedule(settings)
        self._runner: UpdateRunner | None = None

    def _create_schedule(self, settings: Settings) -> Schedule:
        # With one update per step, nothing more is learned below 1/√T of the initial rate.
        horizon_factor = 2 if isinstance(settings, LogSettings | OnlineSettings) else 1
        optimizers = self.algorithm.get_optimizers()
        return Schedule(optimizers, settings.run, settings.update_count, horizon_factor)

    # What a subclass provides.

    def _build(self) -> None:
        """Set `data_source` and `algorithm`."""
        raise NotImplementedError

    def _measure_task(self) -> Metrics:
        """Return the module's own metrics. NaN in the first marks a member as diverged."""
        raise NotImplementedError

    def _measure_baselines(self) -> Metrics:
        """Return what to compare the metrics with. Each broadcasts to [methods, seeds]."""
        raise NotImplementedError

    def _close(self) -> None:
        self.data_source.close()

    # What users read.

    @property
    def transitions(self) -> int:
        """How many transitions each seed has learned from; on logs, how many updates were made."""
        return self.data_source.step_count

    @property
    def results(self) -> pd.DataFrame:
        """Every measurement so far, with columns method, seed, step, metric and value."""
        rows = pd.DataFrame(self._records, columns=["method", "seed", "step", "metric", "value"])
        unknown = (rows["metric"] == "exact_emphasis") & rows["value"].isna()  # NaN is divergence
        return rows[~unknown].reset_index(drop=True)

    @property
    def has_replay(self) -> bool:
        """Whether the module stores transitions that it collected."""
        return isinstance(self.data_source, ReplaySource) and self.data_source.replay.has_rows

    def release_replay(self) -> None:
        """Free the replay of a finished run, which is most of its checkpoint."""
        self.data_source.replay.release_storage()

    def logs(self, seed: int | None = None) -> Transitions:
        """Return one seed's latest `replay_size` transitions, with their log-probabilities."""
        if not isinstance(self.data_source, ReplaySource):
            raise ValueError(
                "this module learns from the logs that it was given, and collects none"
            )
        return self.data_source.get_transitions(self.algorithm.get_member_index(None, seed)[1])

    @torch.no_grad()
    def measure(self) -> Metrics:
        """Return each metric now, as [methods, seeds]. It is NaN for a member that has diverged."""
        with runtime.use_eval_mode(self.algorithm):
            metrics = self._measure_task()
            if self.has_replay:
                metrics |= measure_ratios_and_emphasis(self.algorithm, self.data_source)
        finite = self.algorithm.find_finite_members().cpu()
        diverged = ~(finite & next(iter(metrics.values())).isfinite().cpu())
        metrics = {name: x.cpu().masked_fill(diverged, torch.nan) for name, x in metrics.items()}
        return {**metrics, "diverged": diverged.double()}

    # Lightning's hooks.

    def configure_callbacks(self) -> list[Any]:
        """Take over validation timing and gradient clipping, before callbacks read the Trainer."""
        trainer = self.trainer
        if trainer.gradient_clip_val:  # Lightning refuses it under manual optimization
            if trainer.gradient_clip_algorithm == "value":
                raise ValueError("gradients are clipped by norm; remove gradient_clip_algorithm")
            self._apply_setting("max_grad_norm", trainer.gradient_clip_val)
        overrides: dict[str, Any] = {"gradient_clip_val": None}
        if trainer.limit_val_batches:
            overrides |= {"check_val_every_n_epoch": None, "val_check_interval": 1}
        for name, value in overrides.items():
            self._trainer_overrides[name] = getattr(trainer, name)
            setattr(trainer, name, value)
        return []

    def _apply_setting(self, name: str, value: Any) -> None:
        if getattr(self.settings, name) != value:
            if self.transitions or name in self._given:
                raise ValueError(
                    f"the Trainer asks for {name}={value}, but this module has "
                    f"{name}={getattr(self.settings, name)}; set it on the module"
                )
            self._given[name] = value
            self.settings = self.settings.replace(**{name: value})
            self.hparams[name] = value
            self.algorithm.set_max_grad_norm(value)

    def setup(self, stage: str) -> None:
        """Reject the Trainer settings under which the updates would be wrong."""
        if self.trainer.world_size > 1:
            raise ValueError(
                f"{type(self).__name__} runs in one process, since its members share no gradient; "
                "pass devices=1 to the Trainer, and give each process its own seeds"
            )
        if self.trainer.precision not in ("32-true", "64-true"):
            raise ValueError(
                f"precision={self.trainer.precision!r} is too coarse for importance ratios and TD "
                "errors; use '32-true' or '64-true'"
            )
        if self.trainer.precision == "64-true":
            self.double()  # Lightning converts only after it has loaded a checkpoint
        if self.task is not None:
            device = self.trainer.strategy.root_device
            estimate_memory(self.task, self.settings).check_available(device)

    def teardown(self, stage: str) -> None:
        """Close the environments, free the graphs and restore the Trainer's settings."""
        self._runner = None
        self._close()
        while self._trainer_overrides:
            setattr(self.trainer, *self._trainer_overrides.popitem())

    def configure_optimizers(self) -> Any:
        """Return the algorithm's optimizers. The module applies `schedule` to them itself."""
        return self.algorithm.get_optimizers()

    def train_dataloader(self) -> range:
        """Count the remaining blocks: a loader that held the data would repeat some on resuming."""
        remaining = self.settings.steps - self.transitions
        return range(max(1, math.ceil(remaining / self.settings.block_size)))

    def val_dataloader(self) -> range:
        """Return one placeholder batch."""
        return range(1)

    def on_train_start(self) -> None:
        """Measure the untrained members."""
        self.prepare_training()
        if not self._records:
            self._record_measurement()

    def training_step(self, *_: Any) -> None:
        """Collect one block, learn from it, and measure if that is due."""
        settings, start = self.settings, self.transitions
        count = min(settings.block_size, settings.steps - start)
        period, end = settings.steps / settings.evaluations, start + count
        is_due = count > 0 and (end // period > start // period or end == settings.steps)
        with runtime.defer_signals(signal.SIGINT):  # so that there is a complete block to save
            self._block_in_progress = True
            metrics = self.train_block(count) if count else {}
            self._latest_means = {}
            if is_due:
                self._record_measurement()
            self._block_in_progress = False
            if metrics and self.loggers:  # reading them waits for a GPU
                self._send_to_loggers(self._average_seeds(metrics, "train/"))
            # Without gradients this changes only `global_step`, which checkpoint callbacks need.
            if count:
                validation.to_list(self.optimizers())[0].step()
        self._train_metrics = metrics
        # Callbacks save after a validation run, so one also precedes a stop at `max_steps`.
        is_last = self.global_step == self.trainer.max_steps
        self.trainer.val_check_batch = 1 if is_due or is_last else math.inf
        if is_due and not self.trainer.enable_validation:
            self._log_for_callbacks()
        if end == settings.steps:
            self.trainer.should_stop = True

    def prepare_training(self) -> None:
        """Set up for `train_block`, on the device where the module is now."""
        self._check_block_complete("train it further")
        self._runner = UpdateRunner(
            self.algorithm, self.data_source, self._schedule, self.cuda_graphs
        )

    def train_block(self, count: int) -> Metrics:
        """Collect `count` transitions per seed and make their updates, with no measurement."""
        assert self._runner is not None
        # A user's network may draw random numbers, as dropout does, and resuming must repeat them.
        seed = seeding.derive_seed(self.seeds[0], _NETWORK_NOISE_PURPOSE, self.transitions)
        with runtime.seed_global_generators(seed, self.device):
            return self.data_source.advance(count, self._runner.run)

    def validation_step(self, *_: Any) -> None:
        """Log the present weights' metrics, as means over seeds."""
        if not self.trainer.sanity_checking:
            self._log_for_callbacks()

    def _log_for_callbacks(self) -> None:
        is_fitting = self.trainer.state.fn == "fit"
        means = (is_fitting and self._latest_means) or self._average_seeds(self.measure())
        means = means | self._average_seeds(self._train_metrics, "train/")
        for index, (name, mean) in enumerate(means.items()):
            is_headline = index < len(self.settings.methods)
            self.log(name, mean, prog_bar=is_headline, logger=not is_fitting, batch_size=1)

    def _record_measurement(self) -> None:
        start_time, metrics = time.perf_counter(), self.measure()
        if not self.transitions:
            shape = metrics["diverged"].shape
            metrics |= {name: x.expand(shape) for name, x in self._measure_baselines().items()}
        self.measuring_seconds += time.perf_counter() - start_time
        members = list(product(self.settings.methods, self.seeds))
        for name, values in metrics.items():
            pairs = zip(members, values.flatten().tolist(), strict=True)
            self._records += [(*member, self.transitions, name, value) for member, value in pairs]
        self._latest_means = self._average_seeds(metrics)
        self._send_to_loggers(self._latest_means)

    def _average_seeds(self, metrics: Mapping[str, Tensor], prefix: str = "") -> dict[str, float]:
        return {
            f"{prefix}{name}/{method}": mean
            for name, values in metrics.items()
            for method, mean in zip(self.settings.methods, values.mean(1).tolist(), strict=True)
        }

    def _send_to_loggers(self, means: dict[str, float]) -> None:
        for logger in self.loggers:  # directly, so that the step is the transition count
            logger.log_metrics(means, step=self.transitions)

    def _check_block_complete(self, action: str) -> None:
        if self._block_in_progress:
            raise RuntimeError(
                f"an error stopped this module in the middle of a block, so it would be wrong to "
                f"{action}; resume from the last checkpoint"
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add the settings and the results. The data source's state is in the `state_dict`."""
        self._check_block_complete("save it")
        checkpoint["tdtorch"] = {
            "format": FORMAT_VERSION,
            "settings": self._identity | self.settings.to_dict(),
            "networks": self.networks.get_names(),
            "records": list(self._records),
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adopt the stored value of each setting that was not given, and check the others."""
        migrations.migrate_checkpoint(checkpoint)
        metadata, names = checkpoint["tdtorch"], self.settings.get_names()
        self.networks.check_names(metadata["networks"])
        saved = self.settings.FORMAT_1_DEFAULTS | metadata["settings"]
        saved = {name: x for name, x in saved.items() if name in (*names, *_IDENTITY_KEYS)}
        self._check_same_config({name: saved.get(name) for name in _IDENTITY_KEYS}, self._identity)
        settings = self.settings.from_dict({x: saved[x] for x in names if x in saved} | self._given)
        requested = self._identity | settings.to_dict()
        if settings.steps > saved["steps"]:
            self._check_extension(settings, saved["steps"], checkpoint["state_dict"])
            requested["steps"] = saved["steps"]
        self._check_same_config(saved, requested)
        if settings != self.settings:
            self._configure(settings)
        self._records, self._block_in_progress = list(metadata["records"]), False
        step_count = _get_step_count(checkpoint["state_dict"])
        self.algorithm.update_count = math.ceil(step_count / settings.steps_per_update)
        # The remaining blocks are a new first epoch, or Trainer(max_epochs=1) would not continue.
        checkpoint.pop("loops", None)
        if self._trainer is not None:  # only the counts of steps carry over
            loop, step = self.trainer.fit_loop.epoch_loop, checkpoint.get("global_step", 0)
            loop.manual_optimization.optim_step_progress.total.completed = step
            loop.on_load_checkpoint({"_batches_that_stepped": step})

    def _check_same_config(self, saved: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
        if diff := validation.describe_config_diff(saved, requested, "in the checkpoint"):
            raise ValueError(f"checkpoint config mismatch: {diff}")

    def _check_extension(
        self, settings: Settings, saved_steps: int, state: Mapping[str, Any]
    ) -> None:
        """Raise `ValueError` unless the run so far is also the start of the longer run."""
        step_count, saved_settings = _get_step_count(state), settings.replace(steps=saved_steps)
        source_state, problem = state["data_source._extra_state"], None
        if (
            step_count / settings.steps_per_update
            > self._create_schedule(saved_settings).decay_start
        ):
            problem = f"schedule={settings.schedule!r} has begun to decay; use schedule='constant'"
        elif isinstance(source_state, dict) and step_count:
            if step_count % settings.envs:
                problem = f"it stopped at a step that is not a multiple of envs={settings.envs}"
            elif not source_state["replay"]["fields"]:
                problem = "its replay was released"
        if problem:
            raise ValueError(
                f"the run cannot be extended from steps={saved_steps} to steps={settings.steps}: "
                f"{problem}"
            )


def _get_step_count(state: Mapping[str, Any]) -> int:
    source_state = state["data_source._extra_state"]
    return source_state if isinstance(source_state, int) else source_state["replay"]["insert_count"]
