"""From Python, `env` may be any way to build one, and `env_kwargs` reach it as they were given."""

import functools
import threading
from pathlib import Path

import numpy as np
import pytest
from lasting_envs import Diary
from support import checkpoint, crash_at, outcome, read_json, result, resume, script, train

import common

STORED = {
    "array": np.float32([[1, np.nan], [np.inf, 0.1]]),
    "empty array": np.zeros((0, 3), np.int8),
    "numpy number": np.float32(0.1),
    "number keys": {1: "a", (2, 3): None},
    "a key like a tag": {"$tuple": [1]},
    "tuple": (1, [2.0, (True,)]),
    "path": Path("data/prices.csv"),
}
NOT_STORED = {"function": len, "large array": np.ones(20_000), "object in a list": [threading.Lock()]}


def taking():
    """An environment of one argument, and the list in which it keeps each that it is given."""
    given = []
    return (lambda value: given.append(value) or Diary()), given


def cut(folder, env, **kwargs):
    crash_at(48, "ppo", folder, env=env, env_kwargs=kwargs, checkpoint_every=48)


@pytest.mark.parametrize("kind", STORED)
def test_an_argument_arrives_as_it_was_given_also_after_a_resume(kind, folder):
    env, given = taking()
    cut(folder, env, value=STORED[kind])
    assert len(given) == 2 and all(value is STORED[kind] for value in given)
    resume("ppo", folder, env=env)
    assert repr(given[-1]) == repr(STORED[kind])
    train("ppo", folder, env=env, env_kwargs={"value": STORED[kind]}, checkpoint_every=48)  # the same run


@pytest.mark.parametrize("kind", NOT_STORED)
def test_what_cannot_be_stored_is_named_and_given_again(kind, folder):
    env, given = taking()
    cut(folder, env, value=NOT_STORED[kind])
    assert list(read_json(folder / "config.json")["args"]["env_kwargs"]["value"]) == ["$not stored"]
    assert script("ppo").load_policy(folder)([0.0]) in (0, 1)
    with pytest.raises(common.BadInput, match=r"'value'.*env_kwargs"):
        resume("ppo", folder, env=env)
    assert result(resume("ppo", folder, env=env, env_kwargs={"value": NOT_STORED[kind]}))["steps"] == 96
    assert given[-1] is NOT_STORED[kind]


@pytest.mark.parametrize("size", [3, 20_000])
def test_a_resume_with_other_data_is_refused(size, folder):
    env, _ = taking()
    cut(folder, env, value=np.ones(size))
    with pytest.raises(common.BadInput, match="--env-kwargs"):
        resume("ppo", folder, env=env, env_kwargs={"value": np.zeros(size)})


class Builder:
    def __call__(self):
        return Diary(5)


@pytest.mark.parametrize(
    "env", [lambda: Diary(5), functools.partial(Diary, 5), Builder()], ids=["lambda", "partial", "object"]
)
def test_any_callable_trains_and_is_given_again_to_resume(env, tmp_path):
    cut(tmp_path / "cut", env)
    with pytest.raises(common.BadInput, match="pass it as env again"):
        script("ppo").Args(resume=tmp_path / "cut")
    named = train("ppo", tmp_path / "named", env="lasting_envs:Diary", env_kwargs={"first": 5})
    assert outcome(resume("ppo", tmp_path / "cut", env=env)) == outcome(named)


def test_a_class_and_its_name_are_the_same_run(folder):
    cut(folder, Diary)
    assert checkpoint(resume("ppo", folder, env="lasting_envs:Diary"))["step"] == 96


def test_a_built_environment_gets_the_lambda_to_write():
    with pytest.raises(common.BadInput, match=r"env=lambda: Diary\("):
        script("ppo").Args(env=Diary())
