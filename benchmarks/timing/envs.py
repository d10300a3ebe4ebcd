"""Slow environments, on which speed.py measures --parallel-envs."""

import time
from typing import Any

import gymnasium as gym

STEP_SECONDS = 0.005


class Sleeping(gym.Wrapper[Any, Any, Any, Any]):
    """Pendulum, whose every step waits as if for a remote simulator."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1", disable_env_checker=True))

    def step(self, action: Any) -> Any:
        self.delay()
        return self.env.step(action)

    def delay(self) -> None:
        time.sleep(STEP_SECONDS)


class Computing(Sleeping):
    """Pendulum, whose every step keeps a core busy."""

    def delay(self) -> None:
        end = time.thread_time() + STEP_SECONDS  # by the wall clock, waiting for a core would count as work
        while time.thread_time() < end:
            sum(range(1000))
