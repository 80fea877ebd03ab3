"""One update of `NormalizedActorCritic` against its equations, in plain torch."""

import copy

import agent_equations as equations
import numpy as np
import pytest
import torch
from agent_equations import OBS_SIZE, ROW_COUNT, Member
from gymnasium.spaces import Box

from tdtorch import algorithms

LOW, HIGH = torch.tensor([-2.0, 1.0]).double(), torch.tensor([2.0, 2.0]).double()
SUPPORT = torch.linspace(-5, 5, 9, dtype=torch.float64)


class NormalizedMember(Member):
    """A network of one normalized layer and a head."""

    def __init__(self, network, index, backbone, head):
        super().__init__(network, index)
        self.layer, self.head = f"{backbone}.layers.0", head
        buffers = dict(network.named_buffers())
        self.mean, self.variance = (
            buffers[f"{self.layer}.running_{x}"][index].clone() for x in ("mean", "var")
        )

    def compute_outputs(self, x, training):
        weight, scale, shift = (
            self.weights[f"{self.layer}.{x}"] for x in ("weight", "scale", "shift")
        )
        x, mean, variance = x @ weight.T, self.mean, self.variance
        if training:
            self.mean, self.variance = (
                mean.lerp(x.mean(0), 0.05).detach(),
                variance.lerp(x.var(0), 0.05).detach(),
            )
            mean, variance = x.mean(0), x.var(0, correction=0)
        self.features = ((x - mean) / (variance + 1e-5).sqrt() * scale + shift).relu()
        return self.apply_layer(self.head, self.features)


@pytest.mark.parametrize(("rule", "target_rate"), [("td", 0.3), ("td", 1), ("tdrc", 0.3)])
def test_normalized_actor_critic_gradients(rule, target_rate, float64):
    settings = {"hidden": 5, "actor_hidden": 4, "atoms": 9, "entropy": 0.2, "pessimism": 0.4}
    config = algorithms.NormalizedActorCriticConfig(
        methods="tderc",
        seeds=2,
        gamma=0.9,
        critic_optimizer=rule,
        target_rate=target_rate,
        **settings,
    )
    spaces = Box(-np.inf, np.inf, (OBS_SIZE,)), Box(LOW.numpy(), HIGH.numpy(), dtype=np.float64)
    agent = equations.randomize(algorithms.NormalizedActorCritic(*spaces, config, time_limit=4))
    batches = equations.create_batch(2, LOW + (HIGH - LOW) * torch.rand(2, ROW_COUNT, 2))
    initial, noise = copy.deepcopy(agent), torch.randn(2, 2, ROW_COUNT, 2)
    agent.compute_gradients(batches, noise)

    def copy_member(name, index, backbone="body", head="head"):
        member = NormalizedMember(initial.get_submodule(name), index, backbone, head)
        member.network = agent.get_submodule(name)
        return member

    def compute_value(outputs):
        return outputs.softmax(-1) @ SUPPORT if rule == "td" else outputs[:, 0]

    def combine(values):
        return 0.3 * (values[0] + values[1]) + 0.4 * torch.minimum(*values)

    for seed in range(2):
        batch = batches.map(lambda x, seed=seed: x[seed])
        actor = copy_member("actor", seed, "network.0", "network.1")
        critics = [copy_member("critic.network", index) for index in (seed, seed + 2)]
        next_policy = equations.GaussianActor(
            actor.compute_outputs(batch.next_obs, False).detach(), LOW, HIGH
        )
        bonus = -2 * next_policy.compute_entropy_deficit(
            next_policy.compute_entropy(noise[0, seed]), -0.5
        )
        reward = batch.reward + batch.discount * 0.2 * bonus
        next_action = next_policy.estimate_value(lambda action: action, noise[0, seed])
        action = next_policy.encode(batch.action)
        inputs = torch.cat(
            [torch.cat([batch.obs, action], 1), torch.cat([batch.next_obs, next_action], 1)]
        )
        outputs = next_outputs = [critic.compute_outputs(inputs, True) for critic in critics]
        if agent.critic.target is not None:
            targets = [copy_member("critic.target", critic.index) for critic in critics]
            for target, critic in zip(targets, critics, strict=True):
                target.weights = {
                    k: x.lerp(critic.weights[k], 0.3) for k, x in target.weights.items()
                }
            next_outputs = [target.compute_outputs(inputs, True) for target in targets]
        outputs, next_outputs = (
            [x[:ROW_COUNT] for x in outputs],
            [x[ROW_COUNT:] for x in next_outputs],
        )
        next_values = list(map(compute_value, next_outputs))
        if rule == "td":
            first_weight = torch.where(next_values[0] < next_values[1], 0.7, 0.3)[:, None]
            probs = first_weight * next_outputs[0].softmax(-1) + (1 - first_weight) * next_outputs[
                1
            ].softmax(-1)
            shifted = (reward[:, None] + batch.discount[:, None] * SUPPORT).clamp(-5, 5)
            kernel = (1 - (shifted[:, :, None] - SUPPORT).abs() / 1.25).relu()
            target = (probs[:, :, None] * kernel).sum(1).detach()
            objective = sum((target * x.log_softmax(-1)).sum(-1) for x in outputs)
        else:
            objective = 0
            for critic, output in zip(critics, outputs, strict=True):
                h = critic.apply_layer("secondary_head", critic.features.detach())[:ROW_COUNT, 0]
                operands = output[:, 0], combine(next_values), h, reward, batch.discount
                objective = objective + equations.compute_value_objective(rule, *operands)
        for critic in critics:
            critic.assert_ascends(objective)

        policy = equations.GaussianActor(actor.compute_outputs(batch.obs, True), LOW, HIGH)
        inputs = torch.cat([batch.obs, policy.estimate_value(lambda x: x, noise[1, seed])], 1)
        value = combine([compute_value(x.compute_outputs(inputs, False)) for x in critics])
        entropy = policy.compute_entropy(noise[1, seed])
        deficit = policy.compute_entropy_deficit(entropy.mean().detach(), -0.5).clamp(-1, 1)
        rho = (policy.compute_log_prob(batch.action) - batch.log_prob).exp().detach()
        emphasis = Member(agent.state_weighting.learners["tderc"].network, seed)
        weights, _ = equations.compute_emphasis("tderc", emphasis, batch, rho, 0.9, 4)
        actor.assert_ascends(weights * (value + 0.2 * (1 + 0.002 * deficit) * entropy))

    agent.update(batches)
    for backbone in (agent.actor.network[0], agent.critic.network.body):
        assert torch.allclose(backbone.layers[0].weight.norm(dim=-1), torch.ones(()))
