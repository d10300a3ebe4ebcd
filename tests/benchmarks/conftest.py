"""The set-up that the tests of sweeps share."""

import pytest
from stand_ins import SUITE, in_this_process

from benchmarks.sweeping import processes


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "POLL_SECONDS", 0.01)
    (tmp_path / "suite.toml").write_text(SUITE)
    return tmp_path


@pytest.fixture
def started(monkeypatch):
    return in_this_process(monkeypatch)
