"""Every preset starts, gives way to typed flags, and holds the values of its source."""

import dataclasses
import shlex
import typing

import pytest
from support import SCRIPTS, checkpoint, command, fields, read_json, refusal, script, tiny_flags, walk, words

import common
from plainrun.flags import plain

PRESETS = [(name, preset) for name in SCRIPTS for preset in script(name).Args.PRESETS]
each_preset = pytest.mark.parametrize(("name", "preset"), PRESETS)
FAMILIES = {
    "mujoco": ("mujoco", "Hopper-v5"),
    "atari": ("ale_py", "BreakoutNoFrameskip-v4"),
    "minatar": ("minatar", "MinAtar/Breakout-v0"),
    "locomotion": ("mujoco", "Hopper-v5"),
    "tianshou": ("mujoco", "Hopper-v5"),
    "batched": ("envpool", "envpool:Pendulum-v1"),
    "dmc": ("benchmarks.envs", "benchmarks.envs:Chase"),  # stands in for a simulator that needs OpenGL
    "bullet": ("mujoco", "Hopper-v5"),
    "ogbench": ("mujoco", "Hopper-v5"),
    "classic": ("gymnasium", "Acrobot-v1"),
    "fetch": ("goal_envs", "goal_envs:Walk"),  # stands in for a robot with goals
}

# From the papers and their authors' code. Values that equal a default are here too, so that a change to the
# default cannot alter a paper's setting.
REPLAYED_ATARI = """--hidden 512 --batch-size 32 --train-every 4 --gradient-steps 1 --buffer-size 1e6 --tau 1
    --no-anneal-lr --num-envs 1 --total-steps 5e7 --terminal-on-life-loss --checkpoint-every 1e6"""
PQN = """--num-envs 128 --rollout-steps 32 --epochs 2 --batch-size 128 --q-lambda 0.65 --epsilon-start 1
    --exploration-fraction 0.1 --max-grad-norm 20 --no-normalize-reward"""
ONE_UPDATE_A_STEP = "--num-envs 1 --train-every 1 --gradient-steps 1 --n-step 1 --buffer-size 1e6"
PUBLISHED = {
    ("dqn", "atari"): REPLAYED_ATARI
    + """ --no-double-q --no-dueling --no-prioritized --n-step 1 --huber --learning-starts 5e4 --no-layer-norm
    --target-every 1e4 --optimizer rmsprop --lr 2.5e-4 --epsilon-start 1 --epsilon-end 0.1
    --exploration-fraction 0.02 --optimizer-kwargs '{"alpha": 0.95, "eps": 0.003125, "centered": true}'""",
    ("rainbow", "atari"): REPLAYED_ATARI
    + """ --v-min -10 --v-max 10 --atoms 51 --n-step 3 --learning-starts 2e4 --target-every 8e3 --lr 6.25e-5
    --priority-alpha 0.5 --priority-beta 0.4 --noise-std 0.1
    --noisy --double-q --dueling --prioritized --distributional""",
    ("pqn", "atari"): PQN
    + """ --total-steps 5e7 --hidden 512 --lr 2.5e-4 --no-anneal-lr --epsilon-end 0.001
    --terminal-on-life-loss""",
    ("pqn", "minatar"): PQN + " --total-steps 1e7 --hidden 128 --lr 5e-4 --anneal-lr --epsilon-end 0.05",
    ("ddpg", "mujoco"): ONE_UPDATE_A_STEP
    + """ --hidden 400 300 --batch-size 64 --lr 1e-4 --critic-lr 1e-3 --critic-weight-decay 1e-2 --tau 1e-3
    --noise ou --noise-std 0.2 --ou-theta 0.15 --total-steps 2.5e6""",
    ("ddpg", "tianshou"): ONE_UPDATE_A_STEP
    + """ --hidden 256 256 --batch-size 256 --lr 1e-3 --critic-lr 1e-3 --critic-weight-decay 0 --tau 5e-3
    --noise gaussian --noise-std 0.1 --learning-starts 25e3 --no-normalize-obs""",
    ("td3", "mujoco"): ONE_UPDATE_A_STEP
    + """ --hidden 400 300 --batch-size 100 --lr 1e-3 --critic-lr 1e-3 --tau 5e-3 --learning-starts 1e3
    --total-steps 1e6 --policy-delay 2 --noise-std 0.1 --no-normalize-obs""",
    ("sac", "mujoco"): ONE_UPDATE_A_STEP
    + """ --hidden 256 256 --batch-size 256 --lr 3e-4 --critic-lr 3e-4 --tau 5e-3 --learning-starts 1e4
    --total-steps 3e6 --no-normalize-obs""",
    ("crossq", "mujoco"): ONE_UPDATE_A_STEP
    + """ --hidden 256 256 --critic-hidden 2048 2048 --batch-size 256 --lr 1e-3 --critic-lr 1e-3
    --adam-beta1 0.5 --policy-delay 3 --renorm-momentum 0.01 --renorm-after 1e5 --learning-starts 5e3
    --total-steps 5e6""",
    ("tqc", "mujoco"): ONE_UPDATE_A_STEP
    + """ --critics 5 --quantiles 25 --drop-quantiles 2 --critic-hidden 512 512 512 --hidden 256 256 --lr 3e-4
    --critic-lr 3e-4 --batch-size 256 --tau 5e-3""",
    ("droq", "mujoco"): "--num-envs 1 --train-every 1 --gradient-steps 20 --dropout 0.01 --hidden 256 256",
    ("xqc", "mujoco"): """--num-envs 1 --train-every 1 --gradient-steps 2 --policy-delay 3 --batch-size 256
    --hidden 256 256 256 256 --critic-hidden 512 512 512 512 --renorm-momentum 0.01 --atoms 101 --v-min -5
    --v-max 5 --tau 5e-3 --lr 3e-4 --critic-lr 3e-4 --anneal-lr --alpha 0.01 --target-entropy -0.5
    --learning-starts 5e3 --total-steps 1e6 --normalize-reward --no-fit-support --gamma 0.995""",
    ("iql", "mujoco"): "--hidden 256 256 --lr 3e-4 --critic-lr 3e-4 --tau 5e-3 --expectile 0.7 --beta 3",
    ("drq", "dmc"): """--frame-stack 3 --action-repeat 2 --n-step 3 --train-every 2 --learning-starts 2e3
    --batch-size 256 --channels 32 --code-size 50 --hidden 1024 1024 --lr 1e-4 --critic-lr 1e-4 --tau 0.01
    --initial-std 1 --noise-std 0.1 --noise-steps 1e5 --target-noise-clip 0.3 --max-shift 0.05""",
    ("mrq", "mujoco"): ONE_UPDATE_A_STEP
    + """ --n-step 3 --window-steps 5 --hidden 512 512 --code-size 512 --batch-size 256 --target-every 250
    --lr 3e-4 --critic-lr 3e-4 --encoder-lr 1e-4 --weight-decay 1e-4 --priority-alpha 0.4 --noise-std 0.2
    --target-noise-std 0.2 --target-noise-clip 0.3 --max-grad-norm 20 --learning-starts 1e4
    --normalize-reward --no-anneal-lr""",
    ("sac_lstm", "bullet"): """--train-every 1 --gradient-steps 1 --window-steps 64 --batch-size 4096
    --memory-size 128 --hidden 256 256 --lr 3e-4 --critic-lr 3e-4 --tau 5e-3 --total-steps 1.5e6""",
    (
        "rlpd",
        "mujoco",
    ): """--train-every 1 --gradient-steps 20 --critics 10 --target-critics 2 --batch-size 256
    --hidden 256 256 --lr 3e-4 --critic-lr 3e-4 --tau 5e-3 --alpha 1 --target-entropy -0.5 --soft-target
    --learning-starts 5e3""",
    ("fql", "ogbench"): """--hidden 512 512 512 512 --batch-size 256 --lr 3e-4 --no-anneal-lr --tau 5e-3
    --flow-steps 10 --cloning-coef 10 --no-normalize-q --total-steps 1e6 --eval-stochastic""",
    ("gail", "classic"): "--gamma 0.995 --gae-lambda 0.97 --hidden 100 100 --discriminator-lr 0.01",
    ("rnd", "atari"): """--num-envs 32 --rollout-steps 128 --epochs 4 --batch-size 1024 --lr 1e-4 --clip 0.1
    --entropy-coef 0.001 --gae-lambda 0.95 --gamma 0.999 --bonus-gamma 0.99 --bonus-coef 0.5 --code-size 512
    --predictor-share 1 --no-normalize-advantage""",
    ("ppo", "mujoco"): """--num-envs 1 --rollout-steps 2048 --epochs 10 --batch-size 64 --lr 3e-4
    --gae-lambda 0.95 --clip 0.2 --hidden 64 64 --no-anneal-lr --total-steps 1e6 --entropy-coef 0
    --initial-std 1 --no-shared-trunk""",
    ("ppo", "atari"): """--num-envs 8 --rollout-steps 128 --epochs 3 --batch-size 256 --lr 2.5e-4 --anneal-lr
    --gae-lambda 0.95 --clip 0.1 --value-coef 1 --entropy-coef 0.01 --hidden 512 --no-normalize-reward
    --total-steps 1e7 --shared-trunk --terminal-on-life-loss""",
}


def parsed(name, *typed):
    return dataclasses.asdict(common.parse(script(name).Args, "", typed))


@pytest.mark.parametrize(("name", "preset"), PUBLISHED)
def test_a_preset_is_its_papers_setting(name, preset):
    raw_rewards = ["--no-normalize-reward"] if "buffer_size" in fields(name) else []
    published = ["--gamma", "0.99", *raw_rewards, *shlex.split(PUBLISHED[name, preset])]  # a later flag wins
    assert parsed(name, "--preset", preset) == parsed(name, "--preset", preset, *published)


@each_preset
def test_a_preset_sets_only_real_flags_and_alike_from_python_and_the_command(name, preset):
    args_type = script(name).Args
    values = args_type.PRESETS[preset]
    assert {key: getattr(args_type(preset=preset), key) for key in values} == values
    assert parsed(name, f"--preset={preset}") == dataclasses.asdict(args_type(preset=preset))
    offered = typing.get_args(typing.get_args(fields(name)["preset"].type)[0])
    assert set(offered) == args_type.PRESETS.keys()


@each_preset
def test_typed_flags_win_even_where_they_equal_the_default(name, preset):
    args_type = script(name).Args
    defaults = {key: getattr(args_type(), key) for key in args_type.PRESETS[preset]}
    expected = dataclasses.asdict(args_type()) | {"preset": preset}
    assert dataclasses.asdict(args_type(preset=preset, **defaults)) == expected
    assert parsed(name, *words(defaults), "--preset", preset) == expected


@pytest.mark.filterwarnings("ignore:.*out of date")
@each_preset
def test_a_preset_learns_on_its_family_and_the_config_holds_its_values(name, preset, folder):
    package, env = FAMILIES[preset]
    pytest.importorskip(package)
    sizes = tiny_flags(name, env=env, total_steps=24)
    sizes |= {"num_envs": 1} if "num_envs" in sizes else {}
    sizes |= {"action_bins": 3} if preset == "batched" and "action_bins" in fields(name) else {}
    sizes |= {"env_kwargs": {"continuous": True}} if preset == "fetch" else {}
    assert command(name, "--preset", preset, "--run-dir", folder, *words(sizes)) == 0
    stored = read_json(folder / "config.json")["args"]
    wanted = plain(script(name).Args.PRESETS[preset] | sizes | {"preset": preset})
    assert {key: stored[key] for key in wanted} == wanted
    optimizers = [item for key, item in checkpoint(folder)["state"].items() if "optimizer" in key]
    assert any(optimizer["state"] for optimizer in optimizers)


def test_a_resumed_run_keeps_its_values_if_the_preset_has_changed_since(folder, monkeypatch):
    walk("ppo", folder, preset="mujoco", total_steps=16)
    monkeypatch.setitem(script("ppo").Args.PRESETS["mujoco"], "lr", 0.5)
    assert command("ppo", "--resume", folder, "--env", "tiny_envs:Walk", "--total-steps", 32) == 0
    assert checkpoint(folder)["args"]["lr"] == 3e-4


def test_an_unknown_preset_is_refused_with_the_known_ones(capsys):
    assert "minatar" in refusal(capsys, "ppo", "--preset", "mujocco")
