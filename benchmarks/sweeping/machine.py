"""The commit and the hardware that a run is recorded with."""

import importlib.metadata
import os
import platform
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from ..playing import scripts


def commit(script: Path) -> str:
    """The checkout's commit, or else the installed version."""
    git = ["git", "--no-optional-locks", "-C", str(scripts.HOME)]
    if (scripts.HOME / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            head = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()
            edits = subprocess.check_output([*git, "status", "-s", "common.py", f"algos/{script.name}"])
            return f"{head} with edits" if edits else head
    with suppress(importlib.metadata.PackageNotFoundError):
        return f"plainrl {importlib.metadata.version('plainrl')}"
    return "unknown"


def hardware(device: str) -> str:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):  # only Linux names the model
        cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    gpu = f", {torch.cuda.get_device_name()}" if "cuda" in device and torch.cuda.is_available() else ""
    return f"{cpu}, {cores()} cores{gpu}, {platform.system()}"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
