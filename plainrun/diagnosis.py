"""How a script will see an environment, or why it cannot."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plainrun.cameras import Camera, could_be_image
from plainrun.errors import BadInput, require, say
from plainrun.gym_spaces import describe_space, leaves, rebuild_space
from plainrun.masks import with_mask_space
from plainrun.spaces import Spaces
from plainrun.teams import TeamSpace

# For advice only: the scripts that need neither goals nor a dataset, by what they take.
ANY_ACTIONS = ["ppo", "ppo_lstm"]
SINGLE_ACTIONS = [*ANY_ACTIONS, "a2c", "actor_critic", "reinforce", "trpo"]
TAKERS = {
    "Discrete": [*SINGLE_ACTIONS, "acer", "dqn", "fqi", "pqn", "rainbow", "sac_discrete"],
    "Box": [*SINGLE_ACTIONS, "crossq", "ddpg", "droq", "flashsac", "sac", "td3", "tqc", "xqc"],
    "unbounded Box": SINGLE_ACTIONS,
    "MultiDiscrete": ANY_ACTIONS,
    "MultiBinary": ANY_ACTIONS,
    "Discrete team": ["mappo", "qmix"],
    "Box team": ["mappo"],
}
WITH_CONVOLUTIONS = ["dqn", "ppo", "pqn", "rainbow", "sac_discrete"]


class Abilities(NamedTuple):
    """What a script has told its Run."""

    name: str
    actions: Sequence[str]
    pixels: bool
    masked: bool
    action_bins: int | None  # None if it has no such flag


def plain_spaces(observation_space: Any, action_space: Any, script: Abilities, env: str) -> Spaces:
    """The spaces with no mask and no camera. Refuses those that the script does not take."""
    if isinstance(observation_space, TeamSpace):
        return team_spaces(observation_space, action_space, script, env)
    spaces = Spaces(describe_space(observation_space), describe_space(action_space), script.action_bins or 0)
    kind, large_image = spaces.action_kind, is_large_image(observation_space)
    sees = script.pixels or not large_image
    if kind in script.actions and sees:
        return spaces
    others = [f"{name}.py" for name in sorted(TAKERS[kind]) if name in WITH_CONVOLUTIONS or not large_image]
    fix = "add --action-bins 5, or " if sees and kind == "Box" and script.action_bins is not None else ""
    what = f"the {kind} actions of {env}" if sees else "large images"
    what = f"a single agent, as in {env}" if script.actions[0].endswith(" team") else what
    raise BadInput(f"{script.name} does not handle {what}: {fix}use {', '.join(others)}")


def team_spaces(observation_space: TeamSpace, action_space: Any, script: Abilities, env: str) -> Spaces:
    spaces = Spaces(
        describe_space(observation_space), describe_space(action_space), team=observation_space.team
    )
    kind = "Box" if spaces.continuous else "Discrete"
    if f"{kind} team" not in script.actions:
        fix = "use mappo.py or, with Discrete actions, qmix.py"
        raise BadInput(f"{script.name} does not handle {env}, a team of agents with {kind} actions: {fix}")
    for agent, observations, *_ in spaces.team:
        sees_image = any(is_large_image(part) for part, _ in leaves(rebuild_space(observations)))
        require(not sees_image, f"{script.name} has no convolutions, and {agent} observes a large image")
    return spaces


def is_large_image(space: Any) -> bool:
    return could_be_image(space) and Camera(space).large


def with_mask(spaces: Spaces) -> Spaces:
    masked = describe_space(with_mask_space(spaces.observation_space, spaces.action_space))
    return spaces.but(observations=masked, masked=True)


def fit_to_observations(spaces: Spaces, observations: Sequence[Any], pixels: bool, atari: bool) -> Spaces:
    """Find the cameras, their brightness and any large offset, from an environment's first observations."""
    flat = np.array([spaces.flatten(obs) for obs in observations]).reshape(len(observations), spaces.obs_size)
    cameras = {}
    for index, (part, columns) in enumerate(leaves(spaces.observation_space)):
        if pixels and could_be_image(part):
            camera = Camera(part, columns)
            if len(flat) and not atari:  # a game may well open on a dark screen
                camera.look_at(flat)
            if not camera.is_table():
                cameras[index] = camera
    spaces = spaces.but(cameras=list(cameras), stacked=atari and bool(cameras))
    spaces.cameras = list(cameras.values())
    if len(flat):
        spaces.find_offset(flat[0])
    for obs in observations:
        spaces.encode(obs)  # which refuses an image that its dtype cannot hold
    return spaces


def as_before(spaces: Spaces, earlier: dict[str, Any], env: str) -> Spaces:
    """A resumed run goes on seeing its environment as it has so far."""
    spaces = with_mask(spaces) if earlier["masked"] else spaces
    same = all(spaces.description[key] == earlier[key] for key in ("observations", "actions", "action_bins"))
    require(same and spaces.team == earlier.get("team", []), f"the spaces of {env} have changed")
    return Spaces(**earlier)


def as_in_source(spaces: Spaces, source: dict[str, Any], pixels: bool) -> Spaces:
    """With --init, observations must reach the networks as they did in the run that trained them."""
    theirs = Spaces(**source)
    ours_parts, their_parts = (
        [part.shape for part, _ in leaves(s.observation_space)] for s in (spaces, theirs)
    )
    if ours_parts != their_parts or spaces.obs_size != theirs.obs_size or (theirs.cameras and not pixels):
        return spaces  # which loading the networks will refuse
    same = spaces.but(
        cameras=source["cameras"], offset=source["offset"], stacked=spaces.stacked and theirs.image
    )
    if source["cameras"] == spaces.description["cameras"]:
        same.cameras = spaces.cameras  # which know their brightness, for a network that starts afresh
    return same


def introduction(spaces: Spaces, env: str) -> str:
    """A run's first line."""
    if spaces.team:
        return f"On {env}, one network plays each of {', '.join(agent[0] for agent in spaces.team)}."
    sees = [f"an image of shape {camera.shape}" for camera in spaces.cameras]
    if not spaces.cameras or spaces.is_vector.any():
        sees.append(f"a vector of size {spaces.is_vector.sum()}")
    picks = f"picks among {' x '.join(map(str, spaces.choices))}{' masked' if spaces.masked else ''} actions"
    does = f"gives a real action of size {spaces.action_size}" if spaces.continuous else picks
    return f"On {env}, the network sees {' beside '.join(sees)} and {does}."


def advise(spaces: Spaces, script: Abilities, mask_offered: bool) -> None:
    """Name what this script cannot make use of."""
    if not script.pixels and any(is_large_image(part) for part, _ in leaves(spaces.observation_space)):
        say(f"warning: {script.name} has no convolutions, so it sees the observation's image flattened.")
    if mask_offered and not spaces.masked:
        say("warning: the environment offers an action mask, which this run ignores.")


def fits(spaces: Spaces, env: Any) -> bool:
    """Whether a policy can play this environment. A variant of its task may well have other bounds."""

    def outline(space: Any) -> list[Any]:
        return [(type(part), part.shape, columns) for part, columns in leaves(space)]

    same_actions = describe_space(env.action_space) == spaces.description["actions"]
    return same_actions and outline(env.observation_space) == outline(spaces.observation_space)
