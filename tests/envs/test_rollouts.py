import gymnasium
import numpy as np
import pytest
import torch
from gym_tasks import CloseCounter, Curriculum, Sampler, Series, create_noisy, create_normalized
from gymnasium import spaces
from gymnasium.wrappers import Autoreset, NormalizeObservation, TimeLimit, TransformReward
from toy_tasks import Corridor, Counter, counter

from tdtorch.envs import (
    Collector,
    ReturnEvaluator,
    Simulators,
    compute_reference,
    get_spaces,
    returns,
    visited_states,
)
from tdtorch.envs.policy_adapters import PolicyAdapter, UniformPolicy

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class SilentSeries(Series):
    """Leaves its truncation to a `TimeLimit`."""

    def step(self, action):
        return *super().step(action)[:3], False, {}


def create_seeded_curriculum():
    env = Curriculum()
    env.generators = (np.random.default_rng(0),)
    return env


def create_evaluator(task, seeds=(0, 1), **options):
    defaults = {"method_count": 1, "episodes": 2, "excursions": 2, "gamma": 0.5}
    return ReturnEvaluator(task, seeds, **{**defaults, "step_budget": None, **options})


def compute_uniform_reference(task, **options):
    uniform = UniformPolicy(get_spaces(task)[1])
    defaults = {"gamma": 0.5, "states": 4, "episodes": 3, "rollouts": 2, "step_budget": None}
    return compute_reference(task, uniform, uniform, **defaults | options)


def choose_first_action(obs, generators):
    return np.zeros(np.prod(obs.shape[:3]))


@pytest.mark.parametrize(
    "task", [counter, lambda: Autoreset(counter()), lambda: TimeLimit(counter(), 5)]
)
def test_only_undiscounted_returns_stop_at_the_time_limit(task):
    simulators = Simulators(task, 2)

    def act(obs):
        return np.array([[1.0], [np.nan]])

    for gamma in (0, 0.5, 0.99):
        assert returns(simulators, act, [0, 0], gamma)[0] == pytest.approx(1 / (1 - gamma))
    np.testing.assert_array_equal(returns(simulators, act, [0, 0]), [2, np.nan])


@pytest.mark.parametrize("gamma", [0.2, 0.9])  # at 0.2 it ends on the horizon's last step
def test_termination_ends_a_discounted_return(gamma):
    (total,) = returns(Simulators(Corridor, 1), lambda obs: [6], [0], gamma)
    assert total == pytest.approx(1 + gamma + gamma**2)


@pytest.mark.parametrize(
    "task",
    [Series, lambda: Autoreset(TimeLimit(Series(), 4)), lambda: TimeLimit(SilentSeries(), 4)],
)
def test_self_truncating_task_is_not_stepped_past_its_end(task):
    assert returns(Simulators(task, 1), lambda obs: [0], [0], 0.5) == 1.875
    metrics = create_evaluator(task).evaluate(choose_first_action)
    assert metrics["return"].tolist() == [[4, 4]]
    remaining = [4 - state.obs[0] for state in visited_states(task, 2, seed=1)]
    assert metrics["excursion"][0, 1] == np.mean([2 * (1 - 0.5**steps) for steps in remaining])
    with pytest.warns(RuntimeWarning, match="truncates episodes by itself"):
        reference = compute_uniform_reference(task)
    assert reference.returns.shape == (0, 4)
    assert reference.compute_baselines() == {}


def test_measurements_that_restore_are_omitted_with_one_warning():
    evaluator = create_evaluator(create_noisy)
    with pytest.warns(RuntimeWarning, match='"excursion" is omitted'):
        assert list(evaluator.compute_baseline_returns()) == ["random_return"]
    np.testing.assert_equal(evaluator.evaluate(choose_first_action), {"return": [[5, 5]]})
    with pytest.warns(RuntimeWarning, match="Monte Carlo returns are omitted"):
        assert len(compute_uniform_reference(create_noisy).returns) == 0


def test_visited_states_follow_the_behaviour_distribution():
    times = [state.obs[0] for state in visited_states(lambda: counter(4), 2_000)]
    np.testing.assert_allclose(np.bincount(np.array(times, int)) / 2_000, 0.25, atol=0.04)


def test_non_finite_action_affects_one_member_only():
    def act(obs, generators):
        return np.broadcast_to(np.reshape([0.5, np.nan, 1, -1], (2, 2, 1, 1)), obs.shape).reshape(
            -1, 1
        )

    task = CloseCounter(counter)
    evaluator = create_evaluator(task, method_count=2, episodes=7)
    for _ in range(2):
        metrics = evaluator.evaluate(act)
        np.testing.assert_array_equal(metrics["return"], [[1, np.nan], [2, -2]])
        np.testing.assert_allclose(metrics["excursion"], [[1, np.nan], [2, -2]])
        evaluator.close()
        assert task.open_count == 0


@pytest.mark.parametrize("task", ["Hopper-v5", "Blackjack-v1"])
def test_baselines_are_independent_of_other_seeds(task):
    together = create_evaluator(task, [0, 5], excursions=0).compute_baseline_returns()
    alone = create_evaluator(task, [5], excursions=0).compute_baseline_returns()
    np.testing.assert_equal({key: x[:, 1:] for key, x in together.items()}, alone)
    assert ("zero_action_return" in alone) == (task == "Hopper-v5")


def test_measurements_are_independent_of_earlier_ones():
    evaluator = create_evaluator(create_seeded_curriculum)
    first = evaluator.evaluate(choose_first_action)
    np.testing.assert_equal(evaluator.evaluate(choose_first_action), first)


def test_step_budget_lowers_the_counts():
    evaluator = create_evaluator(counter, episodes=99, excursions=99, step_budget=100)
    assert (evaluator.episodes, evaluator.excursions) == (34, 4)  # of 2 and of 7 steps
    assert compute_uniform_reference(counter, states=99, step_budget=140).returns.shape == (2, 10)


def test_evaluation_uses_the_training_statistics_and_raw_rewards():
    def task():
        return NormalizeObservation(TransformReward(counter(4), lambda reward: 10 * reward))

    collector, seen = Collector(task, [0], 2), []
    collector.rollout(399)

    def act(obs, generators):
        seen.append(obs.copy())
        return np.ones((obs.size, 1))

    create_evaluator(task, [0]).evaluate(act, collector.get_normalization())
    counts = np.array(seen) * 2**0.5 + 2  # the wrapper saw 0 to 4 equally often
    np.testing.assert_allclose(counts[:4, 0, 0, 0, 0], range(4), atol=0.02)
    excursion_starts = [state.elapsed for state in visited_states(task, 2)]
    np.testing.assert_allclose(counts[4].ravel(), excursion_starts, atol=0.02)

    actual, expected = (
        create_evaluator(task, [0], excursions=0).compute_baseline_returns()
        for task in (create_normalized, lambda: gymnasium.make("Pendulum-v1", max_episode_steps=20))
    )
    np.testing.assert_equal(actual, expected)


@pytest.mark.parametrize("states", [0, 130])
def test_reference_matches_exact_values(states):
    policy = PolicyAdapter(lambda obs: 6, *get_spaces(Corridor))
    options = {"gamma": 0.5, "episodes": 3, "rollouts": 2, "step_budget": None}
    behaviour = UniformPolicy(Corridor.action_space)
    reference = compute_reference(Corridor, policy, behaviour, states=states, **options)
    assert reference.returns.shape == (2, states or 3)
    assert torch.equal(reference.values, reference.obs @ torch.tensor([1.75, 1.5, 1]).double())
    assert reference.compute_baselines()["monte_carlo_error"] == 0


def test_reference_uses_the_behaviour_statistics():
    task = CloseCounter(lambda: NormalizeObservation(TimeLimit(Counter(), 4)))
    obs = compute_uniform_reference(task, states=0).obs
    np.testing.assert_allclose(obs, -(2**0.5), atol=0.01)
    assert task.open_count == 0


def test_reference_keeps_nested_observations():
    def task():
        space = spaces.Dict(image=spaces.Box(0, 9, (2, 2), np.uint8), cell=spaces.Discrete(3))
        return Sampler(space, spaces.MultiBinary(2))

    obs = compute_uniform_reference(task, states=0).obs
    assert (obs["image"].shape, obs["image"].dtype) == ((3, 2, 2), torch.uint8)
