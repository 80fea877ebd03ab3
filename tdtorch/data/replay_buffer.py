"""Replay storage, with one ring of rows per seed."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from tdtorch._utils.trees import Tree, get_leaves, map_leaves


class ReplayBuffer:
    """The latest `capacity` rows of each seed. A row's index is its position since the start.

    Storage is allocated at the first `add`, with the device and dtypes of those rows.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.insert_count = 0
        self._fields: dict[str, Tree] = {}

    @property
    def oldest_index(self) -> int:
        """The first row that is still stored."""
        return max(0, self.insert_count - self.capacity)

    @property
    def has_rows(self) -> bool:
        """Whether rows were added, and not released."""
        return bool(self._fields)

    def add(self, rows: Mapping[str, Tree]) -> None:
        """Append rows, given as [seeds, rows, ...] per field."""
        row_count = get_leaves(dict(rows))[0].shape[1]
        if row_count > self.capacity:
            raise ValueError(f"{row_count} rows exceed the replay's capacity={self.capacity}")
        start = self.insert_count % self.capacity
        head_count = min(row_count, self.capacity - start)

        def write(storage: Tensor, field: Tensor) -> None:
            storage[:, start : start + head_count] = field[:, :head_count]
            if head_count < row_count:
                storage[:, : row_count - head_count] = field[:, head_count:]

        for name, field in rows.items():
            if name not in self._fields:
                self._fields[name] = map_leaves(self._allocate, field)
            map_leaves(write, self._fields[name], field)
        self.insert_count += row_count

    def gather(self, indices: Tensor, *names: str) -> dict[str, Tree]:
        """Return each seed's own rows `indices` [seeds, ...], for `names` or for every field."""
        seed_starts = torch.arange(len(indices), device=indices.device).unsqueeze(1) * self.capacity
        slots = (indices.flatten(1) % self.capacity + seed_starts).flatten()

        def select(storage: Tensor) -> Tensor:
            return storage.flatten(0, 1).index_select(0, slots).unflatten(0, indices.shape)

        return {name: map_leaves(select, self._fields[name]) for name in names or self._fields}

    def get_seed_rows(self, seed_index: int) -> dict[str, Tree]:
        """Return one seed's stored rows on the CPU, oldest first."""
        slots = torch.arange(self.oldest_index, self.insert_count) % self.capacity
        return map_leaves(lambda storage: storage[seed_index, slots].cpu(), self._fields)

    def state_dict(self) -> dict[str, Any]:
        """Return the stored rows, on the CPU and without the empty slots."""
        fields = map_leaves(lambda x: x[:, : self.insert_count].to("cpu", copy=True), self._fields)
        return {"insert_count": self.insert_count, "fields": fields}

    def load_state_dict(self, state: Mapping[str, Any], device: torch.device | str = "cpu") -> None:
        """Restore what `state_dict` returned."""

        def restore(field: Tensor) -> Tensor:
            storage = self._allocate(field[:, :0].to(device))
            storage[:, : field.shape[1]] = field
            return storage

        self.insert_count = state["insert_count"]
        self._fields = map_leaves(restore, state["fields"])

    def release_storage(self) -> None:
        """Free the rows of a finished run. `insert_count` is kept."""
        self._fields = {}

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """Move the storage to another device or dtype."""
        self._fields = map_leaves(function, self._fields)

    def _allocate(self, like: Tensor) -> Tensor:
        return like.new_empty(len(like), self.capacity, *like.shape[2:])
