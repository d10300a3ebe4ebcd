import functools
import gc
import importlib.metadata

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=30, derandomize=True, database=None, deadline=None)
settings.load_profile("quick")
torch.set_num_threads(1)
importlib.metadata.version = functools.cache(importlib.metadata.version)  # a tenth of a tiny run's time


def pytest_collection_finish():
    gc.freeze()  # or the collector keeps walking through all that torch has imported


@pytest.fixture
def folder(tmp_path):
    """A place for a run that does not exist yet."""
    return tmp_path / "run"
