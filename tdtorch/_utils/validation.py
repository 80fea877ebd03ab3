"""Validation of arguments and names. Each error gives the parameter and its value."""

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any


def validate_float(
    name: str, value: Any, *, minimum: float = 0, maximum: float = math.inf
) -> float:
    """Return `value` as a Python float, if it is finite and within the limits."""
    if isinstance(value, str | bool) or not hasattr(value, "__float__"):
        raise ValueError(f"{name} must be a number, got {value!r}")
    if not minimum <= value <= maximum or abs(value) == math.inf:
        allowed = (
            f"finite and at least {minimum:g}"
            if maximum == math.inf
            else f"between {minimum:g} and {maximum:g}"
        )
        raise ValueError(f"{name} must be {allowed}, got {value}")
    return float(value)


def validate_int(name: str, value: Any, *, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as a Python int, if it is integral (1e6 is) and within the limits."""
    numeric = hasattr(value, "__float__") and not isinstance(value, str | bool)
    if not (numeric and value >= minimum and float(value).is_integer()):
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum:,.0f}, got {int(value):,}")
    return int(value)


def resolve_choice(kind: str, name: Any, valid: Collection[str]) -> str:
    """Return the valid name that matches `name` in any letter case, or suggest the nearest."""
    by_lower_case = {option.lower(): option for option in valid}
    if name in list(valid):
        return name
    if str(name).lower() in by_lower_case:
        return by_lower_case[str(name).lower()]
    nearest = difflib.get_close_matches(str(name).lower(), by_lower_case, n=1, cutoff=0)
    message = f"unknown {kind} {name!r}; the nearest is {by_lower_case[nearest[0]]!r}"
    raise ValueError(f"{message} (valid: {', '.join(valid)})" if len(valid) <= 12 else message)


def get_member_index(
    method: str | None, seed: int | None, methods: Sequence[str], seeds: Sequence[int]
) -> tuple[int, int]:
    """Return the indices of a method and a seed in a population. None selects the first."""
    if seed is not None and seed not in seeds:
        raise ValueError(f"seed {seed} was not trained; the seeds are {seeds}")
    return (
        0 if method is None else methods.index(resolve_choice("method", method, methods)),
        0 if seed is None else seeds.index(seed),
    )


def check_unique(kind: str, items: Collection[Any]) -> None:
    """Raise `ValueError` for an empty collection, or one with a duplicate."""
    if not items:
        raise ValueError(f"give at least one {kind}")
    seen = set()
    for item in items:
        if item in seen:
            raise ValueError(f"{kind} {item!r} is given twice")
        seen.add(item)


def describe_config_diff(
    saved: Mapping[str, Any], requested: Mapping[str, Any], source: str = "saved"
) -> str:
    """Name each setting that differs between two nested mappings, on one line; "" if none does."""
    changes = []
    for key in {**saved, **requested}:
        old, new = saved.get(key), requested.get(key)
        if isinstance(old, Mapping) and isinstance(new, Mapping):
            nested = describe_config_diff(old, new, source).split("; ")
            changes += [f"{key}.{change}" for change in nested if change]
        elif old != new:
            old, new = ("present" if isinstance(x, Mapping) else x for x in (old, new))
            changes.append(f"{key}={old} {source}, but {new} requested")
    return "; ".join(changes)


def to_list(value: Any) -> list[Any]:
    """Return `value` as a list. A single item becomes a list of one."""
    return list(value) if isinstance(value, list | tuple | range) else [value]


def resolve_keys(
    values: Mapping[Any, Any], valid: Collection[str], kind: str = "key"
) -> dict[str, Any]:
    """Return `values` with `resolve_choice` applied to each key."""
    names = [resolve_choice(kind, key, valid) for key in values]
    if names:
        check_unique(kind, names)
    return dict(zip(names, values.values(), strict=True))
