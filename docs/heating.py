"""A heat pump that pays for electricity by the hour, and its thermostat. docs/applied.md uses both."""

from typing import Any

import gymnasium as gym
import numpy as np

SPLITS = {"train": slice(0, 300), "validation": slice(300, 350), "test": slice(350, 400)}  # of the days
COLDEST, WARMEST = 20.0, 23.0  # °C that the people at home accept
DISCOMFORT = 100.0  # cents an hour for each °C beyond those
CAPACITY, LEAK = 5.0, 0.15  # kWh to warm the house by 1 °C; kW lost for each °C above outdoors
MOST_POWER = 3.0  # kW of electricity
FORECAST = 8  # hours for which the price is shown


def load_days(count: int = 400) -> tuple[np.ndarray, np.ndarray]:
    """°C outdoors and cents a kWh, each [day, hour]. These are made up; yours would come from a file."""
    rng, hour = np.random.default_rng(0), np.arange(24 + FORECAST) % 24

    def daily(low: float, high: float) -> np.ndarray:
        return rng.uniform(low, high, (count, 1))

    def bump(at: np.ndarray, width: float) -> np.ndarray:
        return np.exp(-(((hour - at) / width) ** 2))

    outdoors = daily(-4, 8) + daily(1, 5) * np.cos((hour - 15) * np.pi / 12)
    rush_hours = daily(5, 30) * bump(daily(7, 9), 2) + daily(10, 45) * bump(daily(17, 20), 2.5)
    sunshine = daily(0, 12) * bump(daily(12, 14), 2.5)
    return outdoors, daily(16, 26) + rush_hours - sunshine + rng.normal(0, 1, outdoors.shape)


def efficiency(outdoors: Any) -> Any:
    """kW of heat for each kW of electricity."""
    return 3 + 0.08 * outdoors


def one_hour(indoors: Any, outdoors: Any, price: Any, power: Any) -> tuple[Any, Any]:
    """The temperature afterwards, and the cost in cents."""
    indoors = indoors + (power * efficiency(outdoors) - LEAK * (indoors - outdoors)) / CAPACITY
    return indoors, price * power + DISCOMFORT * abs(indoors - np.clip(indoors, COLDEST, WARMEST))


class House(gym.Env):
    """An episode is a day. Training draws its days at random, and the other splits take theirs in order."""

    def __init__(self, split: str = "train") -> None:
        self.outdoors, self.prices = (table[SPLITS[split]] for table in load_days())
        self.shuffled, self.day = split == "train", -1
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (3 + FORECAST,))
        self.action_space = gym.spaces.Box(0, MOST_POWER, (1,))

    def observe(self) -> np.ndarray:
        prices = self.prices[self.day, self.hour : self.hour + FORECAST]
        return np.array([self.hour, self.indoors, self.outdoors[self.day, self.hour], *prices], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        days, following = len(self.prices), self.day + 1 if seed is None else 0
        self.day = self.np_random.integers(days) if self.shuffled else following % days
        self.hour, self.indoors = 0, COLDEST
        return self.observe(), {}

    def step(self, action: np.ndarray) -> Any:
        now = self.day, self.hour
        self.indoors, cost = one_hour(self.indoors, self.outdoors[now], self.prices[now], action[0])
        self.hour += 1
        return self.observe(), -cost, self.hour == 24, False, {}


def thermostat(obs: np.ndarray) -> float:
    """Just the power that keeps the house at the coldest temperature accepted."""
    _, indoors, outdoors, *_ = obs
    heat = CAPACITY * (COLDEST - indoors) + LEAK * (indoors - outdoors)
    return np.clip(heat / efficiency(outdoors), 0, MOST_POWER)
