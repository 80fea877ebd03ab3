"""The result rows of the finite experiments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DIVERGENCE_FACTOR = 1e6  # a run has diverged once its error is this multiple of the problem's scale


def build_rows(
    metric: str, values: NDArray[Any], seeds: Sequence[int], steps: Sequence[int], **columns: Any
) -> pd.DataFrame:
    """Return the rows of `values` [seeds, steps], with a `diverged` row for each."""
    index = pd.MultiIndex.from_product(
        [[metric, "diverged"], seeds, steps], names=["metric", "seed", "step"]
    )
    cells = np.concatenate([values, np.isnan(values)], axis=None)
    return pd.DataFrame({**columns, "value": cells}, index).reset_index()
