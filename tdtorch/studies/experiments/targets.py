"""The trained policies that evaluation experiments evaluate."""

from pathlib import Path
from typing import Any

from tdtorch.studies.experiments.gym_settings import EvaluationExperimentSettings

# The seed is one that no study reports.
TRAINING_SETTINGS: dict[str, Any] = {
    "methods": ["off-pac"],
    "seeds": [1_000_000],
    "steps": EvaluationExperimentSettings.model_fields["policy_steps"].default,
    "actor_lr": 1e-3,
    "evaluations": 1,
}


def get_policy_path(task: str) -> Path:
    """Return where the package has a task's policy, if it does: training varies by processor."""
    return Path(__file__).parents[1] / "policies" / f"{task}.pt"
