"""A streaming actor-critic (after Elsayed et al. 2024): one update per step, and no replay.

The critic and the actor are the two members of one stacked network, so each step takes one forward
pass, one backward pass and one trace update.
Usage: python examples/streaming_actor_critic.py --help
"""

import argparse
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import tdtorch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Hopper-v5")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=500_000)
parser.add_argument("--width", type=int, default=128)
parser.add_argument("--gamma", type=float, default=0.99)
parser.add_argument("--lam", type=float, default=0.8)
parser.add_argument("--kappa", type=float, default=2.0)
parser.add_argument("--entropy", type=float, default=0.01, help="the entropy's coefficient")
parser.add_argument("--sparsity", type=float, default=0.9, help="of the initial weights")

CRITIC, ACTOR = 0, 1


class RunningMoments:
    """The mean and the standard deviation of all samples so far (Welford)."""

    def __init__(self) -> None:
        self.count, self.mean, self.squared_deviations, self.std = 0, 0.0, 0.0, 1.0

    def update(self, sample: np.ndarray | float) -> None:
        self.count += 1
        shift = sample - self.mean
        self.mean += shift / self.count
        self.squared_deviations += shift * (sample - self.mean)
        if self.count > 1:
            self.std = (self.squared_deviations / (self.count - 1) + 1e-8) ** 0.5

    def standardize(self, sample: np.ndarray) -> np.ndarray:
        self.update(sample)
        return (sample - self.mean) / self.std


def build_layers(sizes: list[int], sparsity: float) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """Return weights [2, inputs, outputs], of which `sparsity` are 0 in each unit, and biases."""
    layers = []
    for input_size, output_size in pairwise(sizes):
        weight = torch.empty(2, input_size, output_size).uniform_(-1, 1) / input_size**0.5
        ranks = torch.rand_like(weight).argsort(1)
        weight[ranks >= max(1, round((1 - sparsity) * input_size))] = 0
        layers.append((nn.Parameter(weight), nn.Parameter(torch.zeros(2, 1, output_size))))
    return layers


def train_agent(args: argparse.Namespace) -> Iterator[tuple[int, float]]:
    """Train, and yield the step count and the return at the end of each episode."""
    torch.manual_seed(args.seed)
    generator = np.random.default_rng(args.seed)
    env = gym.make(args.env)
    obs_size, space = env.observation_space.shape[0], env.action_space
    action_size = space.shape[0]
    layers = build_layers([obs_size, args.width, args.width, 2 * action_size], args.sparsity)
    optimizer = tdtorch.TDLambda(
        [parameter for layer in layers for parameter in layer],
        lam=args.lam,
        base=partial(tdtorch.ObGD, kappa=args.kappa),
        population=True,
    )

    def predict(*observations: np.ndarray) -> torch.Tensor:
        """Return [2, rows, outputs]: the value at index 0, and the means and raw scales."""
        x = torch.from_numpy(np.array([observations] * 2, np.float32))
        for weight, bias in layers[:-1]:
            x = torch.layer_norm(torch.baddbmm(bias, x, weight), (args.width,))
            x = nn.functional.leaky_relu(x)
        return torch.baddbmm(layers[-1][1], x, layers[-1][0])

    def get_mean_and_std(actor_output: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return actor_output[:action_size], np.logaddexp(0, actor_output[action_size:])

    obs_moments, return_moments = RunningMoments(), RunningMoments()
    is_done = True
    for step in range(args.steps):
        if is_done:
            optimizer.reset()
            obs = obs_moments.standardize(env.reset(seed=None if step else args.seed)[0])
            actor_output = predict(obs).detach().numpy()[ACTOR, 0]
            episode_return = discounted_return = 0.0
        mean, std = get_mean_and_std(actor_output)
        action = mean + std * generator.standard_normal(action_size)
        next_obs, reward, terminated, truncated, _ = env.step(action.clip(space.low, space.high))
        next_obs, is_done = obs_moments.standardize(next_obs), terminated or truncated
        episode_return += reward
        discounted_return = args.gamma * discounted_return + reward
        return_moments.update(discounted_return)

        outputs = predict(obs, next_obs)
        arrays = outputs.detach().numpy()
        discount, (value, next_value) = 0.0 if terminated else args.gamma, arrays[CRITIC, :, 0]
        td_error = float(reward / return_moments.std + discount * next_value - value)
        # The derivatives of v(s), and of log π(a|s) + entropy bonus, in the outputs.
        mean, std = get_mean_and_std(arrays[ACTOR, 0])
        noise, derivatives = (action - mean) / std, np.zeros_like(arrays)
        std_derivative = (noise**2 - 1 + args.entropy * np.sign(td_error)) / std
        derivatives[CRITIC, 0, 0] = 1
        derivatives[ACTOR, 0, :action_size] = noise / std
        derivatives[ACTOR, 0, action_size:] = std_derivative * -np.expm1(-std)
        objectives = (outputs * torch.from_numpy(derivatives)).sum((1, 2))
        optimizer.apply_td_error(objectives, td_error, discount)

        # The next action comes from this step's forward pass, as in SARSA.
        obs, actor_output = next_obs, arrays[ACTOR, 1]
        if is_done:
            yield step + 1, episode_return
    env.close()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for step_count, episode_return in train_agent(parser.parse_args()):
        print(f"step={step_count} return={episode_return:.1f}")
