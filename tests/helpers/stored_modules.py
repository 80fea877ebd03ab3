"""The modules whose checkpoints are in tests/fixtures/modules-N, built with documented names."""

import torch
from torch.distributions import Categorical, Normal
from toy_tasks import Corridor, counter

from tdtorch import Transitions
from tdtorch.lightning import ActorCritic, OffPolicyEvaluation

SMALL = {"hidden": [4], "batch_size": 8, "seeds": [3, 1], "evaluations": 2, "gamma": 0.5}
SIMULATED = SMALL | {"steps": 2000, "envs": 50, "episodes": 2, "replay_size": 1000}


def categorical_policy(obs):
    return Categorical(torch.tensor([0.2, 0.8]).expand(len(obs), 2))


def normal_policy(obs):
    return Normal(torch.full_like(obs, 0.3), 0.1)


def create_logs():
    step = torch.arange(60) % 3
    action = (torch.arange(60) // 2) % 2
    return Transitions(
        obs=torch.eye(3)[step],
        next_obs=torch.eye(3)[(step + 1) % 3],
        action=action,
        reward=action * 1.0,
        terminated=step == 2,
        truncated=step < 0,
        log_prob=torch.full((60,), 0.5).log(),
    )


BUILDERS = {
    "control": lambda: ActorCritic(
        lambda: counter(3), methods=["ace", "tderc"], actor_lr={"ace": 0.01}, **SIMULATED
    ),
    "discrete": lambda: ActorCritic(
        Corridor,
        methods=["off-pac", "gem"],
        critic="state",
        critic_optimizer="tdrc",
        schedule="regularized",
        decay_share=0.8,
        **SIMULATED,
    ),
    "online": lambda: ActorCritic(
        lambda: counter(3), "policy", **SIMULATED | {"steps": 1100, "envs": 5, "warm_up": 500}
    ),
    "evaluation": lambda: OffPolicyEvaluation(
        Corridor, categorical_policy, methods=["td", "tdrc", "etd", "tderc"], **SIMULATED
    ),
    "linear": lambda: OffPolicyEvaluation(
        lambda: counter(3), normal_policy, methods=["tdc", "gem"], features=4, **SIMULATED
    ),
    "logs": lambda: OffPolicyEvaluation(create_logs(), categorical_policy, steps=40, **SMALL),
    "logs-emphasis": lambda: OffPolicyEvaluation(
        create_logs(), categorical_policy, methods=["etd", "tderc"], steps=40, **SMALL
    ),
}


def get_probe_obs(name):
    return torch.arange(3.0)[:, None] if name in ("control", "online", "linear") else torch.eye(3)


def evaluate_policy(policy, obs):
    distribution = policy(obs)
    return distribution.loc if hasattr(distribution, "loc") else distribution.logits


@torch.no_grad()
def compute_outputs(name, module):
    """Return the outputs of each method's policy or critic on seed 1."""
    obs, methods = get_probe_obs(name), module.settings.methods
    if isinstance(module, ActorCritic):
        return torch.stack([evaluate_policy(module.policy(x, 1), obs) for x in methods])
    return torch.stack([module.critic(x, 1)(obs) for x in methods])
