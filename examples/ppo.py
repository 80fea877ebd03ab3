"""PPO with a TDRC(λ) critic, which differentiates the λ-returns of short sequences.

`--critic td` gives the usual regression on fixed λ-returns. Usage: python examples/ppo.py --help
"""

import argparse
from collections.abc import Iterator
from functools import partial

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

import tdtorch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--env", default="Hopper-v5")
parser.add_argument("--critic", choices=["tdrc", "td"], default="tdrc")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=300_000)
parser.add_argument("--envs", type=int, default=8)
parser.add_argument("--rollout-length", type=int, default=256)
parser.add_argument("--sequence-length", type=int, default=32, help="divides the rollout length")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--minibatches", type=int, default=8)
parser.add_argument("--lr", type=float, default=1e-3, help="it decays linearly to 0")
parser.add_argument("--gamma", type=float, default=0.99)
parser.add_argument("--lam", type=float, default=0.95)
parser.add_argument("--clip", type=float, default=0.2)


def build_body(input_size: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_size, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh())


def train_agent(args: argparse.Namespace) -> Iterator[tuple[int, float]]:
    """Train, and yield the step count and the return at the end of each episode."""
    torch.manual_seed(args.seed)
    options = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec(args.env, args.envs, "sync", vector_kwargs=options)
    obs_size, space = envs.single_observation_space.shape[0], envs.single_action_space
    adam = partial(torch.optim.Adam, lr=args.lr, eps=1e-5, fused=True)

    actor = build_body(obs_size).append(nn.Linear(64, space.shape[0]))
    nn.init.orthogonal_(actor[-1].weight, 0.01)
    log_std = nn.Parameter(torch.zeros(space.shape))
    actor_optimizer = adam([*actor.parameters(), log_std])
    critic = tdtorch.nn.Critic(build_body(obs_size), features=64)
    if args.critic == "tdrc":
        optimizer = tdtorch.TDRC(
            critic.primary_parameters(), critic.secondary_parameters(), base=adam
        )
    else:
        optimizer = tdtorch.TD(critic.primary_parameters(), base=adam)
    standardize, normalizer = tdtorch.nn.Standardize(obs_size), tdtorch.nn.ValueNormalizer()

    def get_policy(obs: torch.Tensor) -> Normal:
        return Normal(actor(obs), log_std.exp(), validate_args=False)

    def split_sequences(rows: torch.Tensor) -> torch.Tensor:
        """Reshape [rollout length, envs, ...] to [sequence length, sequences, ...]."""
        return torch.cat(rows.split(args.sequence_length), dim=1)

    observation = envs.reset(seed=args.seed * args.envs)[0]
    step, episode_returns = 0, np.zeros(args.envs)
    while step < args.steps:
        for group in (*optimizer.param_groups, *actor_optimizer.param_groups):
            group["lr"] = args.lr * (1 - step / args.steps)
        rows = []
        for _ in range(args.rollout_length):
            with torch.no_grad():
                action = get_policy(standardize(torch.as_tensor(observation))).sample().numpy()
            result = envs.step(action.clip(space.low, space.high))
            next_observation, reward, terminated, truncated, info = result
            final_observation = next_observation.copy()
            step, episode_returns = step + args.envs, episode_returns + reward
            for index in np.flatnonzero(terminated | truncated):
                yield step, episode_returns[index]
                final_observation[index], episode_returns[index] = info["final_obs"][index], 0.0
            discount = args.gamma * ~terminated
            rows.append((observation, action, reward, discount, truncated, final_observation))
            observation = next_observation

        fields = (torch.tensor(np.stack(x), dtype=torch.float32) for x in zip(*rows, strict=True))
        raw_obs, action, reward, discount, truncated, next_obs = fields
        normalizer.update(reward.flatten(), discount.flatten())
        with torch.no_grad():
            obs, next_obs = standardize(raw_obs), standardize(next_obs)
            reward, value = normalizer(reward, discount), critic(obs)
            advantage = tdtorch.returns.compute_gae(
                value, critic(next_obs), reward, discount, args.lam, truncated=truncated
            )
            target, advantage = value + advantage, (advantage - advantage.mean()) / advantage.std()
            log_prob = get_policy(obs).log_prob(action).sum(-1)
        standardize.update(raw_obs.flatten(0, 1))
        rollout = obs, action, reward, discount, truncated, next_obs, target, advantage, log_prob
        sequences = [split_sequences(field) for field in rollout]

        for _ in range(args.epochs):
            for indices in torch.randperm(sequences[0].shape[1]).chunk(args.minibatches):
                obs, action, reward, discount, truncated, next_obs, target, advantage, log_prob = (
                    field[:, indices] for field in sequences
                )
                if args.critic == "tdrc":
                    value, secondary = critic(obs, with_secondary=True)
                    transition = value, critic(next_obs), reward, discount
                    loss = optimizer.sequence_loss(
                        *transition, args.lam, truncated, secondary=secondary
                    )
                else:
                    loss = optimizer.loss(critic(obs), 0.0, target, discount=0.0)
                ratio = (get_policy(obs).log_prob(action).sum(-1) - log_prob).exp()
                clipped_ratio = ratio.clamp(1 - args.clip, 1 + args.clip)
                actor_loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage).mean()
                optimizer.zero_grad()
                actor_optimizer.zero_grad()
                (loss + actor_loss).backward()
                nn.utils.clip_grad_norm_([*actor.parameters(), log_std], 0.5)
                optimizer.step()
                actor_optimizer.step()
    envs.close()


if __name__ == "__main__":
    torch.set_num_threads(1)
    for step_count, episode_return in train_agent(parser.parse_args()):
        print(f"step={step_count} return={episode_return:.1f}")
