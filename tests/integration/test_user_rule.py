"""A rule from outside the package works under autograd, in sweeps and in both modules."""

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch.distributions import Uniform
from toy_tasks import counter

import tdtorch
from tdtorch.lightning import ActorCritic, OffPolicyEvaluation


def compute_damped_update(td_error, secondary, discount, rho):
    return rho * td_error / (1 + td_error**2) ** 0.5, 0.0, 0.0


def compute_halfway_update(td_error, secondary, discount, rho):
    return rho * td_error, -0.5 * discount * rho * secondary, rho * td_error - secondary


class Damped(tdtorch.TD):
    rule = staticmethod(compute_damped_update)


class Halfway(tdtorch.TDRC):
    rule = staticmethod(compute_halfway_update)


class HalfwayEmphasis(tdtorch.TDERC):
    rule = staticmethod(compute_halfway_update)


@pytest.mark.parametrize("optimizer_class", [Damped, Halfway])
def test_custom_rule_matches_its_equation_in_autograd_and_sweep(optimizer_class, float64):
    generator = np.random.default_rng(0)
    features, states = generator.normal(size=(4, 3)), generator.integers(4, size=31)
    rewards, ratios = generator.normal(size=30), generator.uniform(0, 2, 30)
    w, u = np.zeros(3), np.zeros(3)
    critic = tdtorch.nn.LinearCritic(3)
    params = [critic.primary_parameters(), critic.secondary_parameters()]
    optimizer = optimizer_class(*params[: 1 + (optimizer_class is Halfway)], lr=0.1)
    for x, y, reward, rho in zip(
        features[states], features[states[1:]], rewards, ratios, strict=False
    ):
        error, h = reward + 0.9 * y @ w - x @ w, x @ u
        if optimizer_class is Damped:
            w = w + 0.1 * rho * error / np.hypot(1, error) * x
        else:
            w = w + 0.1 * rho * (error * x - 0.45 * h * y)
            u = u + 0.1 * ((rho * error - h) * x - u)
        value, secondary = critic(torch.tensor(x), with_secondary=True)
        options = {"rho": rho} | ({"secondary": secondary} if optimizer_class is Halfway else {})
        optimizer.zero_grad()
        optimizer.loss(value, critic(torch.tensor(y)), reward, 0.9, **options).backward()
        optimizer.step()
    sweep = tdtorch.linear.Sweep(optimizer_class, features, lr=[0.1, 0.2])
    sweep.update(states[None, :-1], states[None, 1:], rewards[None], 0.9, ratios[None])
    for actual in (critic.head.weight.detach()[0], sweep.weight[0, 0]):
        np.testing.assert_allclose(actual, w, rtol=1e-10)


def test_both_modules_learn_with_user_rules():
    settings = {
        "hidden": [16],
        "critic_lr": 0.01,
        "gamma": 0.5,
        "steps": 2000,
        "evaluations": 1,
        "episodes": 4,
    }
    user_rules = {"methods": [HalfwayEmphasis], "critic_optimizer": Damped}
    agent = ActorCritic(counter, actor_lr=0.01, **user_rules, **settings)
    evaluation = OffPolicyEvaluation(
        counter,
        lambda obs: Uniform(torch.zeros_like(obs), 1, validate_args=False),
        methods=["td", Halfway, HalfwayEmphasis],
        **settings,
    )
    for module in (agent, evaluation):
        Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(module)
    assert isinstance(agent.algorithm.critic.optimizer, Damped)
    assert isinstance(
        agent.algorithm.state_weighting.learners["halfwayemphasis"].optimizer, HalfwayEmphasis
    )
    assert isinstance(evaluation.algorithm.critics["halfway"].optimizer, Halfway)
    assert agent.measure()["return"].item() > 1.8
    assert evaluation.measure()["value"].flatten().tolist() == pytest.approx(
        [0.5 / 0.5] * 3, abs=0.15
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critic_optimizer": HalfwayEmphasis}, "must learn values"),
        ({"critic_optimizer": tdtorch.TDLambda}, "not a one-step"),
        ({"critic_optimizer": type("TD", (Damped,), {})}, "'td' is taken"),
        ({"methods": Damped}, "method must learn an emphasis"),
    ],
)
def test_optimizer_class_of_the_wrong_kind_raises(settings, message):
    with pytest.raises(ValueError, match=message):
        ActorCritic(counter, **settings)
