"""Time GAE beside TorchRL's two functions and Stable-Baselines3's buffer, on one thread.

Each gets float32 data in its own layout, with episodes of 200 steps on average, and is checked
against the others. A time is the fastest of several rounds of CPU time. Stable-Baselines3's method
also adds the values to the advantages, so our time includes that sum.
Usage: gae_speed.py > gae_speed.csv
"""

import statistics
import time
from functools import partial

import gymnasium
import torch
from stable_baselines3.common.buffers import RolloutBuffer
from torchrl.objectives.value import functional

from tdtorch import returns

GAMMA, LAM = 0.99, 0.95
SIZES = [(128, 4), (128, 256), (128, 4096), (512, 64), (2048, 4), (2048, 256), (2048, 4096)]
ROUNDS, ROUND_SECONDS = 5, 0.02


def build_functions(length, env_count):
    """Return one function per implementation, each giving the advantages as [T, N]."""
    values, reward = torch.randn(length + 1, env_count), torch.randn(length, env_count)
    terminated = torch.rand(length, env_count) < 1 / 200
    value, next_value, discount = values[:-1], values[1:], GAMMA * ~terminated

    def run_tdtorch():
        advantage = returns.compute_gae(value, next_value, reward, discount, LAM)
        return advantage, advantage.numpy() + value.numpy()

    space = gymnasium.spaces.Box(0, 1, (1,))
    buffer = RolloutBuffer(length, space, space, "cpu", LAM, GAMMA, env_count)
    buffer.values[:], buffer.rewards[:] = value.numpy(), reward.numpy()
    buffer.episode_starts[1:] = terminated[:-1].numpy()

    def run_stable_baselines3():
        buffer.compute_returns_and_advantage(values[-1], terminated[-1].numpy())
        return torch.from_numpy(buffer.advantages), buffer.returns

    inputs = [x.T.contiguous()[..., None] for x in (value, next_value, reward, terminated)]

    def run_torchrl(function):
        advantage, target = function(GAMMA, LAM, *inputs, inputs[-1])
        return advantage[..., 0].T, target

    return {
        "tdtorch": run_tdtorch,
        "stable_baselines3": run_stable_baselines3,
        "torchrl_loop": partial(run_torchrl, functional.generalized_advantage_estimate),
        "torchrl_vectorized": partial(run_torchrl, functional.vec_generalized_advantage_estimate),
    }


def measure_seconds(function):
    call_count, start = 0, time.process_time()
    while (elapsed := time.process_time() - start) < ROUND_SECONDS:
        function()
        call_count += 1
    return elapsed / call_count


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    speedups = []
    for index, size in enumerate(SIZES):
        functions = build_functions(*size)
        if index == 0:
            print(f"T,N,{','.join(f'{name}_ms' for name in functions)},speedup")
        expected, seconds = functions["tdtorch"]()[0], {}
        for name, function in functions.items():
            start = time.process_time()
            torch.testing.assert_close(function()[0], expected, rtol=0, atol=1e-3)
            seconds[name] = time.process_time() - start
        for _ in range(ROUNDS):
            for name, function in functions.items():
                if seconds[name] < 2:  # one call shows that a slower one is not the fastest
                    seconds[name] = min(seconds[name], measure_seconds(function))
        ours, *peers = seconds.values()
        speedups.append(min(peers) / ours)
        times = ",".join(f"{1e3 * x:.3f}" for x in seconds.values())
        print(f"{size[0]},{size[1]},{times},{speedups[-1]:.1f}", flush=True)
    print(f"geometric mean,,,,,,{statistics.geometric_mean(speedups):.1f}")


if __name__ == "__main__":
    main()
