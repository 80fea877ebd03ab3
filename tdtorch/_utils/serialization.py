"""The stored format's version, and checkpoint files that are written atomically and run no code."""

import os
from typing import Any

from tdtorch._utils.files import atomic_write

FORMAT_VERSION = 2  # of checkpoints, run directories and reports


def check_format_version(version: Any, source: object) -> int:
    """Return `version` if this release can read or migrate it. `source` names the data."""
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{source} has format {version}, and this version of tdtorch reads formats 1 to "
            f"{FORMAT_VERSION}"
        )
    return version


def save_checkpoint(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Write `checkpoint` to a temporary file beside `path`, and then rename it."""
    import torch  # deferred, so that reading the version does not load it

    with atomic_write(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch's error hides a full disk
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def load_checkpoint(path: str | os.PathLike[str], map_location: Any = "cpu") -> dict[str, Any]:
    """Read tensors and plain values only."""
    import torch

    with open(path, "rb") as file:
        try:
            return torch.load(file, map_location, weights_only=True)
        except Exception as error:  # the unpickler raises almost any type
            raise ValueError(f"{path} is damaged or is not a checkpoint") from error
