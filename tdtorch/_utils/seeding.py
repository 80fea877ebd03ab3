"""Independent random streams, each identified by a seed, a purpose and counters.

These functions are stateless: a run's draws depend on its own seed alone, not on the rest of its
population, and a resumed run needs no saved generator. `purpose` is hashed into the seed, so
changing one changes results.
"""

import zlib
from collections.abc import Iterable

import numpy as np

from tdtorch._utils import validation

MAX_SEED_COUNT = 100_000


def resolve_seeds(seeds: int | Iterable[int]) -> list[int]:
    """Return the given seeds, or 0 to `seeds` − 1 for a count."""
    if not isinstance(seeds, Iterable) or isinstance(seeds, str):
        return list(range(validation.validate_int("seeds", seeds, maximum=MAX_SEED_COUNT)))
    result = [validation.validate_int("a seed", seed, minimum=0) for seed in seeds]
    validation.check_unique("seed", result)
    return result


def _create_sequence(seed: int, purpose: str, counters: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(zlib.crc32(purpose.encode()), *counters))


def create_generator(seed: int, purpose: str, *counters: int) -> np.random.Generator:
    """Return a generator that shares no draws with that of any other arguments."""
    return np.random.default_rng(_create_sequence(seed, purpose, counters))


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """Return a 63-bit seed for another library, independent in the same way."""
    return int(_create_sequence(seed, purpose, counters).generate_state(1, np.uint64)[0] >> 1)
