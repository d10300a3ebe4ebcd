"""A batched simulator as a network sees it: masked, and encoded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from plainrun.arrays import Array
from plainrun.batches import Infos, flatten
from plainrun.environments import Wanted, make_simulator
from plainrun.errors import require
from plainrun.gym_spaces import categories
from plainrun.isolation import build_apart, episode_seed
from plainrun.masks import IGNORE
from plainrun.spaces import Spaces


class BatchView:
    """Builds the simulator. `use` gives it the run's spaces, once those are settled."""

    spaces: Spaces
    can_restart: bool  # whether we can reset some copies alone

    def __init__(self, wanted: Wanted, seed: int, count: int, index: int) -> None:
        seed = episode_seed("train", seed, index)
        self.simulator = build_apart(seed, lambda: make_simulator(wanted, count, index))
        self.env, self.masked = self.simulator.env, False

    def __len__(self) -> int:
        return self.simulator.count

    def offered_mask(self, obs: Any, infos: Infos) -> Array | None:
        if not isinstance(self.env.single_action_space, Discrete | MultiDiscrete):
            return None
        in_obs = isinstance(obs, Mapping) and "action_mask" in obs
        return obs["action_mask"] if in_obs else infos.column("action_mask", missing=1)

    def with_mask(self, obs: Any, infos: Infos) -> tuple[Any, Array]:
        """The observations as ActionMask would give them, and which of them leave no legal action."""
        if not self.masked:
            return obs, np.zeros(len(self), bool)
        sizes, _ = categories(self.env.single_action_space)
        mask = self.offered_mask(obs, infos)
        mask = np.ones((len(self), sizes.sum())) if mask is None else np.reshape(mask, (len(self), -1))
        require(mask.shape[1] == sizes.sum(), f"an action mask must have {sizes.sum()} entries{IGNORE}")
        require(((mask == 0) | (mask == 1)).all(), f"an action mask is 1 if legal, and else 0{IGNORE}")
        stuck = np.asarray(~np.maximum.reduceat(mask, sizes.cumsum() - sizes, axis=1).all(1))
        parts = obs if isinstance(self.env.single_observation_space, Dict) else {"observation": obs}
        return parts | {"action_mask": mask.astype(np.int8)}, stuck

    def some_actions(self) -> Array:
        """Legal ones, which are the same each time."""
        space = self.env.single_action_space
        if not self.masked:
            actions = batch_space(space, len(self))
            actions.seed(0)
            return np.asarray(actions.sample(), space.dtype)
        sizes, starts = categories(space)
        mask = self.with_mask(self.simulator.obs, self.simulator.infos)[0]["action_mask"]
        firsts = np.stack([part.argmax(1) for part in np.split(mask, sizes.cumsum()[:-1], axis=1)], 1)
        return np.asarray(firsts + starts, space.dtype).reshape(-1, *space.shape)

    def encode(self, obs: Any) -> Array:
        """`Spaces.encode` of every row at once."""
        spaces, space = self.spaces, self.spaces.observation_space
        flat = flatten(space, obs, len(self))
        if spaces.image:
            axes = (axis + 1 for axis in spaces.cameras[0].axes)
            flat = flat.reshape(-1, *space.shape).transpose(0, *axes).reshape(-1, *spaces.obs_shape)
        return np.asarray(flat if spaces.offset is None else flat - spaces.offset, spaces.obs_dtype)

    def use(self, spaces: Spaces) -> None:
        self.spaces, self.masked = spaces, spaces.masked
        resets_itself = self.simulator.mode == AutoresetMode.SAME_STEP and not self.simulator.limit
        self.can_restart = not resets_itself and self.simulator.obeys_reset_mask(self.some_actions)

    def observe(self) -> Array:
        obs, stuck = self.with_mask(self.simulator.obs, self.simulator.infos)
        require(not stuck.any(), "an action mask is empty: allow an action, or end the episode")
        return self.encode(obs)
