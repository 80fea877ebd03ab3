"""Transitions, the file formats of logs, and a replay memory for populations."""

from tdtorch.data.logs import read_logs
from tdtorch.data.replay import Replay
from tdtorch.data.transitions import EmphasisRows, Transitions

__all__ = ["EmphasisRows", "Replay", "Transitions", "read_logs"]
