"""Saving and restoring the numeric attributes that an environment keeps across episodes."""

import logging
import random
from collections import deque
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch

from tdtorch.envs.encoding import Encoder, SizeLimitError, decode

Path = tuple[Any, ...]  # a layer's index, and then attribute names, keys and indices
# Each path's encoded value, and whether that is still the object which the constructor assigned.
Snapshot = dict[Path, tuple[Any, bool]]

# The reset seed and the actions determine all that matters of these layers.
_STATELESS_MODULES = ("gymnasium.envs.", "gymnasium.wrappers.common", "gymnasium.wrappers.render")
_IGNORED_NAMES = {"_saved_kwargs", "_cached_spec", "spec", "metadata"}
_OPAQUE_TYPES = gymnasium.Space, logging.Logger, ModuleType, torch.nn.Module
_MAX_PATH_LENGTH = 5
# In the units of `Encoder`. An attribute above the first limit at construction is assumed to be a
# constant data set, and one that grows above the second to be a log.
_MAX_INITIAL_SIZE, _MAX_SIZE = 1_000, 20_000


class AttributeTracker:
    """Tracks the attributes of a new environment's layers, and of the objects that they contain.

    Only changes since construction are saved, so a restore never overwrites a parameter.
    """

    def __init__(self, layers: Sequence[gymnasium.Env]) -> None:
        self._layers = {
            index: layer
            for index, layer in enumerate(layers)
            if not type(layer).__module__.startswith(_STATELESS_MODULES)
        }
        self._oversized_paths: set[Path] = set()
        self._generator_paths: set[Path] = set()
        self._initial_objects: dict[Path, Any] = {}
        self._initial_objects = self._visit_layers(_MAX_INITIAL_SIZE)[1]
        self._initial = self.capture()

    def capture(self) -> Snapshot:
        """Return the current value of every attribute that can be encoded."""
        return self._visit_layers(_MAX_SIZE)[0]

    def select_changes(self, snapshot: Snapshot) -> Snapshot:
        """Return the entries that another copy needs. Its generators may be seeded differently."""
        return {
            path: entry
            for path, entry in snapshot.items()
            if entry != self._initial.get(path) or path in self._generator_paths
        }

    def get_pending_writes(self, changes: Snapshot) -> Snapshot:
        """Return the writes that lead from the current values to the initial ones and `changes`."""
        current, objects = self._visit_layers(_MAX_SIZE)
        # A resource that was created lazily cannot be removed, nor can the values that describe it.
        has_new_resource = any(
            path not in current and (path in self._initial or path not in self._initial_objects)
            for path in objects
        )
        target = changes if has_new_resource else self._initial | changes
        return {path: entry for path, entry in target.items() if entry != current.get(path)}

    def write(self, entries: Snapshot, shared_paths: Collection[Path]) -> None:
        """Set these attributes, except in objects that other copies use too."""
        for path, (encoded, is_initial_object) in entries.items():
            if any(path[:length] in shared_paths for length in range(2, len(path) + 1)):
                continue
            value, parent = decode(encoded), self._layers[path[0]]
            for key in path[1:-1]:
                parent = _get_children(parent)[key]
            if is_initial_object:  # which views and other attributes may refer to
                value = _copy_into(self._initial_objects[path], value)
            if not isinstance(parent, tuple):
                _get_children(parent)[path[-1]] = value

    def find_shared_paths(self, other: "AttributeTracker") -> set[Path]:
        """Return the paths at which both environments were given the same mutable object."""
        return {
            path
            for path, value in self._initial_objects.items()
            if value is other._initial_objects.get(path)
            and not isinstance(value, int | float | str | tuple | np.generic | None)
        }

    def _visit_layers(self, max_size: int) -> tuple[Snapshot, dict[Path, Any]]:
        """Return the encodable attributes, and the object at every visited path."""
        snapshot: Snapshot = {}
        objects: dict[Path, Any] = {}

        def visit(path: Path, value: Any, encoder: Encoder) -> None:
            if isinstance(value, gymnasium.Env):  # another layer, or a reference back to this one
                return
            objects[path], generator_count = value, encoder.generator_count
            try:
                encoded = encoder.encode(value)
            except TypeError:
                children = _get_children(value) if len(path) < _MAX_PATH_LENGTH else {}
                encoder.consume(len(children))
                for key in children if isinstance(children, dict) else range(len(children)):
                    if type(key) in (str, int):
                        visit((*path, key), children[key], encoder)
            else:
                if encoder.generator_count > generator_count:
                    self._generator_paths.add(path)
                is_mutable = isinstance(encoded, tuple) and not isinstance(value, np.generic)
                snapshot[path] = encoded, is_mutable and value is self._initial_objects.get(path)

        for index, layer in self._layers.items():
            for name, value in vars(layer).items():
                if name not in _IGNORED_NAMES and (index, name) not in self._oversized_paths:
                    try:
                        visit((index, name), value, Encoder(max_size))
                    except (SizeLimitError, RecursionError):
                        self._oversized_paths.add((index, name))
        return snapshot, objects


def _get_children(value: Any) -> Any:
    """Return the live container of an object's attributes or items."""
    if isinstance(value, dict | list | tuple):
        return value
    is_opaque = callable(value) and hasattr(value, "__name__")  # a function or a class
    if is_opaque or isinstance(value, _OPAQUE_TYPES):
        return {}
    return getattr(value, "__dict__", {})


def _copy_into(target: Any, value: Any) -> Any:
    """Give `target` the content of `value` and return it, or return `value` if it is immutable."""
    match target:
        case np.ndarray() | torch.Tensor():
            target[...] = value
        case dict():
            target.clear()
            for key, item in value.items():  # `update` adds counts in a Counter
                target[key] = item
        case set():
            target.clear()
            target |= value
        case list() | deque():
            target.clear()
            target += value
        case np.random.Generator():
            target.bit_generator.state = value.bit_generator.state
        case np.random.RandomState():
            target.set_state(value.get_state())
        case random.Random():
            target.setstate(value.getstate())
        case _:
            return value
    return target
