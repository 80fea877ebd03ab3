"""Lightning's checkpoints, written atomically."""

import os
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO

from tdtorch._utils import serialization


class AtomicCheckpointIO(TorchCheckpointIO):
    """Pass it in `Trainer(plugins=[...])`.

    Lightning's own writer can leave a partial file when killed, and raises nothing when the
    directory is read-only.
    """

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | os.PathLike[str], storage_options: Any = None
    ) -> None:
        """Write `checkpoint` beside `path`, and then rename it."""
        serialization.save_checkpoint(checkpoint, path)

    def load_checkpoint(
        self, path: str | os.PathLike[str], map_location: Any = "cpu", weights_only: Any = True
    ) -> dict[str, Any]:
        """Read a checkpoint without running code from it, whatever `weights_only` says."""
        return serialization.load_checkpoint(path, map_location)
