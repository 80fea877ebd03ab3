"""Importing an object that the user names as `module:name` or `file.py:name`."""

import importlib
import operator
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")
imported_sources: set[str] = set()  # what `import_module` has been asked for in this process


def is_reference(value: object) -> bool:
    """Return whether `value` is text of the form `module:name` or `file.py:name`."""
    return isinstance(value, str) and bool(_REFERENCE.fullmatch(value))


def add_import_path(directory: Path) -> None:
    """Put `directory` first on `sys.path`, unless it is there already."""
    if (entry := str(directory.absolute())) not in sys.path:
        sys.path.insert(0, entry)


def import_module(source: str) -> ModuleType:
    """Import a `.py` file, or a module from the working directory or `sys.path`."""
    imported_sources.add(source)
    path = Path(source) if source.endswith(".py") else None
    add_import_path(path.parent if path else Path())
    try:
        module = importlib.import_module(path.stem if path else source)
        if path and not path.samefile(getattr(module, "__file__", None) or "."):
            raise ImportError(f"another module is named {path.stem}; rename the file")
    except Exception as error:  # the user's code can raise any type
        raise ValueError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    return module


def import_object(reference: str) -> Any:
    """Import the object that `reference` names. This runs the code of its module."""
    if not is_reference(reference):
        raise ValueError(f"expected module:name or file.py:name, got {reference!r}")
    source, _, name = reference.rpartition(":")
    module = import_module(source)
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        raise ValueError(f"cannot import {reference}: {source} has no attribute {name}") from None
