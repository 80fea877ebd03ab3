"""Time `fit` and `lstd` beside LSTD written in NumPy, and `learn` beside a loop of optimizer steps.

Rows per CPU-second on one core, in float32, once compiled; the best of three. The loop of optimizer
steps is timed on the first 1,000 rows.
"""

import os
import time
import timeit
from functools import partial

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import torch

import tdtorch
from tdtorch import linear

GAMMA = 0.9
CASES = [
    ("independent", 1_000, 8),
    ("independent", 1_000_000, 8),
    ("independent", 100_000, 64),
    ("independent", 20_000, 1024),
    ("correlated", 20_000, 1024),
    ("one-hot", 50_000, 512),
]


def solve_numpy_lstd(data, gamma):
    phi, next_phi = data.obs.double().numpy(), data.next_obs.double().numpy()
    return np.linalg.solve(phi.T @ (phi - gamma * next_phi), phi.T @ data.reward.numpy())


def create_learner(data):
    critic = tdtorch.nn.LinearCritic(data.obs.shape[1])
    optimizer = tdtorch.TDRC(critic.primary_parameters(), critic.secondary_parameters(), lr=1e-4)
    return critic, optimizer, tdtorch.ExponentialHorizonLR(optimizer, len(data))


def run_learn(data, gamma):
    _, optimizer, scheduler = create_learner(data)
    linear.learn(optimizer, data, gamma=gamma, scheduler=scheduler)


def run_optimizer_steps(data, gamma):
    critic, optimizer, scheduler = create_learner(data)
    for obs, next_obs, reward in zip(data.obs, data.next_obs, data.reward, strict=True):
        value, h = critic(obs, with_secondary=True)
        optimizer.zero_grad()
        optimizer.loss(value, critic(next_obs), reward, gamma, secondary=h).backward()
        optimizer.step()
        scheduler.step()


def measure_rate(solve, data):
    run = partial(solve, data, gamma=GAMMA)
    return len(data) / min(timeit.repeat(run, timer=time.process_time, number=1, repeat=3))


def create_features(kind, row_count, d):
    if kind == "one-hot":  # a random walk on a ring
        return torch.eye(d)[torch.randint(-20, 21, (row_count,)).cumsum(0) % d]
    features = torch.randn(row_count, d)
    return features.cumsum(1) / d**0.5 if kind == "correlated" else features


def main():
    torch.manual_seed(0)
    solvers = {"fit": linear.fit, "lstd": linear.lstd, "numpy_lstd": solve_numpy_lstd}
    solvers["learn"] = run_learn
    print("kind,rows,features", *solvers, "optimizer_steps", sep=",")
    for kind, row_count, d in CASES:
        obs, flags = create_features(kind, row_count + 1, d), torch.zeros(row_count, dtype=bool)
        data = tdtorch.Transitions(
            obs=obs[:-1], next_obs=obs[1:], reward=obs[1:, 0], terminated=flags, truncated=flags
        )
        rates = [measure_rate(solve, data) for solve in solvers.values()]
        rates.append(measure_rate(run_optimizer_steps, data[:1000]))
        print(kind, row_count, d, *(f"{rate:.2g}" for rate in rates), sep=",", flush=True)


if __name__ == "__main__":
    main()
