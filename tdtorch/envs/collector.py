"""Resumable streams of transitions from a Gymnasium task, for many seeds at once."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Discrete

from tdtorch._utils import seeding, validation
from tdtorch._utils.serialization import FORMAT_VERSION, check_format_version
from tdtorch._utils.trees import get_leaves, map_leaves
from tdtorch.envs.encoding import Encoder, decode
from tdtorch.envs.factory import Simulators
from tdtorch.envs.normalization import Normalization, pool_normalization
from tdtorch.envs.policy_adapters import Behaviour, PolicyAdapter, UniformPolicy
from tdtorch.envs.tasks import Task
from tdtorch.envs.vector_simulator import (
    ActionConverter,
    Array,
    Observation,
    RestoreError,
    State,
    VectorSimulator,
    allocate_observations,
    reshape_batch,
    write_observations,
)

RESET_SEED_BITS = 32  # environments often pass their seed to `np.random.seed`, which takes no more
_FORMAT_1_RESET_SEED_BITS = 63
_BEHAVIOUR_PURPOSE, _EPISODE_PURPOSE = "behaviour", "episode"
_MIN_STATE_SAMPLING_STEPS = 1_000
_MAX_DISCARDED_STEPS = 64  # per rollout, which bounds the memory for images


class Rollout(NamedTuple):
    """Transitions as arrays [steps, seeds, envs, ...], or [steps, envs, ...] from a `GymStream`.

    Attributes:
        action: the unclipped sample, which `log_prob` belongs to.
        log_prob: under the behaviour, or None if `act` replaced it.
        next_obs: the true successor, even where the episode ends; 0 if it is not finite.
        elapsed: the steps that the episode had taken before this one.
    """

    obs: Observation
    action: Array
    log_prob: Array | None
    reward: Array
    next_obs: Observation
    terminated: Array
    truncated: Array
    elapsed: Array


class Collector:
    """Steps `envs` copies of a task for each seed, all in one simulator.

    Every row is a real transition, and a seed's data does not depend on the other seeds.

    Args:
        task: a Gymnasium id, or a function that builds a new environment on every call.
        seeds: one for each independent stream.
        envs: the copies per seed.
        behaviour: a function from observations [N, ...] to a torch distribution, or a policy
            adapter. The default is uniformly random.
        reset_seed_bits: the size of the reset seeds. A loaded state replaces it.

    >>> with Collector("CartPole-v1", seeds=[0, 1], envs=3) as collector:
    ...     collector.rollout(5).obs.shape
    (5, 2, 3, 4)
    """

    def __init__(
        self,
        task: Task,
        seeds: Sequence[int],
        envs: int,
        behaviour: Any = None,
        *,
        reset_seed_bits: int = RESET_SEED_BITS,
    ) -> None:
        self.task, self.envs = task, validation.validate_int("envs", envs)
        self._set_seeds(seeding.resolve_seeds(seeds), reset_seed_bits)
        self._episodes = np.zeros(len(self.seeds) * self.envs, np.int64)
        simulator = Simulators(task, len(self._episodes))
        self._open_simulator: VectorSimulator | None = simulator
        self.observation_space: Space = simulator.observation_space
        self.action_space: Space = simulator.action_space
        self.time_limit, self.releases_gil = simulator.time_limit, simulator.releases_gil
        try:
            if behaviour is None:
                behaviour = UniformPolicy(self.action_space)
            elif not isinstance(behaviour, Behaviour):
                behaviour = PolicyAdapter(behaviour, self.observation_space, self.action_space)
            self._start_episodes(simulator, np.arange(len(simulator)))
        except BaseException:
            simulator.close()
            raise
        self.behaviour = behaviour

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Copy or pickle it as a closed collector, since a copied environment loses its physics."""
        return vars(self) | {"_open_simulator": None, "_closed_states": self._get_states()}

    @property
    def simulator(self) -> VectorSimulator:
        """The copies, ordered by seed. After `close`, this reopens them in the same state."""
        if self._open_simulator is None:
            self._restore(self._closed_states, strict=False)
        assert self._open_simulator is not None
        return self._open_simulator

    @property
    def state_sampling_steps(self) -> int:
        """A rollout length that covers whole episodes, so that no time step is overrepresented."""
        limit = self.time_limit or _MIN_STATE_SAMPLING_STEPS
        return limit * -(-_MIN_STATE_SAMPLING_STEPS // limit)

    def rollout(self, steps: int, act: Callable[[Observation, int], Any] | None = None) -> Rollout:
        """Step every copy `steps` times.

        Args:
            act: replaces the behaviour. It maps observations [seeds, envs, ...] and the index of
                the step in this rollout to actions [seeds, envs, ...].

        Raises:
            SimulationError: an action, a reward or an observation is not finite.
        """
        steps, simulator = validation.validate_int("steps", steps), self.simulator
        batch_shape, shape = (len(self.seeds), self.envs), (steps, len(simulator))
        obs, next_obs = (allocate_observations(self.observation_space, shape) for _ in range(2))
        obs_by_seed = reshape_batch(obs, 2, (steps, *batch_shape))
        reward, elapsed = np.empty(shape), np.empty(shape, np.int64)
        terminated, truncated = np.empty(shape, bool), np.empty(shape, bool)
        is_open_loop = act is None and isinstance(self.behaviour, UniformPolicy)
        actions: Any = []
        if is_open_loop:
            actions = self._sample_uniform_actions(steps)
            converted = simulator.convert_actions(reshape_batch(actions, 3, shape))
        for step in range(steps):
            write_observations(obs, step, simulator.obs)
            elapsed[step] = simulator.elapsed
            if is_open_loop:
                outcome = simulator.step_converted(converted[step])
            else:
                current = map_leaves(lambda leaf, step=step: leaf[step].copy(), obs_by_seed)
                action = np.array(act(current, step) if act else self._sample(current))
                if action.shape[:2] != batch_shape:
                    raise ValueError(
                        f"actions have shape {list(action.shape)}, which does not start with "
                        f"[seeds, envs] = {list(batch_shape)}"
                    )
                actions.append(action)
                outcome = simulator.step(action.reshape(-1, *action.shape[2:]))
            reward[step], terminated[step], truncated[step] = outcome
            write_observations(next_obs, step, simulator.obs)
            if len(ended := (outcome[1] | outcome[2]).nonzero()[0]):
                self._episodes[ended] += 1
                self._start_episodes(simulator, ended)
        for leaf in get_leaves(next_obs):
            if leaf.dtype.kind == "f" and terminated.any():
                leaf[terminated] = np.nan_to_num(leaf[terminated], posinf=0.0, neginf=0.0)
        action = np.asarray(actions)
        log_prob = None if act else self._compute_log_prob(obs_by_seed, action)
        outcomes = reward, next_obs, terminated, truncated, elapsed
        outcomes = reshape_batch(outcomes, 2, (steps, *batch_shape))
        return Rollout(obs_by_seed, action, log_prob, *outcomes)

    def advance(self, steps: int) -> None:
        """Step every copy `steps` times under the behaviour, and discard the transitions."""
        for first in range(0, steps, _MAX_DISCARDED_STEPS):
            self.rollout(min(_MAX_DISCARDED_STEPS, steps - first))

    def _sample_uniform_actions(self, steps: int) -> Array:
        rows = np.empty((steps * self.envs, 0))  # the policy only counts its observations
        by_seed = [self.behaviour.sample(rows, generator) for generator in self._generators]
        return np.stack([reshape_batch(x, 1, (steps, self.envs)) for x in by_seed], axis=1)

    def _sample(self, obs: Observation) -> list[Array]:
        """Call the behaviour once per seed, since a network's rounding depends on its batch."""
        return [
            self.behaviour.sample(map_leaves(lambda x, index=index: x[index], obs), generator)
            for index, generator in enumerate(self._generators)
        ]

    def _compute_log_prob(self, obs: Observation, action: Array) -> Array:
        if isinstance(self.behaviour, UniformPolicy):
            log_prob = self.behaviour.log_prob(*reshape_batch((obs, action), 3, (-1,)))
            return log_prob.reshape(action.shape[:3])
        by_seed = []
        for index in range(len(self.seeds)):
            rows = map_leaves(lambda leaf, index=index: leaf[:, index], (obs, action))
            log_prob = self.behaviour.log_prob(*reshape_batch(rows, 2, (-1,)))
            by_seed.append(log_prob.reshape(len(action), self.envs))
        return np.stack(by_seed, axis=1)

    def _set_seeds(self, seeds: list[int], reset_seed_bits: int) -> None:
        self.seeds, self.reset_seed_bits = seeds, reset_seed_bits
        self._generators = [seeding.create_generator(seed, _BEHAVIOUR_PURPOSE) for seed in seeds]
        generators = (seeding.create_generator(seed, _EPISODE_PURPOSE) for seed in seeds)
        self._reset_keys = np.concatenate(
            [x.integers(2**31, size=(self.envs, 2)) for x in generators]
        )

    def _start_episodes(self, simulator: VectorSimulator, indices: Array) -> None:
        episodes = self._episodes[indices]
        if self.reset_seed_bits == _FORMAT_1_RESET_SEED_BITS:
            seeds = [
                seeding.derive_seed(self.seeds[i // self.envs], _EPISODE_PURPOSE, i % self.envs, e)
                for i, e in zip(indices.tolist(), episodes.tolist(), strict=True)
            ]
        else:  # an odd stride visits every seed before it repeats one
            offset, half_stride = self._reset_keys[indices].T
            seeds = ((offset + (2 * half_stride + 1) * episodes) % 2**RESET_SEED_BITS).tolist()
        simulator.reset(indices, seeds)

    def get_normalization(self) -> list[Normalization]:
        """Return each seed's `NormalizeObservation` statistics, pooled over its copies."""
        copies = self.simulator.get_normalization()
        starts = range(0, len(copies), self.envs)
        return [pool_normalization(copies[start : start + self.envs]) for start in starts]

    def close(self) -> None:
        """Close the environments, and keep their states for `state_dict` and later rollouts."""
        if self._open_simulator is not None:
            self._closed_states = self._get_states()
            simulator, self._open_simulator = self._open_simulator, None
            simulator.close()

    def _get_states(self) -> list[State]:
        if self._open_simulator is None:
            return self._closed_states
        return [self._open_simulator.get_state(index) for index in range(len(self._episodes))]

    def state_dict(self) -> dict[str, Any]:
        """Return the state of every copy, as plain values that load with `weights_only=True`."""
        return {
            "format": FORMAT_VERSION,
            "seeds": list(self.seeds),
            "reset_seed_bits": self.reset_seed_bits,
            "generators": [generator.bit_generator.state for generator in self._generators],
            "episodes": self._episodes.tolist(),
            "states": _encode_states(self._get_states()),
        }

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = False) -> None:
        """Continue from `state`, in mid-episode.

        A copy that cannot be restored starts a new episode, with a `RuntimeWarning`.

        Args:
            strict: raise a `ValueError` for such a copy instead.

        Raises:
            ValueError: the number of seeds, `envs` or the observation space differs.
        """
        check_format_version(state["format"], "the saved stream")
        states = [State(*fields) for fields in decode(state["states"])]
        layout = allocate_observations(self.observation_space, ())
        saved = len(state["seeds"]), len(states), map_leaves(np.shape, states[0].obs)
        if saved != (
            expected := (len(self.seeds), len(self._episodes), map_leaves(np.shape, layout))
        ):
            raise ValueError(
                f"the saved stream has (seeds, copies, observation shape) = {saved}, but this one "
                f"has {expected}: the task, the seeds or `envs` differ"
            )
        self._set_seeds(list(state["seeds"]), state["reset_seed_bits"])
        for generator, generator_state in zip(self._generators, state["generators"], strict=True):
            generator.bit_generator.state = generator_state
        self._episodes[:] = state["episodes"]
        self._restore(states, strict)

    def _restore(self, states: Sequence[State], strict: bool) -> None:
        if self._open_simulator is None:
            self._open_simulator = Simulators(self.task, len(states))
        errors = []
        for index, state in enumerate(states):
            try:
                self._open_simulator.restore(np.array([index]), [state])
            except RestoreError as error:
                if strict:
                    raise
                errors.append(error)
                self._episodes[index] += 1
                self._start_episodes(self._open_simulator, np.array([index]))
        if errors:
            warnings.warn(
                f"{len(errors)} of {len(states)} environments cannot be restored and start new "
                f"episodes, so this run differs from an uninterrupted one ({errors[0]})",
                RuntimeWarning,
                stacklevel=3,
            )


def _encode_states(states: Sequence[State]) -> Any:
    return Encoder().encode([tuple(state) for state in states])


def migrate_stream_states(states: Sequence[dict[str, Any]], action_space: Space) -> dict[str, Any]:
    """Convert the format 1 states of one `GymStream` per seed to the state of a `Collector`."""
    offset = action_space.start if isinstance(action_space, Discrete) else 0
    convert_actions, copies = ActionConverter(action_space), []
    for state in states:
        for index, episode in enumerate(state["episodes"]):
            actions = state["actions"][index].numpy(force=True)
            data = {
                "seed": seeding.derive_seed(state["seed"], _EPISODE_PURPOSE, index, episode),
                "actions": convert_actions(actions + offset) if len(actions) else (),
            }
            copies.append(State(state["obs"][index].numpy(force=True), len(actions), data))
    return {
        "format": FORMAT_VERSION,
        "seeds": [state["seed"] for state in states],
        "reset_seed_bits": _FORMAT_1_RESET_SEED_BITS,
        "generators": [state["generator"] for state in states],
        "episodes": [episode for state in states for episode in state["episodes"]],
        "states": _encode_states(copies),
    }
