"""Random problems with exact values, and logs of them, for evaluation from logs."""

import numpy as np
import torch
from torch.distributions import Categorical, Normal


class FiniteProblem:
    """Random transitions, whose last successor is termination, with noisy rewards."""

    def __init__(self, seed, state_count=4, action_count=2):
        rng, shape = np.random.default_rng(seed), (state_count, action_count)
        self.transitions = rng.dirichlet([1] * state_count + [0.3], shape)
        self.rewards = rng.normal(1, 1, shape)
        self.start = rng.dirichlet([1] * state_count)
        self.probabilities = rng.dirichlet([1] * action_count, state_count)
        self.behaviour = rng.dirichlet([5] * action_count, state_count)

    def policy(self, obs):
        return Categorical(torch.tensor(self.probabilities)[obs])

    def compute_action_values(self, gamma, horizon=None, probabilities=None):
        probabilities = self.probabilities if probabilities is None else probabilities
        action_values = 0 * self.rewards
        for _ in range(horizon or 1_000):
            values = (probabilities * action_values).sum(1)
            action_values = self.rewards + gamma * self.transitions[..., :-1] @ values
        return action_values

    def compute_value(self, gamma, horizon=None, probabilities=None):
        probabilities = self.probabilities if probabilities is None else probabilities
        action_values = self.compute_action_values(gamma, horizon, probabilities)
        return self.start @ (probabilities * action_values).sum(1)

    def collect(self, episode_count, time_limit, seed=0):
        rng = np.random.default_rng(seed)

        def draw(probabilities):
            return (probabilities.cumsum(-1)[..., :-1] < rng.random((episode_count, 1))).sum(-1)

        state, is_running, steps = draw(self.start), np.ones(episode_count, bool), []
        for step in range(time_limit):
            action = draw(self.behaviour[state])
            successor = draw(self.transitions[state, action])
            terminated = successor == len(self.start)
            steps.append(
                {
                    "obs": state,
                    "action": action,
                    "reward": rng.normal(self.rewards[state, action], 0.5),
                    "next_obs": successor,
                    "terminated": terminated,
                    "truncated": np.full(episode_count, step == time_limit - 1),
                    "log_prob": np.log(self.behaviour[state, action]),
                    "is_running": is_running,
                }
            )
            state, is_running = successor * ~terminated, is_running & ~terminated
        logs = {name: np.stack([step[name] for step in steps], 1) for name in steps[0]}
        is_logged = logs.pop("is_running")
        return {name: field[is_logged] for name, field in logs.items()}


class LinearGaussianProblem:
    """s′ = As + Ba + noise, r = −|s|² − |a|² + cᵀs + noise, and a ~ N(Ks, σ²)."""

    NOISE_STD, POLICY_STD, BEHAVIOUR_STD = 0.3, 0.3, 0.7

    def __init__(self, seed, size=2):
        rng = np.random.default_rng(seed)
        matrix = rng.normal(size=(size, size))
        self.dynamics = rng.uniform(0.3, 0.7) * matrix / np.linalg.norm(matrix, 2)
        self.control, self.gain = rng.normal(0, 0.4, (size, 1)), rng.normal(0, 0.2, (1, size))
        self.slope, self.start_mean = rng.normal(0, 0.3, (2, size))

    def policy(self, obs):
        return Normal(obs @ torch.tensor(self.gain.T, dtype=obs.dtype), self.POLICY_STD)

    def compute_value(self, gamma, horizon=None):
        closed_loop, identity = self.dynamics + self.control @ self.gain, np.eye(len(self.slope))
        noise = self.NOISE_STD**2 * identity + self.POLICY_STD**2 * self.control @ self.control.T
        cost, mean, covariance, value = (
            identity + self.gain.T @ self.gain,
            self.start_mean,
            0.25 * identity,
            0,
        )
        for step in range(horizon or 1_000):
            squares = np.trace(cost @ covariance) + mean @ cost @ mean + self.POLICY_STD**2
            value += gamma**step * (self.slope @ mean - squares)
            mean, covariance = closed_loop @ mean, closed_loop @ covariance @ closed_loop.T + noise
        return value

    def collect(self, episode_count, time_limit, seed=0):
        rng = np.random.default_rng(seed)
        action = rng.normal(0, self.BEHAVIOUR_STD, (episode_count, time_limit, 1))
        obs = rng.normal(self.start_mean, 0.5, (episode_count, time_limit + 1, len(self.slope)))
        for step in range(time_limit):
            mean = obs[:, step] @ self.dynamics.T + action[:, step] @ self.control.T
            obs[:, step + 1] = rng.normal(mean, self.NOISE_STD)
        next_obs, obs = (x.reshape(-1, obs.shape[-1]) for x in (obs[:, 1:], obs[:, :-1]))
        action = action.reshape(-1, 1)
        return {
            "obs": obs,
            "action": action,
            "reward": rng.normal(obs @ self.slope - (obs**2).sum(1) - action[:, 0] ** 2, 0.3),
            "next_obs": next_obs,
            "terminated": np.zeros(len(obs), bool),
            "truncated": np.arange(len(obs)) % time_limit == time_limit - 1,
        }
