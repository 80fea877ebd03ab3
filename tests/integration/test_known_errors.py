"""Small cases that other libraries have got wrong, each with its answer worked out by hand."""

import gymnasium
import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal
from toy_tasks import counter

import tdtorch
from tdtorch.envs import GymStream, get_spaces
from tdtorch.envs.policy_adapters import PolicyAdapter
from tdtorch.nn import LinearCritic, SquashedNormal, expected_action_value


def apply_update(optimizer, *arguments, **options):
    optimizer.zero_grad()
    optimizer.loss(*arguments, **options).backward()
    optimizer.step()


def create_weights(count):
    return torch.zeros(count, dtype=torch.float64, requires_grad=True)


def test_truncation_bootstraps_from_the_true_final_observation():
    data = GymStream(lambda: counter(limit=2)).collect(3)[1]
    assert (data.truncated, data.terminated) == (True, False)
    w = create_weights(1)
    apply_update(tdtorch.TD([w], lr=1.0), w[0], 5 * data.next_obs[0], 1.0, data.discount(0.99))
    assert w.item() == pytest.approx(10.9)


def test_no_transition_leads_from_a_final_state_to_a_start():
    vector = gymnasium.vector.SyncVectorEnv([counter])
    observations = [vector.reset()[0].item()] + [
        vector.step(np.zeros((1, 1)))[0].item() for _ in range(4)
    ]
    transitions = [(observations[t], observations[t + 1]) for t in range(4)]
    assert (2, 0) in transitions  # Gymnasium's own four steps hold only three transitions
    data = GymStream(counter).collect(3)
    actual = list(zip(data.obs[:, 0].tolist(), data.next_obs[:, 0].tolist(), strict=True))
    assert actual == [pair for pair in transitions if pair != (2, 0)] == [(0, 1), (1, 2), (0, 1)]


def test_trace_decays_by_the_incoming_discount():
    w = create_weights(2)
    optimizer = tdtorch.TDLambda([w], lr=0.1, lam=1.0)
    apply_update(optimizer, w[0], w[1], 0.0, 0.9)
    apply_update(optimizer, w[1], torch.nan, 1.0, 0.0)
    assert w.tolist() == pytest.approx([0.09, 0.1])


def test_follow_on_trace_uses_the_previous_ratio():
    w = create_weights(2)
    optimizer = tdtorch.ETD([w], lr=0.1)
    for rho in (2.0, 0.0):
        apply_update(optimizer, w[0], w[1], 0.0, 0.9, rho=rho)
    assert optimizer.follow_on == pytest.approx(2.8)
    assert tdtorch.linear.FollowOn().update([[0.9, 0.9]], [[2, 0]])[0, 1] == pytest.approx(2.8)


@pytest.mark.parametrize("optimizer_class", [tdtorch.TDLambda, tdtorch.ETD])
def test_no_trace_crosses_a_truncation(optimizer_class):
    w = create_weights(3)
    optimizer = optimizer_class([w], lr=0.1, lam=0.9)
    apply_update(optimizer, w[1:2], w[2:], 0.0, 0.9)
    optimizer.reset(torch.tensor([True]))
    apply_update(optimizer, w[:1], w[1:2], 1.0, 0.9)
    assert w.tolist() == pytest.approx([0.1, 0, 0])


@pytest.mark.parametrize("raw", [2.0, 12.0])
def test_identical_squashed_policies_have_a_ratio_of_one(raw):
    def policy(obs):
        return SquashedNormal(torch.full_like(obs, raw), torch.full_like(obs, 0.1))

    data = GymStream(counter, behaviour=policy).collect(8)
    adapter = PolicyAdapter(policy, *get_spaces(counter))
    log_prob = adapter.log_prob(data.obs.numpy(), data.action.numpy())
    np.testing.assert_allclose(np.exp(log_prob - data.log_prob.numpy()), 1, rtol=1e-4)


def test_saturated_action_has_a_finite_log_probability():
    policy = SquashedNormal(torch.zeros(1), torch.ones(1))
    action = policy.from_noise(torch.tensor([10.0]))
    assert action == 1.0
    assert policy.log_prob(action).item() == pytest.approx(-32.305, abs=1e-3)
    assert policy.log_prob(action.clone()).isfinite()


def test_clipped_action_keeps_the_ratio_of_its_raw_sample():
    class AlwaysTwo(Normal):
        def sample(self, sample_shape=()):
            return torch.full_like(self.loc, 2.0)

    data = GymStream(counter, behaviour=lambda obs: AlwaysTwo(0 * obs, 1.0)).collect(1)
    assert (data.action, data.reward) == (2.0, 1.0)  # the task pays the action that it received
    rho = (Normal(0.5, 1.0).log_prob(data.action[:, 0]) - data.log_prob).exp()
    assert rho.item() == pytest.approx(2.399, abs=1e-3)


def test_mismatched_shapes_are_both_named():
    w = create_weights(3)
    with pytest.raises(ValueError, match=r"reward has shape \[3, 1\].*value has shape \[3\]"):
        tdtorch.TD([w]).loss(w, w, torch.zeros(3, 1), 0.9)


def test_target_uses_the_action_at_the_next_state():
    def policy(obs):  # action 0 in state 0, and action 1 in state 1
        return Categorical(torch.cat([1 - obs, obs], -1))

    critic = LinearCritic(3)  # on the state, and the action one-hot
    critic.head.weight.data[0, 2] = 10.0
    next_obs, w = torch.ones(1), create_weights(1)
    next_value = expected_action_value(critic, next_obs, policy(next_obs))
    apply_update(tdtorch.TD([w], lr=1.0), w[0], next_value, 0.0, 0.9)
    assert w.item() == pytest.approx(9.0)


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_emphasis_is_learned_from_the_transitions_into_start_states(ending, float64):
    flags = {"terminated": [False] * 6, "truncated": [False] * 6, ending: [False, False, True] * 2}
    states = torch.eye(3)[[0, 1, 2, 0, 1, 2]]
    data = tdtorch.Transitions(obs=states, reward=[0] * 6, next_obs=states.roll(-1, 0), **flags)
    obs, next_obs, discount, rho = data.for_emphasis(0.9)
    critic = LinearCritic(3)
    optimizer = tdtorch.TDERC(critic.primary_parameters(), critic.secondary_parameters(), lr=0.5)
    for _ in range(400):
        next_emphasis, h = critic(next_obs, with_secondary=True)
        apply_update(
            optimizer, critic(obs), next_emphasis, 1.0, discount, next_secondary=h, rho=rho
        )
    assert critic.head.weight[0].tolist() == pytest.approx([1, 1.9, 2.71], abs=1e-6)
