"""The compiled loop that runs a rule over streams."""

import functools
import inspect
from collections.abc import Callable
from typing import NamedTuple, no_type_check

import numpy as np
from numba import from_dtype, types
from numba.extending import register_jitable

from tdtorch import rules
from tdtorch._utils import jit
from tdtorch.linear import lanes
from tdtorch.linear.lanes import load, store, sum_lanes

SETTINGS = ("lr", "weight_decay", "secondary_lr", "secondary_decay", "lam", "radius")
_LR, _WEIGHT_DECAY, _SECONDARY_LR, _SECONDARY_DECAY, _LAM, _RADIUS = range(len(SETTINGS))

Array = np.ndarray

for _, _function in inspect.getmembers(rules, inspect.isfunction):
    jit.register_callee(_function)


class Variant(NamedTuple):
    """The constants that a loop is compiled for. Its branches on them cost nothing at run time."""

    rule: Callable[..., rules.Coefficients]
    has_secondary: bool
    is_backward: bool
    has_traces: bool
    is_emphatic: bool
    has_weight_decay: bool
    has_projection: bool
    has_average: bool
    has_predictions: bool
    block_size: int  # the runs that share a vector
    group_size: int  # the features that share a vector; it or `block_size` is 1
    dtype: str


@register_jitable
def _copy_to_lanes(source: Array, target: Array) -> None:
    """Copy [runs, n] into [n, lanes]. Unused lanes are left unchanged."""
    for run in range(len(source)):
        for j in range(source.shape[1]):
            target[j, run] = source[run, j]


@register_jitable
def _copy_from_lanes(source: Array, target: Array, factor: float) -> None:
    for run in range(len(target)):
        for j in range(target.shape[1]):
            target[run, j] = source[j, run] * factor


@register_jitable
def _project_weights(w: Array, radius: Array) -> None:
    for lane in range(w.shape[1]):
        squared_norm = 0.0
        for j in range(len(w)):
            squared_norm += w[j, lane] ** 2
        if squared_norm > radius[lane] ** 2:
            for j in range(len(w)):
                w[j, lane] *= radius[lane] / np.sqrt(squared_norm)


@functools.cache
def compile_learning_kernel(variant: Variant) -> Callable[..., None]:
    """Compile the loop for `variant`. It runs a range of jobs: one per seed and block of runs.

    One pass over the weights applies the previous step's update and computes the current step's
    TD error and secondary estimate, which halves the loads. So n steps take n + 1 passes.
    """
    rule, has_secondary, is_backward, has_traces, is_emphatic, has_weight_decay = variant[:6]
    has_projection, has_average, has_predictions, block_size, group_size = variant[6:11]
    lane_count, real = block_size * group_size, np.dtype(variant.dtype).type
    jit.register_callee(rule)

    @no_type_check
    def learn(
        first_job, end_job, table, next_table, state, next_state, reward, discount, rho, weight,
        interest, incoming_discount, follow_on, schedule, settings, weights, auxiliary_weights,
        record_every, records, predictions,
    ):  # fmt: skip
        (_, run_count, d), step_count = weights.shape, state.shape[1]
        shape, tail_size = (d + lane_count, block_size), d % lane_count  # padded for the tail
        w, auxiliary, w_sum = np.zeros(shape, real), np.zeros(shape, real), np.zeros(shape, real)
        gradient, config = np.zeros(shape[0], real), np.zeros((len(SETTINGS), block_size), real)
        zero = load(w, 0, lane_count, 0)
        no_update = zero, zero, zero + 1.0, zero, zero + 1.0
        phi, next_phi = (next_table, table) if is_backward else (table, next_table)

        def get_transition(seed, t):
            """Return the offsets in `phi` and `next_phi`, the discount and the ratio."""
            offset, next_offset = state[seed, t] * d, next_state[seed, t] * d
            transition = offset, next_offset, discount[seed, t], rho[seed, t]
            return rules.reverse_time(*transition) if is_backward else transition

        def load_setting(index):
            return load(config, index * block_size, block_size, block_size)

        def load_weights(array, j):
            return load(array, j * block_size, lane_count, lane_count)

        def compute_gradient(j, count, transition):
            """Return ∂δ/∂w for `count` features from j. δ is the reward plus this times w."""
            x = load(phi, transition[0] + j, lane_count, count)
            next_x = load(next_phi, transition[1] + j, lane_count, count)
            return rules.compute_td_error(x, next_x, zero, transition[2])

        def update_group(j, count, previous, current, coefficients, error, h):
            """Update `count` features from j, and add their terms to `error` and `h`."""
            step, next_step, w_decay, auxiliary_step, auxiliary_decay = coefficients
            x = load(phi, previous[0] + j, group_size, count)
            u = auxiliary_step * x + auxiliary_decay * load_weights(auxiliary, j)
            if has_traces or has_secondary:
                store(auxiliary, j * block_size, u)
                h += load(phi, current[0] + j, group_size, count) * u
            w_j = w_decay * load_weights(w, j) if has_weight_decay else load_weights(w, j)
            if has_secondary:
                w_j += next_step * load(next_phi, previous[1] + j, group_size, count)
            w_j += step * u if has_traces else step * x
            store(w, j * block_size, w_j)
            if group_size == 1:
                return error + w_j * load(gradient, j, 1, 1), h
            return error + w_j * compute_gradient(j, count, current), h

        def run_pass(previous, current, coefficients, current_reward):
            """Apply the update of `previous`, and return δ and h of `current`."""
            if group_size == 1:  # the runs share the gradient, so compute it in full vectors first
                for j in range(0, d - tail_size, lane_count):
                    store(gradient, j, compute_gradient(j, lane_count, current))
                if tail_size:
                    j = d - tail_size
                    store(gradient, j, compute_gradient(j, tail_size, current))
            error, h = zero + current_reward * real(1 / group_size), zero
            for group in range(d // group_size):
                j = group * group_size
                error, h = update_group(j, group_size, previous, current, coefficients, error, h)
            if group_size > 1 and tail_size:
                j = d - tail_size
                error, h = update_group(j, tail_size, previous, current, coefficients, error, h)
            return (sum_lanes(error), sum_lanes(h)) if group_size > 1 else (error, h)

        def compute_coefficients(seed, t, transition, error, h):
            """Return the factors of step t, in the order that `update_group` takes them."""
            _, _, gamma, ratio = transition
            lr = load_setting(_LR) * schedule[0, t]
            w_decay = zero + 1.0 - lr * load_setting(_WEIGHT_DECAY) * schedule[2, t]
            if has_traces:
                lam, emphasis = zero + load_setting(_LAM), zero + interest[seed, t]
                if is_emphatic:
                    emphasis = rules.compute_trace_emphasis(follow_on[seed, t], emphasis, lam)
                trace_decay, trace_step = rules.compute_trace_coefficients(
                    emphasis * weight[seed, t], incoming_discount[seed, t], ratio, lam
                )
                return lr * error, zero, w_decay, trace_step, trace_decay
            on_value, on_next, on_secondary = rule(error, h, gamma, ratio)
            secondary_lr = load_setting(_SECONDARY_LR) * schedule[1, t]
            return (
                zero + lr * weight[seed, t] * on_value,
                zero + lr * weight[seed, t] * on_next,
                w_decay,
                zero + secondary_lr * weight[seed, t] * on_secondary,
                zero + 1.0 - secondary_lr * load_setting(_SECONDARY_DECAY),
            )

        def run_steps(seed, start, end):
            coefficients, current = no_update, get_transition(seed, start)
            error = h = zero
            for index in range(start, end + 1):
                t = np.uint64(min(index, end - 1))  # unsigned, so numba does not test for t < 0
                previous, current = current, get_transition(seed, t)
                for repetition in range(1 + has_projection):
                    if repetition and index > start:  # project, and compute δ and h again
                        _project_weights(w, config[_RADIUS])
                        coefficients = no_update
                    error, h = run_pass(previous, current, coefficients, reward[seed, t])
                coefficients = compute_coefficients(seed, t, current, error, h)
                if has_predictions and index < end:
                    predictions[seed, t] = 0
                    for j in range(d):
                        predictions[seed, t] += table[state[seed, t], j] * w[j, 0]
                if has_average and index > start:
                    for j in range(0, d, group_size):
                        store(w_sum, j * block_size, load_weights(w_sum, j) + load_weights(w, j))

        interval = record_every or step_count
        for job in range(first_job, end_job):
            seed, block = divmod(job, (run_count + block_size - 1) // block_size)
            runs = slice(block * block_size, (block + 1) * block_size)
            w[:] = auxiliary[:] = w_sum[:] = 0
            _copy_to_lanes(settings[runs], config)
            _copy_to_lanes(weights[seed, runs], w)
            _copy_to_lanes(auxiliary_weights[seed, runs], auxiliary)
            for start in range(0, step_count, interval):
                run_steps(np.uint64(seed), start, min(start + interval, step_count))
                if record_every and start + interval <= step_count:
                    source, factor = (w_sum, 1 / interval) if has_average else (w, 1.0)
                    _copy_from_lanes(source, records[seed, runs, start // interval], factor)
                    if has_average:
                        w_sum[:] = 0
            _copy_from_lanes(w, weights[seed, runs], 1.0)
            _copy_from_lanes(auxiliary, auxiliary_weights[seed, runs], 1.0)

    number = from_dtype(np.dtype(real))
    # One signature for all callers: read-only and strided streams, such as a broadcast scalar.
    table = types.Array(number, 2, "C", readonly=True)
    indices, stream = (types.Array(x, 2, "A", readonly=True) for x in (types.int64, number))
    signature = types.void(
        *[types.intp] * 2, *[table] * 2, *[indices] * 2, *[stream] * 8, table,
        *[number[:, :, ::1]] * 2, types.intp, number[:, :, :, ::1], number[:, ::1],
    )  # fmt: skip
    # An edit to a rule from outside the package would go unnoticed, so that is never cached.
    cache = rule.__module__ == rules.__name__
    return jit.kernel(learn, signature, cache=cache, dependencies=(rules, lanes))
