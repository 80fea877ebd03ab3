"""The interface to many copies of a task, and the validation that its implementations share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from numpy.typing import NDArray

from tdtorch._utils.spaces import get_category_ranges, get_subspaces
from tdtorch._utils.trees import get_leaves, map_leaves
from tdtorch.envs.normalization import Normalization

Array = NDArray[Any]
Observation = Any  # an array, or a dict or tuple of observations
Indices = Array | slice  # of copies, in increasing order

ALL_COPIES = slice(None)


class SimulationError(FloatingPointError):
    """A task received or produced a number that is not finite, or MuJoCo became unstable."""


class RestoreError(ValueError):
    """An environment could not be returned to a saved state."""


class State(NamedTuple):
    """The complete state of one copy. An observation omits parts of it.

    Attributes:
        elapsed: the steps taken in the current episode.
        data: arrays and plain values that the simulator defines.
    """

    obs: Observation
    elapsed: int
    data: dict[str, Any]


class VectorSimulator(ABC):
    """Copies of a task that step together, with no automatic reset.

    Attributes:
        obs: the current observations, as [copies, ...]. Later calls overwrite these arrays.
        elapsed: the steps that each copy has taken in its current episode.
        time_limit: the task's maximum episode length, or None.
        releases_gil: whether other Python threads can run during most of a step.
    """

    releases_gil = False

    def __init__(
        self, count: int, observation_space: Space, action_space: Space, time_limit: int | None
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.time_limit, self._action_shape = time_limit, action_space.shape or ()
        self.convert_actions = ActionConverter(action_space)
        self.obs = allocate_observations(observation_space, (count,))
        self.elapsed = np.zeros(count, np.int64)
        self._float_leaves = [
            leaf.reshape(count, -1) for leaf in get_leaves(self.obs) if leaf.dtype.kind == "f"
        ]

    def __len__(self) -> int:
        return len(self.elapsed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def reset(self, indices: Array, seeds: Sequence[int]) -> None:
        """Start the next episode in each of these copies."""
        self.elapsed[indices] = 0
        self._reset(indices, seeds)

    def step(self, actions: Array, indices: Indices = ALL_COPIES) -> tuple[Array, Array, Array]:
        """Step each of these copies by its action, and return reward, terminated and truncated."""
        expected = (len(self.elapsed[indices]), *self._action_shape)
        if actions.shape != expected:
            raise ValueError(f"actions have shape {list(actions.shape)}, not {list(expected)}")
        return self.step_converted(self.convert_actions(actions), indices)

    def step_converted(
        self, actions: Array, indices: Indices = ALL_COPIES
    ) -> tuple[Array, Array, Array]:
        """Do as `step`, with actions from `convert_actions`."""
        self.elapsed[indices] += 1
        reward, terminated, truncated = self._step(actions, indices)
        if not _is_all_true(np.isfinite(reward)):
            raise SimulationError("the task returned a reward that is not finite")
        for leaf in self._float_leaves:
            is_finite = np.isfinite(leaf[indices])
            # A terminal observation is never read, so it may hold any value.
            if not (_is_all_true(is_finite) or (is_finite.all(1) | terminated).all()):
                raise SimulationError("the task returned an observation that is not finite")
        return reward, terminated, truncated

    def get_state(self, index: int) -> State:
        """Return the state of one copy, which any copy of the same task can restore."""
        obs = map_leaves(lambda leaf: np.array(leaf[index]), self.obs)
        return State(obs, int(self.elapsed[index]), self._get_state_data(index))

    def restore(self, indices: Array, starts: Sequence[int | State]) -> None:
        """Set each of these copies to a saved state, or to its first episode under a reset seed.

        Raises:
            RestoreError: the restored copy differs from the saved one.
        """
        self.elapsed[indices] = [x.elapsed if isinstance(x, State) else 0 for x in starts]
        self._restore(indices, starts)

    @abstractmethod
    def disable_time_limit(self) -> AbstractContextManager[None]:
        """Let episodes continue past `time_limit`. An environment may still truncate by itself."""

    def get_normalization(self) -> list[Normalization]:
        """Return the running statistics of each copy's normalization wrappers."""
        return [{}] * len(self)

    def freeze_normalization(self, normalization: Sequence[Normalization]) -> None:  # noqa: B027
        """Make the first copies use these statistics, without updates, from their next restore."""

    @abstractmethod
    def close(self) -> None:
        """Release the environments. Calling it again has no effect."""

    @abstractmethod
    def _reset(self, indices: Array, seeds: Sequence[int]) -> None: ...

    @abstractmethod
    def _step(self, actions: Array, indices: Indices) -> tuple[Array, Array, Array]: ...

    @abstractmethod
    def _get_state_data(self, index: int) -> dict[str, Any]: ...

    @abstractmethod
    def _restore(self, indices: Array, starts: Sequence[int | State]) -> None: ...


class ActionConverter:
    """Returns a copy of a batch of actions that lies in `space` and has its dtype.

    Continuous actions are clipped: MuJoCo would clip them too, but charge the unclipped cost.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        if isinstance(space, Box):
            self._low, self._high = space.low, space.high
        else:
            counts, self._low = (
                np.reshape(x, space.shape or ()) for x in get_category_ranges(space)
            )
            self._high = self._low + counts - 1

    def __call__(self, actions: Array) -> Array:
        if not _is_all_true(np.isfinite(actions)):
            raise SimulationError("an action is not finite")
        clipped = np.minimum(np.maximum(actions, self._low), self._high)
        converted = clipped.astype(self._space.dtype, "C")
        if converted.dtype.kind != "f" and np.count_nonzero(converted != actions):
            raise ValueError(f"actions must be integers in {self._space}, got {actions}")
        return converted


def _is_all_true(flags: Array) -> bool:
    return np.count_nonzero(flags) == flags.size  # `all` has four times the overhead


def allocate_observations(space: Space, batch_shape: tuple[int, ...]) -> Observation:
    """Return zeroed observations. Floats are float64, and other leaves have their space's dtype."""
    if (subspaces := get_subspaces(space)) is None:
        dtype = np.dtype(space.dtype)
        return np.zeros((*batch_shape, *(space.shape or ())), float if dtype.kind == "f" else dtype)
    children = {key: allocate_observations(x, batch_shape) for key, x in subspaces.items()}
    return children if hasattr(space, "keys") else tuple(children.values())


def write_observations(buffer: Observation, index: Any, values: Observation) -> None:
    """Assign `values` to `index` of each array in `buffer`."""
    if isinstance(buffer, np.ndarray):
        buffer[index] = values
    else:
        map_leaves(lambda leaf, value: leaf.__setitem__(index, value), buffer, values)


def reshape_batch(tree: Observation, axis_count: int, shape: tuple[int, ...]) -> Observation:
    """Replace the first `axis_count` axes of each array by `shape`."""
    return map_leaves(lambda leaf: leaf.reshape((*shape, *leaf.shape[axis_count:])), tree)
