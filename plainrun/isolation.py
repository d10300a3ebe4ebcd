"""Keeps an environment's random numbers apart from training's, and tied to the run's seed."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from plainrun.arrays import Env

T = TypeVar("T")

SEED_STREAMS = ("train", "select", "report", "evaluate")  # each purpose has its own episodes


def episode_seed(stream: str, *key: int) -> int:
    return int(np.random.SeedSequence([SEED_STREAMS.index(stream), *key]).generate_state(1)[0]) // 2


@contextmanager
def seeded_libraries(seed: int) -> Iterator[None]:
    """Inside, the global generators of Python and torch follow this seed, and so does fresh entropy.

    Many environments call `default_rng(seed)` or `random.seed(seed)` in each reset, which for None no run
    could repeat. Python's is not put back: no script draws from it, and the episode's steps may.
    """
    torch = sys.modules.get("torch")  # a worker has it only if its environment does
    source: Any = np.random.bit_generator
    entropy, seed_python, torch_state = source.randbits, random.seed, torch and torch.get_rng_state()
    source.randbits = random.Random(seed).getrandbits
    random.seed = lambda a=None, version=2: seed_python(seed if a is None else a, version)
    random.seed()
    if torch:
        torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        source.randbits, random.seed = entropy, seed_python
        if torch:
            torch.set_rng_state(torch_state)


class Isolated:
    """Gives an environment a copy of each action, and global random numbers that are its own to reseed."""

    def __init__(self, env: Env) -> None:
        self.env, self.generator = env, np.random.MT19937(0)

    def apart(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        ours = np.random.mtrand.get_bit_generator()
        np.random.mtrand.set_bit_generator(self.generator)
        try:
            return function(*args, **kwargs)
        finally:
            np.random.mtrand.set_bit_generator(ours)

    def reset(self, seed: int, first: bool = True) -> Any:
        """As Gymnasium prescribes, only a first episode is given its seed. Global generators always are."""
        with seeded_libraries(seed):
            self.apart(np.random.seed, seed)
            return self.apart(self.env.reset, seed=seed if first else None)

    def step(self, action: Any) -> Any:
        return self.apart(self.env.step, action.copy() if isinstance(action, np.ndarray) else action)


def build_apart(seed: int, build: Callable[[], T]) -> T:
    """A constructor may draw from the global generators, or reseed them, without touching training's."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with seeded_libraries(seed):
            np.random.seed(seed)
            return build()
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
