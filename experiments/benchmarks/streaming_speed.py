"""Steps per CPU second of the streaming example, beside a plain eager implementation.

The plain one has the same networks, normalization, traces and ObGD, with `nn.Sequential`,
`torch.distributions` and a loop over parameters. Both include the simulator. They take turns,
episode by episode, on one thread. Usage: streaming_speed.py > streaming_speed.csv
"""

import runpy
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from torch import nn

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/streaming_actor_critic.py"))
STEPS = 10_000


def build_network(input_size, width, output_size):
    layers = []
    for size in (input_size, width):
        layers += [nn.Linear(size, width), nn.LayerNorm(width, elementwise_affine=False)]
        layers.append(nn.LeakyReLU())
    return nn.Sequential(*layers, nn.Linear(width, output_size))


def update_network(network, traces, objective, td_error, args):
    network.zero_grad()
    objective.backward()
    with torch.no_grad():
        norm = 0.0
        for parameter, trace in zip(network.parameters(), traces, strict=True):
            trace.mul_(args.gamma * args.lam).add_(parameter.grad)
            norm += trace.abs().sum().item()
        step_size = 1 / max(1, args.kappa * max(abs(td_error), 1) * norm)
        for parameter, trace in zip(network.parameters(), traces, strict=True):
            parameter.add_(trace, alpha=step_size * td_error)


def train_plain_agent(args):
    torch.manual_seed(args.seed)
    env = gym.make(args.env)
    obs_size, space = env.observation_space.shape[0], env.action_space
    networks = [build_network(obs_size, args.width, size) for size in (1, 2 * space.shape[0])]
    critic, actor = networks
    obs_moments, return_moments = EXAMPLE["RunningMoments"](), EXAMPLE["RunningMoments"]()
    is_done = True
    for step in range(args.steps):
        if is_done:
            traces = [[torch.zeros_like(p) for p in network.parameters()] for network in networks]
            obs = torch.tensor(obs_moments.standardize(env.reset(seed=step)[0])).float()
            episode_return = discounted_return = 0.0
        mean, raw_std = actor(obs).chunk(2)
        policy = torch.distributions.Normal(mean, nn.functional.softplus(raw_std))
        action = policy.sample()
        result = env.step(action.numpy().clip(space.low, space.high))
        next_obs, reward, terminated, truncated, _ = result
        next_obs = torch.tensor(obs_moments.standardize(next_obs)).float()
        episode_return += reward
        discounted_return = args.gamma * discounted_return + reward
        return_moments.update(discounted_return)
        value = critic(obs)
        with torch.no_grad():
            bootstrap = 0.0 if terminated else args.gamma * critic(next_obs).item()
        td_error = reward / return_moments.std + bootstrap - value.item()
        objective = policy.log_prob(action) + args.entropy * np.sign(td_error) * policy.entropy()
        update_network(critic, traces[0], value, td_error, args)
        update_network(actor, traces[1], objective.sum(), td_error, args)
        obs, is_done = next_obs, terminated or truncated
        if is_done:
            yield step + 1, episode_return


def main():
    torch.set_num_threads(1)
    args = EXAMPLE["parser"].parse_args([])
    agents = EXAMPLE["train_agent"](args), train_plain_agent(args)
    first_steps = [next(agent)[0] for agent in agents]  # excludes imports and construction
    steps, seconds = list(first_steps), [0.0, 0.0]
    while min(steps) < STEPS:
        index, start = steps.index(min(steps)), time.process_time()
        steps[index] = next(agents[index])[0]
        seconds[index] += time.process_time() - start
    ours, plain = ((steps[i] - first_steps[i]) / seconds[i] for i in range(2))
    print("tdtorch_steps_per_second,plain_steps_per_second,speedup")
    print(f"{ours:.0f},{plain:.0f},{ours / plain:.2f}")


if __name__ == "__main__":
    main()
