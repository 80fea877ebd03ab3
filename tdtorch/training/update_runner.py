"""The one loop that makes updates: eagerly, or as replays of a CUDA graph."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdtorch._utils import seeding
from tdtorch.algorithms.base import Algorithm, Metrics
from tdtorch.data import Batch
from tdtorch.training.schedule import Schedule

_NOISE_PURPOSE = "actor"


class DataSource(Protocol):
    """Where batches come from.

    Attributes:
        step_count: the progress of the run, which also keys its random draws.
        updates_per_chunk: how many batches to gather at once.
    """

    step_count: int
    updates_per_chunk: int

    def sample_indices(self, step_count: int) -> NDArray[np.int64]:
        """Return [seeds, updates, rows] for the latest `step_count` steps."""

    def gather(self, indices: Tensor) -> Batch:
        """Return the rows `indices` [seeds, rows]. It reads only tensors that change in place."""


def upload(array: NDArray[Any], like: Tensor) -> Tensor:
    """Copy `array` to the device of `like` without blocking, with floats in its dtype."""
    tensor = torch.as_tensor(array, dtype=like.dtype if array.dtype.kind == "f" else None)
    return (
        tensor.pin_memory().to(like.device, non_blocking=True)
        if like.is_cuda
        else tensor.to(like.device)
    )


class _CapturedChunk(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: tuple[Tensor, ...]  # the indices, the noise and the learning rates that it reads
    metrics: Metrics


class UpdateRunner:
    """Feeds `algorithm` from `source`, in chunks of several updates.

    On a GPU, launching an update's small kernels would be most of its cost. So a chunk's gathering,
    updates and learning rates are one graph, and the host only uploads its indices and noise.
    Create a new runner after the weights move, or a state is loaded.

    Attributes:
        graphs: one per pattern of a chunk: its length, its phase in the algorithm's period and its
            weight decays, which Adam's kernel takes as constants. None for a failed capture.
    """

    def __init__(
        self, algorithm: Algorithm, source: DataSource, schedule: Schedule, use_graphs: bool = True
    ) -> None:
        self.algorithm, self.source, self.schedule = algorithm, source, schedule
        self.graphs: dict[tuple[Any, ...], _CapturedChunk | None] = {}
        self._like = next(algorithm.parameters())
        self._stream = (
            torch.cuda.Stream(self._like.device) if use_graphs and self._like.is_cuda else None
        )
        self._pattern_counts: Counter[tuple[Any, ...]] = Counter()
        self._groups = [group for x in algorithm.get_optimizers() for group in x.param_groups]

    def run(self, step_count: int) -> Metrics:
        """Make the updates of the source's latest `step_count` steps. Return the last metrics."""
        algorithm = self.algorithm
        metrics: Metrics = {}
        indices = upload(self.source.sample_indices(step_count), self._like)
        generators = [
            seeding.create_generator(seed, _NOISE_PURPOSE, self.source.step_count)
            for seed in algorithm.config.seeds * bool(algorithm.noise_size)
        ]
        for chunk in indices.split(self.source.updates_per_chunk, dim=1):
            updates = range(algorithm.update_count, algorithm.update_count + chunk.shape[1])
            draw_count = sum(map(algorithm.count_noise_draws, updates))
            noise = np.empty((len(chunk), draw_count, chunk.shape[2], algorithm.noise_size), "f")
            for generator, seed_noise in zip(generators, noise, strict=False):
                generator.standard_normal(dtype=np.float32, out=seed_noise)
            run_chunk = self._run_eagerly if self._stream is None else self._run_graph
            metrics |= run_chunk(chunk, upload(noise, self._like))
        self.schedule.apply(algorithm.update_count)  # so that the next rates are the visible ones
        return metrics

    def _run_eagerly(
        self, indices: Tensor, noise: Tensor, set_rates: Callable[[int], None] | None = None
    ) -> Metrics:
        algorithm = self.algorithm
        metrics: Metrics = {}
        updates = range(algorithm.update_count, algorithm.update_count + indices.shape[1])
        draws = (
            noise.transpose(0, 1)
            .contiguous()
            .split(list(map(algorithm.count_noise_draws, updates)))
        )
        batches = self.source.gather(indices.flatten(1)).split(indices.shape[2])
        for update, batch, update_noise in zip(updates, batches, draws, strict=True):
            (set_rates or self.schedule.apply)(update)
            # Metrics come from one update per chunk: the first that includes every network.
            with_metrics = not metrics and update % algorithm.update_period == 0
            metrics |= algorithm.update(batch, update_noise, with_metrics)
        return metrics

    def _run_graph(self, indices: Tensor, noise: Tensor) -> Metrics:
        first_update, rates, decays = self.algorithm.update_count, [], []
        initial_groups = [dict(group) for group in self._groups]
        for update in range(first_update, first_update + indices.shape[1]):
            self.schedule.apply(update)
            rates.append([group["lr"] for group in self._groups])
            decays.append(tuple(group["weight_decay"] for group in self._groups))
        pattern = first_update % self.algorithm.update_period, *decays
        inputs = (
            indices,
            noise,
            upload(np.array(rates), self._like.new_empty(0, dtype=torch.float32)),
        )
        self._pattern_counts[pattern] += 1
        # The first occurrence creates the optimizers' state and the libraries' workspaces.
        if self._pattern_counts[pattern] == 2:
            self.graphs[pattern] = self._capture(tuple(x.clone() for x in inputs), decays)
        if (captured := self.graphs.get(pattern)) is None:
            self._restore_groups(initial_groups)
            with self._use_capture_stream():
                return self._run_eagerly(indices, noise)
        for static_input, value in zip(captured.inputs, inputs, strict=True):
            static_input.copy_(value)
        captured.graph.replay()
        self.algorithm.update_count += len(rates)
        return captured.metrics

    def _capture(self, inputs: tuple[Tensor, ...], decays: list[Any]) -> _CapturedChunk | None:
        """Record a chunk without running it."""
        graph, first_update = torch.cuda.CUDAGraph(), self.algorithm.update_count
        indices, noise, rates = inputs
        host_groups = [dict(group) for group in self._groups]

        def set_rates(update: int) -> None:
            row = update - first_update
            for group, rate, decay in zip(self._groups, rates[row], decays[row], strict=True):
                group.update(lr=rate, weight_decay=decay, capturable=True)

        # In this mode another thread may use the GPU meanwhile.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        try:
            with self._use_capture_stream(), capture:
                metrics = self._run_eagerly(indices, noise, set_rates)
        except RuntimeError as error:
            warnings.warn(f"updates run without a CUDA graph, and slower: {error}", stacklevel=2)
            self.algorithm.zero_grad()
            return None
        finally:
            self.algorithm.update_count = first_update
            self._restore_groups(host_groups)
        return _CapturedChunk(graph, inputs, metrics)

    def _restore_groups(self, saved_groups: list[dict[str, Any]]) -> None:
        for group, saved in zip(self._groups, saved_groups, strict=True):
            group.update(saved)

    @contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Run on the capture stream, in order with the current one."""
        assert self._stream is not None
        current = torch.cuda.current_stream(self._like.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)
