"""Exact conversion of numeric Python values to immutable data that loads with `weights_only`."""

import math
import random
from collections import deque
from typing import Any

import numpy as np
import torch

_SCALAR_TYPES = {bool, int, float, str, type(None)}
_COLLECTION_TYPES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_BIT_GENERATOR_TYPES = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}
_GENERATOR_TYPES = np.random.Generator, np.random.RandomState, random.Random


class SizeLimitError(ValueError):
    """A value exceeds the encoder's `max_size`."""


class Encoder:
    """Encodes values up to a total `max_size`, in which an item or a kilobyte counts as 1."""

    def __init__(self, max_size: float = math.inf) -> None:
        self._remaining_size = max_size
        self.generator_count = 0

    def consume(self, size: float) -> None:
        """Count `size` against the limit."""
        self._remaining_size -= size
        if self._remaining_size < 0:
            raise SizeLimitError

    def encode(self, value: Any) -> Any:
        """Return a scalar unchanged, and any other value as a tuple that starts with its kind.

        Raises:
            TypeError: `value` contains an object of another type.
        """
        kind = type(value)
        if kind in _SCALAR_TYPES:
            return value
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            self.consume(value.nbytes / 1024)
            content = value.tobytes().decode("latin-1")
            return "array" if kind is np.ndarray else "item", value.dtype.str, value.shape, content
        if kind is torch.Tensor:
            return "tensor", self.encode(value.numpy(force=True))
        self.generator_count += kind in _GENERATOR_TYPES
        if kind is np.random.Generator:
            return "Generator", self.encode(value.bit_generator.state)
        if kind is np.random.RandomState:
            return "RandomState", self.encode(value.get_state())
        if kind is random.Random:
            return "Random", value.getstate()
        if isinstance(value, dict):
            return "dict", self._encode_items(value), self._encode_items(value.values())
        if kind is deque:
            return "deque", self._encode_items(value), value.maxlen
        if kind in _COLLECTION_TYPES.values():
            return kind.__name__, self._encode_items(value)
        raise TypeError(f"a value of type {kind.__name__} has no encoding")

    def _encode_items(self, items: Any) -> tuple[Any, ...]:
        self.consume(len(items) / 32)
        if _SCALAR_TYPES.issuperset(map(type, items)):
            return tuple(items)
        self.consume(len(items))
        return tuple(map(self.encode, items))


def decode(encoded: Any) -> Any:
    """Invert `Encoder.encode`."""
    match encoded:
        case ("array" | "item" as kind, dtype, shape, content):
            array = np.frombuffer(content.encode("latin-1"), dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
        case ("tensor", array):
            return torch.from_numpy(decode(array))
        case ("Generator", state):
            bit_generator = _BIT_GENERATOR_TYPES[(state := decode(state))["bit_generator"]]()
            bit_generator.state = state
            return np.random.Generator(bit_generator)
        case ("RandomState", state):
            (legacy_generator := np.random.RandomState()).set_state(decode(state))
            return legacy_generator
        case ("Random", state):
            (generator := random.Random()).setstate(state)
            return generator
        case ("dict", keys, values):
            return dict(zip(map(decode, keys), map(decode, values), strict=True))
        case ("deque", items, max_length):
            return deque(map(decode, items), max_length)
        case (kind, items):
            return _COLLECTION_TYPES[kind](map(decode, items))
    return encoded
