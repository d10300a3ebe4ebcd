"""Brings a stored config or checkpoint up to date as it is read. Nothing else knows of older formats.

A flag that a stored run lacks takes its default. So a new flag needs an entry here only if its default would
change what the run does, and a flag or key that is renamed or removed always does.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from plainrun.cameras import could_be_image
from plainrun.gym_spaces import describe_space, rebuild_space

FORMAT = 3  # of checkpoints and run folders


class Change(NamedTuple):
    """An edit of one dict of a stored run, which is found by `path`. No `scripts` means all of them."""

    path: str
    scripts: Sequence[str] = ()
    add: dict[str, Any] = {}  # noqa: RUF012
    rename: dict[str, str] = {}  # noqa: RUF012
    drop: Sequence[str] = ()

    def apply(self, stored: dict[str, Any]) -> None:
        target: Any = stored
        for key in self.path.split("/"):
            target = target.get(key) if isinstance(target, dict) else None
        if not isinstance(target, dict) or (self.scripts and stored["algo"] not in self.scripts):
            return
        for old in self.rename.keys() & target.keys():
            target[self.rename[old]] = target.pop(old)
        for key in self.drop:
            target.pop(key, None)
        for key, value in self.add.items():
            target.setdefault(key, value)


REPLAY_SCRIPTS = ["crossq", "ddpg", "dqn", "droq", "rainbow", "sac", "sac_discrete", "td3", "tqc"]
MASKING_SCRIPTS = ["dqn", "ppo", "ppo_lstm", "pqn", "rainbow", "sac_discrete"]
NO_REWARDS = {"total": 0.0, "count": 0, "largest_sum": 0.0, "discounted_sum": torch.zeros(1)}

CHANGES = {  # from each format to the next
    1: [
        Change("args", ["ddpg", "pqn", "sac", "td3"], add={"normalize_obs": False}),
    ],
    2: [
        Change("args", drop=["conventions"]),
        Change("args", [*REPLAY_SCRIPTS, "actor_critic"], add={"normalize_reward": False}),
        Change("state", ["actor_critic"], add={"reward_size": NO_REWARDS}),
        Change("args", ["xqc"], add={"fit_support": False}),
        Change("args", ["fqi", "her"], add={"normalize_reward": False}),
        Change("state", ["fqi", "her"], add={"reward_size": NO_REWARDS}),
        Change("args", ["fqi"], add={"action_mask": False, "min_support": 0.0, "critics": 1}),
        Change("args", ["iql"], add={"max_reward_size": 0.0, "goal_cost": False}),
        Change("args", ["dqn", "sac_discrete"], add={"layer_norm": False}),
        Change("args", MASKING_SCRIPTS, add={"action_mask": False}),
    ],
}


def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    """A config or a checkpoint, changed in place. A config remembers the format that its run began in."""
    if stored["format"] < FORMAT and "spaces" not in stored:
        stored.setdefault("first_format", stored["format"])
    for version in range(stored["format"], FORMAT):
        for change in CHANGES[version]:
            change.apply(stored)
        if "spaces" in stored:
            {1: checkpoint_from_1, 2: checkpoint_from_2}[version](stored)
    return stored | {"format": FORMAT}


def upgrade_result(result: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A result.json. Up to format 2, the flag was the number of its episodes."""
    return {"eval_episodes": flags.get("eval_episodes")} | result


def entries(checkpoint: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The saved networks, normalisers and buffers. A script names them, so they are known by their keys."""
    for item in checkpoint["policy"], *checkpoint.get("state", {}).values():
        if isinstance(item, dict):
            yield item


def checkpoint_from_1(checkpoint: dict[str, Any]) -> None:
    observations, *others = checkpoint["spaces"]
    space = rebuild_space(observations)
    checkpoint["spaces"] = [describe_space(space), *others, False, False]  # it listed every bound
    for weights in entries(checkpoint):
        if "final_slots" in weights:
            weights["extras"] = {}
        if "discounted_sum" in weights:
            weights["largest"] = torch.tensor(0.0)
        for key in [key for key in weights if str(key).endswith(".1.weight") and weights[key].ndim == 4]:
            span = 255.0 if np.max(space.high) == 255 else 1.0  # of the layer before a first convolution
            weights[key.removesuffix("1.weight") + "0._extra_state"] = torch.tensor([0, span, 0])


def checkpoint_from_2(checkpoint: dict[str, Any]) -> None:
    observations, actions, action_bins, pixels, masked, merge_frames = checkpoint["spaces"]
    space, state = rebuild_space(observations), checkpoint.get("state", {})
    image = pixels and could_be_image(space) and (merge_frames or len(space.shape) < 4)
    frames = state.get("replay", {}).get("frame")
    checkpoint["spaces"] = {
        "observations": observations,
        "actions": actions,
        "action_bins": action_bins,
        "masked": masked,
        "cameras": [0] if image else [],
        "stacked": bool(image) and frames is not None and frames.ndim == 3,
        "offset": [],
    }
    for episode in state.get("envs", []):  # each was seeded, and nothing else of an environment was kept
        episode |= {"first": True, "start": {}}
    if checkpoint["algo"] == "her" and "successes" in state:  # it kept no infos, and checked no rewards
        kept = {"added": state["replay"]["added"], "successes": state.pop("successes"), "checking": False}
        state["goals"] = kept | {"infos": torch.zeros(0, dtype=torch.uint8), "closest": {}, "trust": {}}
    for weights in entries(checkpoint):
        if "final_slots" in weights:
            weights["reward_size"] = NO_REWARDS
        if checkpoint["algo"] == "fqi":  # its one network becomes nets.0; `behaviour` has the same shapes
            for key in [key.removeprefix("net") for key in map(str, weights) if key.startswith("net.")]:
                weights["behaviour" + key] = torch.zeros_like(weights["net" + key])
                weights["nets.0" + key] = weights.pop("net" + key)
        for prefix in [key.removesuffix("count") for key in map(str, weights) if key.endswith(".count")]:
            if len(std := weights.get(prefix + "std", ())):
                weights[prefix + "variance"] = std.square()
            else:  # a normaliser that is switched off
                for name in ("count", "mean", "std"):
                    weights.pop(prefix + name, None)
