"""What the scripts share that affects learning: environments, normalisers, samplers, buffers and returns.

Networks, losses and training loops are in the scripts. Flags, checkpoints, logs and evaluation are in
plainrun/, which can go unread: scripts reach it through this module.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

import plainrun
from plainrun import Array, Camera, Run, Spaces, as_tensor, column, joined, require, require_memory

if TYPE_CHECKING:
    from plainrun import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        """Whatever else a script asks for, such as RunArgs or Dataset, is plainrun's."""
        return plainrun.__getattr__(name)


T = TypeVar("T")
Numbers = TypeVar("Numbers", Tensor, Array)


class Transition(NamedTuple, Generic[T]):
    """One step of every copy as arrays [copies, ...], or a rollout as tensors [steps, copies, ...]."""

    obs: T
    action: T  # as the network gave it, before any clipping
    reward: T
    next_obs: T  # at an episode's end, its last observation and not the next episode's first
    terminated: T  # a true terminal state, which is worth nothing
    ended: T  # terminated or out of time
    age: T  # steps from the episode's start to `obs`; -1 marks a step in which a simulator only reset


class Envs:
    """Copies of an environment, each reset when its episode ends, so that no false transition appears.

    `obs` and `age` are what each copy shows now. Scaled rewards and lost lives change what is learned from,
    and not the logs.
    """

    def __init__(
        self, run: Run, count: int = 1, reward_scale: float = 1, terminal_on_life_loss: bool = False
    ) -> None:
        self.run, self.reward_scale, self.terminal_on_life_loss = run, reward_scale, terminal_on_life_loss
        self.copies = run.start(count)
        self.infos = self.copies.infos  # each copy's from the latest step, even if that ended an episode
        self.show(run.spaces.encode(self.copies.obs, self.infos), np.zeros(count, int), np.zeros(count))

    def show(self, obs: Array, age: Array, returns: Array) -> None:
        self.run.check_finite("observation", obs)
        self.array, self.age, self.returns = obs, age, returns
        self.obs = torch.from_numpy(obs).to(self.run.device)

    def step(self, action: Tensor | Array) -> Transition[Array]:
        action = action.numpy(force=True) if isinstance(action, Tensor) else action
        self.run.check_finite("action", action)
        return self.run.guard(self.advance, action)

    def advance(self, action: Array) -> Transition[Array]:
        run, spaces, obs, age, earlier_infos = self.run, self.run.spaces, self.array, self.age, self.obs_infos
        shown, reward, terminated, truncated, self.infos = self.copies.step(spaces.decode(action))
        run.step += len(action) * run.ranks
        run.check_finite("reward", reward)
        ended = terminated | truncated
        next_obs = spaces.encode(shown, self.infos, over=ended)
        if np.count_nonzero(ended):
            run.check_finite("observation", next_obs)
            self.restart(ended, age + 1, self.returns + reward)
            if spaces.masked:  # no action is left to bootstrap from
                terminated = terminated | spaces.is_dead_end(next_obs)
        else:
            self.show(next_obs, age + 1, self.returns + reward)
        if self.terminal_on_life_loss:
            before, after = (np.array(column(infos, "lives"), float) for infos in (earlier_infos, self.infos))
            terminated, ended = terminated | (after < before), ended | (after < before)
        reward = self.reward_scale * (np.sign(reward) if self.copies.clips_rewards else reward)
        return Transition(obs, action, reward.astype(np.float32), next_obs, terminated, ended, age)

    def restart(self, ended: Array, lengths: Array, returns: Array) -> None:
        run, copies = self.run, self.copies
        if rows := np.flatnonzero(ended & copies.whole).tolist():
            infos = [self.infos[row] for row in rows]
            run.add_episodes(returns[rows].tolist(), lengths[rows].tolist(), infos)
        copies.reset(np.flatnonzero(ended).tolist())
        obs = run.spaces.encode(copies.obs, copies.infos, over=copies.idle)
        self.show(obs, np.where(copies.idle, -1, lengths * ~ended), np.where(ended, 0, returns))

    @property
    def obs_infos(self) -> Sequence[dict[str, Any]]:
        """The info that came with each `obs`: where an episode has just ended, the new one's first."""
        return self.copies.infos

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every copy, and give the results."""
        return self.run.guard(lambda: self.copies.call(name, *args, **kwargs))

    def bookmark(self) -> Any:
        """Something that gives the `state_dict` of this moment, even after a copy has failed."""
        now, mark = {"obs": self.array, "age": self.age, "returns": self.returns}, self.copies.bookmark()
        return SimpleNamespace(state_dict=lambda: now | {"copies": self.copies.state_dict(mark)})

    def state_dict(self) -> dict[str, Any]:
        now = {"obs": self.array, "age": self.age, "returns": self.returns}
        return now | {"copies": self.copies.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.show(*plainrun.rebuild_episodes(self.run, state))
        self.infos = self.copies.infos


class ScalePixels(nn.Module):
    """Turns images into floats. A picture is scaled by its bounds; a normalised grid is left as it is."""

    scales: Tensor

    def __init__(self, camera: Camera) -> None:
        super().__init__()
        scales = torch.tensor(camera.scales, dtype=torch.float32)
        alike = (scales == scales[:, :1]).all()  # one for all the channels is quicker
        self.register_buffer("scales", scales[:, :1] if alike else scales, persistent=False)
        self.shifted, self.finish = bool(scales[0].any()), camera.finish

    def forward(self, image: Tensor) -> Tensor:
        darkest, span = self.scales
        pixels = torch.stack(image.flatten(-2).unbind(-2), -1)  # [..., pixels, channels], which is quicker
        pixels = (pixels - darkest if self.shifted else pixels.float()).div_(span)
        return self.finish(pixels.movedim(-1, -2).view_as(image))


class SideBySide(nn.Module):
    """Gives each camera to a network of its own, and joins their outputs to the observation's other parts."""

    vector_columns: Tensor

    def __init__(self, spaces: Spaces, convolutions: Callable[[Camera], list[nn.Module]]) -> None:
        super().__init__()
        self.cameras = spaces.cameras
        self.branches = nn.ModuleList(nn.Sequential(*convolutions(camera)) for camera in spaces.cameras)
        columns = torch.from_numpy(np.flatnonzero(spaces.is_vector))
        self.register_buffer("vector_columns", columns, persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        images = [camera.arrange(obs[:, camera.columns]) for camera in self.cameras]
        seen = [branch(image) for branch, image in zip(self.branches, images, strict=True)]
        return torch.cat([*seen, obs[:, self.vector_columns]], -1)


def trunk(spaces: Spaces, convolutions: Callable[[Camera], list[nn.Module]]) -> tuple[list[nn.Module], int]:
    """The layers that turn an observation into a vector, and its size. A vector needs none."""
    layers: list[nn.Module] = []
    if spaces.cameras:
        layers = convolutions(spaces.cameras[0]) if spaces.image else [SideBySide(spaces, convolutions)]
    with torch.no_grad():
        return layers, nn.Sequential(*layers)(torch.zeros(1, *spaces.obs_shape)).shape[-1]


@torch.no_grad()
def in_pieces(function: Callable[..., Sequence[Tensor]], *rows: Tensor) -> list[Tensor]:
    """`function` of a whole rollout, whose images would fill the memory if all became floats at once."""
    size = max(2**19 // rows[0][0].numel(), 1)
    pieces = [function(*piece) for piece in zip(*(field.split(size) for field in rows), strict=True)]
    return [torch.cat(results) for results in zip(*pieces, strict=True)]


def without_wild(batch: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Brings back any entry of [rows, features] that lies a thousand times as far out as 95% of the rows."""
    gap = (batch - mean).abs()
    usual = gap.topk(min(len(batch) // 20 + 2, len(batch)), 0).values[-1]
    return torch.where(gap > 1000 * (usual + std), batch.clamp(mean - usual, mean + usual), batch)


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
        """One wild reading, such as a sensor's error code, must not set the scale for ever."""
        if self.enabled:
            self.merge(without_wild(joined(batch.reshape(-1, len(self.mean))).float(), self.mean, self.std))

    def merge(self, batch: Tensor) -> None:
        """Add a batch's moments to the running ones (Chan, Golub and LeVeque, 1979)."""
        self.count += len(batch)
        share, shift = torch.div(len(batch), self.count), batch.mean(0) - self.mean
        self.variance.add_(share * shift**2).lerp_(batch.var(0, correction=0), share)
        self.mean += share * shift
        self.std.copy_(self.spread())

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
    """A Normalizer for a network with convolutions. It leaves flags and pictures in bytes alone."""

    columns: Tensor

    def __init__(self, spaces: Spaces, enabled: bool = True) -> None:
        columns = torch.from_numpy(np.flatnonzero(spaces.is_normalized))
        super().__init__(len(columns), enabled and len(columns) > 0)
        self.grid = self.enabled and spaces.image
        self.beside_images = self.enabled and not spaces.is_normalized.all()
        self.register_buffer("columns", columns, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.beside_images:
            return x.index_copy(-1, self.columns, super().forward(x[..., self.columns]))
        return super().forward(x.flatten(-3)).view_as(x) if self.grid else super().forward(x)

    def update(self, batch: Tensor) -> None:
        super().update(batch[..., self.columns] if self.beside_images else batch)


class Peaks:
    """Tells a wild reward, as when a simulator blows up, from one that is rare but real.

    `usual` is the largest size that has recurred: three times for a prize, since learning starts from rare
    successes, and for a penalty also once in 2,000 steps. Anything within 10,000 times that counts in full.
    """

    def __init__(self) -> None:
        self.prizes, self.penalties = np.zeros(3), np.zeros(256)  # the largest sizes so far, in rising order
        self.usual, self.steps = 0.0, 0

    def update(self, reward: Array) -> bool:
        """True if a reward that came too early to be judged has now turned out wild."""
        self.steps += reward.size
        if np.abs(reward).max(initial=0) <= self.usual:
            return False
        unjudged = 0 if self.usual else max(self.prizes[-1], self.penalties[-1])
        self.prizes = np.sort(np.append(self.prizes, reward))[-3:]
        self.penalties = np.sort(np.append(self.penalties, -reward))[-256:]
        self.usual = float(max(self.usual, self.prizes[0], self.penalties[-min(3 + self.steps // 2000, 256)]))
        return bool(unjudged > 1e4 * self.usual > 0)

    def tame(self, reward: Numbers) -> Numbers:
        """Cuts a wild reward to the usual size."""
        if not max(self.prizes[-1], self.penalties[-1]) > 1e4 * self.usual > 0:
            return reward
        wild = abs(reward) > 1e4 * self.usual
        return reward * ~wild + reward.clip(-self.usual, self.usual) * wild

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.prizes, self.penalties = (np.array(state[name].tolist()) for name in ("prizes", "penalties"))
        self.usual, self.steps = state["usual"], state["steps"]


class RewardNormalizer(nn.Module):
    """Divides rewards by the running spread of their discounted sum, so that values stay near unit size.

    It divides by more if a reward so far would pass 10, or a discounted sum would pass `max_return`.
    """

    discounted_sum: Tensor
    largest: Tensor

    def __init__(self, num_envs: int, gamma: float, enabled: bool = True, max_return: float = math.inf):
        super().__init__()
        self.gamma, self.max_return, self.peaks = gamma, max_return, Peaks()
        self.start(num_envs, enabled)

    def start(self, num_envs: int, enabled: bool) -> None:
        self.moments = Normalizer(1, enabled)
        self.register_buffer("discounted_sum", torch.zeros(num_envs))
        self.register_buffer("largest", torch.tensor(0.0))

    def forward(self, reward: Tensor, age: Tensor) -> Tensor:
        self.update(reward, age)
        return self.scale(reward)

    def update(self, reward: Tensor | Array, age: Tensor | Array) -> None:
        """Both are [steps, copies], or [steps] of one copy."""
        if not self.moments.enabled:
            return
        reward = torch.as_tensor(reward).cpu().reshape(-1, len(self.discounted_sum))
        if self.peaks.update(joined(reward).numpy()):
            self.start(len(self.discounted_sum), enabled=True)
        counted, carry = self.peaks.tame(reward), self.discounted_sum.numpy()
        if self.peaks.usual and self.max_return == math.inf:  # nor may one that stands out set the scale
            counted = counted.clip(-10 * self.peaks.usual, 10 * self.peaks.usual)
        sums = counted.numpy().copy()
        for t, continues in enumerate(torch.as_tensor(age).numpy(force=True) > 0):
            carry = sums[t] = sums[t] + self.gamma * carry * continues
        self.discounted_sum, all_sums = torch.from_numpy(carry), joined(torch.from_numpy(sums))
        self.largest.clamp_(min=float(joined(counted).abs().max()))
        self.largest.clamp_(min=10 * float(all_sums.abs().max()) / self.max_return)
        self.moments.merge(all_sums.view(-1, 1))

    def scale(self, reward: Tensor) -> Tensor:
        """For rewards that `update` has seen. Unlike clipping, it keeps their order."""
        if not self.moments.enabled:
            return reward
        unit = max(float(self.moments.variance) ** 0.5, float(self.largest) / 10)
        return self.peaks.tame(reward) / (unit or 1)

    def get_extra_state(self) -> dict[str, Any]:
        return self.peaks.state_dict()

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.peaks.load_state_dict(state)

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
        self.enabled, self.gamma, self.max_return, self.peaks = enabled, gamma, max_return, Peaks()
        self.start()

    def start(self) -> None:
        self.total, self.count, self.largest_sum, self.discounted_sum = 0.0, 0, 0.0, np.zeros(1)

    def update(self, reward: Array, age: Array | int = 0) -> None:  # both [copies]
        if not self.enabled:
            return
        if self.peaks.update(reward):
            self.start()
        reward = self.peaks.tame(reward)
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

    def tame(self, reward: Numbers) -> Numbers:
        return self.peaks.tame(reward) if self.enabled else reward

    def scale(self, reward: Numbers) -> Numbers:
        return self.tame(reward) / self.unit

    def state_dict(self) -> dict[str, Any]:
        names = "total", "count", "largest_sum", "discounted_sum"
        return {name: getattr(self, name) for name in names} | {"peaks": self.peaks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.inherit(state)
        self.discounted_sum = state["discounted_sum"].numpy().copy()

    def inherit(self, state: dict[str, Any]) -> bool:
        """With --init, keep the unit that the critics have learned in."""
        self.total, self.count, self.largest_sum = state["total"], state["count"], state["largest_sum"]
        self.peaks.load_state_dict(state["peaks"])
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


def real_steps(age: Tensor) -> Tensor:
    """An index for each step of a flattened rollout. One that only reset its copy gives way to a real one."""
    real, rows = (age.flatten() >= 0).cpu(), torch.arange(age.numel())
    if real.any() and not real.all():
        rows[~real] = rows[real][torch.randint_like(rows[~real], int(real.sum()))]
    return rows.to(age.device)


def minibatches(rows: int | Tensor, batch_size: int, epochs: int = 1) -> Iterator[Tensor]:
    """Batches that cover these indices, or range(rows), once an epoch, in a new order each time."""
    rows = torch.arange(rows) if isinstance(rows, int) else rows
    for _ in range(epochs):
        yield from rows[torch.randperm(len(rows)).to(rows.device)].split(batch_size)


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
    once; of an image's stacked frames, only the newest. Where a step does not follow from the last, as at an
    episode's start, its age is stored as 0, and the observation that it displaces moves to `finals`. Rewards
    are stored raw, and scaled as they are drawn.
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
        self.obs_shape = spaces.obs_shape
        self.depth = spaces.observation_space.shape[0] if spaces.stacked else 1  # frames in an observation
        self.channels = spaces.obs_shape[0] // self.depth  # in a frame, which is all of any other observation
        self.capacity = math.ceil(capacity / num_envs) * num_envs
        self.slots = self.capacity + self.depth * num_envs  # with the oldest frames and the newest next_obs
        parts = () if spaces.action_kind == "Discrete" else (len(spaces.choices),)
        layout = {
            "frame": (spaces.obs_dtype, (self.channels, *spaces.obs_shape[1:])),
            "action": (np.float32, (spaces.action_size,)) if spaces.continuous else (np.int64, parts),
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
        require(len(step.obs) == self.num_envs, f"this replay takes steps of {self.num_envs} copies")
        self.make_room(self.added + 2 * self.num_envs)
        arrays, frame = self.arrays, self.arrays["frame"]
        start, next_start = self.added % self.slots, (self.added + self.num_envs) % self.slots
        here, ahead = slice(start, start + self.num_envs), slice(next_start, next_start + self.num_envs)
        newest = np.s_[:, -self.channels :]
        same = (frame[here] == np.asarray(step.obs[newest], frame.dtype)).reshape(self.num_envs, -1).all(1)
        age = np.where(same & (step.age > 0), arrays["age"][here], np.minimum(step.age, 0))
        require(self.depth == 1 or (age == step.age).all(), "a replay of frames needs every step, in order")
        for slot in (start + (age <= 0).nonzero()[0]).tolist():
            self.finals[slot] = frame[slot].copy()
        if self.added + self.num_envs >= self.slots:  # the oldest transitions are about to go
            for slot in (next_start + (arrays["age"][ahead] <= 0).nonzero()[0]).tolist():
                self.finals.pop(slot, None)
        frame[here], frame[ahead] = step.obs[newest], step.next_obs[newest]
        arrays["age"][here], arrays["age"][ahead] = age, age + 1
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
        return self.gather(self.draw(batch_size))

    def draw(self, batch_size: int) -> Array:
        indices = np.random.randint(self.added - len(self), self.added, batch_size)
        while count := np.count_nonzero(unreal := ~self.is_real(indices)):
            indices[unreal] = np.random.randint(self.added - len(self), self.added, count)
        return indices

    def is_real(self, indices: Array) -> Array:
        """False for a step in which a simulator only reset."""
        return self.arrays["age"][indices % self.slots] >= 0

    def continues(self, indices: Array) -> Array:
        """Whether the next step of the same episode is stored."""
        following, terminated = indices + self.num_envs, self.arrays["terminated"][indices % self.slots]
        return (self.arrays["age"][following % self.slots] > 0) & ~terminated & (following < self.added)

    def sample_windows(self, batch_size: int, steps: int) -> tuple[Batch, Tensor]:
        """Windows that each hold a random step at a random place, so that all steps are drawn about alike."""
        indices = self.draw(batch_size)
        stored_before = (indices - (self.added - len(self))) // self.num_envs
        room = np.minimum(self.arrays["age"][indices % self.slots], stored_before)
        steps_back = np.minimum(np.random.randint(steps, size=batch_size), room)
        return self.windows(indices - self.num_envs * steps_back, steps)

    def windows(self, starts: Array, steps: int) -> tuple[Batch, Tensor]:
        """Consecutive single steps, [steps, batch, ...], and a mask that is False past a window's end."""
        indices = starts + self.num_envs * np.arange(steps)[:, None]
        mask = np.ones(indices.shape, bool)
        mask[1:] = np.logical_and.accumulate(self.continues(indices[:-1]))
        batch = self.gather(np.where(mask, indices, starts).ravel(), n_step=1)
        fields = [field.reshape(*mask.shape, *field.shape[1:]) for field in batch]
        return Batch._make(fields), torch.from_numpy(mask).to(self.device)

    def gather(self, indices: Array, n_step: int | None = None) -> Batch:
        """The transitions with these indices, which count from the first one ever added."""
        reward, terminated, age = self.arrays["reward"], self.arrays["terminated"], self.arrays["age"]
        first, last, tame = indices % self.slots, indices, self.reward_size.tame
        total, discount = tame(reward[first]), np.full(len(indices), self.gamma, np.float32)
        for _ in range(1, n_step or self.n_step):
            grows = self.continues(last)
            last = last + self.num_envs * grows
            total += grows * discount * tame(reward[last % self.slots])
            discount[grows] *= self.gamma
        last, after = last % self.slots, (last + self.num_envs) % self.slots
        obs, next_obs = self.observations(first, age[first]), self.observations(after, age[last] + 1)
        for row in (age[after] <= 0).nonzero()[0].tolist():
            next_obs[row, -self.channels :] = self.finals[after[row]]
        action, discount = self.arrays["action"][first], discount * ~terminated[last]
        fields = obs, action, total / self.reward_size.unit, next_obs, discount
        tensors = [torch.from_numpy(field).to(self.device) for field in fields]
        return Batch._make([*tensors, indices])

    def observations(self, slots: Array, age: Array) -> Array:
        if self.depth > 1:  # an episode's first frame stands in for those before it
            steps_back = np.minimum(np.arange(self.depth)[::-1], age[:, None])
            slots = (slots[:, None] - self.num_envs * steps_back) % self.slots
        return self.arrays["frame"].take(slots, axis=0).reshape(-1, *self.obs_shape)

    def state_dict(self) -> dict[str, Any]:
        filled = {name: array[: self.added + self.num_envs] for name, array in self.arrays.items()}
        finals = {"final_slots": np.array([*self.finals]), "finals": np.array([*self.finals.values()])}
        extras = {name: array[: self.added] for name, array in self.extras.items()}
        return filled | finals | {"extras": extras, "added": self.added, "reward_size": self.reward_size}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.make_room(len(state["frame"]))
        for name, array in self.arrays.items():
            array[: len(state[name])] = state[name].numpy().reshape(-1, *array.shape[1:])
        for name, saved in state["extras"].items():
            self.extras[name] = np.zeros((self.slots, *saved.shape[1:]), np.float32)
            self.extras[name][: len(saved)] = saved.numpy()
        finals = state["finals"].numpy().reshape(-1, *self.arrays["frame"].shape[1:]).copy()
        self.finals = dict(zip(state["final_slots"].tolist(), finals, strict=True))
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
        indices = self.draw(batch_size)
        priority = self.levels[0].ravel()[indices % self.replay.capacity]
        weight = torch.from_numpy((priority.min() / priority) ** beta).to(self.replay.device, torch.float32)
        return self.replay.gather(indices), weight

    def draw(self, batch_size: int) -> Array:
        added, capacity = self.replay.added, self.replay.capacity
        if self.known < added:  # newcomers get the highest priority yet
            newcomers = np.arange(max(self.known, added - capacity), added)
            self.assign(newcomers, self.highest * self.replay.is_real(newcomers))
            self.known = added
        node = np.zeros(batch_size, np.int64)
        for level in reversed(self.levels):
            edges = level[node].cumsum(1)  # an empty child has no width, so no draw lands in it
            node = 32 * node + (edges > edges[:, -1:] * np.random.rand(batch_size, 1)).argmax(1)
        return added - 1 - (added - 1 - node) % capacity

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
def gae(
    rollout: Transition[Tensor], value: Tensor, next_value: Tensor, gamma: float, lam: float | Tensor
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016), [steps, copies] like the values.

    A time limit and the rollout's end bootstrap from `next_value`; a terminal state does not. With lam = 1,
    advantage + value is the Monte Carlo return.
    """
    td_error = (rollout.reward + gamma * next_value * ~rollout.terminated - value) * (rollout.age >= 0)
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
