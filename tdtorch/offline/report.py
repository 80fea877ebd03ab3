"""The result of `evaluate`: as an object, as text and as JSON."""

import json
import math
import os
import textwrap
from dataclasses import dataclass
from typing import Any

from torch import nn

from tdtorch._utils.files import atomic_write
from tdtorch._utils.serialization import FORMAT_VERSION
from tdtorch.offline.diagnostics import Diagnostic
from tdtorch.offline.intervals import Estimate


@dataclass(repr=False)
class Report:
    """A policy's expected return from the logs' start states.

    Attributes:
        estimate: the result of `method`, with the evidence of the other estimators.
        estimates: each estimator's own result, by method name.
        method: the estimator that gave `value`.
        critic: `critic(obs)` gives state values, and `critic(obs, action)` action values.
    """

    estimate: Estimate
    estimates: dict[str, Estimate]
    method: str
    gamma: float
    horizon: int | None
    episodes: int
    row_count: int
    critic: nn.Module

    @property
    def value(self) -> float:
        """The estimate; NaN if it diverged."""
        return self.estimate.value

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval (low, high). It means little unless the report is `trusted`."""
        return self.estimate.interval

    @property
    def errors(self) -> dict[str, float]:
        """Each source's part of the interval's half-width. They add in squares."""
        return self.estimate.errors

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """Every check, with its `code`, `value`, `limit` and `message`."""
        return self.estimate.diagnostics

    @property
    def reasons(self) -> list[str]:
        """The messages of the checks that failed."""
        return [diagnostic.message for diagnostic in self.diagnostics if not diagnostic.passed]

    @property
    def trusted(self) -> bool:
        """Whether every check passed."""
        return self.estimate.passed

    def __repr__(self) -> str:
        low, high = self.interval
        style = select_number_format(self.value, high - low)
        largest = sorted(self.errors.items(), key=lambda item: -item[1])[:3]
        values = [
            f"{name} {x.value:{style}}" + " (failed a check)" * (not x.passed)
            for name, x in self.estimates.items()
        ]
        horizon = "" if self.horizon is None else f", horizon = {self.horizon:,}"
        lines = [
            ("value", f"{self.value:{style}}"),
            ("95% interval", f"{low:{style}} to {high:{style}}"),
            ("verdict", "trusted: every check passed" if self.trusted else "NOT TRUSTED"),
            *(("", f"- {reason}") for reason in self.reasons),
            ("main errors", ", ".join(f"{name} {error:{style}}" for name, error in largest)),
            ("estimators", ", ".join(values)),
            ("logs", f"{self.row_count:,} transitions in {self.episodes:,} episodes"),
            ("method", f"{self.method}, gamma = {self.gamma:g}{horizon}"),
        ]
        return "\n".join(
            textwrap.fill(text, 100, initial_indent=f"{name:14}", subsequent_indent=" " * 16)
            for name, text in lines
        )

    def as_dict(self) -> dict[str, Any]:
        """Return everything but the critic, as plain values. None stands for NaN and infinity."""
        names = "value interval trusted reasons errors method gamma horizon episodes row_count"
        estimates = {
            name: get_attributes(x, "value interval passed") for name, x in self.estimates.items()
        }
        checks = [get_attributes(x, "code value limit passed message") for x in self.diagnostics]
        details = {"estimates": estimates, "diagnostics": checks}
        return convert_to_plain(get_attributes(self, names) | details)

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Write `as_dict`."""
        write_json(self.as_dict(), path)

    def save_figure(self, path: str | os.PathLike[str]) -> None:
        """Draw one page, in the format of the path's suffix: .png, .pdf or .svg."""
        from tdtorch.offline import figures  # deferred, since it loads Matplotlib

        figures.save_report(str(self), self.estimate, self.estimates, path)


def select_number_format(value: float, width: float) -> str:
    """Return a format that shows three digits of an interval's width."""
    digits = min(12, max(0, 2 - math.floor(math.log10(width)))) if 0 < width < math.inf else 3
    return f",.{digits}f" if abs(value) < 1e15 else ".3g"


def get_attributes(source: object, names: str) -> dict[str, Any]:
    """Return the attributes in the space-separated `names`."""
    return {name: getattr(source, name) for name in names.split()}


def convert_to_plain(fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` with the format version, as strict JSON would hold them."""
    text = json.dumps({"format": FORMAT_VERSION, **fields})
    return json.loads(text, parse_constant=lambda _: None)


def write_json(fields: dict[str, Any], path: str | os.PathLike[str]) -> None:
    """Write `fields` atomically."""
    with atomic_write(path) as file:
        file.write(json.dumps(fields, indent=1).encode() + b"\n")
