"""The state of a grid of linear learners, and the calls of the kernel that advances it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdtorch import optim
from tdtorch.linear.follow_on import advance_trace
from tdtorch.linear.inputs import Array
from tdtorch.linear.kernels import SETTINGS, Variant, compile_learning_kernel
from tdtorch.nn import FollowOnTrace

_MIN_WORK_PER_THREAD = 2_000_000  # weight updates, below which a thread costs more than it saves


class Streams(NamedTuple):
    """Validated input: two tables [rows, d], and then arrays [seeds, steps] or numbers.

    `state` indexes `table`, and `next_state` indexes `next_table`. `not_truncated` is 0 where a
    trace is cut after the transition.
    """

    table: Any
    next_table: Any
    state: Any
    next_state: Any
    reward: Any
    discount: Any
    rho: Any = 1.0
    weight: Any = 1.0
    interest: Any = 1.0
    not_truncated: Any = 1.0

    @classmethod
    def from_features(cls, features: Any, next_features: Any, *columns: Any) -> "Streams":
        """Create streams from features [seeds, steps, d], each row of which is used once."""
        *shape, d = features.shape
        rows = np.arange(np.prod(shape)).reshape(shape)
        return cls(features.reshape(-1, d), next_features.reshape(-1, d), rows, rows, *columns)


class Runs:
    """Seeds × settings of one optimizer, from zero weights. Nothing here validates its input.

    Args:
        device: where the weights and records are kept. The kernel always runs on the host, which
            is faster than tensor operations per step on a GPU.
        settings: a number or a list for any of `SETTINGS`; 0 otherwise, and no radius.

    Attributes:
        weight: [seeds, settings, d].
        auxiliary_weights: the secondary weights or the eligibility trace, shaped as `weight`.
        follow_on: each seed's follow-on trace and previous discount, on the host.
    """

    def __init__(
        self,
        optimizer: type[optim.TDOptimizer],
        seed_count: int,
        d: int,
        dtype: torch.dtype,
        device: torch.device | str = "cpu",
        **settings: Any,
    ) -> None:
        if issubclass(optimizer, optim.TDRCLambda):
            raise ValueError(f"the compiled loop does not implement {optimizer.__name__}")
        self.optimizer, self._given_settings = optimizer, settings
        self.dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
        columns = np.broadcast_arrays(*(np.atleast_1d(settings.get(n, 0.0)) for n in SETTINGS))
        self._settings = np.stack(columns, axis=1).astype(self.dtype)
        self.weight = torch.zeros(seed_count, len(self._settings), d, dtype=dtype, device=device)
        self.auxiliary_weights = torch.zeros_like(self.weight)
        with torch.device("cpu"):
            self.follow_on = FollowOnTrace([seed_count], dtype)

    def advance(
        self,
        streams: Streams,
        schedule: Any = 1.0,
        record_every: int = 0,
        average: bool = False,
        predict: bool = False,
    ) -> tuple[Tensor, Array]:
        """Learn from `streams`, and return the records and the predictions.

        Args:
            schedule: factors [3, steps] on the step size, the secondary one and the weight decay.
            record_every: the interval between records [seeds, settings, records, d] of the weights.
            average: record the mean of the weights since the previous record instead.
            predict: return the first setting's prediction at each S_t, from before its update.
        """
        (seed_count, run_count, d), step_count = self.weight.shape, streams.state.shape[1]
        record_count = record_every and step_count // record_every
        records = np.empty((seed_count, run_count, record_count, d), self.dtype)
        predictions = np.empty((seed_count, step_count * predict), self.dtype)
        if step_count:
            variant = self._select_variant(average, predict)
            weight, auxiliary = (_to_host(x) for x in (self.weight, self.auxiliary_weights))
            arguments = (
                *self._prepare_streams(streams, variant.has_traces),
                np.broadcast_to(np.asarray(schedule, self.dtype), (3, step_count)),
                *(self._settings, weight.numpy(), auxiliary.numpy()),
                *(record_every, records, predictions),
            )
            job_count = seed_count * -(-run_count // variant.block_size)
            kernel = compile_learning_kernel(variant)
            _run_in_threads(kernel, job_count, arguments, weight.numel() * step_count)
            self.weight.copy_(weight)
            self.auxiliary_weights.copy_(auxiliary)
        return torch.from_numpy(records).to(self.weight.device), predictions

    def _prepare_streams(self, streams: Streams, has_traces: bool) -> list[Array]:
        """Return the kernel's tables and streams, and advance the follow-on trace."""
        shape = streams.state.shape
        *_, discount, rho, _, interest, not_truncated = columns = [
            np.asarray(column, self.dtype) for column in streams[4:]
        ]
        incoming_discount = follow_on = not_truncated  # unused without traces
        if has_traces:
            incoming_discount = np.empty((shape[0], shape[1] + 1), self.dtype)
            incoming_discount[:, 0] = self.follow_on.trace_state[1].numpy()
            incoming_discount[:, 1:] = discount * not_truncated
            follow_on = advance_trace(self.follow_on, incoming_discount[:, 1:], rho, interest)
            incoming_discount = incoming_discount[:, :-1]
        return [
            *(np.ascontiguousarray(table, self.dtype) for table in streams[:2]),
            *(np.broadcast_to(np.asarray(indices, np.int64), shape) for indices in streams[2:4]),
            *(np.broadcast_to(x, shape) for x in (*columns[:-1], incoming_discount, follow_on)),
        ]

    def _select_variant(self, average: bool, predict: bool) -> Variant:
        optimizer, (_, run_count, d) = self.optimizer, self.weight.shape
        block_size, group_size = _select_layout(run_count, d, self.dtype.itemsize)
        return Variant(
            rule=optimizer.rule,
            has_secondary=issubclass(optimizer, optim.GradientOptimizer),
            is_backward=optimizer.backward_in_time,
            has_traces=issubclass(optimizer, optim.TDLambda),
            is_emphatic=getattr(optimizer, "emphatic", False),
            has_weight_decay=bool(np.any(self._given_settings.get("weight_decay", 0))),
            has_projection="radius" in self._given_settings,
            has_average=average,
            has_predictions=predict,
            block_size=block_size,
            group_size=group_size,
            dtype=self.dtype.name,
        )


def _select_layout(run_count: int, d: int, item_size: int) -> tuple[int, int]:
    """Return the runs and the features per vector, for 32-byte registers."""
    register_size = 32 // item_size
    # A step's fixed latency is about that of updating 10 registers of weights.
    if run_count * (10 + d / register_size) >= 10 + d:
        return register_size * (2 if run_count > register_size else 1), 1
    # Half a register is faster to sum. Two registers give long rows two independent sums.
    return 1, register_size // 2 if d <= 2 * register_size else 2 * register_size


def _to_host(tensor: Tensor) -> Tensor:
    """Return `tensor` itself if it is on the CPU, else a copy. A meta tensor has no values."""
    return torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor.cpu()


def _run_in_threads(
    kernel: Callable[..., None], job_count: int, arguments: tuple[Any, ...], work: int
) -> None:
    """Divide the jobs among torch's number of threads. numba's own pool would change torch's."""
    thread_count = min(torch.get_num_threads(), job_count, work // _MIN_WORK_PER_THREAD)
    if thread_count <= 1:
        kernel(0, job_count, *arguments)
        return
    bounds = [job_count * thread // thread_count for thread in range(thread_count + 1)]
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(lambda job_range: kernel(*job_range, *arguments), pairwise(bounds)))
