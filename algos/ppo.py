"""Proximal policy optimisation (PPO), for discrete and continuous actions.

Collect a rollout, estimate how much better than expected each action turned out, and take several epochs of
minibatch steps on that one rollout. As the policy drifts from the one that collected the data, an action's
probability ratio r leaves 1. Clipping r removes the reward for drifting far, so the data stay usable:

    maximise  mean[ min(r A, clip(r, 1 - eps, 1 + eps) A) ],  where r = pi(a|s) / pi_old(a|s)

Schulman et al., 2017, "Proximal Policy Optimization Algorithms", https://arxiv.org/abs/1707.06347

    python algos/ppo.py --env Pendulum-v1
    python algos/ppo.py --env Walker2d-v4 --total-steps 1e6 --lr 8e-4
    python algos/ppo.py --env MinAtar/Breakout-v0 --total-steps 1e6 --num-envs 128 --rollout-steps 64 \\
        --epochs 4 --batch-size 1024 --hidden 64 --entropy-coef 0.03 --lr 1e-2

Departures from the paper: observations, rewards and advantages are normalised, weights start orthogonal and
gradients are clipped; a time limit bootstraps; actor and critic share no layers, on images either.
"""

import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING or __package__ != "plainrl.algos":  # a checkout, or a copy with common.py beside it
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:
    from .. import common


@dataclass(kw_only=True)
class Args(common.RunArgs):
    env: str = "Pendulum-v1"  # a Gymnasium id, or module:name
    total_steps: common.Size = 100_000  # environment steps, summed over all copies
    num_envs: common.Size = 16  # copies of the environment
    rollout_steps: common.Size = 128  # steps of each copy in a rollout
    epochs: common.Size = 10  # passes over each rollout
    batch_size: common.Size = 256  # samples in one gradient step
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    initial_std: common.Positive = 1.0  # of a Gaussian policy at first, where actions span -1 to 1
    lr: common.NonNegative = 2e-3  # learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    optimizer: common.OptimizerName = "adam"  # the paper's is Adam
    optimizer_kwargs: common.Json = field(default_factory=dict)  # JSON: momentum, betas, eps and so on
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


def conv_trunk(spaces: common.Spaces) -> tuple[list[nn.Module], int]:
    """The layers that turn an observation into a vector, and its size. A vector needs none."""
    if not spaces.image:
        return [], spaces.obs_size
    # (channels, kernel, stride): Nature DQN's for large frames, MinAtar's for small grids
    convolutions = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if spaces.large_image else [(16, 3, 1)]
    layers: list[nn.Module] = [common.ScalePixels(spaces)]
    channels, height, width = spaces.obs_shape
    for outputs, kernel, stride in convolutions:
        layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU()]
        channels, height, width = outputs, (height - kernel) // stride + 1, (width - kernel) // stride + 1
    return [*layers, nn.Flatten()], channels * height * width


def network(spaces: common.Spaces, hidden: tuple[int, ...], outputs: int, gain: float) -> nn.Sequential:
    """Orthogonal weights throughout, with `gain` as the scale of the last layer's."""
    layers, inputs = conv_trunk(spaces)
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU() if spaces.image else nn.Tanh()]
        inputs = width
    layers.append(nn.Linear(inputs, outputs))
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.orthogonal_(layer.weight, gain if layer is layers[-1] else math.sqrt(2))
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*layers)


class Actor(nn.Module):
    """A Gaussian policy for Box actions; otherwise a categorical one for each part of the action."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = common.Normalizer(spaces.obs_size, args.normalize_obs and not spaces.image)
        self.net = network(spaces, args.hidden, spaces.action_size, gain=0.01)  # starts nearly uniform
        log_std = torch.full([spaces.action_size], math.log(args.initial_std))
        self.log_std = nn.Parameter(log_std) if spaces.continuous else None
        self.choices = spaces.choices

    def forward(self, obs: Tensor) -> Tensor:
        """The means or the logits, [batch, action_size]."""
        output: Tensor = self.net(self.normalizer(obs))
        return output

    def most_likely(self, logits: Tensor) -> Tensor:
        if len(self.choices) == 1:  # the usual case, which is quicker without splitting and stacking
            return logits.argmax(-1, keepdim=True)
        return torch.stack([part.argmax(-1) for part in logits.split_with_sizes(self.choices, -1)], -1)

    def best_action(self, obs: Tensor) -> Tensor:
        return self.most_likely(self(obs)) if self.log_std is None else self.forward(obs)

    def sample(self, obs: Tensor) -> Tensor:
        output: Tensor = self(obs)
        if self.log_std is None:  # the argmax of logits plus Gumbel noise is a draw from their softmax
            return self.most_likely(output - torch.empty_like(output).exponential_().log())
        return output + self.log_std.exp() * torch.randn_like(output)

    def log_prob_and_entropy(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """log pi(action|obs), [batch], and the mean entropy. torch.distributions takes twice as long."""
        output = self(obs)
        if self.log_std is None:
            parts = [part.log_softmax(-1) for part in output.split_with_sizes(self.choices, -1)]
            log_prob = torch.cat([part.gather(-1, action[:, i, None]) for i, part in enumerate(parts)], -1)
            log_probs = torch.cat(parts, -1)
            return log_prob.sum(-1), -(log_probs.exp() * log_probs).sum(-1).mean()
        log_scale = self.log_std + 0.5 * math.log(2 * math.pi)
        log_prob = -0.5 * ((action - output) / self.log_std.exp()).square() - log_scale
        return log_prob.sum(-1), (log_scale + 0.5).sum()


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
    run = common.Run(args, __file__, actions, pixels=True)
    envs = common.Envs(run, args.num_envs)
    actor = Actor(run.spaces, args).to(run.device)
    critic = nn.Sequential(actor.normalizer, network(run.spaces, args.hidden, 1, gain=1)).to(run.device)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = common.make_optimizer(args.optimizer, parameters, args.optimizer_kwargs, lr=args.lr, eps=1e-5)
    reward_normalizer = common.RewardNormalizer(args.num_envs, args.gamma, args.normalize_reward)
    state = {
        "envs": envs,
        "actor": actor,
        "critic": critic,
        "optimizer": optimizer,
        "reward_normalizer": reward_normalizer,
    }

    for progress in run.iterations(state, policy=actor):
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = args.lr * (1 - progress)

        # Collect a rollout. Only the actor runs; the rest is computed afterwards, in one batch.
        with torch.inference_mode():
            steps = [envs.step(actor.sample(envs.obs)) for _ in range(args.rollout_steps)]
        rollout = common.stack(steps, run.device)  # [rollout_steps, num_envs, ...]
        rollout = rollout._replace(reward=reward_normalizer(rollout.reward, rollout.age))
        obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)

        with torch.no_grad():
            old_log_prob, _ = actor.log_prob_and_entropy(obs, action)
            old_value = critic(obs).view_as(rollout.reward)
            next_value = critic(rollout.next_obs.flatten(0, 1)).view_as(rollout.reward)
        advantage = common.gae(rollout, old_value, next_value, args.gamma, args.gae_lambda)
        advantage, old_value = advantage.flatten(), old_value.flatten()
        target = advantage + old_value
        if args.normalize_advantage:
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)

        for batch in common.minibatches(len(obs), args.batch_size, args.epochs):
            log_prob, entropy = actor.log_prob_and_entropy(obs[batch], action[batch])
            ratio = (log_prob - old_log_prob[batch]).exp()
            policy_loss = clipped_policy_loss(ratio, advantage[batch], args.clip)
            value = critic(obs[batch]).squeeze(-1)
            value_loss = clipped_value_loss(value, old_value[batch], target[batch], args.value_clip)
            if args.target_kl and approximate_kl(ratio) > args.target_kl:
                break
            loss = policy_loss + args.value_coef * value_loss
            if args.entropy_coef:
                loss = loss - args.entropy_coef * entropy
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm, foreach=True)
            optimizer.step()

        # Only now, so that a state has one value and one policy from its rollout to the end of the update.
        actor.normalizer.update(obs)
        run.log(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            approx_kl=approximate_kl(ratio),
            clip_fraction=((ratio - 1).abs() > args.clip).float().mean(),
            explained_variance=common.explained_variance(old_value, target),
        )
    return run.dir


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
