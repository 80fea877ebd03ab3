"""Process-wide state: signal handlers, threads, generators, modes and the memory limit."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


@contextmanager
def defer_signals(*signal_numbers: int) -> Iterator[list[int]]:
    """Record these signals in the yielded list, and raise the first one on exit.

    A second SIGINT is raised immediately. Only the main thread receives signals.
    """
    received: list[int] = []

    def record_signal(signal_number: int, frame: Any) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: signal.signal(number, record_signal)
        for number in signal_numbers
        if is_main_thread and signal.getsignal(number) not in (signal.SIG_IGN, None)
    }
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one thread, where results must not depend on the core count."""
    import torch  # deferred, so that `tdtorch --help` does not load it

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def use_eval_mode(module: Any) -> Iterator[None]:
    """Put a module in evaluation mode, and then restore each layer's own mode."""
    training_layers = [layer for layer in module.modules() if layer.training]
    for layer in training_layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in training_layers:
            layer.training = True


@contextmanager
def seed_global_generators(seed: int, device: Any) -> Iterator[None]:
    """Seed torch's generators for the CPU and `device`, and then restore their states."""
    import torch

    gpus = [device] * (device.type == "cuda")
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


@contextmanager
def flush_denormals() -> Iterator[None]:
    """Treat denormal numbers as 0 on the CPU, where they slow a confident network many times."""
    import torch

    was_flushing = not (torch.tensor(1e-30, dtype=torch.float32) * 1e-10).item()
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)


def get_total_host_bytes() -> int:
    """Return the machine's memory, or a container's lower limit."""
    import psutil

    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else "max"
    total = psutil.virtual_memory().total
    return total if limit == "max" else min(total, int(limit))
