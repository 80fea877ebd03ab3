"""Time one trace update of a 17-64-64-1 critic against the number of streams, on one thread.

Usage: trace_streams.py > trace_streams.csv
"""

from functools import partial

import torch
from optimizer_step import measure_update_seconds

import tdtorch


def run_backward(optimizer, critic, obs, next_obs):
    if isinstance(optimizer, tdtorch.TDRCLambda):
        value, secondary = critic(obs, with_secondary=True)
        optimizer.loss(value, critic(next_obs), 1.0, 0.99, secondary=secondary).backward()
    else:
        optimizer.loss(critic(obs), critic(next_obs), 1.0, 0.99).backward()


def main():
    torch.set_num_threads(1)
    print("streams,TDLambda_ms,TDRCLambda_ms")
    for stream_count in (1, 4, 16, 64, 256, 1024):
        critic, milliseconds = tdtorch.nn.MLPCritic(17), []
        groups = list(critic.primary_parameters()), list(critic.secondary_parameters())
        for optimizer in (tdtorch.TDLambda(groups[0]), tdtorch.TDRCLambda(*groups)):
            backward = partial(run_backward, optimizer, critic, *torch.randn(2, stream_count, 17))
            seconds = min(measure_update_seconds(optimizer, backward, 3) for _ in range(7))
            milliseconds.append(f"{1e3 * seconds:.2f}")
        print(stream_count, *milliseconds, sep=",", flush=True)


if __name__ == "__main__":
    main()
