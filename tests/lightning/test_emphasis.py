"""The learned emphasis against exact values that depend on the state, not only on the time."""

from importlib.resources import files

import numpy as np
import pytest
import torch
import toy_tasks  # noqa: F401  It registers Fork-v0.
import yaml
from torch.distributions import Categorical, Normal, Uniform
from toy_tasks import counter

from tdtorch.lightning import ActorCritic, OffPolicyEvaluation

LEARNERS = ["semi-gradient", "gem", "tdec", "tderc"]


def test_each_learner_finds_the_emphasis_of_each_state(fit):
    def policy(obs):
        return Categorical(torch.tensor([0.1, 0.9]).expand(len(obs), 2))

    settings = {"hidden": [16], "emphasis_lr": 0.003, "decay_share": 0.5, "rollouts": 0}
    module = OffPolicyEvaluation(
        "Fork-v0", policy, methods=LEARNERS, steps=6000, gamma=0.9, **settings
    )
    fit(module)
    batch = module.data_source.gather(module.data_source.sample_for_measurement(300))
    weights = module.algorithm.state_weighting(batch, module.algorithm.compute_ratios(batch))[0][
        :, 0
    ]
    # The fork's ratio is 0.2 or 1.8, and later ones have mean 1.
    first = 1 + 0.9 * batch.raw_obs[0] @ torch.tensor([0, 0.2, 1.8])
    exact = torch.where(batch.elapsed[0] == 2, 1 + 0.9 * first, first)
    np.testing.assert_allclose(weights, exact.expand_as(weights), rtol=0.08)
    final = module.results.query("step == 6000 and metric == 'exact_emphasis'")["value"]
    np.testing.assert_allclose(final, np.mean([1, 1.9, 2.71]), rtol=0.02)


def test_mean_emphasis_is_accurate_at_a_low_effective_sample_size(fit):
    module = OffPolicyEvaluation(
        lambda: counter(50),
        lambda obs: Normal(0 * obs, 0.02),
        lambda obs: Uniform(0 * obs - 1, 1.0),
        steps=15_000,
        emphasis_lr=3e-4,
        rollouts=0,
        evaluations=1,
    )
    fit(module)
    final = module.results.query("step == 15_000").set_index("metric")["value"]
    assert final["effective_sample_share"] < 0.05
    assert final["emphasis"] == pytest.approx(np.mean(1 - 0.99 ** np.arange(1, 51)) * 100, rel=0.15)


def test_only_an_emphatic_actor_solves_aliased_states(fit):
    preset = yaml.safe_load((files("tdtorch.studies.presets") / "aliased-states.yaml").read_text())
    settings = preset["control"] | {"methods": ["off-pac", "tderc"], "seeds": 1, "evaluations": 1}
    settings |= {"emphasis_lr": 3e-4, "steps": 32_000}
    fit(agent := ActorCritic(settings.pop("tasks")[0], **settings))
    off_pac, tderc = agent.results.query("metric == 'return' and step > 0")["value"]
    assert off_pac < 1.25
    assert tderc > 1.75
