"""The options of a run, which on the CPU do not change its results."""

import re
from collections.abc import Callable
from typing import Annotated, Any

import torch
from pydantic import field_validator

from tdtorch._utils import imports, validation
from tdtorch._utils.config import Config, float_range, int_range

_LOGGERS = {"csv": "CSVLogger", "tensorboard": "TensorBoardLogger"}


class Options(Config):
    """How to run a study.

    Attributes:
        device: of the Gymnasium experiments. "auto" is CUDA where there is a GPU.
        workers: the maximum number of shards that run at once; by default, as many as fit.
        slurm: if not None, shards run on Slurm, with these further options of `sbatch`.
        save_every: the seconds of work between checkpoints.
        logger: "csv", "tensorboard", or the `module:Class` of any Lightning logger.
    """

    device: str = "auto"
    workers: Annotated[int, int_range()] | None = None
    slurm: dict[str, str] | None = None
    save_logs: bool = False
    save_every: Annotated[float, float_range()] = 30.0
    logger: str | None = None

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str) -> str:
        if re.fullmatch(r"cuda:\d+", device):
            return device
        return validation.resolve_choice("device", device, ("auto", "cpu", "cuda"))

    def resolve_device(self) -> torch.device:
        """Return the device on this machine."""
        if self.device == "auto":
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        device = torch.device(self.device)
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"device {self.device!r} is not available here; use --device cpu")
        return device

    def import_logger(self) -> Callable[..., Any] | None:
        """Return what builds a logger from `save_dir` and `name`."""
        if (name := self.logger) is None:
            return None
        if ":" not in name:
            name = validation.resolve_choice("logger", name, _LOGGERS)
        try:
            if name not in _LOGGERS:
                return imports.import_object(name)
            from lightning.pytorch import loggers

            logger_class = getattr(loggers, _LOGGERS[name])
            logger_class(save_dir=".")  # it checks for its package, and writes nothing yet
            return logger_class
        except (ImportError, ValueError) as error:
            raise ValueError(f"the logger {name} cannot be loaded: {error}") from None
