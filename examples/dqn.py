"""DQN with TDRC and no target network, which is QRC (Ghiassian et al. 2020).

`--critic td` gives the usual update, with a target network. Usage: python examples/dqn.py --help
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
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--critic", choices=["tdrc", "td"], default="tdrc")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=30_000)
parser.add_argument("--warmup-steps", type=int, default=1_000)
parser.add_argument("--update-interval", type=int, default=4)
parser.add_argument("--batch-size", type=int, default=64)
parser.add_argument("--width", type=int, default=64)
parser.add_argument("--lr", type=float, default=1e-3, help="it decays linearly to 0")
parser.add_argument("--gamma", type=float, default=0.99)
parser.add_argument("--final-epsilon", type=float, default=0.02)
parser.add_argument("--exploration-fraction", type=float, default=0.2)
parser.add_argument("--target-interval", type=int, default=200, help="in steps, for --critic td")
parser.add_argument("--reward-scale", type=float, default=1.0, help="multiplies the rewards")
parser.add_argument("--secondary-decay", type=float, default=0.1, help="TDRC's β")
parser.add_argument("--scale-factor", type=float, default=10.0, help="the normalizer's")


def train_agent(args: argparse.Namespace) -> Iterator[tuple[int, float]]:
    """Train, and yield the step count and the return at the end of each episode."""
    torch.manual_seed(args.seed)
    generator = np.random.default_rng(args.seed)
    env = gym.make(args.env)
    obs_size, action_count, width = env.observation_space.shape[0], env.action_space.n, args.width
    adam = partial(torch.optim.Adam, lr=args.lr, fused=True)

    body = nn.Sequential(nn.Linear(obs_size, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
    head, secondary_head = nn.Linear(width, action_count), nn.Linear(width, action_count)
    for parameter in secondary_head.parameters():
        nn.init.zeros_(parameter)
    network = nn.Sequential(body, head)
    normalizer = tdtorch.nn.ValueNormalizer(scale_factor=args.scale_factor)
    if args.critic == "tdrc":
        groups = network.parameters(), secondary_head.parameters()
        optimizer = tdtorch.TDRC(*groups, secondary_decay=args.secondary_decay, base=adam)
    else:
        optimizer = tdtorch.TD(network.parameters(), base=adam)
        target = copy.deepcopy(network).requires_grad_(False)
    update_count = args.steps // args.update_interval
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, update_count)

    shapes = (obs_size,), (1,), (), (), (obs_size,)
    replay = [np.zeros((args.steps, *shape), np.float32) for shape in shapes]
    observation, episode_return = env.reset(seed=args.seed)[0], 0.0
    for step in range(args.steps):
        epsilon = max(args.final_epsilon, 1 - step / (args.exploration_fraction * args.steps))
        if generator.random() < epsilon:
            action = generator.integers(action_count)
        else:
            with torch.no_grad():
                action = network(torch.as_tensor(observation, dtype=torch.float32)).argmax().item()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        discount = 0.0 if terminated else args.gamma
        row = observation, action, args.reward_scale * reward, discount, next_observation
        for field, entry in zip(replay, row, strict=True):
            field[step] = entry
        observation, episode_return = next_observation, episode_return + float(reward)
        if terminated or truncated:
            yield step + 1, episode_return
            observation, episode_return = env.reset()[0], 0.0
        if args.critic == "td" and step % args.target_interval == 0:
            target.load_state_dict(network.state_dict())
        if step < args.warmup_steps or step % args.update_interval:
            continue

        indices = generator.integers(step + 1, size=args.batch_size)
        obs, action, reward, discount, next_obs = (torch.from_numpy(x[indices]) for x in replay)
        normalizer.update(reward, discount)
        reward, features = normalizer(reward, discount), body(obs)
        value = head(features).gather(1, action.long())[:, 0]
        if args.critic == "tdrc":
            secondary = secondary_head(features.detach()).gather(1, action.long())[:, 0]
            next_value = network(next_obs).amax(1)
            loss = optimizer.loss(value, next_value, reward, discount, secondary=secondary)
        else:
            loss = optimizer.loss(value, target(next_obs).amax(1), reward, discount)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    env.close()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for step_count, episode_return in train_agent(parser.parse_args()):
        print(f"step={step_count} return={episode_return:.1f}")
