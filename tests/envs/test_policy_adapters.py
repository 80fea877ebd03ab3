import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from scipy import stats
from torch import nn
from torch.distributions import Categorical, Normal, constraints

from tdtorch import Transitions
from tdtorch._utils.spaces import flatten_batch
from tdtorch.envs.policy_adapters import (
    LoggedPolicy,
    MixturePolicy,
    PolicyAdapter,
    PolicyError,
    UniformPolicy,
)

OBS_SPACE, ACTION_SPACE = Box(-9, 9, (3,), np.float64), Box(-1, 1, (3,))
OBS = np.random.default_rng(0).normal(size=(3, 3))  # as many rows as columns
UNIT_OBS = OBS / np.linalg.norm(OBS, axis=1, keepdims=True)
PROBABILITIES = torch.tensor([0.2, 0.0, 0.8])


def sample(policy, obs=OBS, seed=0):
    return policy.sample(obs, np.random.default_rng(seed))


def create_logs(obs, action):
    flags = np.zeros(len(obs), bool)
    return Transitions(
        obs=obs, action=action, reward=flags, next_obs=obs, terminated=flags, truncated=flags
    )


class Normalize(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("identity", torch.eye(3))

    def forward(self, obs):
        return nn.functional.normalize(obs @ self.identity)


class PredictModel:
    def predict(self, obs, state=None, deterministic=False):
        return obs.astype(np.float32) / np.linalg.norm(obs, axis=-1, keepdims=True), state


class PredictModule(PredictModel, nn.Module):
    def forward(self, obs):
        return 0 * obs


class ShiftedCategorical(Categorical):
    start, support = -1, constraints.integer_interval(-1, 1)

    def sample(self, sample_shape=()):
        return super().sample(sample_shape) + self.start

    def log_prob(self, value):
        return Categorical(self.probs).log_prob(value - self.start)


@pytest.mark.parametrize(
    "create_policy",
    [
        Normalize,
        PredictModel,
        PredictModule,
        lambda: lambda obs: obs.astype(float) / np.linalg.norm(obs, axis=1, keepdims=True),
        lambda: lambda obs: obs / np.linalg.norm(obs),
        lambda: lambda obs: [float(x) / float(np.sqrt(obs @ obs)) for x in obs],
        lambda: torch.export.export(Normalize(), (torch.ones(1, 3),)),
    ],
    ids=["float32", "predict", "predict over forward", "numpy", "broadcast", "row", "exported"],
)
def test_every_policy_form_gives_the_same_actions(create_policy):
    policy = create_policy()
    actions = sample(PolicyAdapter(policy, OBS_SPACE, ACTION_SPACE))
    assert actions == pytest.approx(UNIT_OBS, abs=1e-6)
    logs = create_logs(OBS, UNIT_OBS)
    logged = LoggedPolicy(policy, logs)
    assert logged.sample_actions(logs.obs, 1, 0)[0].numpy() == pytest.approx(UNIT_OBS, abs=1e-6)
    assert (logged.stochastic, logged.choices) == (False, None)


def test_nested_observations_reach_the_policy_nested_or_flat():
    space = Dict(cell=Discrete(3, start=1), pair=Tuple([Box(-9, 9, (1,)), Box(-9, 9, (2,))]))
    obs = {"cell": np.array([3, 1, 2]), "pair": (OBS[:, :1], OBS[:, 1:])}
    for policy in (lambda obs: obs["cell"] - 1, lambda obs: obs[:, :3].argmax(1)):
        for batch in (obs, flatten_batch(space, obs).numpy()):
            assert sample(PolicyAdapter(policy, space, Discrete(3)), batch).tolist() == [2, 0, 1]


@pytest.mark.parametrize("distribution", [Categorical, ShiftedCategorical])
def test_actions_include_the_start_of_a_discrete_space(distribution):
    def policy(obs):
        return distribution(PROBABILITIES.expand(len(obs), 3))

    actions = np.array([-1, 0, 1])
    adapter = PolicyAdapter(policy, OBS_SPACE, Discrete(3, start=-1))
    assert set(sample(adapter, OBS.repeat(50, 0))) == {-1, 1}
    assert np.exp(adapter.log_prob(OBS, actions)) == pytest.approx([0.2, 0, 0.8], abs=1e-6)
    logs = create_logs(OBS, actions)
    logged = LoggedPolicy(policy, logs)
    assert logged.sample_actions(logs.obs, 50, 0).unique().tolist() == [-1, 1]
    probabilities = logged.log_prob(logs.obs, logs.action, 0).exp()
    assert probabilities.tolist() == pytest.approx([0.2, 0, 0.8], abs=1e-6)


def test_ambiguous_start_in_logs_is_rejected():
    with pytest.raises(PolicyError, match=r"from -1 to 0.*ambiguous"):
        LoggedPolicy(lambda obs: Categorical(logits=obs), create_logs(OBS, [-1, 0, 0]))


@pytest.mark.parametrize(
    ("space", "volume"),
    [
        (Box(-1, 2, (2, 2)), 81),
        (Discrete(3, start=-1), 3),
        (MultiDiscrete([2, 3], start=[5, -1]), 6),
        (MultiBinary(3), 8),
    ],
)
def test_uniform_policy_covers_its_space(space, volume):
    policy, obs = UniformPolicy(space), np.zeros((200, 1))
    actions = sample(policy, obs)
    assert all(action.astype(space.dtype) in space for action in actions)
    assert len(np.unique(actions, axis=0)) == (200 if isinstance(space, Box) else volume)
    assert np.exp(policy.log_prob(obs, actions)) == pytest.approx(1 / volume)
    assert (policy.log_prob(obs, actions + 10) == -np.inf).all()


def test_mixture_density_matches_its_equation():
    mixture = MixturePolicy(lambda obs: Normal(obs, 2.0), OBS_SPACE, ACTION_SPACE, 0.25)
    actions = UNIT_OBS * [[1], [1], [9]]
    expected = 0.75 * stats.norm.pdf(actions, OBS, 2).prod(1) + 0.25 / 8 * np.array([1, 1, 0])
    assert np.exp(mixture.log_prob(OBS, actions)) == pytest.approx(expected, rel=1e-4)


def test_samples_depend_on_the_generator_alone():
    def policy(obs):
        return np.random.normal(size=obs.shape) + torch.randn(obs.shape).numpy()

    adapter = PolicyAdapter(policy, OBS_SPACE, ACTION_SPACE)
    before = torch.get_rng_state(), str(np.random.get_state())
    assert (sample(adapter) == sample(adapter)).all()
    assert (sample(adapter) != sample(adapter, seed=1)).all()
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == str(np.random.get_state())
    with pytest.raises(PolicyError, match="importance ratios"):
        adapter.log_prob(OBS, OBS)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda obs: obs.repeat(1, 2), r"shape \[5, 6\] for 5 rows"),
        (lambda obs: (obs, None), "got tuple"),
        (nn.Linear(5, 1), "failed on a batch.*shapes cannot be"),
        (lambda obs: obs[:, 0], "as a Categorical"),
    ],
)
def test_invalid_policies_are_rejected(policy, message):
    with pytest.raises(PolicyError, match=message):
        sample(PolicyAdapter(policy, OBS_SPACE, Discrete(2)))
