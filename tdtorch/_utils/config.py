"""The pydantic base class of every configuration, and its field types."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from tdtorch._utils import validation


def int_range(minimum: int = 1, maximum: float = math.inf) -> BeforeValidator:
    """Annotate an int field. It accepts 1e6, and rejects booleans and text."""
    return BeforeValidator(
        lambda value, info: validation.validate_int(
            info.field_name, value, minimum=minimum, maximum=maximum
        )
    )


def float_range(minimum: float = 0, maximum: float = math.inf) -> BeforeValidator:
    """Annotate a finite float field."""
    return BeforeValidator(
        lambda value, info: validation.validate_float(
            info.field_name, value, minimum=minimum, maximum=maximum
        )
    )


def one_of(valid: Collection[str]) -> BeforeValidator:
    """Annotate a str field that takes one of `valid`, in any letter case."""
    return BeforeValidator(
        lambda value, info: validation.resolve_choice(info.field_name, value, valid)
    )


class Config(BaseModel):
    """An immutable configuration. An invalid one raises a one-line `ValueError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", validate_default=True, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**validation.resolve_keys(values, type(self).model_fields))
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"]))
            generic = f"{location}: {first['msg'].lower()}, got {first['input']!r}"
            raise ValueError(first.get("ctx", {}).get("error", generic)) from None

    @classmethod
    def get_names(cls) -> list[str]:
        """Return the keys that `from_dict` accepts."""
        return list(cls.model_fields)

    @classmethod
    def from_dict(cls, values: Mapping[Any, Any]) -> Self:
        """Validate a mapping. Keys may have any letter case; an unknown one gets a suggestion."""
        return cls(**validation.resolve_keys(values, cls.get_names()))

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as plain Python values."""
        return self.model_dump()

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with `changes` applied."""
        return self.from_dict({**self.to_dict(), **changes})
