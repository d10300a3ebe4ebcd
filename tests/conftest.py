import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=40, derandomize=True, database=None, deadline=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture
def folder(tmp_path):
    """A place for a run that does not exist yet."""
    return tmp_path / "run"
