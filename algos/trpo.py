"""Trust region policy optimisation (TRPO): the longest policy step that the data can vouch for.

A step's size in the weights says little about how far it moves the policy, so bound the KL divergence
instead. To second order that is s'Fs / 2, with F the Fisher matrix, which makes the best step s proportional
to F^-1 g. Conjugate gradient finds it without forming F, and a line search shortens it until the true bound
holds:

    maximise  mean[ A pi(a|s) / pi_old(a|s) ]  subject to  mean[ KL(pi_old, pi) ] <= max_kl

Schulman et al., 2015, "Trust Region Policy Optimization", https://arxiv.org/abs/1502.05477

    python algos/trpo.py --env Pendulum-v1
    python algos/trpo.py --env Walker2d-v4 --preset mujoco

Departures from the paper: advantages come from GAE and a critic fitted by Adam, not from raw returns; the
default KL bound is 0.02, not 0.01; observations, rewards and advantages are normalised; a time limit
bootstraps.
"""

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

if TYPE_CHECKING or __package__ in (None, "", "algos"):  # a lone file needs only `import common`
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:  # installed, or copied into a package
    common = import_module(".common", __package__.replace("plainrl.algos", "plainrl"))


@dataclass(kw_only=True)
class Args(common.RunArgs):
    env: common.EnvSource = "CartPole-v1"  # a Gymnasium id, or module:name
    preset: Literal["mujoco"] | None = None  # take the defaults from PRESETS, below
    total_steps: common.Size = 100_000  # environment steps, summed over all copies
    num_envs: common.Size = 16  # copies of the environment
    rollout_steps: common.Size = 128  # steps of each copy in a rollout
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    initial_std: common.Positive = 1.0  # a Gaussian policy's first spread, where actions span -1 to 1
    max_kl: common.Positive = 0.02  # the bound on each step's mean KL divergence
    cg_steps: common.Size = 10  # iterations of conjugate gradient
    damping: common.NonNegative = 0.1  # added to the Fisher matrix's diagonal, to steady conjugate gradient
    backtracks: common.Size = 10  # step lengths that the line search tries
    backtrack_ratio: common.Fraction = 0.8  # the line search multiplies a failed step by this
    epochs: common.Size = 10  # the critic's passes over each rollout
    batch_size: common.Size = 256  # samples in one gradient step of the critic
    lr: common.NonNegative = 2e-3  # the critic's learning rate
    gamma: common.Fraction = 0.99  # discount
    gae_lambda: common.Fraction = 0.9  # 0 for one-step advantages, 1 for Monte Carlo
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_fraction: common.Fraction = 0.25  # share of the run over which those moments are gathered
    normalize_reward: bool = True  # divide rewards by the running spread of their discounted sum
    normalize_advantage: bool = True  # standardise each rollout's advantages
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs
    eval_stochastic: bool = False  # evaluate with sampled actions, not the most likely ones


def mlp(inputs: int, hidden: tuple[int, ...], outputs: int, gain: float) -> nn.Sequential:
    """Orthogonal weights throughout, with `gain` as the scale of the last layer's."""
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [layer := nn.Linear(inputs, width), nn.Tanh()]
        nn.init.orthogonal_(layer.weight, math.sqrt(2))
        inputs = width
    head = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(head.weight, gain)
    nn.init.zeros_(head.bias)  # the others stay random: without them, tanh can only make odd functions
    return nn.Sequential(*layers, head)


class Actor(nn.Module):
    """A Gaussian policy for Box actions, and a categorical one for Discrete actions."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.normalizer = spaces, common.Normalizer(spaces.obs_size, args.normalize_obs)
        self.net = mlp(spaces.obs_size, args.hidden, spaces.action_size, gain=0.01)  # starts nearly uniform
        log_std = torch.full([spaces.action_size], math.log(args.initial_std))
        self.log_std = nn.Parameter(log_std) if spaces.continuous else None

    def forward(self, obs: Tensor) -> common.Distribution:
        output = self.net(self.normalizer(obs))
        if self.log_std is not None:
            return common.Gaussian(output, self.log_std)
        return common.Categorical(output, self.spaces.choices)

    def best_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs).mode

    def sample_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs).sample()


def kl_divergence(old: common.Distribution, new: Any) -> Tensor:
    """KL(old, new) for two distributions of one kind, as the mean over the batch."""
    if isinstance(old, common.Gaussian):
        spread = old.std.square() + (old.mode - new.mode).square()
        terms = new.log_std - old.log_std + 0.5 * spread / new.std.square() - 0.5
    else:
        [old_logits], [logits] = old.parts, new.parts
        terms = old_logits.softmax(-1) * (old_logits.log_softmax(-1) - logits.log_softmax(-1))
    return terms.sum(-1).mean()


def flat_gradient(scalar: Tensor, actor: Actor, create_graph: bool = False) -> Tensor:
    parts = torch.autograd.grad(scalar, [*actor.parameters()], retain_graph=True, create_graph=create_graph)
    return torch.cat([part.flatten() for part in parts])


def fisher_product(kl: Tensor, actor: Actor, damping: float) -> Callable[[Tensor], Tensor]:
    """The function v -> (F + damping I) v. F is the Hessian of the KL, so Fv is the gradient of kl'.v."""
    kl_gradient = flat_gradient(kl, actor, create_graph=True)
    return lambda vector: flat_gradient(kl_gradient @ vector, actor) + damping * vector


def conjugate_gradient(product: Callable[[Tensor], Tensor], b: Tensor, steps: int) -> Tensor:
    """Approximately solve Ax = b, given only the product of a positive definite A with a vector."""
    x, residual, direction, error = torch.zeros_like(b), b, b, b @ b
    for _ in range(steps):
        image = product(direction)
        curvature = direction @ image
        if error <= 1e-10 * (b @ b) or curvature <= 0:  # solved, as far as rounding allows
            break
        x, residual = x + error / curvature * direction, residual - error / curvature * image
        error, previous_error = residual @ residual, error
        direction = residual + error / previous_error * direction
    return x


@torch.no_grad()
def set_weights(actor: Actor, old: Actor, step: Tensor) -> None:
    """actor = old + step, where `step` is flat."""
    parts = step.split([weight.numel() for weight in old.parameters()])
    for weight, old_weight, part in zip(actor.parameters(), old.parameters(), parts, strict=True):
        weight.copy_(old_weight + part.view_as(weight))


def trust_region_step(
    actor: Actor, obs: Tensor, action: Tensor, advantage: Tensor, args: Args
) -> dict[str, Tensor | float]:
    """Update the actor as in the paper's appendix C, and return what is worth logging."""
    old = copy.deepcopy(actor).requires_grad_(False)
    old_pi = old(obs)
    old_log_prob = old_pi.log_prob(action)

    def surrogate_and_kl() -> tuple[Tensor, Tensor]:
        pi = actor(obs)
        ratio = (pi.log_prob(action) - old_log_prob).exp()
        return (ratio * advantage).mean(), kl_divergence(old_pi, pi)

    # The direction is F^-1 g, and the full step along it is the one with s'Fs / 2 = max_kl.
    old_surrogate, kl = surrogate_and_kl()
    product = fisher_product(kl, actor, args.damping)
    direction = conjugate_gradient(product, flat_gradient(old_surrogate, actor), args.cg_steps)
    full_step = direction * (2 * args.max_kl / (direction @ product(direction)).clamp(min=1e-12)).sqrt()

    # Shorten it until the surrogate improves and the true KL keeps the bound.
    lengths = [args.backtrack_ratio**tries for tries in range(args.backtracks)]
    with torch.no_grad():
        for length in [*lengths, 0.0]:  # if all fail, the last puts the old weights back
            set_weights(actor, old, length * full_step)
            surrogate, kl = surrogate_and_kl()
            if surrogate > old_surrogate and kl <= args.max_kl:
                break
    return {"policy_loss": -surrogate, "kl": kl, "step_length": length, "entropy": old_pi.entropy()}


def train(args: Args) -> Path:
    run = common.Run(args, __file__, actions=["Discrete", "Box", "unbounded Box"])
    run.require_room_for(args.num_envs * args.rollout_steps)
    envs = common.Envs(run, args.num_envs, args.reward_scale)
    actor = Actor(run.spaces, args).to(run.device)
    critic = nn.Sequential(actor.normalizer, mlp(run.spaces.obs_size, args.hidden, 1, gain=1)).to(run.device)
    optimizer = torch.optim.Adam(critic.parameters(), lr=args.lr, fused=True)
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

    @run.compiled
    def update_critic(obs: Tensor, target: Tensor) -> None:
        value_loss = nn.functional.mse_loss(critic(obs).squeeze(-1), target)
        optimizer.zero_grad()
        value_loss.backward()
        optimizer.step()
        run.log(value_loss=value_loss)

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=actor, stochastic=args.eval_stochastic):
        # 1. Run pi_old in each copy.
        with torch.inference_mode():
            steps = [envs.step(act(envs.obs)) for _ in range(args.rollout_steps)]
        rollout = common.stack(steps, run.device)  # [rollout_steps, num_envs, ...]
        rollout = rollout._replace(reward=reward_normalizer(rollout.reward, rollout.age))

        # 2. Estimate the advantages.
        with torch.no_grad():
            value, next_value = critic(torch.stack([rollout.obs, rollout.next_obs])).squeeze(-1)
        advantage = common.gae(rollout, value, next_value, args.gamma, args.gae_lambda)
        fields, real = (rollout.obs, rollout.action, value, advantage), common.real_steps(rollout.age)
        obs, action, value, advantage = (each.flatten(0, 1)[real] for each in fields)
        target = advantage + value
        if args.normalize_advantage:
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)

        # 3. Solve the constrained problem, equation 14, approximately.
        run.log(**trust_region_step(actor, obs, action, advantage, args))

        # 4. Fit the critic to the returns.
        rows = torch.arange(len(obs), device=run.device)
        for batch in common.minibatches(rows, args.batch_size, args.epochs):
            update_critic(obs[batch], target[batch])

        # Only now, so that a state has one value and one policy from its rollout to the end of the update.
        if progress < args.normalize_fraction:  # a mean that follows the policy's drift drags it further
            actor.normalizer.update(obs)
        run.log(explained_variance=common.explained_variance(value, target))
    return run.dir


Args.PRESETS = {
    # Our own measured setting. The paper's has no critic, and takes 200 times the steps.
    "mujoco": {"total_steps": 1e6, "lr": 1e-3, "epochs": 5, "gae_lambda": 0.95, "normalize_fraction": 1},
}


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
