"""One-step actor-critic: REINFORCE without the wait for the episode's end.

A critic V stands in for the rest of the return, so the policy can learn after every step. The TD error delta
says how much better than expected that step went, and it teaches actor and critic alike. It is far less noisy
than a whole return, and biased for as long as the critic is wrong:

    delta = r + gamma V(s') - V(s),   critic: ascend  delta V(s),   actor: ascend  gamma^t delta log pi(a|s)

Sutton and Barto, 2018, "Reinforcement Learning: An Introduction", section 13.5

    python algos/actor_critic.py --env CartPole-v1
    python algos/actor_critic.py --env InvertedPendulum-v5

Departures from the book: Adam with AMSGrad, on one step of each of several copies unless --num-envs 1; no
gamma^t unless --discount-gradient, as it all but ignores late steps; the rate is annealed; observations and
rewards are normalised; a time limit bootstraps.
"""

import math
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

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
    total_steps: common.Size = 200_000  # environment steps, summed over all copies
    num_envs: common.Size = 32  # copies of the environment
    action_bins: common.Count = 0  # turn a Box of actions into a grid with this many points a dimension
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    initial_std: common.Positive = 1.0  # a Gaussian policy's first spread, where actions span -1 to 1
    lr: common.NonNegative = 5e-4  # the actor's learning rate
    critic_lr: common.NonNegative = 3e-3  # the critic's learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: common.Fraction = 0.99  # discount
    discount_gradient: bool = False  # weight step t by gamma^t, as the exact gradient does
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_fraction: common.Fraction = 0.1  # share of the run over which those moments are gathered
    normalize_reward: bool = True  # divide rewards by the mean size of those that are not zero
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


def td_error(step: common.Transition[Tensor], critic: nn.Module, gamma: float) -> Tensor:
    """delta, shaped like the reward. Its gradient is the semi-gradient: V(s') counts as a constant."""
    value, next_value = critic(torch.stack([step.obs, step.next_obs])).squeeze(-1)
    return step.reward + gamma * next_value.detach() * ~step.terminated - value


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor, age: Tensor, args: Args) -> Tensor:
    """A loss whose gradient is the negative of the policy gradient. `age` is each step's t."""
    weight = args.gamma**age if args.discount_gradient else 1
    return -(weight * advantage.detach() * log_prob).sum()


def train(args: Args) -> Path:
    actions = ["Discrete", "Box", "unbounded Box"]
    run = common.Run(args, __file__, actions, action_bins=args.action_bins)
    envs = common.Envs(run, args.num_envs, args.reward_scale)
    actor = Actor(run.spaces, args).to(run.device)
    critic = nn.Sequential(actor.normalizer, mlp(run.spaces.obs_size, args.hidden, 1, gain=1)).to(run.device)
    groups = [{"params": actor.parameters()}, {"params": critic.parameters()}]
    # Once no episode fails, delta is near 0, and plain Adam would scale that noise up to full steps.
    optimizer = torch.optim.Adam(groups, amsgrad=True, fused=True)
    reward_size = common.RewardSize(args.normalize_reward)
    state = {
        "envs": envs,
        "actor": actor,
        "critic": critic,
        "optimizer": optimizer,
        "reward_size": reward_size,
    }
    run.start_from(args.init, state, policy=actor)

    act = run.compiled(actor.sample_action)
    update_normalizer = run.compiled(actor.normalizer.update)

    @run.compiled
    def update(step: common.Transition[Tensor]) -> None:
        """Find how much better than expected each copy's step went, and move critic and actor by that."""
        delta = td_error(step, critic, args.gamma) * (step.age >= 0)  # 0 where a simulator only reset
        log_prob = actor(step.obs[0]).log_prob(step.action[0])
        policy_loss = policy_gradient_loss(log_prob, delta, step.age, args)
        value_loss = delta.square().mean()
        optimizer.zero_grad()
        (policy_loss + value_loss).backward()
        optimizer.step()
        run.log(policy_loss=policy_loss, value_loss=value_loss, entropy=-log_prob.mean())

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=actor, stochastic=args.eval_stochastic):
        for group, lr in zip(optimizer.param_groups, (args.lr, args.critic_lr), strict=True):
            group["lr"] = lr * (1 - progress) if args.anneal_lr else lr

        with torch.inference_mode():
            action = act(envs.obs)
        step = common.stack([envs.step(action)], run.device)  # [1, num_envs, ...]
        reward_size.update(step.reward.numpy(force=True))
        update(step._replace(reward=reward_size.scale(step.reward)))

        # Only now, so that a state has one value and one policy from its rollout to the end of the update.
        if progress < args.normalize_fraction:  # a mean that follows the policy's drift drags it further
            update_normalizer(step.obs)
    return run.dir


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
