"""Brings a stored config or checkpoint up to date as it is read. Nothing else knows of older formats.

A flag that a stored run lacks takes its default. So a new flag needs an entry here only if its default would
change what the run does, and a flag or key that is renamed or removed always does.
"""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from plainrun.errors import BadInput
from plainrun.files import FORMAT
from plainrun.spaces import Camera, describe_space, is_image, rebuild_space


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
            target.setdefault(key, copy.copy(value))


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
    3: [
        Change("args", ["mappo"], add={"cooperate": False}),
        Change("args", ["actor_critic", "ppo_lstm", "pqn", "trpo"], add={"normalize_fraction": 1.0}),
    ],
}


def upgrade(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """A config or a checkpoint, changed in place. A config remembers the format that its run began in."""
    if "spaces" not in stored:
        stored.setdefault("first_format", stored["format"])
    try:
        for version in range(stored["format"], FORMAT):
            for change in CHANGES[version]:
                change.apply(stored)
            if "spaces" in stored:
                {1: checkpoint_from_1, 2: checkpoint_from_2, 3: checkpoint_from_3}[version](stored)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"{path} is damaged, or was not written by plainrl") from error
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
    image = pixels and is_image(space) and (merge_frames or len(space.shape) < 4)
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
            weights["reward_size"] = dict(NO_REWARDS)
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


def checkpoint_from_3(checkpoint: dict[str, Any]) -> None:
    state, spaces = checkpoint.get("state", {}), checkpoint["spaces"]
    if checkpoint["algo"] == "her" and "goals" in state:
        state |= hindsight_from_3(state, checkpoint["args"])
    for weights in entries(checkpoint):  # each network had its own copy of the scales, in the cameras' order
        scales = [weights.pop(key) for key in [*weights] if is_scales(key, weights[key])]
        if scales and weights is checkpoint["policy"]:
            spaces["stored_scales"] = [it.reshape(3, -1).tolist() for it in scales[: len(spaces["cameras"])]]
        if "largest" in weights and "discounted_sum" in weights:
            weights["_extra_state"] = peaks(float(weights["largest"]))
        if "largest_sum" in (size := weights.get("reward_size", weights)):
            rewards = weights.get("reward", torch.tensor(size["total"] / max(size["count"], 1)))
            size["peaks"] = peaks(float(rewards.abs().max()))
    if checkpoint["algo"] == "qmix" and "replay" in state:  # its joint action was an extra field
        replay = state["replay"]
        replay["action"] = torch.zeros(len(replay["action"]), len(spaces["team"]), dtype=torch.long)
        if (joint := replay["extras"].pop("actions", None)) is not None:
            replay["action"][: len(joint)] = joint
    if isinstance(envs := state.get("envs"), list):
        state["envs"] = envs_from_3(envs, rebuild_space(spaces["actions"]))
    elif envs:  # a simulator, whose episodes are there if it had a state_dict
        infos = {"infos": envs["infos"]} if "obs" in envs else {}
        copies = {"lasting": values_of(envs["simulator"])} | infos
        state["envs"] = envs | {"returns": envs.get("totals"), "copies": copies}


def hindsight_from_3(state: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """It searched the replay for each episode's latest step."""
    copies, added, age = flags["num_envs"], state["replay"]["added"], state["replay"]["age"].numpy()
    indices = np.arange(max(added + copies - len(age), 0), added)  # the last slots are the next steps'
    latest = dict(zip((indices - copies * age[indices % len(age)]).tolist(), indices.tolist(), strict=True))
    closest = {"ending": np.inf, "going_on": np.inf} | state["goals"].pop("closest")
    return {"latest": latest, "closest": closest}


def peaks(usual: float) -> dict[str, Any]:
    """Every reward so far has counted in full."""
    return {"prizes": torch.zeros(3), "penalties": torch.zeros(256), "usual": usual, "steps": 0}


def is_scales(key: Any, value: Any) -> bool:
    return str(key).endswith("0._extra_state") and isinstance(value, torch.Tensor)


def values_of(snapshot: dict[str, Any]) -> dict[str, Any]:
    """Each also said whether it had been changed in place."""
    return {path: value for path, (_, value) in snapshot.items()}


def envs_from_3(episodes: list[dict[str, Any]], actions: Any) -> dict[str, Any]:
    size = actions.dtype.itemsize * int(np.prod(actions.shape))
    copies = []
    for old in episodes:
        start = values_of(old["start"]) if old["number"] else None
        new = {"start": start, "now": values_of(old.get("now", {})), "first_obs": None, "calls": ()}
        copies.append(old | new)
    return {
        "obs": torch.stack([old["obs"] for old in episodes]),
        "age": torch.tensor([len(old["actions"]) // size for old in episodes]),
        "returns": torch.tensor([old["return"] for old in episodes], dtype=torch.float64),
        "copies": copies,
    }


def keep_scales(cameras: list[Camera], stored: Sequence[Any]) -> None:
    """Up to format 3, a third row marked the channels whose bright pixels asinh compressed."""
    for camera, rows in zip(cameras, stored, strict=False):
        camera.scales = np.array(rows[:2])
        if np.any(rows[2:]):
            loose = torch.tensor(rows[2])[:, None, None] > 0
            camera.finish = lambda image, loose=loose: torch.where(
                loose.to(image.device), image.asinh(), image
            )
