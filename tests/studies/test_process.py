import os
from functools import partial
from pathlib import Path

import pytest

from tdtorch.studies import process


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_parallel_calls_all_complete_and_raise_their_errors(monkeypatch):
    def write_process_id(name):
        Path(name).write_text(str(os.getpid()))

    monkeypatch.setattr(process, "_is_fork_safe", True)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    process.call_in_parallel([partial(write_process_id, name) for name in "abc"])
    assert [Path(name).read_text() == str(os.getpid()) for name in "abc"] == [True, False, True]
    with pytest.raises(FileNotFoundError):
        process.call_in_parallel([partial(write_process_id, name) for name in ("a", "absent/b")])
