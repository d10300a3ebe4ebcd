"""One run in several processes, under torchrun.

Each has its own copies and random actions, and all have the same networks. The first keeps the folder and
evaluates. After each iteration all exchange their episodes and their own state, so it can save alone.
"""

import datetime
import io
import itertools
import operator
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # before the group starts, or it keeps it alive and the exit can abort
from torch import Tensor, nn

from plainrun.adapters.resuming import load, read_last
from plainrun.copies import episode_seed
from plainrun.errors import require, say
from plainrun.evaluation import random_state
from plainrun.files import pack
from plainrun.flags import RunArgs
from plainrun.logs import charted
from plainrun.run import Run
from plainrun.spaces import Spaces

PATIENCE = datetime.timedelta(days=1)  # for the first to evaluate; a process that dies is noticed at once


def joined(rows: Tensor) -> Tensor:
    if not dist.is_initialized():
        return rows
    parts = [rows.new_empty(rows.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rows.contiguous())
    return torch.cat(parts)


def exchanged(value: Any) -> list[Any]:
    """Every process's value. It travels as a checkpoint would, so nothing from the network runs as code."""
    torch.save(pack(value), file := io.BytesIO())
    sent = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    sizes = joined(torch.tensor([len(sent)]))
    rows = joined(nn.functional.pad(sent, (0, int(sizes.max()) - len(sent)))[None])
    files = [io.BytesIO(row[:size].numpy().tobytes()) for row, size in zip(rows, sizes, strict=True)]
    return [torch.load(file, map_location="cpu", weights_only=True) for file in files]


def from_first(value: Any) -> Any:
    return exchanged(None if dist.get_rank() else value)[0]


def is_network(item: Any) -> bool:
    return isinstance(item, nn.Module) and bool([*item.parameters()])


class SharedRun(Run):
    def __init__(self, args: RunArgs, script: str, *more: Any, distributed: bool = False, **kwargs: Any):
        name = Path(script).name
        require(distributed, f"{name} trains in one process: start it without torchrun, or use ppo.py")
        require(not args.compile, "--compile is for one process: drop it, or start without torchrun")
        self.rank, self.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if args.device == "cuda" and torch.cuda.is_available():
            gpus, index = torch.cuda.device_count(), int(os.environ["LOCAL_RANK"])
            require(index < gpus, f"each process needs a GPU of its own: use --nproc-per-node {gpus}")
            torch.cuda.set_device(index)
        super().__init__(args, script, *more, **kwargs)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo", timeout=PATIENCE
        )
        self.cleanup.callback(dist.destroy_process_group)
        resuming, path, spaces = from_first(
            (self.folder.resuming, str(self.folder.path), self.spaces.description)
        )
        self.folder.path = Path(path)
        require(resuming == self.folder.resuming, f"to resume, every node must see {self.folder.path}")
        self.spaces, self.evaluator.processes = Spaces(**spaces), self.ranks
        self.episodes: list[tuple[Any, ...]] = []  # that have ended here since the last iteration
        self.own_states: list[Any] = []  # of all the processes, after that iteration

    def add_episodes(self, returns: list[float], lengths: list[int], infos: list[dict[str, Any]]) -> None:
        self.episodes.append((self.step, returns, lengths, [*map(charted, infos)]))

    def share_gradients(self, parameters: Any) -> None:
        gradients = [weight.grad for weight in parameters if weight.grad is not None]
        total = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(total)
        for gradient, part in zip(gradients, total.split([it.numel() for it in gradients]), strict=True):
            torch.div(part.view(gradient.shape), self.ranks, out=gradient)

    def own_state(self) -> dict[str, Any]:
        shared = [name for name, it in self.state.items() if is_network(it) or hasattr(it, "param_groups")]
        state = {name: item for name, item in self.state.items() if name not in shared}
        return {"state": state, "random": random_state(self.accelerators)}

    def open(self) -> bool:
        for network in filter(is_network, self.state.values()):  # processors may round its start differently
            network.load_state_dict(from_first(network))
        if self.rank:
            torch.manual_seed(episode_seed("train", self.args.seed, self.rank))
        self.own_states = exchanged(self.own_state())
        if self.args.dry_run and self.rank:
            sys.exit(0)
        opened, self.stop_early = from_first(None if self.rank else (super().open(), self.stop_early))
        if opened and self.rank:
            self.catch_signals()
            if self.folder.resuming:
                saved = read_last(self.folder)
                self.step, own = saved["step"], saved["ranks"][self.rank]
                load(self, saved | {"state": saved["state"] | own["state"], "random": own["random"]})
        if opened:
            self.own_states = exchanged(self.own_state())
            self.follow_first()
        return bool(opened)

    def end_iteration(self) -> None:
        reports = exchanged((self.episodes, self.signal, self.own_state()))
        self.episodes = []
        if self.rank:
            return self.follow_first()
        episodes, signals, own_states = zip(*reports, strict=True)
        self.signal, self.own_states = max(signals), list(own_states)
        step_of = operator.itemgetter(0)
        for step, together in itertools.groupby(sorted(itertools.chain(*episodes), key=step_of), step_of):
            _, *fields = zip(*together, strict=True)
            self.logs.add_episodes(step, self.train_seconds, *([*itertools.chain(*it)] for it in fields))
        super().end_iteration()
        self.follow_first()

    def follow_first(self, signal: int = 0) -> None:
        """The others end when the first does."""
        finished, signal = from_first((self.finished, signal))
        if self.rank and signal:
            sys.exit(128 + signal)
        self.stop_early |= bool(self.rank and finished)

    def stop_if_signalled(self) -> None:
        if self.signal:
            self.save_last()
            with suppress(RuntimeError):  # during the final evaluation, they have ended already
                self.follow_first(self.signal)
            say(f"Resume it under torchrun, with {self.ranks} processes.")
        super().stop_if_signalled()

    def save_last(self, **extra: Any) -> None:
        super().save_last(ranks=self.own_states, **extra)

    def leave(self, *args: Any, **kwargs: Any) -> None:
        if self.failure and not self.rank:  # the others' state is from the same moment as the bookmark
            super().leave(*args, **kwargs)

    def report(self) -> None:
        if not self.rank:
            super().report()
