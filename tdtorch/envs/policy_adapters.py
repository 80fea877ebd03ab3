"""One interface to a user's policy in any form, for simulators and for logs.

Actions are always in the environment's terms, which include the `start` of a discrete space.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution

from tdtorch._utils import runtime
from tdtorch._utils.spaces import flatten_batch, get_category_ranges, get_subspaces, unflatten_batch
from tdtorch._utils.trees import get_leaves, map_leaves
from tdtorch.data import Transitions

type Array = NDArray[Any]
type Policy = Any  # a function, an nn.Module, an ExportedProgram or an object with `predict`

_DISCRETE_SPACES = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_ROWS_PER_CALL = 8_192
_LOG_PROBE_ROWS, _PREDICT_PROBE_CALLS = 509, 256
_MAX_CHOICES = 1_000
_SAMPLES_PER_PROBABILITY, _MAX_SAMPLED_VALUES, _MAX_SAMPLING_CALLS = 32, 2**19, 2_048


class PolicyError(ValueError):
    """The policy does not match the observations or the actions."""


def compute_log_prob(distribution: Any, action: Tensor) -> Tensor:
    """Return each row's log-probability or log-density, which is −∞ outside the support."""
    # A plain Normal gives one term per component of the action, hence the reshapes.
    outside = ~distribution.support.check(action).reshape(len(action), -1).all(1)
    if outside.any():  # torch raises for these, so a valid action replaces them
        action = action.clone()
        action[outside] = distribution.sample()[outside].to(action.dtype)
    terms = distribution.log_prob(action).detach().reshape(len(action), -1)
    return terms.sum(1).masked_fill(outside, -math.inf).cpu().double()


def _count_rows(batch: Any) -> int:
    return len(get_leaves(batch)[0])


def _select_rows(batch: Any, rows: Any) -> Any:
    return map_leaves(lambda x: x[rows], batch)


def _get_action_start(space: spaces.Space) -> Array:
    return np.reshape(get_category_ranges(space)[1], space.shape or ())


class UniformPolicy:
    """Samples uniformly from a bounded Box, or a Discrete, MultiDiscrete or MultiBinary space."""

    def __init__(self, action_space: spaces.Space) -> None:
        if isinstance(action_space, spaces.Box) and not action_space.is_bounded():
            raise ValueError(
                f"uniformly random behaviour needs bounded actions, and {action_space} is "
                "unbounded; give the task finite bounds"
            )
        if not isinstance(action_space, (spaces.Box, *_DISCRETE_SPACES)):
            raise ValueError(
                "action_space must be Box, Discrete, MultiDiscrete or MultiBinary, got "
                f"{action_space}"
            )
        self.action_space = action_space

    def sample(self, obs: Any, generator: np.random.Generator) -> Array:
        """Return one action per row of `obs`."""
        space = self.action_space
        shape = (_count_rows(obs), *(space.shape or ()))
        if isinstance(space, spaces.Box):
            return space.low + (space.high - space.low) * generator.random(shape)
        counts = np.reshape(get_category_ranges(space)[0], shape[1:])
        return generator.integers(counts, size=shape) + _get_action_start(space)

    def log_prob(self, obs: Any, action: Array) -> Array:
        """Return the log-probability or log-density of each row's action."""
        space, action = self.action_space, np.reshape(action, (len(action), -1))
        if isinstance(space, spaces.Box):
            low, high = space.low.ravel(), space.high.ravel()
            sizes, tolerance = high - low, 1e-6 * (high - low)
            inside = (low - tolerance <= action) & (action <= high + tolerance)
        else:
            sizes, low = map(np.array, get_category_ranges(space))
            inside = (low <= action) & (action < low + sizes)
        return np.where(inside.all(-1), -np.log(sizes, dtype=float).sum(), -np.inf)


class _CallingConvention(NamedTuple):
    """How a policy takes observations. A function does not declare it, so it is probed."""

    batching: Literal["batch", "row", "batch of one"]
    library: Literal["torch", "numpy", "predict"]
    layout: Literal["native", "column", "flat"]
    dtype: torch.dtype
    cast_integers: bool


class _PolicyCaller:
    """Calls a policy on a batch of tensors, and checks the shape of its output."""

    def __init__(
        self, policy: Policy, observation_space: spaces.Space | None, action_shape: tuple[int, ...]
    ) -> None:
        if isinstance(policy, torch.export.ExportedProgram):
            policy = policy.module()
        if isinstance(policy, type) or not (callable(policy) or hasattr(policy, "predict")):
            raise TypeError(
                "the policy must be a function, an nn.Module or an object with a predict method, "
                f"got {policy!r}"
            )
        self.policy, self.observation_space = policy, observation_space
        self._action_shape = torch.Size(action_shape)
        self._action_start: Tensor | None = None  # added to the indices of a plain distribution
        self._convention: _CallingConvention | None = None
        module = policy if isinstance(policy, nn.Module) else nn.Identity()
        weights = [x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point()]
        self._device = weights[0].device if weights else torch.device("cpu")
        self._weight_dtypes = [x.dtype for x in weights[:1]]

    def _restore_structure(self, obs: Any) -> Any:
        """Return `obs` as tensors in the layout of the observation space; it may be flat."""
        obs = map_leaves(lambda x: x if isinstance(x, Tensor) else torch.tensor(x), obs)
        space = self.observation_space
        if space is not None and isinstance(obs, Tensor) and obs.shape[1:] != space.shape:
            return unflatten_batch(space, obs)
        return obs

    def _list_conventions(self, obs: Any, dtype: torch.dtype) -> Iterator[_CallingConvention]:
        leaves, space = get_leaves(obs), self.observation_space
        dtypes = dict.fromkeys([*self._weight_dtypes, dtype, torch.float32, torch.float64])
        casts = [False, True][: 1 + any(not x.is_floating_point() for x in leaves)]
        layouts = ["native", *["column"] * (isinstance(obs, Tensor) and obs.ndim == 1)]
        if space is not None and (get_subspaces(space) or len(space.shape or ()) != 1):
            layouts.append("flat")
        libraries = ["torch", "predict" if hasattr(self.policy, "predict") else "numpy"]
        for batching in ("batch", "row", "batch of one"):
            order = libraries[::-1] if batching == "row" else libraries  # NumPy is faster per row
            options: Any = [batching], order, layouts, dtypes, casts
            yield from itertools.starmap(_CallingConvention, itertools.product(*options))

    def _detect_convention(self, obs: Any, dtype: torch.dtype) -> None:
        """Select the first convention under which each row of `obs` gets its own action."""
        errors: list[Exception] = []
        fallback, has_predict = None, hasattr(self.policy, "predict")
        for convention in self._list_conventions(obs, dtype):
            self._convention = convention
            if fallback is not None and convention.batching == "batch":
                continue
            try:
                with self._seed_and_evaluate(0):
                    output = self._call(obs)
                    if has_predict and convention.library == "torch" and isinstance(output, Tensor):
                        continue  # Stable-Baselines3's `forward` gives unscaled actions
                    if isinstance(output, Distribution) or not self._mixes_rows(obs, output):
                        return
                    fallback = fallback or convention
            except Exception as error:  # the user's code
                if convention.library == "predict" or not has_predict or callable(self.policy):
                    errors.append(error)
        self._convention = fallback
        if fallback is None:
            cause = next((x for x in errors if isinstance(x, PolicyError)), errors[0])
            if isinstance(cause, PolicyError):
                raise cause
            raise PolicyError(
                "the policy failed on a batch of observations of shape "
                f"{map_leaves(lambda x: str(list(x.shape)), obs)}, and on a single one: "
                f"{type(cause).__name__}: {cause}"
            ) from cause

    def _mixes_rows(self, obs: Any, output: Tensor) -> bool:
        """Detect a function of one observation that broadcasts over a batch, as a norm does."""
        assert self._convention is not None
        if self._convention.batching != "batch" or isinstance(self.policy, nn.Module):
            return False
        output = output.clone()
        if hasattr(self.policy, "predict") or not torch.equal(output, self._sample(obs, 1)[0]):
            return False
        count = len(output) // 2
        partial = self._sample(_select_rows(obs, slice(count)), 1)[0]
        return not torch.allclose(partial.double(), output[:count].double(), 1e-3, 1e-5)

    @contextmanager
    def _seed_and_evaluate(self, seed: int) -> Iterator[None]:
        """Set evaluation mode and seed the global generators; restore both on exit."""
        is_module = isinstance(self.policy, nn.Module)
        eval_mode = runtime.use_eval_mode(self.policy) if is_module else nullcontext()
        numpy_generator = np.random.get_bit_generator()
        try:
            if not is_module:
                np.random.set_bit_generator(np.random.PCG64(seed))
            with torch.no_grad(), eval_mode, runtime.seed_global_generators(seed, self._device):
                yield
        finally:
            np.random.set_bit_generator(numpy_generator)

    def _call(self, obs: Any) -> Distribution | Tensor:
        assert self._convention is not None
        batching, library, layout, dtype, cast_integers = self._convention
        row_count = _count_rows(obs)

        def convert(x: Tensor) -> Any:  # a copy, since the policy may write to its argument
            target = dtype if cast_integers or x.is_floating_point() else x.dtype
            if library == "torch":
                return x.to(self._device, target, copy=True)
            return x.to("cpu", target, copy=True).numpy()

        def apply(inputs: Any) -> Any:
            if library != "predict":
                return self.policy(inputs)
            output = self.policy.predict(inputs)
            return output[0] if isinstance(output, tuple) else output  # (actions, recurrent state)

        if layout == "flat":
            assert self.observation_space is not None
            obs = flatten_batch(self.observation_space, obs, dtype)
        inputs = map_leaves(convert, obs.unsqueeze(1) if layout == "column" else obs)
        if batching == "batch":
            output = apply(inputs)
        else:
            rows = (row if batching == "row" else slice(row, row + 1) for row in range(row_count))
            outputs = (apply(_select_rows(inputs, row)) for row in rows)
            actions = [self._convert_actions(x, self._action_shape.numel()) for x in outputs]
            output = torch.stack(actions).view(row_count, *self._action_shape)
        if isinstance(output, Distribution):
            self._check_shape(output.batch_shape + output.event_shape, row_count)
            return output
        if isinstance(output, tuple | dict | None):
            raise PolicyError(
                "the policy must return actions or a torch distribution, and nothing else; got "
                f"{type(output).__name__}"
            )
        output = output if isinstance(output, Tensor) else torch.from_numpy(np.array(output))
        self._check_shape(output.shape, row_count)
        return output.reshape(row_count, *self._action_shape)

    def _convert_actions(self, output: Any, size: int) -> Tensor:
        if isinstance(output, Distribution):
            return output.sample().reshape(size).cpu() + self._get_offset(output).flatten()
        output = output.cpu() if isinstance(output, Tensor) else torch.from_numpy(np.array(output))
        return output.reshape(size).clone()

    def _check_shape(self, shape: torch.Size, row_count: int) -> None:
        scalar_shapes = [(row_count,), (row_count, 1)] * (self._action_shape.numel() == 1)
        if shape not in [(row_count, *self._action_shape), *scalar_shapes]:
            raise PolicyError(
                f"the policy's output has shape {list(shape)} for {row_count} rows, but action "
                f"needs {[row_count, *self._action_shape]}; return logits as a Categorical"
            )

    def _get_offset(self, distribution: Distribution) -> Tensor:
        """Return what turns a sample of `distribution` into an action of the environment."""
        includes_start = torch.as_tensor(getattr(distribution, "start", 0)).any()
        if includes_start or self._action_start is None:
            return torch.zeros((), dtype=torch.int64)
        return self._action_start

    def _sample(self, obs: Any, count: int | None) -> Tensor:
        """Return actions [count, rows, ...] on the CPU, or [rows, ...] if `count` is None."""
        output, sample_shape = self._call(obs), torch.Size([] if count is None else [count])
        shape = (*sample_shape, _count_rows(obs), *self._action_shape)
        if isinstance(output, Distribution):
            return output.sample(sample_shape).reshape(shape).cpu() + self._get_offset(output)
        others = (self._call(obs) for _ in range((count or 1) - 1))
        actions: Any = itertools.chain([output], others)
        return torch.stack([x.to("cpu", copy=True) for x in actions]).view(shape)

    def _compute_log_prob(self, obs: Any, action: Tensor, seed: int) -> Tensor | None:
        """Return log π of each row's action, or None if the policy returns no distribution."""
        with self._seed_and_evaluate(seed):
            output = self._call(obs)
            if not isinstance(output, Distribution):
                return None
            example = output.sample()
            action = action.reshape(len(action), *self._action_shape) - self._get_offset(output)
            return compute_log_prob(output, action.reshape(example.shape).to(example))


class PolicyAdapter(_PolicyCaller):
    """Gives a user's policy the methods of `UniformPolicy`. Samples are not clipped.

    Args:
        policy: a function or an `nn.Module` from a batch of observations (tensors or arrays), or
            from one observation, to actions or a torch distribution; an object with `predict`,
            such as a Stable-Baselines3 model; or a `torch.export.ExportedProgram`. A discrete
            distribution's samples count from the space's `start`, unless it has its own.
        observation_space: the space of one observation. Batches may be nested or flat.
        action_space: the space of one action.

    >>> space = spaces.Box(-1, 1, (2,))
    >>> adapter = PolicyAdapter(lambda obs: int(obs[0] > 0), space, spaces.Discrete(2))
    >>> adapter.sample(np.array([[0.5, 0.0], [-0.5, 0.0]]), np.random.default_rng(0)).tolist()
    [1, 0]
    """

    def __init__(
        self, policy: Policy, observation_space: spaces.Space, action_space: spaces.Space
    ) -> None:
        super().__init__(policy, observation_space, action_space.shape or ())
        self.action_space = action_space
        self._is_discrete = isinstance(action_space, _DISCRETE_SPACES)
        if self._is_discrete:
            self._action_start = torch.as_tensor(_get_action_start(action_space))

    def _prepare(self, obs: Any) -> Any:
        obs = self._restore_structure(obs)
        if self._convention is None:
            # A batch size that equals no other axis exposes a function of one observation.
            sizes = {size for x in get_leaves(obs) for size in x.shape[1:]}
            count = min(set(range(5, 50)) - sizes - set(self._action_shape))
            probe = _select_rows(obs, torch.arange(count) % _count_rows(obs))
            self._detect_convention(probe, torch.get_default_dtype())
        return obs

    def sample(self, obs: Any, generator: np.random.Generator) -> Array:
        """Return one action per row of `obs`. The global generators keep their state."""
        obs = self._prepare(obs)
        with self._seed_and_evaluate(int(generator.integers(2**63))):
            action = self._sample(obs, None)
        if not self._is_discrete:
            return (action if action.is_floating_point() else action.float()).numpy()
        if action.is_floating_point():
            _check_integral(action, f"the actions are {self.action_space}")
        return action.long().numpy()

    def log_prob(self, obs: Any, action: Array) -> Array:
        """Return the log-probability or log-density of each row's action.

        Raises:
            PolicyError: if the policy returns actions, unless they are deterministic and discrete.
        """
        obs, taken = self._prepare(obs), torch.tensor(action)
        if (log_prob := self._compute_log_prob(obs, taken, 0)) is not None:
            return log_prob.numpy()
        with self._seed_and_evaluate(0):
            samples = self._sample(obs, 4).reshape(4, len(taken), -1)
        if not self._is_discrete or (samples != samples[0]).any():
            raise PolicyError(
                "the policy must return a torch.distributions object, since importance ratios "
                "need its probabilities; it returned actions"
            )
        return (samples[0] == taken.reshape(len(taken), -1)).all(1).double().log().numpy()


class MixturePolicy:
    """Replaces a policy's action with a uniformly random one, with `probability`.

    The policy's importance ratios against the mixture are at most 1 / (1 − `probability`).
    """

    def __init__(
        self,
        policy: Policy,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        probability: float,
    ) -> None:
        self.adapter = PolicyAdapter(policy, observation_space, action_space)
        self.uniform, self.probability = UniformPolicy(action_space), probability

    def sample(self, obs: Any, generator: np.random.Generator) -> Array:
        """Return one action per row of `obs`."""
        action, uniform = self.adapter.sample(obs, generator), self.uniform.sample(obs, generator)
        replaced = generator.random(len(action)) < self.probability
        action[replaced] = uniform[replaced]
        return action

    def log_prob(self, obs: Any, action: Array) -> Array:
        """Return the log-probability or log-density of each row's action."""
        policy, uniform = self.adapter.log_prob(obs, action), self.uniform.log_prob(obs, action)
        with np.errstate(divide="ignore"):
            log_weights = np.log1p(-self.probability), np.log(self.probability)
        return np.logaddexp(policy + log_weights[0], uniform + log_weights[1])


Behaviour = UniformPolicy | PolicyAdapter | MixturePolicy


class LoggedPolicy(_PolicyCaller):
    """Adapts a policy, in any form that `PolicyAdapter` takes, to the tensors of `data`.

    Attributes:
        choices: the distinct logged actions if they are single integers, or else None.
        stochastic: whether two samples differed on a probe of the logs.
        has_probabilities: whether `log_prob` is exact.
    """

    def __init__(self, policy: Policy, data: Transitions) -> None:
        action = data.action
        if action is None:
            raise PolicyError("the logs have no column action, which evaluating a policy needs")
        super().__init__(policy, data.observation_space, action.shape[1:])
        rows = torch.linspace(0, len(data) - 1, _LOG_PROBE_ROWS, dtype=torch.float64).long()
        obs = self._restore_structure(data.obs[rows])
        real_dtype = data.obs.dtype if data.obs.is_floating_point() else torch.float32
        self._detect_convention(obs, real_dtype)
        self.choices = _find_choices(action)
        with self._seed_and_evaluate(0):
            output = self._call(obs)
        if type(output) is Categorical and self.choices is not None:
            self._action_start = _infer_action_start(self.choices, output.param_shape[-1])
        probe = self.sample_actions(data.obs[rows], 8, 0, rows)
        # An ε-greedy `predict` may explore once per call, and not per row.
        count = _PREDICT_PROBE_CALLS if hasattr(self.policy, "predict") else 1
        repeated = self.sample_actions(data.obs[rows[::64]], count, 0)
        self.stochastic = any(bool((x != x[0]).any()) for x in (probe, repeated))
        self._returns_distribution = isinstance(output, Distribution)
        if self.choices is not None and not action.is_floating_point() and len(self.choices) > 1:
            _check_integral(probe, "the column action holds integers")
        if (probe.frac() != 0).any():
            self.choices = None
        is_exact = self.choices is not None and not self.stochastic
        self.has_probabilities = self._returns_distribution or is_exact

    def convert_batch(self, obs: Any, action: Any = None) -> tuple[Tensor, Tensor | None]:
        """Return observations, which may be nested, and actions as `Transitions` holds them."""
        if isinstance(obs, dict | tuple) and self.observation_space is not None:
            obs = flatten_batch(self.observation_space, obs, torch.float64)
        return torch.as_tensor(obs).cpu(), None if action is None else torch.as_tensor(action).cpu()

    def sample_actions(
        self, obs: Tensor, count: int, seed: int, rows: Tensor | None = None
    ) -> Tensor:
        """Return float32 actions [count, len(obs), components].

        Raises:
            PolicyError: for a non-finite action, if `rows` gives the rows' indices in the logs.
        """
        with self._seed_and_evaluate(seed):
            chunks = map(self._restore_structure, obs.split(_ROWS_PER_CALL))
            actions = torch.cat([self._sample(chunk, count).float() for chunk in chunks], dim=1)
        actions = actions.reshape(count, len(obs), -1)
        if rows is not None and (invalid := ~actions.isfinite().all(2).all(0)).any():
            raise PolicyError(f"the policy's action is not finite in row {rows[invalid][0]}")
        return actions

    def log_prob(self, obs: Tensor, action: Tensor, seed: int) -> Tensor:
        """Return log π of each row's action; from sample counts if the policy returns actions."""
        log_prob = self._compute_log_prob(self._restore_structure(obs), action, seed)
        if log_prob is not None:
            return log_prob
        if self.choices is None:
            raise PolicyError(
                "importance ratios need the policy's density, so it must return a torch "
                "distribution; the default method needs none"
            )
        samples = self.sample_actions(obs, _SAMPLES_PER_PROBABILITY if self.stochastic else 1, seed)
        return (samples[..., 0] == action.flatten()).double().mean(0).log()

    def compute_probabilities(self, obs: Tensor, seed: int) -> Tensor:
        """Return the probabilities of `choices`, [N, choices]; from samples if necessary."""
        assert self.choices is not None
        if self.has_probabilities:
            columns = [self.log_prob(obs, x.expand(len(obs)), seed) for x in self.choices]
            return torch.stack(columns, 1).exp()
        count = max(_SAMPLES_PER_PROBABILITY, _MAX_SAMPLED_VALUES // obs.numel())
        repeats = math.ceil(count / _MAX_SAMPLING_CALLS)
        samples = self.sample_actions(torch.cat([obs] * repeats), count // repeats, seed)
        samples = samples.view(-1, len(obs))
        return torch.stack([(samples == x).double().mean(0) for x in self.choices], 1)

    def compute_ratios(self, data: Transitions, seed: int) -> Tensor:
        """Return each row's importance ratio, from the column log_prob or else the column rho."""
        if data.log_prob is not None and data.action is not None:
            return (self.log_prob(data.obs, data.action, seed) - data.log_prob).exp()
        if data.rho is None:
            raise PolicyError(
                "importance ratios need the behaviour's probabilities, and the logs have no "
                "column log_prob; the default method needs none"
            )
        return data.rho


def _check_integral(action: Tensor, context: str) -> None:
    if (fractional := action.frac() != 0).any():
        raise PolicyError(
            f"{context}, but the policy returned {action[fractional][0]:.4g}; return the action "
            "itself, or probabilities as a Categorical"
        )


def _find_choices(action: Tensor) -> Tensor | None:
    if action[0].numel() > 1 or (action[:_ROWS_PER_CALL].float().frac() != 0).any():
        return None
    values = torch.cat([chunk.unique() for chunk in action.split(2**20)]).unique().float()
    return None if len(values) > _MAX_CHOICES or (values.frac() != 0).any() else values


def _infer_action_start(choices: Tensor, category_count: int) -> Tensor:
    """Return the action that index 0 of a plain Categorical denotes in logs with no space."""
    low, high = int(choices[0]), int(choices[-1])
    if low == 0 or (low > 0 and high < category_count):
        return torch.tensor(0)
    if high - low + 1 == category_count:
        return torch.tensor(low)
    raise PolicyError(
        f"the logged actions range from {low} to {high}, so the action that index 0 of the "
        f"policy's Categorical of {category_count} denotes is ambiguous; return the actions instead"
    )
