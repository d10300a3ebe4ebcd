"""What the scripts share that affects learning: samplers, normalisers, buffers and returns."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from plainrun.arrays import Array, as_float, as_tensor
from plainrun.copies import Episode, Isolated
from plainrun.datasets import Dataset
from plainrun.environments import make_env
from plainrun.errors import BadInput, RunFailed, clear_errors, require, say
from plainrun.files import read_checkpoint, write_atomically
from plainrun.flag_types import Count, Fraction, Json, Location, NonNegative, Positive, Real, Size, Sizes
from plainrun.flags import RunArgs, new_default, parse, stored_args
from plainrun.machine import require_memory
from plainrun.masks import ActionMask
from plainrun.optimizers import OptimizerName, make_optimizer
from plainrun.policies import LONGEST_EPISODE, Policy, load_policy
from plainrun.run import Run
from plainrun.source import source_hash
from plainrun.spaces import Spaces
from plainrun.workers import Remote, ask_workers, start_workers

__all__ = [
    "LONGEST_EPISODE",
    "ActionMask",
    "Array",
    "BadInput",
    "Count",
    "Dataset",
    "Fraction",
    "Json",
    "Location",
    "NonNegative",
    "OptimizerName",
    "Policy",
    "Positive",
    "Real",
    "Run",
    "RunArgs",
    "RunFailed",
    "Size",
    "Sizes",
    "Spaces",
    "as_float",
    "as_tensor",
    "clear_errors",
    "load_policy",
    "make_env",
    "make_optimizer",
    "new_default",
    "parse",
    "read_checkpoint",
    "require",
    "require_memory",
    "say",
    "source_hash",
    "stored_args",
    "write_atomically",
]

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
    """Copies of an environment, reset by hand so that no false transition appears.

    `obs` and `age` are what each copy shows now, and `infos` what its latest step gave. Scaled rewards and
    lost lives change what is learned from, and not the logs.
    """

    def __init__(
        self, run: "Run", count: int = 1, reward_scale: float = 0, terminal_on_life_loss: bool = False
    ):
        self.run, self.clip_rewards = run, run.atari
        self.terminal_on_life_loss = terminal_on_life_loss
        self.reward_scale = reward_scale or 1.0  # a script that gives none has no such flag to be warned of
        self.watching_rewards = bool(reward_scale) and not getattr(run.args, "normalize_reward", False)
        self.reward_sizes: list[float] = []
        self.workers = start_workers(run, count) if run.args.parallel_envs else None
        copies: list[Any]
        if self.workers is None:
            copies = [Isolated(env) for env in (run.env, *map(run.new_env, range(1, count)))]
            distinct = len({id(env.unwrapped) for env in copies}) == count
            require(distinct, f"{run.args.env} gives the same object each time: build a new one each call")
        else:
            copies = [Remote(self.workers, index) for index in range(count)]
        self.episodes = [Episode(env, run, index, 0) for index, env in enumerate(copies)]
        self.infos = [episode.info for episode in self.episodes]
        self.obs_array, self.obs, self.age = self.observe()

    def observe(self, known: Array | None = None) -> tuple[Array, Tensor, Array]:
        obs = np.array([episode.obs for episode in self.episodes]) if known is None else known
        return obs, torch.from_numpy(obs).to(self.run.device), np.array([e.length for e in self.episodes])

    def step(self, action: Tensor | Array) -> Transition[Array]:
        run, episodes = self.run, self.episodes
        action = action.numpy(force=True) if isinstance(action, Tensor) else action
        run.check_finite("action", action)
        observations, rewards, terminals, ends = zip(*self.send(run.spaces.decode(action)), strict=True)
        run.step += len(episodes)
        next_obs, terminated, ended = np.array(observations), np.array(terminals), np.array(ends)
        run.check_finite("observation", next_obs)
        run.check_finite("reward", sum(rewards))
        if self.terminal_on_life_loss:
            terminated |= [e.info.get("lives", 0) < e.previous_info.get("lives", 0) for e in episodes]
            ended |= terminated
        step = Transition(self.obs_array, action, self.scale(rewards), next_obs, terminated, ended, self.age)
        self.infos = [episode.info for episode in episodes]
        if any(ends):
            run.log_episodes(list(itertools.compress(episodes, ends)))
            for index in itertools.compress(range(len(episodes)), ends):
                episodes[index] = Episode(episodes[index].env, run, index, episodes[index].number + 1)
        self.obs_array, self.obs, self.age = self.observe(None if any(ends) else next_obs)
        return step

    def send(self, decoded: Array) -> Iterator[tuple[Array, float, bool, bool]]:
        """Give each copy its action, keeping the bytes for a resume to repeat."""
        record, size = decoded.tobytes(), decoded.nbytes // len(decoded)
        for index, episode in enumerate(self.episodes):
            episode.actions += record[index * size : (index + 1) * size]
        actions = self.run.spaces.split(decoded)
        if self.workers is None:
            return map(Episode.step, self.episodes, actions)
        requests = {index: {"action": action} for index, action in enumerate(actions)}
        return map(Episode.record, self.episodes, ask_workers(self.workers, "step", requests))

    def scale(self, rewards: Sequence[float]) -> Array:
        reward = np.array(rewards, np.float32)
        reward = np.sign(reward) if self.clip_rewards else reward
        reward *= self.reward_scale
        if self.watching_rewards:
            self.reward_sizes += np.abs(reward[reward != 0]).tolist()
            if len(self.reward_sizes) >= 50 or (self.reward_sizes and self.run.step >= 1000):
                self.watching_rewards, size = False, np.mean(self.reward_sizes)
                if not 0.02 <= size <= 50:
                    fix = f"try --reward-scale {self.reward_scale / size:.1g}"
                    say(f"warning: rewards are about {size:.1g} in size, but are learned best near 1: {fix}")
        return reward

    def state_dict(self) -> list[dict[str, Any]]:
        return [
            {"number": e.number, "actions": np.array(e.actions), "obs": e.obs, "return": e.total}
            for e in self.episodes
        ]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for index, saved in enumerate(state):
            if not (self.run.args.exact_resume and self.replay(index, saved)):
                say(f"Copy {index} starts a new episode, as its old one was not rebuilt exactly.")
                self.episodes[index] = Episode(self.episodes[index].env, self.run, index, saved["number"] + 1)
        self.infos = [episode.info for episode in self.episodes]
        self.obs_array, self.obs, self.age = self.observe()

    def replay(self, index: int, saved: dict[str, Any]) -> bool:
        """Repeat a saved episode's actions, and tell whether they led to the same place."""
        episode = self.episodes[index] = Episode(self.episodes[index].env, self.run, index, saved["number"])
        episode.actions, space = bytearray(saved["actions"].numpy()), self.run.spaces.action_space
        actions = np.frombuffer(episode.actions, space.dtype).reshape(-1, *space.shape).copy()
        for action in self.run.spaces.split(actions):
            *_, ended = episode.step(action)
            if ended:
                return False
        return episode.total == saved["return"] and np.array_equal(episode.obs, saved["obs"])


class Upgraded(nn.Module):
    """A module with state that format 1 did not store. `former` stands in for what a checkpoint lacks."""

    def __init__(self) -> None:
        super().__init__()
        self.former: dict[str, Tensor] = {}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, value in self.former.items():
            state.setdefault(prefix + name, value)
        super()._load_from_state_dict(state, prefix, *rest)


class Normalizer(Upgraded):
    """Standardises features by all that `update` has seen. As a module, it is saved with its network."""

    count: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, size: int, enabled: bool = True) -> None:
        super().__init__()
        self.enabled = enabled
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size if enabled else 0))
        self.register_buffer("std", torch.ones(size if enabled else 0))
        self.former = {} if enabled else self.state_dict()

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-10, 10) if self.enabled else x

    def update(self, batch: Tensor) -> None:
        """Merge a batch's moments into the running ones (Chan, Golub and LeVeque, 1979)."""
        if self.enabled:
            batch = batch.reshape(-1, len(self.mean))
            self.count += len(batch)
            share, shift = len(batch) / int(self.count), batch.mean(0) - self.mean
            variance = (1 - share) * (self.std**2 + share * shift**2) + share * batch.var(0, correction=0)
            self.mean += share * shift
            floor = (1e-3 * self.mean.abs()).clamp(1e-15, 1e-4)  # above rounding, yet low for tiny units
            self.std = variance.sqrt().maximum(floor)


class RewardNormalizer(Upgraded):
    """Divides rewards by the running spread of their discounted sum, so that values stay near unit size."""

    discounted_sum: Tensor
    largest: Tensor

    def __init__(self, num_envs: int, gamma: float, enabled: bool = True) -> None:
        super().__init__()
        self.gamma, self.moments = gamma, Normalizer(1, enabled)
        self.register_buffer("discounted_sum", torch.zeros(num_envs))
        self.register_buffer("largest", torch.tensor(0.0))
        self.former = {"largest": torch.tensor(0.0)}

    def forward(self, reward: Tensor, age: Tensor) -> Tensor:  # both [steps, copies], or [steps] of one copy
        if not self.moments.enabled:
            return reward
        carry = self.discounted_sum.numpy()
        sums = reward.numpy(force=True).reshape(-1, len(carry)).copy()
        self.largest.clamp_(min=float(np.abs(sums).max()))
        for t, continues in enumerate(age.numpy(force=True) > 0):
            carry = sums[t] = sums[t] + self.gamma * carry * continues
        self.discounted_sum = torch.from_numpy(carry)
        self.moments.update(torch.from_numpy(sums))
        return self.scale(reward)

    def scale(self, reward: Tensor) -> Tensor:
        """For rewards that have been counted already. None passes 10, yet unlike clipping it keeps order."""
        if not self.moments.enabled:
            return reward
        return reward / max(float(self.moments.std), float(self.largest) / 10)


class ScalePixels(Upgraded):
    """Turns images into floats of about unit size, by their space's bounds.

    Where those are infinite or far too wide, the first images set the scale, and asinh tames brighter ones.
    """

    def __init__(self, spaces: Spaces, channels_last: bool = False) -> None:
        super().__init__()
        self.channels_last = channels_last
        low, high = float(spaces.observation_space.low.min()), float(spaces.observation_space.high.max())
        darkest, brightest = max(low, 0), max(-low, high)
        loose = brightest > 1e30 or 0 < spaces.first_peak < brightest / 8
        span = (spaces.first_peak if loose else brightest) - darkest
        self.darkest, self.span, self.loose = torch.tensor([darkest, span if span > 0 else 1, loose]).tolist()
        self.former = {"_extra_state": torch.tensor([0, 255 if high == 255 else 1, 0])}

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.darkest, self.span, self.loose])

    def set_extra_state(self, state: Tensor) -> None:
        self.darkest, self.span, self.loose = state.float().tolist()

    def forward(self, image: Tensor) -> Tensor:
        if self.channels_last:  # in memory only. Stacking the channels is quicker than converting the format.
            image = torch.stack(image.unbind(-3), -1).movedim(-1, -3)
        image = image.to(torch.float32, copy=True)
        image = (image - self.darkest if self.darkest else image).div_(self.span)
        return image.asinh() if self.loose else image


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
    episode's first, moves to `finals`.
    """

    copies_what_it_loads = True  # so a resume may hand it a checkpoint that is still on disk

    def __init__(self, run: "Run", capacity: int, num_envs: int, gamma: float, n_step: int = 1) -> None:
        spaces, self.device = run.spaces, run.device
        self.num_envs, self.gamma, self.n_step = num_envs, gamma, n_step
        self.depth = spaces.obs_shape[0] if run.atari and spaces.image else 1  # frames in an observation
        self.capacity = math.ceil(capacity / num_envs) * num_envs
        self.slots = self.capacity + self.depth * num_envs  # with the oldest frames and the newest next_obs
        layout = {
            "frame": (spaces.obs_dtype, spaces.obs_shape[1:] if self.depth > 1 else spaces.obs_shape),
            "action": (np.float32, (spaces.action_size,)) if spaces.continuous else (np.int64, ()),
            "reward": (np.float32, ()),
            "terminated": (np.bool_, ()),
            "age": (np.int64, ()),
        }
        require_memory(self.slots * sum(np.dtype(kind).itemsize for kind in layout.values()))
        self.arrays = {name: np.zeros(self.slots, kind) for name, kind in layout.items()}
        self.extras: dict[str, Array] = {}
        self.finals: dict[int, Array] = {}
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, step: Transition[Array], **extras: Any) -> None:
        """`extras` are a script's own fields, each [copies, ...], which `extra` gives back."""
        arrays, frame = self.arrays, self.arrays["frame"]
        start, next_start = self.added % self.slots, (self.added + self.num_envs) % self.slots
        here, ahead = slice(start, start + self.num_envs), slice(next_start, next_start + self.num_envs)
        for slot, age in enumerate(step.age.tolist(), start):
            self.finals.pop(slot, None)
            if age == 0:
                self.finals[slot] = frame[slot].copy()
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
        fields = obs, self.arrays["action"][first], total, next_obs, discount * ~terminated[last]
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
        return filled | finals | {"extras": extras, "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, array in self.arrays.items():
            array[: len(state[name])] = state[name].numpy()
        for name, saved in state.get("extras", {}).items():
            self.extras[name] = np.zeros((self.slots, *saved.shape[1:]), np.float32)
            self.extras[name][: len(saved)] = saved.numpy()
        self.finals = dict(zip(state["final_slots"].tolist(), state["finals"].numpy().copy(), strict=True))
        self.added = state["added"]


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


def explained_variance(value: Tensor, target: Tensor) -> Tensor:
    """1 for a perfect critic, 0 for one no better than a constant."""
    return 1 - (target - value).var(correction=0) / (target.var(correction=0) + 1e-8)


def split_by_episode(ended: Tensor, fraction: float) -> tuple[Tensor, Tensor]:
    """Training and validation rows. Episodes are held out at even intervals, so one keeps its side as more
    are added. Where no second episode is known, twenty blocks of consecutive rows stand in for them.
    """
    episode = ended.cumsum(0) - ended.long()  # each row's
    if not ended[:-1].any():
        episode = torch.arange(len(ended)) * 20 // len(ended)
    quota = (fraction * torch.arange(int(episode[-1]) + 2).double()).ceil()  # held out among the first n
    held_out = quota[episode + 1] > quota[episode]
    training, validation = (~held_out).nonzero()[:, 0], held_out.nonzero()[:, 0]
    return training if len(training) else validation, validation if len(validation) else training
