"""Reading logs into `Transitions`."""

from typing import Any

from tdtorch.data.readers.loading import load_log
from tdtorch.data.transitions import Transitions


def read_logs(
    source: Any, *, time_limit: int | None = None, log_prob: str | None = None, ordered: bool = True
) -> Transitions:
    """Read and validate logs. Nothing in them is unpickled, imported or downloaded.

    Args:
        source: `Transitions`, a mapping of arrays, a DataFrame, a `MinariDataset` or its id, or
            the path of an .npz, HDF5, CSV or Parquet file or of a Minari directory.
        time_limit: the task's maximum episode length, for logs that do not distinguish truncations
            from terminations.
        log_prob: the name that holds the behaviour's log-probabilities, if it is not a usual one.
        ordered: whether to check that each `next_obs` is the following `obs` within an episode.

    Returns:
        The transitions in time order, without padding rows. docs/log-formats.md has the rules.

    Raises:
        ValueError: for invalid or ambiguous logs, with the file, the column and the row.
        FileNotFoundError: if `source` is neither a file nor a local Minari dataset.

    >>> logs = {"state": [0, 1, 0, 1], "reward": [0, 1, 0, 2], "done": [0, 1, 0, 1]}
    >>> read_logs(logs, time_limit=5).terminated.tolist()
    [False, True, False, True]
    """
    if not isinstance(source, Transitions):
        return load_log(source, Transitions, time_limit, log_prob, ordered)
    fields = vars(source) | {"observation_space": source.observation_space}
    result = load_log(fields, Transitions, time_limit, None, ordered)
    return source if len(result) == len(source) else result.to(source.obs.device)
