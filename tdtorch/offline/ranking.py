"""`tdtorch.rank_policies`: compare policies on one set of logs."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import nn

from tdtorch._utils import validation
from tdtorch.envs.policy_adapters import Policy
from tdtorch.offline import report
from tdtorch.offline.evaluation import Evaluator
from tdtorch.offline.intervals import Estimate


class Ranking:
    """Policies in order of their estimated values.

    Attributes:
        reports: each policy's `Report`, best first. One that diverged comes last.
    """

    def __init__(self, reports: Mapping[str, report.Report]) -> None:
        order = sorted(reports, key=lambda x: math.inf if math.isnan(y := reports[x].value) else -y)
        self.reports = {name: reports[name] for name in order}

    @property
    def table(self) -> pd.DataFrame:
        """The columns policy, value, low, high and trusted, best first."""
        rows = [(name, x.value, *x.interval, x.trusted) for name, x in self.reports.items()]
        return pd.DataFrame(rows, columns=["policy", "value", "low", "high", "trusted"])

    def get_difference(self, first: str, second: str) -> Estimate:
        """Return the first policy's value less the second's, with `value` and `interval`.

        The policies share start states, data and fits, whose errors largely cancel. `passed` says
        whether both reports are trusted.

        Raises:
            ValueError: a name is unknown.
        """
        names = (validation.resolve_choice("policy", x, self.reports) for x in (first, second))
        a, b = (self.reports[name] for name in names)
        if a is b:
            return Estimate(0.0, diagnostics=a.diagnostics)
        paired = a.method == b.method
        difference = a.estimate.subtract(b.estimate, paired)
        return replace(difference, diagnostics=a.diagnostics + b.diagnostics)

    def _get_differences(self) -> dict[str, Estimate]:
        return {name: self.get_difference(name, next(iter(self.reports))) for name in self.reports}

    def __repr__(self) -> str:
        table, differences = self.table, self._get_differences().values()
        width = (table["high"] - table["low"]).min()
        style = report.select_number_format(table["value"].abs().max(), width)
        table["difference from the best"] = [
            f"{x.value:{style}} +/- {x.half_width:{style}}" for x in differences
        ]
        lines = [table.to_string(index=False, float_format=lambda x: f"{x:{style}}")]
        lines += [f"{name}: {reason}" for name, x in self.reports.items() for reason in x.reasons]
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        """Return each report and its difference from the best, as plain values, best first."""
        policies = [
            {"policy": name, **self.reports[name].as_dict()}
            | {"difference": report.get_attributes(difference, "value interval")}
            for name, difference in self._get_differences().items()
        ]
        return report.convert_to_plain({"policies": policies})

    def save_json(self, path: str | os.PathLike[str]) -> None:
        """Write `as_dict`."""
        report.write_json(self.as_dict(), path)

    def save_figure(self, path: str | os.PathLike[str]) -> None:
        """Draw values and differences, in the format of the path's suffix: .png, .pdf or .svg."""
        from tdtorch.offline import figures  # deferred, since it loads Matplotlib

        values = {name: x.estimate for name, x in self.reports.items()}
        figures.save_ranking(values, self._get_differences(), path)


def rank_policies(
    data: Any,
    policies: Mapping[str, Policy],
    gamma: float = 0.99,
    *,
    horizon: int | None = None,
    method: str = "auto",
    seed: int = 0,
    steps: int | None = None,
    encoder: Callable[..., nn.Module] | None = None,
    device: str | torch.device = "cpu",
    progress: bool = True,
    time_limit: int | None = None,
    log_prob: str | None = None,
) -> Ranking:
    """Evaluate several policies with one model of the environment, and sort them by value.

    Each policy's report equals that of `evaluate`, which documents the other arguments.

    Args:
        policies: from names to policies.

    Returns:
        The `table`, each policy's report, and paired differences.

    Raises:
        ValueError: an argument or the logs are invalid, or a policy does not match the logs.

    >>> logs = dict(obs=[0] * 100, action=[0, 1] * 50, reward=[1, 3] * 50,
    ...             terminated=[True] * 100, truncated=[False] * 100)
    >>> ranking = rank_policies(logs, {"left": lambda obs: obs, "right": lambda obs: obs + 1})
    >>> ranking.table["policy"].tolist(), ranking.get_difference("right", "left").value
    (['right', 'left'], 2.0)
    """
    if not isinstance(policies, Mapping) or not policies:
        raise ValueError(f"policies must map at least one name to a policy, got {policies!r}")
    evaluator = Evaluator(
        data, gamma, horizon, method, seed, steps, encoder, device, progress, time_limit, log_prob
    )
    if evaluator.needs_ratios and evaluator.dataset.logs.log_prob is None and len(policies) > 1:
        raise ValueError(
            f"method={method!r} needs the column log_prob to rank policies; the column rho "
            "describes only one"
        )
    adapters = {}
    for name, policy in policies.items():
        try:
            adapters[name] = evaluator.adapt_policy(policy)
        except ValueError as error:
            raise ValueError(f"policy {name!r}: {error}") from error.__cause__
    return Ranking({name: evaluator.evaluate(adapter) for name, adapter in adapters.items()})
