"""The running statistics of Gymnasium's `NormalizeObservation` and `NormalizeReward`."""

import copy
from collections.abc import Sequence

import gymnasium
import numpy as np
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from gymnasium.wrappers.utils import RunningMeanStd

# By the wrapper's index, counted from the outermost. It is empty for most tasks.
Normalization = dict[int, RunningMeanStd]


def get_normalization(layers: Sequence[gymnasium.Env]) -> Normalization:
    """Return the live statistics of the wrappers that are updating theirs."""
    return {
        index: getattr(layer, _get_attribute_name(layer))
        for index, layer in enumerate(layers)
        if isinstance(layer, NormalizeObservation | NormalizeReward) and layer.update_running_mean
    }


def freeze_normalization(layers: Sequence[gymnasium.Env], normalization: Normalization) -> None:
    """Give the wrappers a copy of these statistics, and stop their updates."""
    for index, statistics in normalization.items():
        layer = layers[index]
        setattr(layer, _get_attribute_name(layer), copy.deepcopy(statistics))
        layer.update_running_mean = False  # type: ignore[attr-defined]


def pool_normalization(copies: Sequence[Normalization]) -> Normalization:
    """Return the statistics of all these copies' data together."""
    pooled = copy.deepcopy(copies[0])
    for other in copies[1:]:
        for index, statistics in other.items():
            moments = np.asarray(statistics.mean), np.asarray(statistics.var), statistics.count
            pooled[index].update_from_moments(*moments)
    return pooled


def _get_attribute_name(layer: gymnasium.Env) -> str:
    return "obs_rms" if isinstance(layer, NormalizeObservation) else "return_rms"
