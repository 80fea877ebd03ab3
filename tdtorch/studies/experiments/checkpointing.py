"""When a running shard saves its state, and the state of a finite shard."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tdtorch._utils import serialization

# Takes the number of transitions done, and returns whether to stop.
ProgressCallback = Callable[[float], bool]


class CheckpointTimer:
    """Reports a shard's progress, and saves it every `interval` seconds and before a stop."""

    def __init__(self, path: Path, interval: float, report_progress: ProgressCallback) -> None:
        self.path, self.interval, self.report_progress = path, interval, report_progress
        self._next_save_time = time.monotonic() + interval

    def update(self, step: float, save: Callable[[], None], force: bool = False) -> None:
        """Call this where the state is consistent. It raises `KeyboardInterrupt` to stop."""
        should_stop = self.report_progress(step)
        if should_stop or force or time.monotonic() >= self._next_save_time:
            save()
            self._next_save_time = time.monotonic() + self.interval
        if should_stop:
            raise KeyboardInterrupt


class CheckpointStore:
    """The `entries` that a finite shard has computed, loaded from its checkpoint if it has one."""

    def __init__(self, timer: CheckpointTimer) -> None:
        self._timer = timer
        self.entries: dict[Any, Any] = {}
        if timer.path.exists():
            checkpoint = serialization.load_checkpoint(timer.path)
            serialization.check_format_version(checkpoint.get("format"), timer.path)
            self.entries = checkpoint["entries"]

    def set_entry(self, key: Any, value: Any, step: float) -> None:
        """Set an entry, and report `step` transitions as done."""
        self.entries[key] = value
        self._timer.update(step, self._save_checkpoint)

    def _save_checkpoint(self) -> None:
        checkpoint = {"format": serialization.FORMAT_VERSION, "entries": self.entries}
        serialization.save_checkpoint(checkpoint, self._timer.path)
