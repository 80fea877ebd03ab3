"""The Gymnasium experiments: a Lightning module under a Trainer that saves and resumes it."""

from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from tdtorch._utils.runtime import use_single_thread
from tdtorch.lightning import ActorCritic, OffPolicyEvaluation
from tdtorch.lightning.checkpoint_io import AtomicCheckpointIO
from tdtorch.nn import load_policy
from tdtorch.studies.experiments import gym_settings, targets, user_code
from tdtorch.studies.experiments.checkpointing import CheckpointTimer
from tdtorch.studies.study import Job


def compute_rows(
    job: Job, timer: CheckpointTimer, device: torch.device, log_paths: dict[int, Path], logger: Any
) -> tuple[pd.DataFrame, float]:
    """Train to the end. Return the results, and the seconds spent measuring."""
    task, networks = user_code.import_task(job.task), gym_settings.import_networks(job.settings)
    arguments = gym_settings.import_module_settings(job.kind, job.settings) | networks
    with use_single_thread():  # a matrix product's rounding depends on the thread count
        module: Any
        if job.kind == "evaluation":
            module = OffPolicyEvaluation(task, _get_target_policy(job, timer), **arguments)
        else:
            module = ActorCritic(task, job.settings.get("behaviour", "uniform"), **arguments)
        _fit_module(module, timer, device, log_paths, logger)
    return module.results, module.measuring_seconds


def _get_target_policy(job: Job, timer: CheckpointTimer) -> torch.nn.Module:
    settings = targets.TRAINING_SETTINGS | {"steps": job.settings["policy_steps"]}
    path = targets.get_policy_path(job.task)
    if settings == targets.TRAINING_SETTINGS and ":" not in job.task and path.is_file():
        return load_policy(path)
    encoder = gym_settings.import_networks(job.settings, ["encoder"])
    agent = ActorCritic(user_code.import_task(job.task), **settings, **encoder)
    path = timer.path.with_suffix(".policy.ckpt")
    policy_timer = CheckpointTimer(path, timer.interval, lambda _: timer.report_progress(0))
    _fit_module(agent, policy_timer, torch.device("cpu"), {}, False)
    return agent.policy()


def _fit_module(
    module: Any,
    timer: CheckpointTimer,
    device: torch.device,
    log_paths: dict[int, Path],
    logger: Any,
) -> None:
    """Train from the checkpoint, if there is one. A signal raises `KeyboardInterrupt`."""

    def save_after_block(trainer: Trainer, *_: Any) -> None:
        is_finished = module.transitions == module.settings.steps
        if is_finished:
            for seed, path in log_paths.items():
                if module.has_replay or not path.exists():
                    module.logs(seed).save(path)
            module.release_replay()  # nearly all of the checkpoint's size
        timer.update(
            module.transitions,
            lambda: trainer.save_checkpoint(timer.path, weights_only=False),
            force=is_finished or trainer.received_sigterm,
        )

    trainer = Trainer(
        max_epochs=-1,
        accelerator=device.type,
        devices=[device.index or 0] if device.type == "cuda" else 1,
        # With another environment, Slurm's variables would make this process a rank of a job.
        plugins=[AtomicCheckpointIO(), LightningEnvironment()],
        callbacks=[LambdaCallback(on_train_batch_end=save_after_block)],
        logger=logger,
        limit_val_batches=0,  # the module logs its measurements itself
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    try:
        trainer.fit(
            module, ckpt_path=timer.path if timer.path.exists() else None, weights_only=True
        )
    except (SIGTERMException, SystemExit):  # Lightning's response to SIGTERM and SIGINT
        raise KeyboardInterrupt from None
