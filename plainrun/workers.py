"""Copies in processes of their own."""

import functools
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import gymnasium as gym

from plainrun.arrays import Env
from plainrun.copies import Isolated
from plainrun.errors import BadInput, RunFailed, require
from plainrun.randomness import seed_globally
from plainrun.signals import STOP_SIGNALS


class Worker(Isolated):
    """A copy in a process of its own. Its results go back as they are, unbatched and uncast."""

    def __init__(self, build: Callable[[int], Env], index: int, parent: int) -> None:
        if os.getpid() != parent:  # the parent builds one too, for its spaces
            for number in STOP_SIGNALS:  # the parent needs us until it has saved
                signal.signal(number, signal.SIG_IGN)
            threading.Thread(target=self.follow_parent, daemon=True).start()
        super().__init__(build(index))
        self.index = index

    def follow_parent(self) -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        seed_globally(seed)  # or every worker would draw the same numbers from torch
        return super().reset(seed=seed)

    def serve(self, method: str, requests: dict[int, dict[str, Any]]) -> Any:
        """Every worker gets every request, and answers the one with its own index."""
        try:
            return getattr(self, method)(**requests[self.index]) if self.index in requests else None
        except BadInput:
            raise
        except Exception:  # as text, since not every exception can be rebuilt in the parent
            raise RuntimeError(f"copy {self.index} failed:\n{traceback.format_exc()}") from None


def ask_workers(workers: Any, method: str, requests: dict[int, dict[str, Any]]) -> Any:
    try:
        return workers.call("serve", method, requests)
    except (EOFError, ConnectionError) as error:
        raise RunFailed("an environment's process died; any last.pt is the last good checkpoint") from error


class Remote(NamedTuple):
    """One Worker, as its Episode sees it."""

    workers: gym.vector.AsyncVectorEnv
    number: int

    def reset(self, seed: int) -> Any:
        return ask_workers(self.workers, "reset", {self.number: {"seed": seed}})[self.number]

    def step(self, action: Any) -> Any:
        return ask_workers(self.workers, "step", {self.number: {"action": action}})[self.number]


def start_workers(run: Any, count: int) -> Any:
    require(count <= 512, "--parallel-envs starts at most 512 processes: lower --num-envs")
    builders = [functools.partial(Worker, run.build_env, index, os.getpid()) for index in range(count)]
    workers: Any = gym.vector.AsyncVectorEnv(builders, shared_memory=False)
    for process in workers.processes:
        process.terminate = process.kill  # as they ignore SIGTERM
        run.cleanup.callback(process.kill)

    @run.cleanup.callback
    def close() -> None:
        with suppress(OSError, EOFError):  # from a worker that has died
            workers.close(timeout=1)
        workers.closed = True

    return workers
