"""Compilation options and the disk cache of every numba kernel."""

import contextlib
import functools
import hashlib
import inspect
import pickle
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize
from numba.extending import register_jitable

from tdtorch._utils.files import atomic_write

# Full fastmath assumes that nothing is NaN or infinite, and some problems diverge on purpose.
_FAST_MATH = ("reassoc", "contract")

# Makes a plain Python function, such as a rule, callable from kernels.
register_callee = functools.cache(register_jitable)


def kernel(
    function: Callable[..., Any],
    signature: Any = None,
    *,
    cache: bool = True,
    fast_math: bool = True,
    dependencies: Iterable[Any] = (),
) -> Any:
    """Compile `function`, and cache the result on disk if a cache directory is writable.

    Args:
        signature: compile now, for these types only. By default each call's types are compiled.
        fast_math: allow reordered sums and fused multiply-adds.
        dependencies: modules or functions from other files that `function` calls. An edit to one
            of those files invalidates the cache.
    """
    flags = set(_FAST_MATH) if fast_math else False
    dispatcher = numba.njit(nogil=True, fastmath=flags, error_model="numpy")(function)
    if cache:
        with contextlib.suppress(RuntimeError):  # no writable cache directory
            dispatcher._cache = _KernelCache(function, dependencies)
    if signature is not None:
        dispatcher.compile(signature)
        dispatcher.disable_compile()
    return dispatcher


class _KernelCache(caching.FunctionCache):
    """A cache with one atomically written file per entry, named by a digest of the entry's key.

    numba's own cache numbers its files in a shared index with no lock. Concurrent processes can
    assign one number to different kernels, and later load each other's code.
    """

    def __init__(self, function: Callable[..., Any], dependencies: Iterable[Any]) -> None:
        super().__init__(function)
        paths = [Path(inspect.getfile(source)) for source in (kernel, function, *dependencies)]
        self._sources = b"".join(path.read_bytes() for path in paths)
        self._cache_file = self  # numba calls its `load` and `save`

    def _get_path(self, key: Any) -> Path:
        digest = _compute_digest(repr((numba.__version__, key)).encode() + self._sources)
        return Path(self.cache_path, f"{self._impl.filename_base}.{digest}.nbc")

    def load(self, key: Any) -> Any:
        try:
            return pickle.loads(self._get_path(key).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):  # absent or truncated: compile again
            return None

    def save(self, key: Any, data: Any) -> None:
        with contextlib.suppress(OSError), atomic_write(self._get_path(key)) as file:
            file.write(serialize.dumps(data))


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]
