"""The algorithms in a plain loop, on problems whose answers need bootstrapping."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from tdtorch import algorithms
from tdtorch.data import Batch

OBS_SPACE, GAMMA = Box(0, 1, (3,)), 0.9


def sample_delayed_reward(action_space, row_count=64):
    """In state 0, the high action costs 0.2 and leads to state 1, which pays 1. State 2 pays 0."""
    state, is_box = torch.randint(3, (row_count,)), isinstance(action_space, Box)
    action = 2 * torch.rand(row_count, 1) - 1 if is_box else torch.randint(2, (row_count,))
    is_high, is_start = action.flatten() > 0, state == 0
    return Batch(
        obs=torch.eye(3)[state],
        action=action,
        reward=1.0 * (state == 1) - 0.2 * (is_start & is_high),
        next_obs=torch.eye(3)[torch.where(is_high, 1, 2)],
        discount=GAMMA * is_start,
        log_prob=torch.full((row_count,), -np.log(2)),
        rho=torch.where(is_high, 1.6, 0.4),
        not_done=1.0 * is_start,
        elapsed=(~is_start).long(),
        follow_on=torch.ones(row_count),
    )


@pytest.mark.parametrize("critic", ["action", "state"])
@pytest.mark.parametrize("action_space", [Discrete(2), Box(-1, 1, (1,))])
@pytest.mark.parametrize(
    "agent_class", [algorithms.EmphaticActorCritic, algorithms.SoftActorCritic]
)
def test_agent_pays_now_for_a_later_reward(agent_class, action_space, critic):
    settings = {"hidden": [16], "actor_lr": 0.01, "critic_lr": 0.01, "target_rate": 0.2}
    config = agent_class.config_class(
        methods=["off-pac", "ace", "tderc"], critic=critic, **settings
    )
    agent = agent_class(OBS_SPACE, action_space, config)
    for _ in range(200):
        agent.update(sample_delayed_reward(action_space))
    actions = agent.actor(torch.eye(3)[:1].expand(3, 200, 3)).sample()
    assert ((actions > 0).float().flatten(1).mean(1) > 0.85).all()


def test_every_evaluation_method_finds_the_bootstrapped_value():
    methods = list(algorithms.PolicyEvaluationConfig.METHODS)
    config = algorithms.PolicyEvaluationConfig(
        methods=methods, hidden=[], critic_lr=0.01, gamma=GAMMA
    )
    algorithm, values = algorithms.PolicyEvaluation(OBS_SPACE, config), []
    for _ in range(400):
        algorithm.update(sample_delayed_reward(Discrete(2), 256), with_metrics=False)
        values.append(algorithm.predict(torch.eye(3)[None]).detach())
    expected = torch.tensor([0.8 * (GAMMA - 0.2), 1, 0]).expand(len(methods), 1, 3)
    torch.testing.assert_close(torch.stack(values[-100:]).mean(0), expected, atol=0.04, rtol=0)


def test_kl_constraint_imitates_and_then_stops_at_the_limit():
    settings = {"hidden": [16], "actor_lr": 0.01, "critic_lr": 0.01, "actor_period": 1}
    config = algorithms.ActorCriticConfig(methods="off-pac", max_kl=0.1, **settings)
    agent, behaviour = (
        algorithms.EmphaticActorCritic(OBS_SPACE, Discrete(2), config),
        torch.tensor([0.8, 0.2]),
    )
    probabilities = []
    for _ in range(400):
        action = torch.multinomial(behaviour, 256, replacement=True)
        obs = torch.ones(256, 3)
        agent.update(
            Batch(obs, action, 1.0 * action, obs, torch.zeros(256), behaviour.log()[action])
        )
        probabilities.append(agent.actor(obs[None, :1]).probs[0, 0, 1].item())
    assert np.mean(probabilities[40:60]) == pytest.approx(0.2, abs=0.03)
    assert np.mean(probabilities[-100:]) == pytest.approx(0.41, abs=0.03)  # where the KL is 0.1


def test_restricted_networks_ignore_the_other_inputs():
    config = algorithms.ActorCriticConfig(
        critic="state", actor_inputs=[2], critic_inputs=[0, 1], emphasis_hidden=[5]
    )
    agent = algorithms.EmphaticActorCritic(OBS_SPACE, Discrete(2), config)
    for _ in range(5):
        agent.update(sample_delayed_reward(Discrete(2)))
    obs = torch.cat([torch.eye(3), torch.zeros(1, 3)])[None]
    logits, values = agent.actor(obs).logits[0, :, 0], agent.critic.network(obs)[0]
    assert logits[0] == logits[1] == logits[3] != logits[2]
    assert values[2] == values[3] != values[0]
    assert agent.state_weighting.learners["tderc"].network.body[0].weight.shape == (1, 4, 5)
    with pytest.raises(ValueError, match=r"actor_inputs=\[3\] must index the 3 numbers"):
        algorithms.EmphaticActorCritic(OBS_SPACE, Discrete(2), config.replace(actor_inputs=3))
