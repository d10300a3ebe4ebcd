"""Proximal policy optimisation (PPO), for discrete and continuous actions.

Collect a rollout, estimate how much better than expected each action turned out, and take several epochs of
minibatch steps on that one rollout. As the policy drifts from the one that collected the data, an action's
probability ratio r leaves 1. Clipping r removes the reward for drifting far, so the data stay usable:

    maximise  mean[ min(r A, clip(r, 1 - eps, 1 + eps) A) ],  where r = pi(a|s) / pi_old(a|s)

Schulman et al., 2017, "Proximal Policy Optimization Algorithms", https://arxiv.org/abs/1707.06347

    python algos/ppo.py --env Pendulum-v1
    python algos/ppo.py --env Walker2d-v4 --preset locomotion
    python algos/ppo.py --env PongNoFrameskip-v4 --preset atari
    torchrun --nproc-per-node 2 algos/ppo.py --env PongNoFrameskip-v4 --preset atari

Departures from the paper: observations, rewards and advantages are normalised, weights start orthogonal and
gradients are clipped; a time limit bootstraps; on Atari, the clip range does not fall with the rate.
"""

import math
import sys
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

if TYPE_CHECKING or __package__ in (None, "", "algos"):  # a lone file needs only `import common`
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:  # installed, or copied into a package
    common = import_module(".common", __package__.replace("plainrl.algos", "plainrl"))


@dataclass(kw_only=True)
class Args(common.RunArgs):
    env: common.EnvSource = "Pendulum-v1"  # a Gymnasium id, or module:name
    preset: Literal["mujoco", "atari", "locomotion", "minatar", "batched"] | None = None  # a set of defaults
    total_steps: common.Size = 100_000  # environment steps, summed over all copies
    num_envs: common.Size = 16  # copies of the environment
    rollout_steps: common.Size = 128  # steps of each copy in a rollout
    epochs: common.Size = 10  # passes over each rollout
    poisson_epochs: bool = False  # draw each update's epochs from a Poisson distribution with mean --epochs
    batch_size: common.Size = 256  # samples in one gradient step
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    shared_trunk: bool = False  # let the critic read the actor's last hidden layer, which halves the work
    critic_only: tuple[str, ...] | None = None  # parts of a Dict observation that the actor does not see
    initial_std: common.Positive = 1.0  # a Gaussian policy's first spread, where actions span -1 to 1
    learn_std: bool = True  # learn a Gaussian policy's spread, rather than keep --initial-std throughout
    lr: common.NonNegative = 2e-3  # learning rate
    critic_lr: common.NonNegative = 0.0  # the critic's learning rate; 0 uses --lr
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    optimizer: common.OptimizerName = "adam"  # the update rule; the paper's is Adam
    optimizer_kwargs: common.Json = field(default_factory=dict)  # JSON for the optimiser, such as momentum
    gamma: common.Fraction = 0.99  # discount
    gae_lambda: common.Fraction = 0.95  # 0 for one-step advantages, 1 for Monte Carlo
    clip: common.Positive = 0.2  # eps, how far the probability ratio may move from 1
    value_clip: common.NonNegative = 0.0  # how far a value may move in one update; 0 for no limit
    target_kl: common.NonNegative = 0.0  # end an update once the approximate KL passes this; 0 never does
    value_coef: common.NonNegative = 0.5  # weight of the value loss
    entropy_coef: common.NonNegative = 0.0  # weight of the entropy bonus
    max_grad_norm: common.Positive = 0.5  # longer gradients are scaled down to this norm
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_reward: bool = True  # divide rewards by the running spread of their discounted sum
    normalize_advantage: bool = True  # standardise each rollout's advantages
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs
    terminal_on_life_loss: bool = False  # learn as if a lost life ended the episode; the game goes on
    action_mask: bool = True  # if the environment offers a mask, take only the actions that it allows
    eval_stochastic: bool = False  # evaluate with sampled actions, not the most likely ones


def convolutions(camera: common.Camera) -> list[nn.Module]:
    """The layers that turn an image into a vector: Nature DQN's if it is large, and else MinAtar's."""
    layers: list[nn.Module] = [common.ScalePixels(camera)]
    channels = camera.shape[0]
    for outputs, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if camera.large else [(16, 3, 1)]:
        layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU(inplace=True)]
        channels = outputs
    return [*layers[:-1], nn.Flatten(), layers[-1]]  # the last ReLU is quicker on flat rows


def network(spaces: common.Spaces, hidden: tuple[int, ...], outputs: int, gain: float) -> nn.Sequential:
    """Orthogonal weights throughout, with `gain` as the scale of the last layer's."""
    layers, inputs = common.trunk(spaces, convolutions)
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU() if spaces.cameras else nn.Tanh()]
        inputs = width
    net = nn.Sequential(*layers, head := nn.Linear(inputs, outputs))
    for layer in net.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.orthogonal_(layer.weight, gain if layer is head else math.sqrt(2))
    nn.init.zeros_(head.bias)  # the others stay random: without them, tanh can only make odd functions
    return net.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # quicker convolutions


def mask_illegal(scores: Tensor, obs: Tensor, spaces: common.Spaces) -> Tensor:
    """Logits or values, those of illegal actions too low to be chosen. Infinity would give 0 * inf = NaN."""
    return scores.masked_fill(spaces.part(obs, "action_mask") == 0, -1e30) if spaces.masked else scores


class Actor(nn.Module):
    """A Gaussian policy for Box actions; otherwise a categorical one for each part of the action."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.normalizer = spaces, common.ObsNormalizer(spaces, args.normalize_obs)
        self.net = network(spaces, args.hidden, spaces.action_size, gain=0.01)  # starts nearly uniform
        log_std = torch.full([spaces.action_size], math.log(args.initial_std))
        self.log_std = nn.Parameter(log_std, requires_grad=args.learn_std) if spaces.continuous else None

    def forward(self, obs: Tensor) -> common.Distribution:
        return self.distribution(self.net(self.normalizer(self.visible(obs))), obs)

    def visible(self, obs: Tensor) -> Tensor:
        """Without any parts that are for the critic alone, which come last."""
        return obs[:, : self.spaces.obs_shape[0]]

    def distribution(self, output: Tensor, obs: Tensor) -> common.Distribution:
        if self.log_std is not None:
            return common.Gaussian(output, self.log_std)
        return common.Categorical(mask_illegal(output, obs, self.spaces), self.spaces.choices)

    def best_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs).mode

    def sample_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs).sample()


def make_critic(spaces: common.Spaces, actor: Actor, args: Args) -> Any:
    """A network of its own or, with a shared trunk, one layer on the actor's last hidden one."""
    if not args.shared_trunk:
        normalizer = actor.normalizer
        if spaces.critic_only:
            normalizer = common.ObsNormalizer(spaces, args.normalize_obs)
        return nn.Sequential(normalizer, network(spaces, args.hidden, 1, gain=1))
    common.require(not spaces.critic_only, "--critic-only needs --no-shared-trunk")
    layer = nn.Linear(actor.net[-1].in_features, 1)  # type: ignore[arg-type]
    nn.init.orthogonal_(layer.weight)
    return layer


def policy_and_value(actor: Actor, critic: nn.Module, obs: Tensor) -> tuple[common.Distribution, Tensor]:
    if isinstance(critic, nn.Sequential):
        return actor(obs), critic(obs)[:, 0]
    features = actor.net[:-1](actor.normalizer(obs))
    return actor.distribution(actor.net[-1](features), obs), critic(features)[:, 0]


def log_prob_and_value(actor: Actor, critic: nn.Module, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    pi, value = policy_and_value(actor, critic, obs)
    return pi.log_prob(action), value


def clipped_policy_loss(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The negative of the paper's equation 7. Both inputs are [batch]."""
    return -torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage).mean()


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """The squared error. With `clip`, moving further than that from the old value gains nothing."""
    if not clip:
        return nn.functional.mse_loss(value, target)
    clipped = old_value + (value - old_value).clamp(-clip, clip)
    return torch.max((value - target).square(), (clipped - target).square()).mean()


def approximate_kl(ratio: Tensor) -> Tensor:
    """An unbiased estimate of KL(pi_old, pi) that is never negative."""
    return (ratio - 1 - ratio.log()).mean()


def train(args: Args) -> Path:
    actions = ["Discrete", "MultiDiscrete", "MultiBinary", "Box", "unbounded Box"]
    run = common.Run(args, __file__, actions, pixels=True, masked=args.action_mask, distributed=True)
    run.require_room_for(args.num_envs * args.rollout_steps)
    envs = common.Envs(run, args.num_envs, args.reward_scale, args.terminal_on_life_loss)
    actor = Actor(run.spaces.public, args).to(run.device)
    critic = make_critic(run.spaces, actor, args).to(run.device)
    parameters = [*actor.parameters(), *critic.parameters()]
    groups = [{"params": net.parameters()} for net in (actor, critic)] if args.critic_lr else parameters
    optimizer = common.make_optimizer(args.optimizer, groups, args.optimizer_kwargs, lr=args.lr, eps=1e-5)
    reward_normalizer = common.RewardNormalizer(args.num_envs, args.gamma, args.normalize_reward)
    state = {
        "envs": envs,
        "actor": actor,
        "critic": critic,
        "optimizer": optimizer,
        "reward_normalizer": reward_normalizer,
    }
    run.start_from(args.init, state, policy=actor)
    act = run.compiled(actor.sample_action)
    assess = run.compiled(log_prob_and_value)

    @run.compiled
    def update(batch: list[Tensor]) -> Tensor:
        """One step on the surrogate, equation 9. Gives the batch's ratios from before that step."""
        obs, action, old_log_prob, old_value, advantage, target = batch
        pi, value = policy_and_value(actor, critic, obs)
        ratio = (pi.log_prob(action) - old_log_prob).exp()
        policy_loss = clipped_policy_loss(ratio, advantage, args.clip)
        value_loss = clipped_value_loss(value, old_value, target, args.value_clip)
        loss, entropy = policy_loss + args.value_coef * value_loss, pi.entropy()
        if args.entropy_coef:
            loss = loss - args.entropy_coef * entropy
        optimizer.zero_grad()
        loss.backward()
        run.share_gradients(parameters)
        nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
        optimizer.step()
        run.log(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        return ratio.detach()

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=actor, stochastic=args.eval_stochastic):
        for group, lr in zip(optimizer.param_groups, (args.lr, args.critic_lr), strict=False):
            group["lr"] = lr * (1 - progress) if args.anneal_lr else lr

        # 1. Run pi_old in each copy.
        with torch.inference_mode():
            steps = [envs.step(act(envs.obs)) for _ in range(args.rollout_steps)]
        rollout = common.stack(steps, run.device)  # [rollout_steps, num_envs, ...]
        rollout = rollout._replace(reward=reward_normalizer(rollout.reward, rollout.age))
        obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
        real = common.real_steps(rollout.age)
        steps.clear()  # or images would be held twice

        # 2. Estimate the advantages: equation 11.
        old_log_prob, old_value = common.in_pieces(partial(assess, actor, critic), obs, action)
        value = old_value.view_as(rollout.reward)
        next_value = common.next_values(rollout, value, lambda obs: policy_and_value(actor, critic, obs)[1])
        advantage = common.gae(rollout, value, next_value, args.gamma, args.gae_lambda).flatten()
        target = advantage + old_value
        if args.normalize_advantage:
            everyones = common.joined(advantage[real])  # under torchrun, of all the processes
            advantage = (advantage - everyones.mean()) / (everyones.std(correction=0) + 1e-8)

        # 3. Optimise the surrogate for several epochs of minibatches.
        epochs = max(1, np.random.poisson(args.epochs)) if args.poisson_epochs else args.epochs
        samples, ratios = (obs, action, old_log_prob, old_value, advantage, target), []
        for rows in common.minibatches(real, args.batch_size, epochs):
            ratios.append(update([field.index_select(0, rows) for field in samples]))
            if args.target_kl and approximate_kl(common.joined(ratios[-1])) > args.target_kl:
                break
        ratio = torch.cat(ratios)
        run.log(approx_kl=approximate_kl(ratio), clip_fraction=((ratio - 1).abs() > args.clip).float().mean())
        run.log(explained_variance=common.explained_variance(old_value, target))

        # Only now, so that a state has one value and one policy from its rollout to the end of the update.
        actor.normalizer.update(actor.visible(obs))
        if run.spaces.critic_only:
            critic[0].update(obs)
    return run.dir


Args.PRESETS = {
    "mujoco": {  # the paper's table 3
        "total_steps": 1e6, "num_envs": 1, "rollout_steps": 2048, "epochs": 10, "batch_size": 64, "lr": 3e-4,
        "anneal_lr": False,
    },
    "atari": {  # its table 5
        "total_steps": 1e7, "num_envs": 8, "rollout_steps": 128, "epochs": 3, "batch_size": 256, "lr": 2.5e-4,
        "hidden": (512,), "shared_trunk": True, "clip": 0.1, "value_coef": 1,
        "entropy_coef": 0.01, "normalize_reward": False, "terminal_on_life_loss": True,
    },
    "locomotion": {  # ours for MuJoCo: HalfCheetah gains from a narrow spread, and Hopper from a lasting one
        "total_steps": 1e6, "lr": 8e-4, "initial_std": 0.45, "learn_std": False,
    },
    "minatar": {  # our own measured setting
        "total_steps": 1e6, "num_envs": 128, "rollout_steps": 64, "epochs": 4, "batch_size": 1024, "lr": 1e-2,
        "hidden": (64,), "entropy_coef": 0.03,
    },
    "batched": {  # ours too, for a simulator that steps its copies in one call
        "total_steps": 3e5, "num_envs": 128, "rollout_steps": 16, "epochs": 4, "batch_size": 1024, "lr": 2e-2,
        "hidden": (32, 32), "gamma": 0.965, "entropy_coef": 0.02,
    },
}  # fmt: skip


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
