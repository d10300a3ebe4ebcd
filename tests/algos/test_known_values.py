"""Every critic learns the value of a tiny environment, and every policy its best actions."""

import numpy as np
import pytest
import torch
from mathematics import spy
from support import BOX_ONLY, ONLINE_SCRIPTS, script, tiny_flags, train

import common

ONLINE = [name for name in ONLINE_SCRIPTS if name not in ("gail", "her", "rlpd")]  # tested with data or goals
EITHER = ["reinforce", "actor_critic", "a2c", "trpo", "ppo", "ppo_lstm", "rnd"]

# Each script takes those that it has.
QUICK = {
    "total_steps": 800,
    "lr": 0.02,
    "critic_lr": 0.03,
    "num_envs": 4,
    "rollout_steps": 4,
    "batch_size": 16,
    "buffer_size": 800,
    "target_every": 8,
    "tau": 0.3,
    "n_step": 1,
    "normalize_reward": False,
    "alpha": 1e-3,  # so that the soft value is the plain one
    "learn_alpha": False,
    "renorm_momentum": 0.1,
    "v_min": 0,
    "v_max": 4,
    "replay_ratio": 1,
    "cg_steps": 3,
    "encoder_lr": 0.003,
    "noise_steps": 400,
}


def quickly(name, folder, env, env_kwargs, **overrides):
    fields = script(name).Args.__dataclass_fields__
    flags = {key: value for key, value in (QUICK | overrides).items() if key in fields}
    flags |= {"rollout_steps": 40, "batch_size": 64, "epochs": 4} if name == "fqi" else {}
    return train(name, folder, env=f"tiny_envs:{env}", env_kwargs=env_kwargs, **tiny_flags(name, **flags))


@torch.no_grad()
def value_of_the_one_state(state):
    obs = torch.ones(1, 1)
    if "q_network" in state:
        output = state["q_network"].eval()(obs)
        return getattr(state["q_network"], "mean", lambda q: q)(output).max()
    actor, critic = state["actor"], state["critic"]
    if isinstance(critic, script("sac_discrete").Critic):
        return critic(obs).mean()
    if "model" in state:
        code = actor.encode(obs)
        return critic(state["model"](code, actor.best_action(obs))).mean()
    if isinstance(critic, script("drq").Critic):
        return critic(actor.encode(obs), actor.best_action(obs)).mean()
    if isinstance(critic, script("sac_lstm").Critic):
        return critic(obs[None], 0 * obs[None], actor.step(obs, actor.memory, False)[0][None]).mean()
    if "novelty" in state:
        return critic(obs)[0, 0]
    if "critic_optimizer" in state:
        output = critic.eval()(obs, actor.best_action(obs))
        return getattr(critic, "mean", lambda q: q)(output).mean()
    return critic(actor.remember(obs[None], actor.memory)[0] if "memory" in state else obs).mean()


@pytest.mark.parametrize(
    ("ending", "expected"),
    [({"steps": 2}, 2), ({"steps": 1, "terminated": True}, 1)],
    ids=["a time limit bootstraps", "a terminal state does not, even at the time limit"],
)
@pytest.mark.parametrize("name", ONLINE)
def test_the_critic_learns_the_known_value(name, ending, expected, tmp_path, monkeypatch):
    """With gamma 0.5. Taking the time limit for a terminal state would give at most 1.5, and not 2."""
    calls = spy(monkeypatch, common.Run, "iterations")
    steps = 300 if name == "reinforce" else 600
    quickly(
        name, tmp_path, "OneState", ending | {"continuous": name in BOX_ONLY}, gamma=0.5, total_steps=steps
    )
    assert value_of_the_one_state(calls[0][0][1]).item() == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize(
    ("name", "continuous"),
    [(name, name in BOX_ONLY) for name in ONLINE] + [(name, True) for name in [*EITHER, "mrq"]],
)
def test_the_policy_learns_the_best_actions(name, continuous, tmp_path):
    """A Gaussian gets no bounds: while it is wide, clipping would put its best mean outside them."""
    bounded = continuous and name not in EITHER
    flags = {"lr": 0.005, "alpha": 0.05, "learning_starts": 100} if bounded else {}
    if name in ("crossq", "droq", "xqc", "flashsac"):  # normalisation is noisy in small layers and batches
        flags |= {"hidden": (16,), "critic_hidden": (16,), "batch_size": 128}
    if name == "mrq" and continuous:  # or tanh saturates before the codes mean anything
        flags |= {"lr": 5e-4, "critic_lr": 0.005, "train_every": 1, "hidden": (32,), "code_size": 32}
        flags |= {"anneal_lr": False}  # in so short a run, it needs the time to come back from that
    if name == "droq":
        flags |= {"critic_lr": 0.01}
    if name in ("xqc", "flashsac"):  # a delayed actor, and a support that must hold these negative rewards
        flags |= {"lr": 0.02, "train_every": 2, "atoms": 21, "v_min": -4, "v_max": 1}
    if name in ("reinforce", "actor_critic"):  # fewer samples an update, so smaller steps
        flags = {"lr": 0.005, "total_steps": 600}
    run = quickly(name, tmp_path, "Match", {"continuous": continuous, "bounded": bounded}, **flags)
    policy, actions = script(name).load_policy(run), []
    for obs in (-1, 1):
        policy.reset()
        actions.append(np.asarray(policy(np.float32([obs]))).item())
    assert actions == pytest.approx([3, 5] if bounded else [-1, 1] if continuous else [0, 1], abs=0.4)
