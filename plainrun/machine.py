"""What a run asks of its machine: memory, a device and threads."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

from plainrun.errors import BadInput, NoRoom
from plainrun.flags import RunArgs
from plainrun.randomness import seed_globally


def available_memory() -> float:
    """The machine's bytes or, under Slurm or in a container, the lowest limit of this process's cgroups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else math.inf]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2])
            for level in (group, *group.parents):
                for name in (f"{level}/memory.max", f"/memory{level}/memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):
                        limits.append(int(Path(f"/sys/fs/cgroup{name}").read_text()))
    return min(limits)


def require_memory(size: int, user: str = "replay", flags: str = "--buffer-size") -> None:
    memory = available_memory()
    if size >= memory:
        raise NoRoom(f"{user} needs {size / 1e9:,.1f} GB of {memory / 1e9:.1f}: lower {flags}")


def prepare_process(args: RunArgs) -> torch.device:
    """Set the seeds and the threads, and give the device."""
    try:
        device = torch.device(args.device)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadInput(f"--device {args.device} is not available here: try --device cpu") from error
    torch.set_num_threads(args.threads)
    seed_globally(args.seed)
    torch.manual_seed(args.seed)  # on every device
    return device
