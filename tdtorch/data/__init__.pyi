from .batch import Batch as Batch
from .logs import read_logs as read_logs
from .replay_buffer import ReplayBuffer as ReplayBuffer
from .transitions import EmphasisRows as EmphasisRows
from .transitions import Transitions as Transitions
