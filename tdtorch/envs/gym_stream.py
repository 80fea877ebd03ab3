"""One seed's stream of transitions, and states sampled from it."""

from typing import Any, Self

import numpy as np
from gymnasium import Space

from tdtorch._utils import seeding, validation
from tdtorch._utils.trees import get_leaves, map_leaves
from tdtorch.data import Transitions
from tdtorch.envs.collector import RESET_SEED_BITS, Collector, Rollout, migrate_stream_states
from tdtorch.envs.tasks import Task
from tdtorch.envs.vector_simulator import Array, State, reshape_batch

_MAX_SAMPLING_ENVS = 32
_VISITED_STATES_PURPOSE = "visited states"


class GymStream:
    """Collects transitions from `envs` copies of a task, with no row across an episode boundary.

    Args:
        task: a Gymnasium id, or a function that builds a new environment on every call.
        seed: determines the resets and the actions.
        envs: the number of copies.
        behaviour: maps observations [N, ...], on the CPU, to a torch distribution over actions.
            The default is uniformly random.

    Raises:
        ValueError: the task cannot be built, or has an unsupported space.

    >>> with GymStream("CartPole-v1", envs=2) as stream:
    ...     stream.collect(5).obs.shape
    torch.Size([10, 4])
    """

    def __init__(self, task: Task, *, seed: int = 0, envs: int = 1, behaviour: Any = None) -> None:
        seed = validation.validate_int("seed", seed, minimum=0)
        self.collector = Collector(task, [seed], envs, behaviour)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the environments. A later call of `collect` reopens them in the same state."""
        self.collector.close()

    def rollout(self, steps: int) -> Rollout:
        """Step every copy `steps` times, and return arrays [steps, envs, ...]."""
        return map_leaves(lambda leaf: leaf[:, 0], self.collector.rollout(steps))

    def collect(self, steps: int) -> Transitions:
        """Step every copy `steps` times.

        Returns:
            The copies' transitions, concatenated. A copy's last row is truncated if it is not
            terminal. Dict and Tuple observations are flattened, as by `gymnasium.spaces.flatten`.

        Raises:
            SimulationError: an action, a reward or an observation is not finite.
        """
        fields = self.rollout(steps)._asdict()
        del fields["elapsed"]
        fields["truncated"][-1] |= ~fields["terminated"][-1]
        fields = reshape_batch(map_leaves(lambda leaf: leaf.swapaxes(0, 1), fields), 2, (-1,))
        space = self.collector.observation_space
        if any(leaf.dtype == np.uint8 for leaf in get_leaves(fields["obs"])):
            for name in ("obs", "next_obs"):  # one float64 leaf would widen the flattened images
                fields[name] = map_leaves(_convert_to_space_dtype, fields[name], space)
        return Transitions(**fields, observation_space=space)

    def state_dict(self) -> dict[str, Any]:
        """Return the state of every copy, as plain values that load with `weights_only=True`."""
        return self.collector.state_dict()

    def load_state_dict(self, state: dict[str, Any], *, strict: bool = True) -> None:
        """Continue from `state`, in mid-episode.

        Args:
            strict: if False, a copy that cannot be restored starts a new episode, with a warning.

        Raises:
            ValueError: the task or `envs` differs, or a copy cannot be restored.
        """
        if "format" not in state:
            state = migrate_stream_states([state], self.collector.action_space)
        self.collector.load_state_dict(state, strict=strict)


def _convert_to_space_dtype(leaf: Array, space: Space) -> Array:
    return leaf.astype(space.dtype, copy=False)


def visited_states(
    task: Task,
    count: int,
    *,
    seed: int = 0,
    behaviour: Any = None,
    reset_seed_bits: int = RESET_SEED_BITS,
) -> list[State]:
    """Sample states from the behaviour's distribution, in episodes that no learner sees.

    Args:
        task: a Gymnasium id, or a function that builds a new environment on every call.
        count: the number of states.
        seed: determines the sample.
        behaviour: as for `GymStream`.
        reset_seed_bits: as for `Collector`.

    Returns:
        States for `returns`, each with its observation as `obs`.

    >>> [state.obs.shape for state in visited_states("CartPole-v1", 2)]
    [(4,), (4,)]
    """
    envs = min(validation.validate_int("count", count), _MAX_SAMPLING_ENVS)
    generator = seeding.create_generator(seed, _VISITED_STATES_PURPOSE)
    seeds, states = [int(generator.integers(2**63))], []
    with Collector(task, seeds, envs, behaviour, reset_seed_bits=reset_seed_bits) as collector:
        times = np.sort(generator.integers(collector.state_sampling_steps, size=count))
        for index, steps in enumerate(np.diff(times, prepend=0)):
            collector.advance(steps)
            states.append(collector.simulator.get_state(index % envs))
    return states
