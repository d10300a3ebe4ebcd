"""A series of episodes, which is the same for every policy that plays it with the same seed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import gymnasium as gym
import torch

from plainrun.arrays import Env
from plainrun.errors import BadInput
from plainrun.isolation import build_apart, episode_seed
from plainrun.policies import play
from plainrun.randomness import preserved_random_state, seed_globally

from .options import PlayArgs

Step = tuple[Any, Any, float, Any, bool, bool]  # as `play` gives it


class Player(Protocol):
    """A saved policy, or a hand-made one."""

    def __call__(self, obs: Any) -> Any: ...
    def reset(self) -> None: ...


def series(env: Env, player: Player, args: PlayArgs) -> Iterator[Iterator[Step]]:
    for number in range(args.episodes):
        seed_globally(episode_seed("evaluate", args.seed, number, 1))  # for the player's own draws
        yield play(env, player, episode_seed("evaluate", args.seed, number), first=number == 0)


class Renewed(gym.Wrapper[Any, Any, Any, Any]):
    """Builds the environment anew for each series, since a seed does not rewind one that counts its days."""

    def __init__(self, build: Callable[[], Env]) -> None:
        super().__init__(build())
        self.build, self.used = build, False

    def reset(self, *, seed: int | None = None, **kwargs: Any) -> Any:
        if self.used and seed is not None:
            self.env.close()
            self.env = self.build()
        self.used = True
        return self.env.reset(seed=seed, **kwargs)


@contextmanager
def opened_env(make: Callable[..., Env], seed: int, render_mode: str | None) -> Iterator[Env]:
    """An environment to play series in. Afterwards the caller's random numbers are as they were."""

    def build() -> Env:
        return make_shown(make, render_mode) if render_mode else make()

    with (
        preserved_random_state(torch.device("cpu")),
        Renewed(lambda: build_apart(episode_seed("evaluate", seed), build)) as env,
    ):
        yield env


def make_shown(make: Callable[..., Env], render_mode: str) -> Env:
    needs = f'it must take render_mode={render_mode!r}, and list that in metadata["render_modes"]'
    try:
        env = make(render_mode=render_mode)
    except BadInput as error:
        make().close()  # if this fails too, drawing is not the cause
        raise BadInput(f"{str(error).splitlines()[0]}\nTo be shown, {needs}.") from error
    if render_mode not in env.metadata.get("render_modes", ()):
        env.close()
        raise BadInput(f"the environment cannot be shown: {needs}")
    return env
