"""The checks behind a verdict. Each has a code, a measured value, a limit and a sentence.

docs/logs.md says how the limits were set.
"""

from dataclasses import dataclass

# Code -> its limit, and the sentence for a value above it.
_CHECKS = {
    "diverged": (0.0, "The estimate is not finite in {value:.0%} of the fits."),
    "unsupported_actions": (
        0.05,
        "The logs do not cover the policy's actions: with a discounted probability of "
        "{value:.0%}, it takes an action unlike any that was logged in similar states.",
    ),
    "unsupported_states": (
        0.05,
        "The logs do not cover the policy's states: with a discounted probability of {value:.0%}, "
        "it reaches a state outside them.",
    ),
    "unlogged_steps": (
        0.05,
        "The logged episodes are too short: with a discounted probability of {value:.0%}, the "
        "policy leaves the logged states and actions after the last logged step. A horizon "
        "limits the return to the steps that were logged.",
    ),
    "clipped_actions": (
        0.1,
        "The logs do not cover the policy's actions: {value:.0%} of them lie outside the logged "
        "range. If the environment clips actions, clip them in the policy too.",
    ),
    "action_gap": (
        0.1,
        "The logs do not cover the policy's actions: in {value:.0%} of the logged states, nothing "
        "near its action was tried there or in similar states.",
    ),
    "novelty": (
        5.0,
        "The logs barely hold the states and actions that the policy reaches: they are "
        "{value:.1f} times as sparse there as on average.",
    ),
    "prediction_error": (
        0.3,
        "The dynamics model misses held-out episodes by {value:.2f} standard deviations after a "
        "few steps. The observations may not determine the state, or more steps may help.",
    ),
    "out_of_range": (
        0.05,
        "The value lies outside what the logged rewards can add up to, by {value:.0%} of that "
        "range.",
    ),
    "no_reward": (0.0, "Every logged reward is 0, so the logs do not show what a reward is worth."),
    "convergence": (
        0.1,
        "The fit has not converged: its last updates moved the value by {value:.0%} of its scale. "
        "More steps may help.",
    ),
    "effective_sample_size": (
        1.0,
        "The importance ratios leave an effective sample size that is {value:.3g} times too small.",
    ),
    "mean_ratio": (
        0.1,
        "The importance weights should average 1, and miss that by {value:.3g} beyond their "
        "standard error: the logs lack much of what the policy does, or their probabilities are "
        "wrong.",
    ),
    "disagreement": (
        0.1,
        "The estimators disagree by {value:.0%} of the value's scale beyond their own errors.",
    ),
    "fit_error": (
        0.13,  # an estimate that is this much too high is 15% above the true value
        "The estimate is imprecise: its errors, apart from the start states, are {value:.0%} of "
        "the value's scale.",
    ),
    "interval_width": (
        0.2,
        "The logs say too little: the interval's half-width is {value:.0%} of the value's scale.",
    ),
}


@dataclass(frozen=True)
class Diagnostic:
    """One check of an estimate.

    Attributes:
        code: the check's name, such as "unsupported_actions".
        value: what was measured. The check fails above `limit`, and for NaN.
    """

    code: str
    value: float

    @property
    def limit(self) -> float:
        """The largest value that passes."""
        return _CHECKS[self.code][0]

    @property
    def passed(self) -> bool:
        """Whether `value` is within `limit`."""
        return self.value <= self.limit

    @property
    def message(self) -> str:
        """The result as a sentence."""
        if self.passed:
            return f"{self.code} is {self.value:.3g}, within its limit of {self.limit:g}."
        if self.value != self.value:
            return f"The check {self.code} gave NaN."
        return _CHECKS[self.code][1].format(value=self.value)
