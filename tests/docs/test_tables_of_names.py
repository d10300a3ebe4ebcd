"""The manual's tables of metrics and of other libraries' flags name what exists."""

import inspect
import re

import pytest
from support import ROOT, SCRIPTS, curves, fields, walk

from plainrun.flags import flag


def page(name):
    return (ROOT / "docs" / name).read_text()


def column(name, index):
    """The words in backticks in one column of a page's tables."""
    lines = [line for line in page(name).splitlines() if line.startswith("| ")]
    return {word for line in lines for word in re.findall("`(.+?)`", line.split("|")[index + 1])}


@pytest.mark.parametrize("name", SCRIPTS)
def test_every_logged_tag_is_explained(name, folder):
    tags = curves(walk(name, folder, eval_episodes=1))
    names = {re.sub("^info/.*", "info/NAME", tag).removeprefix("losses/") for tag in tags}
    assert any(tag.startswith("losses/") for tag in tags) and names <= column("metrics.md", 0)


def test_each_flag_that_is_given_as_ours_exists():
    ours = {flag(key) for name in SCRIPTS for key in fields(name)}
    given = {word for word in column("switching.md", 0) if word.startswith("--")} - {
        "--track",
        "--capture-video",
    }
    advised = set(re.findall("`(--[a-z-]+)`", page("metrics.md")))
    assert len(given) > 30 and given | advised <= ours


def test_each_argument_that_is_given_as_stable_baselines3s_exists():
    sb3 = pytest.importorskip("stable_baselines3")
    theirs = {
        key for kind in (sb3.PPO, sb3.DQN, sb3.SAC, sb3.TD3) for key in inspect.signature(kind).parameters
    }
    given = {word for word in column("switching.md", 2) if word.isidentifier()}
    assert len(given) > 30 and given <= theirs
