"""Writing a file so that a crash leaves either the old one or the new one."""

import os
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` once it is complete and on disk."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, because a rename is atomic only within one filesystem.
    # The random part keeps concurrent writers of one target apart.
    partial = target.with_name(f".{_hash_name(target)}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        if error.errno and not error.filename:  # as for a full disk
            error.filename = str(target)
        raise
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(path: Path) -> None:
    """Remove what killed writers left of the file `path`, or of any file in that directory.

    The caller must hold a lock that excludes other writers.
    """
    directory, name = (path, "*") if path.is_dir() else (path.parent, _hash_name(path))
    for partial in directory.glob(f".{name}.*.partial"):
        partial.unlink(missing_ok=True)


def _hash_name(path: Path) -> str:
    """The name itself could make the temporary name too long."""
    return f"{zlib.crc32(os.fsencode(path.name)):08x}"
