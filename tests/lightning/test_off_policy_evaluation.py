import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal, Uniform
from toy_tasks import Corridor, counter

from tdtorch.lightning import EvaluationSettings, OffPolicyEvaluation

METHODS = list(EvaluationSettings.METHODS)
QUICK = {"evaluations": 1}
QUICK |= {"hidden": [16], "critic_lr": 0.003, "emphasis_lr": 0.003, "decay_share": 0.5}


def biased_policy(obs):
    return Categorical(torch.tensor([0.2, 0.8]).expand(len(obs), 2))


def get_final(module, metric):
    rows = module.results.query("metric == @metric and step == @module.settings.steps")
    return rows.set_index("method")["value"]


@pytest.mark.parametrize("hidden", [[], [16]])
def test_every_method_finds_the_exact_values_and_emphasis(hidden, fit):
    settings = QUICK | {"hidden": hidden, "methods": METHODS, "steps": 5000 if hidden else 10_000}
    module = OffPolicyEvaluation(Corridor, biased_policy, gamma=0.9, rollouts=50, **settings)
    fit(module)
    exact = 0.8 * np.array(
        [2.71, 1.9, 1]
    )  # the behaviour's secondary_params values are 0.5 times these
    for method in METHODS:
        np.testing.assert_allclose(module.critic(method)(torch.eye(3)).detach(), exact, atol=0.08)
    np.testing.assert_allclose(get_final(module, "value"), exact[0], atol=0.08)
    np.testing.assert_allclose(get_final(module, "monte_carlo_value"), exact[0], atol=0.08)
    assert (get_final(module, "value_error") < 0.2).all()
    emphasis = get_final(module, "emphasis")
    np.testing.assert_allclose(emphasis[:"tdrc"], 1)
    np.testing.assert_allclose(emphasis["etd":], np.mean([1, 1.9, 2.71]), rtol=0.06)
    np.testing.assert_allclose(get_final(module, "effective_sample_share"), 1 / 1.36, rtol=0.03)


def test_time_limit_does_not_end_the_return(fit):
    def create_normal(mean):
        return lambda obs: Normal(torch.full_like(obs, mean), 0.2)

    module = OffPolicyEvaluation(
        lambda: counter(4),
        create_normal(0.5),
        create_normal(0.4),
        gamma=0.8,
        steps=6000,
        rollouts=10,
        **QUICK,
    )
    fit(module)
    # 0.5 / (1 − 0.8); a return that ended at the limit would be 1.48, and the behaviour's is 2.
    assert get_final(module, "monte_carlo_value").item() == pytest.approx(2.5, abs=0.1)
    assert get_final(module, "value").item() == pytest.approx(2.5, abs=0.2)


def test_linear_critics_find_exact_values_at_behaviour_states(fit):
    settings = {
        "evaluations": 1,
        "features": 16,
        "distance": 0.5,
        "states": 30,
        "rollouts": 60,
        "critic_lr": 0.03,
    }
    module = OffPolicyEvaluation(
        Corridor, biased_policy, gamma=0.9, methods=METHODS, steps=4000, hidden=[16], **settings
    )
    fit(module)
    exact = 0.8 * np.array([2.71, 1.9, 1])
    for method in METHODS:
        np.testing.assert_allclose(module.critic(method)(torch.eye(3)).detach(), exact, atol=0.08)
    assert (get_final(module, "relative_error") < 0.03).all()
    start = module.results.query("step == 0 and method == 'td'").set_index("metric")["value"]
    assert start["constant_error"] == pytest.approx(exact.std(), rel=0.15)
    variances = 0.16 * np.array([1 + 0.81 + 0.81**2, 1 + 0.81, 1])  # of one return from each state
    assert start["monte_carlo_error"] == pytest.approx((variances.mean() / 60) ** 0.5, rel=0.15)
    assert get_final(module, "exact_emphasis").empty  # since episodes terminate


def test_behaviour_and_distance_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        OffPolicyEvaluation(Corridor, biased_policy, biased_policy, distance=0.5)


@pytest.mark.parametrize("features", [0, 32])
def test_member_results_are_independent_of_population_composition(features, fit):
    def get_results(**population):
        settings = {"steps": 1000, "envs": 50, "features": features}
        module = OffPolicyEvaluation(Corridor, biased_policy, **settings, **population)
        fit(module)
        assert module.results["value"].notna().all()
        return module.results.query("method == 'tderc' and seed == 1")["value"]

    np.testing.assert_array_equal(
        get_results(methods=METHODS, seeds=2), get_results(methods="tderc", seeds=[1])
    )


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (lambda obs: Normal(0 * obs, 1.0), ValueError, "that the behaviour never takes"),
        (lambda obs: 0 * obs, ValueError, "must return a torch.distributions object"),
        (lambda obs: Normal(obs.repeat(1, 3), 0.1), ValueError, r"has shape \[\d+, 3\]"),
    ],
)
def test_unusable_policy_raises(policy, error, message, fit):
    with pytest.raises(error, match=message):
        fit(OffPolicyEvaluation(counter, policy, gamma=0.5, steps=1000))


def test_ratio_is_zero_outside_the_policy_support(fit):
    module = OffPolicyEvaluation(
        counter, lambda obs: Uniform(0 * obs, 1.0), gamma=0.5, steps=1000, rollouts=0
    )
    fit(module)
    assert get_final(module, "effective_sample_share").item() == pytest.approx(0.5, abs=0.05)


def test_checkpoint_loads_with_task_and_policy_passed_again(fit):
    module = OffPolicyEvaluation(Corridor, biased_policy, steps=1000, envs=50, methods="etd")
    fit(module).save_checkpoint("run.ckpt")
    loaded = OffPolicyEvaluation.load_from_checkpoint(
        "run.ckpt", task=Corridor, policy=biased_policy, weights_only=True
    )
    assert loaded.results.equals(module.results)
    assert torch.equal(loaded.critic()(torch.eye(3)), module.critic()(torch.eye(3)))
