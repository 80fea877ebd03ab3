"""One update's gradients against the equations, for every member of a population."""

import copy
from functools import partial
from itertools import product

import agent_equations as equations
import numpy as np
import pytest
import torch
from agent_equations import OBS_SIZE, ROW_COUNT, Member
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from torch.utils._python_dispatch import TorchDispatchMode

from tdtorch import algorithms
from tdtorch.nn import MultiCategoricalPolicy, RandomFeatures

pytestmark = pytest.mark.usefixtures("float64")

OBS_SPACE = Box(-np.inf, np.inf, (OBS_SIZE,))
LOW, HIGH = np.array([-2.0, 1.0]), np.array([2.0, 2.0])
ACTION_SPACES = {"box": Box(LOW, HIGH, dtype=np.float64), "discrete": Discrete(3, start=-1)}
SHARED = {"seeds": 2, "hidden": [5], "gamma": 0.9}
TIME_LIMIT, TARGET_RATE = 4, 0.3


def create_agent(is_soft, space_name, **settings):
    agent_class = algorithms.SoftActorCritic if is_soft else algorithms.EmphaticActorCritic
    settings |= {"methods": list(algorithms.ActorCriticConfig.METHODS), "target_rate": TARGET_RATE}
    config = agent_class.config_class(**SHARED, entropy=0.2, **settings)
    agent = agent_class(OBS_SPACE, ACTION_SPACES[space_name], config, time_limit=TIME_LIMIT)
    if space_name == "box":
        action = torch.tensor(LOW) + torch.tensor(HIGH - LOW) * torch.rand(2, ROW_COUNT, 2)
    else:
        action = torch.randint(-1, 2, (2, ROW_COUNT))
    return equations.randomize(agent), equations.create_batch(2, action)


def create_bootstrap_member(learner, index):
    """Return the member that a target comes from, with the weights that it has in this update."""
    if learner.target is None:
        return None
    target = Member(learner.target, index)
    for name, weight in Member(learner.network, index).weights.items():
        target.weights[name] = (
            (1 - TARGET_RATE) * target.weights[name] + TARGET_RATE * weight
        ).detach()
    return target


def check_state_weights(algorithm, weighting, seed_index, batch, rho):
    """Check any emphasis learner's gradient, and return the expected state weights."""
    if weighting in (None, "follow-on"):
        return batch.follow_on if weighting else 1.0
    network = Member(algorithm.state_weighting.learners[weighting].network, seed_index)
    weights, objective = equations.compute_emphasis(weighting, network, batch, rho, 0.9, TIME_LIMIT)
    network.assert_ascends(objective)
    return weights


def combine_twins(members, obs, action):
    values = torch.stack([member.predict(obs, action) for member in members])
    return 0.6 * values.mean(0) + 0.4 * values.min(0).values


@pytest.mark.parametrize("rule", ["td", "gtd2", "tdrc"])
@pytest.mark.parametrize("critic_kind", ["action", "state"])
@pytest.mark.parametrize("space_name", ACTION_SPACES)
@pytest.mark.parametrize("is_soft", [False, True])
def test_actor_critic_gradients(is_soft, space_name, critic_kind, rule):
    agent, batches = create_agent(is_soft, space_name, critic=critic_kind, critic_optimizer=rule)
    if is_soft:
        other = equations.create_batch(2, None)
        batches = batches._replace(
            n_step_reward=other.reward,
            n_step_discount=other.discount,
            n_step_next_obs=other.next_obs,
        )
    noise = torch.randn(agent.count_noise_draws(0), 2, ROW_COUNT, agent.noise_size)
    initial_critic = copy.deepcopy(agent.critic)
    metrics = agent.compute_gradients(batches, noise)
    bounds = torch.tensor(LOW), torch.tensor(HIGH)

    for index, (weighting, seed_index) in enumerate(product(agent.config.weightings, range(2))):
        batch, draws = batches.map(lambda x, i=seed_index: x[i]), noise[:, seed_index]
        actor = Member(agent.actor, index)

        def create_policy(outputs):
            if space_name == "box":
                return equations.GaussianActor(outputs, *bounds)
            return equations.SoftmaxActor(outputs, -1)

        policy = create_policy(actor.compute_policy_outputs(batch.obs))
        log_prob = policy.compute_log_prob(batch.action)
        rho = (log_prob - batch.log_prob).exp().detach()
        indices = [index, index + 12][: 1 + (is_soft and critic_kind == "action")]
        critics = [Member(agent.critic.network, i) for i in indices]
        targets = (
            [create_bootstrap_member(initial_critic, i) for i in indices]
            if rule == "td"
            else critics
        )
        reward, discount, next_obs = batch.reward, batch.discount, batch.next_obs
        if critic_kind == "state":
            inputs, critic_rho, next_value = (
                [batch.obs],
                rho.clamp(max=1),
                targets[0].predict(next_obs),
            )
        else:
            if is_soft:
                reward, discount, next_obs = batch[10:13]
            inputs, critic_rho = [batch.obs, policy.encode(batch.action)], 1.0
            next_policy = create_policy(actor.compute_policy_outputs(next_obs).detach())
            next_value = next_policy.estimate_value(
                partial(combine_twins, targets, next_obs), draws[0]
            )
        critic_objective = sum(
            equations.compute_value_objective(
                rule,
                critic.predict(*inputs),
                next_value,
                None if rule == "td" else critic.predict_secondary(*inputs),
                reward,
                discount,
                critic_rho,
            )
            for critic in critics
        )
        for critic in critics:
            critic.assert_ascends(critic_objective)

        errors = torch.stack([reward + discount * next_value - x.predict(*inputs) for x in critics])
        if critic_kind == "state":
            objective = rho.clamp(max=2) * errors[0].detach() * log_prob
        else:
            objective = policy.estimate_value(partial(combine_twins, critics, batch.obs), draws[-1])
        entropy, coefficient = policy.compute_entropy(draws[-1]), 0.2
        if is_soft:
            deficit = policy.compute_entropy_deficit(entropy.mean().detach(), -0.5)
            coefficient *= 1 + 0.002 * deficit.clamp(-1, 1)
        objective = objective + coefficient * (entropy - policy.compute_penalty())
        objective = check_state_weights(agent, weighting, seed_index, batch, rho) * objective
        actor.assert_ascends(objective)
        expected = [errors.mean(), errors.square().mean() / 2, entropy.mean(), -objective.mean()]
        names = "td_error", "critic_loss", "entropy", "actor_loss"
        torch.testing.assert_close([metrics[name].flatten()[index] for name in names], expected)


@pytest.mark.parametrize("kind", ["neural", "target network", "features"])
def test_policy_evaluation_gradients(kind):
    methods = list(algorithms.PolicyEvaluationConfig.METHODS)[::-1]
    target_rate = TARGET_RATE if kind == "target network" else 1
    config = algorithms.PolicyEvaluationConfig(**SHARED, methods=methods, target_rate=target_rate)
    features = (
        RandomFeatures(torch.randn(2, 50, OBS_SIZE), 6, seeds=[0, 1])
        if kind == "features"
        else None
    )
    algorithm = algorithms.PolicyEvaluation(
        OBS_SPACE, config, time_limit=TIME_LIMIT, features=features
    )
    initial_critics = copy.deepcopy(equations.randomize(algorithm).critics)
    batches = equations.create_batch(2, None)
    batches = batches._replace(raw_obs=2 * batches.obs, raw_next_obs=2 * batches.next_obs)
    metrics = algorithm.compute_gradients(batches)
    inputs = (batches.obs, batches.next_obs)
    if features is not None:
        inputs = features(batches.raw_obs), features(batches.raw_next_obs)

    td_methods = [x for x in methods if x not in ("gtd2", "tdc", "tdrc")]
    for (method_index, method), seed_index in product(enumerate(methods), range(2)):
        batch = batches.map(lambda x, i=seed_index: x[i])
        rule, position = ("td", td_methods.index(method)) if method in td_methods else (method, 0)
        critic = Member(algorithm.critics[rule].network, 2 * position + seed_index)
        target = create_bootstrap_member(initial_critics[rule], critic.index) or critic
        obs, next_obs = (x[seed_index] for x in inputs)
        value, next_value = critic.predict(obs), target.predict(next_obs)
        secondary = None if rule == "td" else critic.predict_secondary(obs)
        objective = equations.compute_value_objective(
            rule, value, next_value, secondary, batch.reward, batch.discount, batch.rho
        )
        weights = check_state_weights(
            algorithm, config.METHODS[method], seed_index, batch, batch.rho
        )
        critic.assert_ascends(weights * objective)
        error = batch.reward + batch.discount * next_value - value
        torch.testing.assert_close(metrics["td_error"][method_index, seed_index], error.mean())


def test_multi_discrete_estimate_is_unbiased_with_its_gradient():
    space, table = MultiDiscrete([2, 3], start=[5, -1]), torch.randn(2, 3)
    actor = MultiCategoricalPolicy(1, space.nvec.tolist(), space.start.tolist(), [])
    bias = actor.network[0].bias
    bias.data.normal_()

    def look_up(one_hots):
        return torch.einsum("ni,ij,nj->n", one_hots[:, :2], table, one_hots[:, 2:])

    exact = bias[:2].softmax(0) @ table @ bias[2:].softmax(0)
    policy, noise = actor(torch.zeros(20_000, 1)), torch.randn(20_000, actor.noise_size)
    estimate = actor.estimate_value(look_up, policy, noise).mean()
    torch.testing.assert_close(estimate, exact, atol=0.02, rtol=0)
    gradients = [torch.autograd.grad(x, bias) for x in (estimate, exact)]
    torch.testing.assert_close(*gradients, atol=0.01, rtol=0)
    assert all(space.contains(x) for x in policy.sample()[:50].numpy())


def test_actor_and_emphasis_update_once_per_period():
    agent, batch = create_agent(False, "box", actor_period=3)
    networks = agent.actor, agent.state_weighting, agent.critic.network
    changes = []
    for _ in range(4):
        before = [next(x.parameters()).clone() for x in networks]
        agent.update(batch)
        changes.append(
            [
                not torch.equal(next(x.parameters()), y)
                for x, y in zip(networks, before, strict=True)
            ]
        )
    assert changes == [[True] * 3, [False, False, True], [False, False, True], [True] * 3]


def test_gradients_are_clipped_per_member():
    clipped, batch = create_agent(False, "box", max_grad_norm=0.5)
    free, noise = copy.deepcopy(clipped), torch.randn(2, 2, ROW_COUNT, 2)
    free.compute_gradients(batch, noise)
    gradients = torch.cat([x.grad.flatten(1) for x in free.critic.network.parameters()], 1)
    clipped.update(batch, noise)
    state = clipped.critic.optimizer.state
    applied = torch.cat(
        [state[x]["exp_avg"].flatten(1) for x in clipped.critic.network.parameters()], 1
    )
    norms = gradients.norm(dim=1, keepdim=True)
    assert norms.max() > 0.5
    torch.testing.assert_close(applied / 0.1, gradients * (0.5 / norms).clamp(max=1))


@pytest.mark.parametrize(("is_soft", "space_name"), [(True, "box"), (False, "discrete")])
def test_update_reads_no_value_on_the_host(is_soft, space_name):
    class RejectHostReads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.__name__.startswith(("_local_scalar_dense", "nonzero")):
                assert not args[0].is_meta, operator
            return operator(*args, **(kwargs or {}))

    agent, batch = create_agent(is_soft, space_name, critic_optimizer="tdrc")
    with RejectHostReads():  # a meta tensor has no values, so any other read raises too
        metrics = agent.to("meta").compute_gradients(batch.map(lambda x: x.to("meta")))
    assert metrics["actor_loss"].is_meta


def test_missing_batch_field_is_named():
    agent, batch = create_agent(False, "box")
    with pytest.raises(
        ValueError, match=r"batch\.elapsed is None, but a learned emphasis needs it"
    ):
        agent.update(batch._replace(elapsed=None))
    with pytest.raises(ValueError, match=r"shape \[1, 12\]; expected \[2, rows\]"):
        agent.update(batch.map(lambda x: x[:1]))
