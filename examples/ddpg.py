"""DDPG with a TDRC critic and no target network.

`--critic td` gives the usual update, with a target network. Usage: python examples/ddpg.py --help
"""

import argparse
import copy
from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import tdtorch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Pendulum-v1")
parser.add_argument("--critic", choices=["tdrc", "td"], default="tdrc")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=12_000)
parser.add_argument("--warmup-steps", type=int, default=1_000)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--gamma", type=float, default=0.98)
parser.add_argument("--noise", type=float, default=0.1, help="the exploration noise's deviation")
parser.add_argument("--target-rate", type=float, default=0.01, help="for --critic td")
parser.add_argument("--reward-scale", type=float, default=1.0, help="multiplies the rewards")


def build_body(input_size: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(input_size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    )


def train_agent(args: argparse.Namespace) -> Iterator[tuple[int, float]]:
    """Train, and yield the step count and the return at the end of each episode."""
    torch.manual_seed(args.seed)
    env = gym.wrappers.RescaleAction(gym.make(args.env), np.float32(-1), np.float32(1))
    obs_size, action_size = env.observation_space.shape[0], env.action_space.shape[0]
    adam = partial(torch.optim.Adam, lr=args.lr, fused=True)

    actor = build_body(obs_size, args.width).extend([nn.Linear(args.width, action_size), nn.Tanh()])
    actor_optimizer = adam(actor.parameters())
    critic = tdtorch.nn.Critic(build_body(obs_size + action_size, args.width), args.width)
    normalizer = tdtorch.nn.ValueNormalizer()
    if args.critic == "tdrc":
        groups = critic.primary_parameters(), critic.secondary_parameters()
        optimizer = tdtorch.TDRC(*groups, secondary_lr=10 * args.lr, base=adam)
    else:
        optimizer = tdtorch.TD(critic.primary_parameters(), base=adam)
        target = copy.deepcopy(critic).requires_grad_(False)

    shapes = (obs_size,), (action_size,), (), (), (obs_size,)
    replay = [np.zeros((args.steps, *shape), np.float32) for shape in shapes]
    observation, episode_return = env.reset(seed=args.seed)[0], 0.0
    for step in range(args.steps):
        with torch.no_grad():
            if step < args.warmup_steps:
                action = torch.empty(action_size).uniform_(-1, 1)
            else:
                action = actor(torch.as_tensor(observation, dtype=torch.float32))
                action = torch.normal(action, args.noise).clamp(-1, 1)
        next_observation, reward, terminated, truncated, _ = env.step(action.numpy())
        discount = 0.0 if terminated else args.gamma
        row = observation, action.numpy(), args.reward_scale * reward, discount, next_observation
        for field, entry in zip(replay, row, strict=True):
            field[step] = entry
        observation, episode_return = next_observation, episode_return + float(reward)
        if terminated or truncated:
            yield step + 1, episode_return
            observation, episode_return = env.reset()[0], 0.0
        if step < args.warmup_steps:
            continue

        indices = torch.randint(step + 1, (args.batch_size,)).numpy()
        obs, action, reward, discount, next_obs = (torch.from_numpy(x[indices]) for x in replay)
        normalizer.update(reward, discount)
        reward = normalizer(reward, discount)
        with torch.no_grad():
            next_action = actor(next_obs)
        if args.critic == "tdrc":
            value, secondary = critic(obs, action, with_secondary=True)
            next_value = critic(next_obs, next_action)
            loss = optimizer.loss(value, next_value, reward, discount, secondary=secondary)
        else:
            with torch.no_grad():
                pairs = list(target.parameters()), list(critic.parameters())
                torch._foreach_lerp_(*pairs, args.target_rate)
            loss = optimizer.loss(
                critic(obs, action), target(next_obs, next_action), reward, discount
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        if step % 2 == 0:
            actor_optimizer.zero_grad()
            (-critic(obs, actor(obs)).mean()).backward(inputs=list(actor.parameters()))
            actor_optimizer.step()
    env.close()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for step_count, episode_return in train_agent(parser.parse_args()):
        print(f"step={step_count} return={episode_return:.1f}")
