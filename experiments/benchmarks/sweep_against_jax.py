"""Time TDRC in `linear.Sweep` beside JAX: updates per CPU-second, in float32, on one core.

Both sides get the same feature table and streams, and must reach the same weights. Compilation is
not timed, and the Sweep's input checks are. JAX is jit + scan in the best of several layouts, with
the XLA flag that compiles a whole small loop into one kernel.
"""

import os
import statistics
import time
from functools import partial
from itertools import product

os.environ["XLA_FLAGS"] = (
    "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=100000000"
)
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import jax
import jax.numpy as jnp
import numpy as np
import torch

import tdtorch

STATES, REPEATS = 100, 5
GRIDS = [(1, 1), (32, 16)]  # seeds, step sizes


def scan_stream(table, lr, stream, *, unroll, lanes_last):
    """Run one seed. `lr` is a number, or a vector of runs along the weights' first or last axis."""

    def scale_features(per_run, phi):
        if lr.ndim == 0:
            return per_run * phi
        return phi[:, None] * per_run if lanes_last else per_run[:, None] * phi

    def dot(phi, weights):
        return phi @ weights if lanes_last else weights @ phi

    def apply_step(weights, row):
        w, u = weights
        state, next_state, reward, discount, rho = row
        phi, next_phi = table[state], table[next_state]
        error, h = rho * (reward + dot(discount * next_phi - phi, w)), dot(phi, u)
        w = w + scale_features(lr * error, phi) - scale_features(lr * rho * discount * h, next_phi)
        u = u * (1 - (lr if lanes_last or lr.ndim == 0 else lr[:, None]))
        return (w, u + scale_features(lr * (error - h), phi)), None

    zero = scale_features(0 * lr, table[0])
    w, _ = jax.lax.scan(apply_step, (zero, zero), stream, unroll=unroll)[0]
    return w.T if lanes_last else w


def iterate_jax_layouts(seeds):
    """Yield functions of (table, step sizes, streams) that give weights [seeds, step sizes, d]."""
    for unroll in (1, 4):
        runs_first = partial(scan_stream, unroll=unroll, lanes_last=False)
        runs_last = partial(scan_stream, unroll=unroll, lanes_last=True)

        def map_runs(table, lr, stream, runs_first=runs_first):
            return jax.lax.map(lambda run_lr: runs_first(table, run_lr, stream), lr)

        def run_single(table, lr, streams, runs_first=runs_first):
            return runs_first(table, lr[0], [stream[0] for stream in streams])[None, None]

        if seeds == 1:
            yield f"scan; unroll {unroll}", run_single
            continue
        for name, run in {
            "runs first": runs_first,
            "runs last": runs_last,
            "map runs": map_runs,
        }.items():
            yield (
                f"map seeds; {name}; unroll {unroll}",
                lambda table, lr, streams, run=run: jax.lax.map(partial(run, table, lr), streams),
            )
            if run is not map_runs:
                yield f"vmap seeds; {name}; unroll {unroll}", jax.vmap(run, (None, None, 0))


def measure_cpu_seconds(run, repeats=REPEATS):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return statistics.median(times)


def compare_rates(d, seeds, runs):
    rng, real = np.random.default_rng(0), np.float32
    steps = int(4e8 / (d + 24) / (seeds * runs) ** 0.8 / 4)
    table = (rng.normal(size=(STATES, d)) / d**0.5).astype(real)
    lr = np.geomspace(0.01, 0.001, runs, dtype=real)
    states = rng.integers(STATES, size=(2, seeds, steps))
    reward, rho = rng.random((2, seeds, steps), real)
    streams = [*states, reward, np.full_like(reward, 0.9), 2 * rho]

    def run_sweep():
        sweep = tdtorch.linear.Sweep(tdtorch.TDRC, table, lr, seeds)
        sweep.update(*streams)
        return sweep.weight

    expected, arguments = run_sweep(), (jnp.array(table), jnp.array(lr), [*map(jnp.array, streams)])
    trials = []
    for name, layout in iterate_jax_layouts(seeds):
        compiled = jax.jit(layout).lower(*arguments).compile()

        def run_jax(compiled=compiled):
            return compiled(*arguments).block_until_ready()

        np.testing.assert_allclose(run_jax(), expected, atol=5e-3)
        trials.append((measure_cpu_seconds(run_jax, 1), name, run_jax))
    seconds, name = min((measure_cpu_seconds(run), name) for _, name, run in sorted(trials)[:2])
    millions = seeds * runs * steps / 1e6
    return millions / measure_cpu_seconds(run_sweep), millions / seconds, name


def main():
    torch.set_num_threads(1)
    print("features,runs,tdtorch_millions_per_s,jax_millions_per_s,ratio,jax_layout")
    ratios = []
    for (seeds, runs), d in product(GRIDS, (8, 64, 1024)):
        sweep_rate, jax_rate, layout = compare_rates(d, seeds, runs)
        ratios.append(sweep_rate / jax_rate)
        print(
            f"{d},{seeds * runs},{sweep_rate:.3g},{jax_rate:.3g},{ratios[-1]:.2f},{layout}",
            flush=True,
        )
    print(f"geometric mean,,,,{statistics.geometric_mean(ratios):.2f},")


if __name__ == "__main__":
    main()
