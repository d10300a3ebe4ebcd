"""What the scripts share that affects learning: environments, normalisers, samplers, buffers and returns.

Networks, losses and training loops are in the scripts. Flags, checkpoints, logs and evaluation are in
plainrun/, which can go unread: scripts reach it through the names that are imported here.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from plainrun.arrays import Array
from plainrun.cameras import Camera
from plainrun.datasets import Dataset, split_by_episode
from plainrun.environments import make_env
from plainrun.errors import BadInput, RunFailed, clear_errors, require, say
from plainrun.flag_types import (
    Count,
    EnvSource,
    Fraction,
    Json,
    Location,
    NonNegative,
    Positive,
    Real,
    Size,
    Sizes,
)
from plainrun.flags import RunArgs, parse
from plainrun.goals import Goals
from plainrun.images import ScalePixels, in_pieces, trunk
from plainrun.machine import require_memory
from plainrun.masks import ActionMask
from plainrun.optimizers import OptimizerName, make_optimizer
from plainrun.policies import LONGEST_EPISODE, Policy, load_policy
from plainrun.range_test import find_lr
from plainrun.run import Run
from plainrun.spaces import Spaces
from plainrun.state import as_tensor

__all__ = [  # noqa: RUF022
    "Run", "RunArgs", "parse", "Spaces", "make_env", "ActionMask", "Policy", "load_policy", "LONGEST_EPISODE",
    "Camera", "ScalePixels", "trunk", "in_pieces", "make_optimizer", "OptimizerName", "Array",
    "Dataset", "split_by_episode", "find_lr", "Goals",
    "Count", "EnvSource", "Fraction", "Json", "Location", "NonNegative", "Positive", "Real", "Size", "Sizes",
    "BadInput", "RunFailed", "clear_errors", "require", "require_memory", "say",
]  # fmt: skip

T = TypeVar("T")


class Transition(NamedTuple, Generic[T]):
    """One step of every copy as arrays [copies, ...], or a rollout as tensors [steps, copies, ...]."""

    obs: T
    action: T  # as the network gave it, before any clipping
    reward: T
    next_obs: T  # at an episode's end, its last observation and not the next episode's first
    terminated: T  # a true terminal state, which is worth nothing
    ended: T  # terminated or out of time
    age: T  # steps from the episode's start to `obs`


class Envs:
    """Copies of an environment, each reset when its episode ends, so that no false transition appears.

    `obs` and `age` are what each copy shows now. Scaled rewards and lost lives change what is learned from,
    and not the logs.
    """

    runs_users_code = True  # so an exception while resuming is the environment's, not a misfit

    def __init__(
        self, run: Run, count: int = 1, reward_scale: float = 1, terminal_on_life_loss: bool = False
    ):
        self.run, self.reward_scale, self.terminal_on_life_loss = run, reward_scale, terminal_on_life_loss
        run.require_room_for(count)
        self.copies = run.copies
        self.copies.start(count, run.spaces)
        self.observe()

    def observe(self) -> None:
        self.run.check_finite("observation", self.copies.obs)
        self.obs, self.age = torch.from_numpy(self.copies.obs).to(self.run.device), self.copies.age

    def step(self, action: Tensor | Array) -> Transition[Array]:
        action = action.numpy(force=True) if isinstance(action, Tensor) else action
        obs, age = self.copies.obs, self.age
        next_obs, reward, terminated, ended, _ = outcome = self.run.advance(action)
        if self.terminal_on_life_loss:
            terminated = terminated | self.copies.lost_life()
            ended = ended | terminated
        reward = self.reward_scale * (np.sign(reward) if self.run.atari else reward)
        self.copies.restart(outcome)
        self.observe()
        return Transition(obs, action, reward.astype(np.float32), next_obs, terminated, ended, age)

    @property
    def infos(self) -> Sequence[dict[str, Any]]:
        """Each copy's info from the latest step, even if that ended an episode."""
        return self.copies.infos

    @property
    def obs_infos(self) -> Sequence[dict[str, Any]]:
        """The info that came with each `obs`: where an episode has just ended, the new one's first."""
        return self.copies.current_infos()

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every copy, and give the results."""
        return self.copies.call(name, *args, **kwargs)

    def state_dict(self) -> Any:
        return self.copies.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.copies.load_state_dict(state)
        self.observe()


class Normalizer(nn.Module):
    """Standardises features by all that `update` has seen. As a module, it is saved with its network."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    std: Tensor

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        if enabled:
            self.register_buffer("count", torch.tensor(0))
            self.register_buffer("mean", torch.zeros(size))
            self.register_buffer("variance", torch.zeros(size))
            self.register_buffer("std", torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10) if self.enabled else x

    def update(self, batch: Tensor) -> None:
        """Merge a batch's moments into the running ones (Chan, Golub and LeVeque, 1979)."""
        if self.enabled:
            batch = batch.reshape(-1, len(self.mean))
            self.count += len(batch)
            share, shift = len(batch) / int(self.count), batch.mean(0) - self.mean
            self.variance.add_(share * shift**2).lerp_(batch.var(0, correction=0), share)
            self.mean += share * shift
            self.std = self.spread()

    def spread(self) -> Tensor:
        """A constant feature has none, and dividing by its rounding errors would magnify any later change."""
        std, size = self.variance.sqrt(), self.mean.abs()
        return torch.where(std > 1e-6 * size + 1e-14, std, size.clamp(min=1))

    def after_init(self) -> None:
        """The weights on a feature that was constant are untrained, so keep it quiet if it now varies."""
        if self.enabled:
            self.std = self.spread()
            self.variance = torch.where(self.std > self.variance.sqrt(), self.std.square(), self.variance)


class ObsNormalizer(Normalizer):
    """A Normalizer for a network with convolutions, which leaves the images in an observation alone."""

    columns: Tensor

    def __init__(self, spaces: Spaces, enabled: bool = True) -> None:
        columns = torch.from_numpy(np.flatnonzero(spaces.is_vector))
        super().__init__(len(columns), enabled and len(columns) > 0)
        self.beside_images = self.enabled and bool(spaces.cameras)
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.beside_images:
            return x.index_copy(-1, self.columns, super().forward(x[..., self.columns]))
        return super().forward(x)

    def update(self, batch: Tensor) -> None:
        super().update(batch[..., self.columns] if self.beside_images else batch)


class RewardNormalizer(nn.Module):
    """Divides rewards by the running spread of their discounted sum, so that values stay near unit size.

    It divides by more if a reward so far would pass 10, or a discounted sum would pass `max_return`.
    """

    discounted_sum: Tensor
    largest: Tensor

    def __init__(self, num_envs: int, gamma: float, enabled: bool = True, max_return: float = math.inf):
        super().__init__()
        self.gamma, self.max_return, self.moments = gamma, max_return, Normalizer(1, enabled)
        self.register_buffer("discounted_sum", torch.zeros(num_envs))
        self.register_buffer("largest", torch.tensor(0.0))

    def forward(self, reward: Tensor, age: Tensor) -> Tensor:  # both [steps, copies], or [steps] of one copy
        if not self.moments.enabled:
            return reward
        carry = self.discounted_sum.numpy()
        sums = reward.numpy(force=True).reshape(-1, len(carry)).copy()
        self.largest.clamp_(min=float(np.abs(sums).max()))
        for t, continues in enumerate(age.numpy(force=True) > 0):
            carry = sums[t] = sums[t] + self.gamma * carry * continues
        self.largest.clamp_(min=10 * float(np.abs(sums).max()) / self.max_return)
        self.discounted_sum = torch.from_numpy(carry)
        self.moments.update(torch.from_numpy(sums))
        return self.scale(reward)

    def scale(self, reward: Tensor) -> Tensor:
        """For rewards that have been counted already. Unlike clipping, it keeps their order."""
        if not self.moments.enabled:
            return reward
        return reward / (max(float(self.moments.variance) ** 0.5, float(self.largest) / 10) or 1)

    def inherit(self, state: dict[str, Tensor]) -> bool:
        """With --init, go on from another run's moments, if both have any. Its episodes are its own."""
        if usable := state.keys() == self.state_dict().keys():
            self.load_state_dict(state | {"discounted_sum": self.discounted_sum})
        return usable


class RewardSize:
    """The mean size of the rewards that are not zero. Divided by this `unit`, their own does not matter.

    With `max_return`, the unit also keeps the largest discounted sum so far between a quarter of that and all
    of it. Returns that fill less of a categorical critic's support are lost between its atoms.
    """

    def __init__(self, enabled: bool = True, gamma: float = 0, max_return: float = math.inf) -> None:
        self.enabled, self.gamma, self.max_return = enabled, gamma, max_return
        self.total = self.largest_sum = 0.0
        self.count, self.discounted_sum = 0, np.zeros(1)

    def update(self, reward: Array, age: Array | int = 0) -> None:  # both [copies]
        self.total += float(np.abs(reward).sum(dtype=np.float64))
        self.count += int(np.count_nonzero(reward))
        if self.max_return < math.inf:
            self.discounted_sum = reward + self.gamma * self.discounted_sum * (age > 0)
            self.largest_sum = max(self.largest_sum, float(np.abs(self.discounted_sum).max()))

    @property
    def unit(self) -> float:
        if not (self.enabled and self.count):
            return 1.0
        mean = self.total / self.count
        tightest = self.largest_sum / self.max_return  # the unit in which that sum is just `max_return`
        return float(np.clip(mean, tightest, 4 * tightest)) if tightest else mean

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("total", "count", "largest_sum", "discounted_sum")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inherit(state)
        self.discounted_sum = state["discounted_sum"].numpy().copy()

    def inherit(self, state: dict[str, Any]) -> bool:
        """With --init, keep the unit that the critics have learned in."""
        self.total, self.count, self.largest_sum = state["total"], state["count"], state["largest_sum"]
        return self.enabled and self.count > 0


class Gaussian:
    """Independent normal distributions over [..., action_size]. torch.distributions takes twice as long."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mode, self.log_std, self.std = mean, log_std, log_std.exp()

    def sample(self) -> Tensor:
        return self.mode + self.std * torch.randn_like(self.mode)

    def log_prob(self, action: Tensor) -> Tensor:
        log_scale = self.log_std + 0.5 * math.log(2 * math.pi)
        return (-0.5 * ((action - self.mode) / self.std).square() - log_scale).sum(-1)

    def entropy(self) -> Tensor:
        """The mean over the batch."""
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()


class Categorical:
    """A softmax over each part of an action, which is [..., parts]. `choices` are the parts' sizes."""

    def __init__(self, logits: Tensor, choices: list[int]) -> None:
        self.parts = logits.split_with_sizes(choices, -1) if len(choices) > 1 else (logits,)

    @property
    def mode(self) -> Tensor:
        return torch.stack([logits.argmax(-1) for logits in self.parts], -1)

    def sample(self) -> Tensor:
        return torch.stack([sample_categorical(logits) for logits in self.parts], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        chosen = [part.log_softmax(-1).gather(-1, action[..., i, None]) for i, part in enumerate(self.parts)]
        return torch.cat(chosen, -1).sum(-1)

    def entropy(self) -> Tensor:
        """The mean over the batch."""
        log_probs = torch.cat([logits.log_softmax(-1) for logits in self.parts], -1)
        return -(log_probs.exp() * log_probs).sum(-1).mean()


Distribution = Gaussian | Categorical


def sample_categorical(logits: Tensor) -> Tensor:
    """An index drawn from each row's softmax: the argmax after Gumbel noise, quicker than `multinomial`."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1)


def minibatches(count: int, batch_size: int, epochs: int = 1) -> Iterator[Tensor]:
    """Indices that cover range(count) once an epoch, in a new order each time."""
    for _ in range(epochs):
        yield from torch.randperm(count).split(batch_size)


def stack(steps: Sequence[Transition[Array]], device: torch.device) -> Transition[Tensor]:
    """Consecutive steps as one rollout, each field of shape [steps, copies, ...]."""
    fields = [torch.from_numpy(np.array(field)).to(device) for field in zip(*steps, strict=True)]
    return Transition(*fields)


class Batch(NamedTuple):
    """Replayed transitions. The target for (obs, action) is reward + discount * value(next_obs)."""

    obs: Tensor
    action: Tensor
    reward: Tensor  # discounted and summed over up to n steps
    next_obs: Tensor
    discount: Tensor  # gamma to the number of those steps, or 0 at a terminal state
    indices: Array


class Replay:
    """A ring of the latest transitions, sampled uniformly, with n-step returns.

    Transition i is followed by i + num_envs, whose observation serves as its next one, so each is stored
    once; of stacked Atari frames, only the newest. An episode's last observation, whose slot goes to the next
    episode's first, moves to `finals`. Rewards are stored raw, and scaled as they are drawn.
    """

    copies_what_it_loads = True  # so a resume may hand it a checkpoint that is still on disk

    def __init__(
        self,
        run: Run,
        capacity: int,
        num_envs: int,
        gamma: float,
        n_step: int = 1,
        reward_size: RewardSize | None = None,
    ) -> None:
        self.reward_size = reward_size or RewardSize(enabled=False)
        spaces, self.device = run.spaces, run.device
        self.num_envs, self.gamma, self.n_step = num_envs, gamma, n_step
        self.depth = spaces.obs_shape[0] if spaces.stacked else 1  # frames in an observation
        self.capacity = math.ceil(capacity / num_envs) * num_envs
        self.slots = self.capacity + self.depth * num_envs  # with the oldest frames and the newest next_obs
        layout = {
            "frame": (spaces.obs_dtype, spaces.obs_shape[1:] if self.depth > 1 else spaces.obs_shape),
            "action": (np.float32, (spaces.action_size,)) if spaces.continuous else (np.int64, ()),
            "reward": (np.float32, ()),
            "terminated": (np.bool_, ()),
            "age": (np.int64, ()),
        }
        rows = dict.fromkeys(layout, self.slots)
        rows["frame"] = min(self.slots, run.args.total_steps + 2 * num_envs)  # all that a short run can fill
        require_memory(sum(rows[name] * np.dtype(kind).itemsize for name, kind in layout.items()))
        self.arrays = {name: np.zeros(rows[name], kind) for name, kind in layout.items()}
        self.extras: dict[str, Array] = {}
        self.finals: dict[int, Array] = {}
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def make_room(self, frames: int) -> None:
        while len(frame := self.arrays["frame"]) < min(frames, self.slots):
            self.arrays["frame"] = np.concatenate([frame, np.zeros_like(frame[: self.slots - len(frame)])])

    def add(self, step: Transition[Array], **extras: Any) -> None:
        """`extras` are a script's own fields, each [copies, ...], which `extra` gives back."""
        self.make_room(self.added + 2 * self.num_envs)
        arrays, frame = self.arrays, self.arrays["frame"]
        start, next_start = self.added % self.slots, (self.added + self.num_envs) % self.slots
        here, ahead = slice(start, start + self.num_envs), slice(next_start, next_start + self.num_envs)
        for slot in (start + np.flatnonzero(step.age == 0)).tolist():
            self.finals[slot] = frame[slot].copy()
        if self.added + self.num_envs >= self.slots:  # the oldest transitions are about to go
            for slot in (next_start + np.flatnonzero(arrays["age"][ahead] == 0)).tolist():
                self.finals.pop(slot, None)
        newest = np.s_[:, -1] if self.depth > 1 else ...
        frame[here], frame[ahead] = step.obs[newest], step.next_obs[newest]
        arrays["age"][here], arrays["age"][ahead] = step.age, step.age + 1
        for name in ("action", "reward", "terminated"):
            arrays[name][here] = getattr(step, name)
        for name, values in extras.items():
            values = as_tensor(name, values).numpy(force=True)
            require(values.shape[:1] == (self.num_envs,), f"{name} must have one row for each copy")
            if name not in self.extras:
                self.extras[name] = np.zeros((self.slots, *values.shape[1:]), np.float32)
            self.extras[name][here] = values
        self.added += self.num_envs
        self.reward_size.update(step.reward, step.age)

    def extra(self, name: str, indices: Array) -> Tensor:
        """A script's own field for a batch's `indices`, as float32. With n steps, it is the first step's."""
        return torch.from_numpy(self.extras[name][indices % self.slots]).to(self.device)

    def sample(self, batch_size: int) -> Batch:
        return self.gather(np.random.randint(self.added - len(self), self.added, batch_size))

    def gather(self, indices: Array) -> Batch:
        """The transitions with these indices, which count from the first one ever added."""
        reward, terminated, age = self.arrays["reward"], self.arrays["terminated"], self.arrays["age"]
        first, last = indices % self.slots, indices
        total, discount = reward[first], np.full(len(indices), self.gamma, np.float32)
        for _ in range(1, self.n_step):  # the window stops at an episode's end and at the write position
            following = last + self.num_envs
            continues = (age[following % self.slots] > 0) & ~terminated[last % self.slots]
            grows = continues & (following < self.added)
            last = np.where(grows, following, last)
            total += grows * discount * reward[last % self.slots]
            discount[grows] *= self.gamma
        last, after = last % self.slots, (last + self.num_envs) % self.slots
        obs, next_obs = self.observations(first, age[first]), self.observations(after, age[last] + 1)
        newest_frames = next_obs[:, -1] if self.depth > 1 else next_obs
        for row in np.flatnonzero(age[after] == 0).tolist():
            newest_frames[row] = self.finals[after[row]]
        fields = (
            obs,
            self.arrays["action"][first],
            total / self.reward_size.unit,
            next_obs,
            discount * ~terminated[last],
        )
        tensors = [torch.from_numpy(field).to(self.device) for field in fields]
        return Batch._make([*tensors, indices])

    def observations(self, slots: Array, age: Array) -> Array:
        if self.depth > 1:  # an episode's first frame stands in for those before it
            steps_back = np.minimum(np.arange(self.depth)[::-1], age[:, None])
            slots = (slots[:, None] - self.num_envs * steps_back) % self.slots
        return self.arrays["frame"].take(slots, axis=0)

    def state_dict(self) -> dict[str, Any]:
        filled = {name: array[: self.added + self.num_envs] for name, array in self.arrays.items()}
        finals = {"final_slots": np.array([*self.finals]), "finals": np.array([*self.finals.values()])}
        extras = {name: array[: self.added] for name, array in self.extras.items()}
        return filled | finals | {"extras": extras, "added": self.added, "reward_size": self.reward_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.make_room(len(state["frame"]))
        for name, array in self.arrays.items():
            array[: len(state[name])] = state[name].numpy()
        for name, saved in state["extras"].items():
            self.extras[name] = np.zeros((self.slots, *saved.shape[1:]), np.float32)
            self.extras[name][: len(saved)] = saved.numpy()
        self.finals = dict(zip(state["final_slots"].tolist(), state["finals"].numpy().copy(), strict=True))
        self.added = state["added"]
        self.reward_size.load_state_dict(state["reward_size"])

    def inherit(self, state: dict[str, Any]) -> bool:
        return self.reward_size.inherit(state["reward_size"])


class Priorities:
    """Proportional prioritised sampling from a Replay (Schaul et al., 2016).

    The sum tree has 32 children a node, so that a million entries are four NumPy steps from the root.
    """

    def __init__(self, replay: Replay, alpha: float) -> None:
        self.replay, self.alpha, self.highest, self.known = replay, alpha, 1.0, 0
        self.levels = [np.zeros((math.ceil(replay.capacity / 32), 32))]  # leaves first; a row is one family
        while len(self.levels[-1]) > 1:
            self.levels.append(np.zeros((math.ceil(len(self.levels[-1]) / 32), 32)))

    def sample(self, batch_size: int, beta: float) -> tuple[Batch, Tensor]:
        """A batch, and its importance weights scaled so that the largest is 1."""
        added, capacity = self.replay.added, self.replay.capacity
        if self.known < added:  # newcomers get the highest priority yet
            self.assign(np.arange(max(self.known, added - capacity), added), self.highest)
            self.known = added
        node = np.zeros(batch_size, np.int64)
        for level in reversed(self.levels):
            edges = level[node].cumsum(1)  # an empty child has no width, so no draw lands in it
            node = 32 * node + (edges > edges[:, -1:] * np.random.rand(batch_size, 1)).argmax(1)
        priority = self.levels[0].ravel()[node]
        weight = torch.from_numpy((priority.min() / priority) ** beta).to(self.replay.device, torch.float32)
        return self.replay.gather(added - 1 - (added - 1 - node) % capacity), weight

    def update(self, indices: Array, errors: Tensor) -> None:
        priority = (np.abs(errors.numpy(force=True), dtype=np.float64) + 1e-6) ** self.alpha
        if np.isfinite(priority).all():  # if not, the loss is not either, and Run.log stops the run
            self.highest = max(self.highest, float(priority.max()))
            self.assign(indices, priority)

    def assign(self, indices: Array, priority: Array | float) -> None:
        node = indices % self.replay.capacity
        for level in self.levels:  # sums are recomputed, not adjusted, so that rounding cannot build up
            level.ravel()[node] = priority
            node = node // 32
            priority = level[node].sum(1)

    def state_dict(self) -> dict[str, Any]:
        leaves = self.levels[0].ravel()[: min(self.known, self.replay.capacity)]
        return {"leaves": leaves, "highest": self.highest, "known": self.known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.highest, self.known = state["highest"], state["known"]
        self.assign(np.arange(len(state["leaves"])), state["leaves"].numpy())


@torch.no_grad()
def gae(rollout: Transition[Tensor], value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016), [steps, copies] like the values.

    A time limit and the rollout's end bootstrap from `next_value`; a terminal state does not. With lam = 1,
    advantage + value is the Monte Carlo return.
    """
    td_error = rollout.reward + gamma * next_value * ~rollout.terminated - value
    advantage, decay = td_error.numpy(force=True), (gamma * lam * ~rollout.ended).numpy(force=True)
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] += decay[t] * advantage[t + 1]
    return torch.from_numpy(advantage).to(value.device)


def next_values(rollout: Transition[Tensor], value: Tensor, critic: Callable[[Tensor], Tensor]) -> Tensor:
    """V(next_obs), [steps, copies] like V(obs). Within an episode, it is simply the next step's."""
    unknown = rollout.ended.clone()
    unknown[-1] = True
    [found] = in_pieces(lambda obs: [critic(obs)], rollout.next_obs[unknown])
    return value.roll(-1, 0).masked_scatter(unknown, found)


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)
