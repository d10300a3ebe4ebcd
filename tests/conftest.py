import functools
import gc
import importlib.metadata
import shutil
import sys

import gymnasium as gym
import pytest
import support
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=30, derandomize=True, database=None, deadline=None)
settings.load_profile("quick")
torch.set_num_threads(1)
importlib.metadata.version = functools.cache(importlib.metadata.version)  # a tenth of a tiny run's time


def pytest_collection_finish():
    gc.freeze()  # or the collector keeps walking through all that torch has imported


@pytest.fixture(autouse=True)
def temporary_imports(tmp_path_factory):
    """Forgets what a test imported from temporary folders, since a later one may use the same names."""
    temporary, search_path, known = str(tmp_path_factory.getbasetemp()), list(sys.path), set(sys.modules)
    registered = dict(gym.registry)
    yield
    gym.registry.update(registered)  # a run's copy of an environment's module registers its ids again
    for name in sys.modules.keys() - known:
        if temporary in repr(getattr(sys.modules[name], "__spec__", None)):  # a package's has its folders
            del sys.modules[name]
    sys.path[:] = search_path


@pytest.fixture
def folder(tmp_path):
    """A place for a run that does not exist yet."""
    return tmp_path / "run"


@pytest.fixture(scope="session")
def halfway_original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("halfway_original")
    support.crash_at(60, "ppo", folder, checkpoint_every=48, eval_every=48, eval_episodes=1)
    return folder


@pytest.fixture
def halfway(halfway_original, folder):
    """A run of ppo.py that was last saved at step 48 of 96."""
    return shutil.copytree(halfway_original, folder)
