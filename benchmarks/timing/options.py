"""The flags of speed.py."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

PartName = Literal["throughput", "compiling", "solve", "batched", "stepping", "parallel"]
Library = Literal["plainrl", "compiled", "sb3", "sbx"]  # the second is plainrl with --compile


@dataclass(kw_only=True)
class Args:
    parts: tuple[PartName, ...] = get_args(PartName)  # what to measure
    cases: tuple[str, ...] = ("*",)  # by name, or by a pattern such as 'ppo*'
    libraries: tuple[Library, ...] = get_args(Library)  # the first two need no peer installed
    rounds: int = 3  # runs of each library, for all parts but solve and batched
    seeds: int = 5  # runs of each library, for solve and batched
    scale: float = 1.0  # multiplies the stretch that throughput, compiling and parallel time
    device: Literal["cpu", "cuda"] = "cpu"  # where every library learns; cuda is for throughput and compiling
    core: int | None = None  # the one that every run is pinned to; by default the last. parallel adds one
    out: Path | None = None  # a JSON file of raw numbers; the rounds that it already holds are not run again
    show: Path | None = None  # run nothing, and print the tables of a file that --out wrote
