"""Named finite problems from the literature."""

import numpy as np
import torch
from torch import Tensor

from tdtorch._utils import seeding, validation
from tdtorch.envs.finite.problem import FiniteProblem

BAIRD_FEATURES = ("original", "one-hot", "zero-hot", "aliased")
WALK_FEATURES = ("tabular", "inverted", "dependent")
_FEATURES_PURPOSE, _PROBLEM_PURPOSE = "features", "problem"


def baird(
    features: str = "original",
    *,
    solid: float = 0.1,
    gamma: float = 0.99,
    dashed_reward: float = 1.0,
) -> FiniteProblem:
    """Create Baird's seven-state problem.

    Action 0, dashed, leads to one of the first six states, and action 1, solid, to the last. The
    behaviour takes the solid action with probability 1/7. The textbook's counterexample is
    `baird(solid=1, dashed_reward=0)`.

    Args:
        features: one of `BAIRD_FEATURES`, as in appendix A.5 of Cao et al.
        solid: the target policy's probability of the solid action.

    >>> baird(solid=0.1).emphasis[-2:].round(decimals=2).tolist()
    [104.95, 70.3]
    """
    solid = validation.validate_float("solid", solid, maximum=1)
    transition, reward, _ = _create_zero_tables(7, 2)
    transition[:, 0, :6] = 1 / 6
    transition[:, 1, 6] = 1
    reward[:, 0] = dashed_reward
    return FiniteProblem(
        transition=transition,
        reward=reward,
        discount=validation.validate_float("gamma", gamma, maximum=1),
        behaviour=[[6 / 7, 1 / 7]] * 7,
        target=[[1 - solid, solid]] * 7,
        features=_create_baird_features(
            validation.resolve_choice("feature set", features, BAIRD_FEATURES)
        ),
    )


def _create_baird_features(name: str) -> Tensor:
    one_hot = torch.eye(7)
    if name == "one-hot":
        return one_hot
    if name == "zero-hot":
        return 1 - one_hot
    if name == "aliased":
        return 2 * torch.eye(6)[[0, 1, 2, 3, 4, 5, 5]]
    original = torch.cat([2 * one_hot, torch.ones(7, 1)], dim=1)
    original[6, 6:] = torch.tensor([1, 2])
    return original


def random_walk(features: str = "tabular") -> FiniteProblem:
    """Create a five-state walk from the centre, with rewards −1 and +1 at the ends and γ = 1.

    The behaviour goes right with probability 0.5, and the target with probability 0.6
    (Ghiassian et al. 2020).

    Args:
        features: one of `WALK_FEATURES`. Each row has norm 1.
    """
    transition, reward, discount = _create_zero_tables(5, 2)
    for state in range(5):
        for action, offset in enumerate((-1, 1)):
            is_terminal = not 0 <= state + offset < 5
            transition[state, action, 2 if is_terminal else state + offset] = 1
            reward[state, action], discount[state, action] = offset * is_terminal, not is_terminal
    table = {
        "tabular": torch.eye(5),
        "inverted": 1 - torch.eye(5),
        "dependent": torch.ones(5, 3).tril().triu(-2),
    }[validation.resolve_choice("feature set", features, WALK_FEATURES)].double()
    return FiniteProblem(
        transition=transition,
        reward=reward,
        discount=discount,
        behaviour=[[0.5, 0.5]] * 5,
        target=[[0.4, 0.6]] * 5,
        features=table / table.norm(dim=1, keepdim=True),
        start=[0, 0, 1, 0, 0],
    )


def boyan() -> FiniteProblem:
    """Create Boyan's chain, on-policy. Its exact weights are −24, −16, −8 and 0.

    Index k is state 12 − k. Each step goes down one or two states for reward −3. From state 1 it
    goes down one, for −2.
    """
    transition, reward, discount = _create_zero_tables(12, 2)
    for index in range(12):
        for action in range(2):
            is_terminal = index + action + 1 >= 12
            transition[index, action, 0 if is_terminal else index + action + 1] = 1
            reward[index, action], discount[index, action] = (
                -2 if index == 11 else -3,
                not is_terminal,
            )
    distance = (torch.arange(12).unsqueeze(1) - 4 * torch.arange(4)).abs()
    policy = [[0.5, 0.5]] * 12
    return FiniteProblem(
        transition=transition,
        reward=reward,
        discount=discount,
        behaviour=policy,
        target=policy,
        features=(1 - distance / 4).clamp(min=0),
        start=torch.eye(12)[0],
    )


def collision(seed: int = 0) -> FiniteProblem:
    """Create the Collision task (Ghiassian and Sutton 2021): eight states before a wall, γ = 0.9.

    The target always goes forward, for a reward of 1 at the wall. In the last four states the
    behaviour turns away half of the time. Episodes start in the first four.

    Args:
        seed: draws the six binary features, of which each state has three.
    """
    transition, reward, discount = _create_zero_tables(8, 2)
    transition[:, :, :4] = 0.25
    transition[:7, 0] = torch.eye(8)[1:]
    discount[:7, 0], reward[7, 0] = 0.9, 1
    generator = seeding.create_generator(seed, _FEATURES_PURPOSE)
    return FiniteProblem(
        transition=transition,
        reward=reward,
        discount=discount,
        behaviour=[[1, 0]] * 4 + [[0.5, 0.5]] * 4,
        target=[[1, 0]] * 8,
        features=generator.permuted([[1, 1, 1, 0, 0, 0]] * 8, axis=1),
        start=[0.25] * 4 + [0] * 4,
    )


def kolter(probability: float = 0.71) -> FiniteProblem:
    """Create the two-state problem of Kolter (2011), whose TD fixed point can be arbitrarily bad.

    The values are (1, 1.05), the one feature is (1, 1.051), and γ = 0.99. Action k leads to state
    k, and the target takes each with probability 1/2.

    Args:
        probability: the behaviour's probability of action 0, which is also d_μ(0). TD's matrix is
            singular near 0.711, and TD diverges above that.

    >>> kolter().values.round(decimals=6).tolist()
    [1.0, 1.05]
    """
    probability = validation.validate_float("probability", probability, maximum=1)
    values, gamma = np.array([1, 1.05]), 0.99
    return FiniteProblem(
        transition=[np.eye(2)] * 2,
        reward=np.tile((values - gamma * values.mean())[:, None, None], (1, 2, 2)),
        discount=gamma,
        behaviour=[[probability, 1 - probability]] * 2,
        target=[[0.5, 0.5]] * 2,
        features=[[1], [1.051]],
    )


def random_mdp(
    seed: int = 0,
    *,
    states: int = 20,
    actions: int = 2,
    features: int = 5,
    branching: int = 4,
    gamma: float = 0.9,
    distance: float = 0.0,
    stay: float = 0.0,
    ending: float = 0.0,
) -> FiniteProblem:
    """Create a random problem with rewards in [0, 1] and ‖φ‖ ≤ 1, as the theorems assume.

    Args:
        features: their number; the first is constant and the others are normal.
        branching: the states that each action can lead to, of which one is the next in a ring.
        distance: the target is this mixture of a random policy into the uniform behaviour.
        stay: the probability of a self-transition. It slows mixing, and leaves d_μ unchanged.
        ending: the fraction of transitions with discount 0.
    """
    states = validation.validate_int("states", states, maximum=5_000)
    actions = validation.validate_int("actions", actions)
    branching = min(validation.validate_int("branching", branching), states)
    stay = validation.validate_float("stay", stay, maximum=1)
    distance = validation.validate_float("distance", distance, maximum=1)
    ending = validation.validate_float("ending", ending, maximum=1)
    generator = seeding.create_generator(seed, _PROBLEM_PURPOSE)
    transition = np.zeros((states, actions, states))
    for state, action in np.ndindex(states, actions):
        jumps = 2 + generator.permutation(states - 1)[: branching - 1]
        transition[state, action, (state + np.append(1, jumps)) % states] = generator.dirichlet(
            np.ones(branching)
        )
    table = generator.normal(size=(states, validation.validate_int("features", features)))
    table[:, 0] = 1
    is_terminal = generator.random(transition.shape) < ending
    return FiniteProblem(
        transition=(1 - stay) * transition + stay * np.eye(states)[:, None],
        reward=generator.random((states, actions, 1)).repeat(states, axis=2),
        discount=validation.validate_float("gamma", gamma, maximum=1) * ~is_terminal,
        behaviour=np.full((states, actions), 1 / actions),
        target=(1 - distance) / actions + distance * generator.dirichlet(np.ones(actions), states),
        features=table / np.linalg.norm(table, axis=1).max(),
    )


def _create_zero_tables(state_count: int, action_count: int) -> Tensor:
    """Create zeros for the transition, the reward and the discount."""
    return torch.zeros(3, state_count, action_count, state_count, dtype=torch.float64)
