import logging
import sys

import pytest


@pytest.fixture(autouse=True)
def _isolated(in_process, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    logging.disable(logging.INFO)  # Lightning's handler keeps the stream of an earlier test
    yield
    logging.disable(logging.NOTSET)
