"""Each copy is seeded once, and what it carries from one episode to the next survives a resume."""

import gymnasium as gym
import pytest
from lasting_envs import Diary, Novelty
from support import checkpoint, crash_at, outcome, resume, rows, train
from tiny_envs import Walk

COUNTS = [
    "a class's attribute",
    "a view of an array",
    "a deque",
    "a Counter",
    "defaultdicts",
    "an inner object",
    "a list in a dict",
    "one beside a strided array",
]
GENERATORS = ["numpy's", "numpy's older", "python's", "anew in each reset"]


@pytest.fixture
def resumed(tmp_path, capsys):
    """Gives a run that was cut twice, within an episode and between two, once it equals an uncut one."""

    def run(env, **flags):
        flags = {
            "env": env,
            "env_kwargs": {},
            "num_envs": 1,
            "total_steps": 48,
            "checkpoint_every": 8,
        } | flags
        for step in (16, 24):
            crash_at(step, "ppo", tmp_path / "cut", **flags)
        cut = train("ppo", tmp_path / "cut", **flags)
        assert outcome(cut) == outcome(train("ppo", tmp_path / "whole", **flags))
        assert "new episode" not in capsys.readouterr().err
        return cut

    return run


def returns(folder):
    return [float(row["return"]) for row in rows(folder / "episodes.csv")]


def test_an_environment_that_walks_through_data_shows_every_day(resumed):
    assert returns(resumed("lasting_envs:Diary")) == [3 * day for day in range(16)]


def test_each_copy_is_given_one_seed_of_its_own(folder):
    seeds = []

    class Noting(Diary):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    train("ppo", folder, env=Noting, num_envs=3, total_steps=24)
    _, *seeds = seeds  # the trial's
    assert len(set(seeds[:3]) - {None}) == 3 and seeds[3:] == [None] * 6


@pytest.mark.parametrize("way", COUNTS)
def test_a_count_of_steps_goes_on(way, resumed):
    first, *_ = found = returns(resumed("lasting_envs:Ramp", env_kwargs={"way": way}))
    assert found == [first + 9 * episode for episode in range(16)]


def test_a_state_dict_is_used_in_place_of_the_attributes(resumed):
    first, *_ = found = returns(resumed("lasting_envs:Sealed"))
    assert found == [first + 9 * episode for episode in range(16)]


@pytest.mark.parametrize("way", GENERATORS)
def test_an_environments_own_generator_goes_on(way, resumed):
    assert len(set(returns(resumed("lasting_envs:Lottery", env_kwargs={"way": way})))) == 16


@pytest.mark.parametrize("reseeds", [False, True])
def test_one_copy_that_draws_from_pythons_global_generator_repeats_and_so_do_evaluations(reseeds, resumed):
    folder = resumed("lasting_envs:Raffle", env_kwargs={"reseeds": reseeds}, eval_every=16, eval_episodes=2)
    assert len(set(returns(folder))) == 16
    assert len({row["return_mean"] for row in rows(folder / "eval.csv")}) == 1


def test_a_wrappers_state_goes_on(resumed):
    resumed(lambda: Novelty(gym.wrappers.TimeLimit(Walk(), 5)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("env", "needs"),
    [
        ("FrozenLake-v1", "gymnasium"),
        ("LunarLander-v3", "Box2D"),
        ("Hopper-v5", "mujoco"),
        ("MiniGrid-DoorKey-5x5-v0", "minigrid"),
    ],
)
def test_each_family_of_environments_resumes_exactly(env, needs, resumed):
    package = pytest.importorskip(needs)
    wrapper = package.wrappers.ImgObsWrapper if needs == "minigrid" else gym.Wrapper
    resumed(lambda: wrapper(gym.make(env, max_episode_steps=5)))


def test_a_workers_state_goes_on(resumed):
    resumed("lasting_envs:Ramp", env_kwargs={"way": "an inner object"}, parallel_envs=True)


def test_without_exact_resume_the_count_still_goes_on(folder):
    crash_at(16, "ppo", folder, env="lasting_envs:Diary", env_kwargs={}, num_envs=1, checkpoint_every=16)
    resume("ppo", folder, exact_resume=False, total_steps=24)
    assert returns(folder) == [3 * day for day in (0, 1, 2, 3, 4, 6, 7)]  # day 5 was cut short


def test_data_that_never_changes_stays_out_of_the_checkpoint(tmp_path):
    def with_prices():
        env = Diary()
        env.prices, env.names = list(range(50_000)), dict.fromkeys(map(str, range(900)))
        return env

    plain, laden = (train("ppo", tmp_path / env.__name__, env=env) for env in (Diary, with_prices))
    assert checkpoint(laden)["state"]["envs"][0]["now"] == checkpoint(plain)["state"]["envs"][0]["now"]
