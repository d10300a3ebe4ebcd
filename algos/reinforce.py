"""REINFORCE: the policy gradient, estimated from whole episodes.

Play an episode, then make each of its actions more likely in proportion to the return G that followed it. On
average that is the gradient of the expected return, but a very noisy one. Subtracting a learned baseline V(s)
leaves the average as it is and removes much of the noise:

    maximise  sum_t gamma^t (G_t - V(s_t)) log pi(a_t|s_t),  where G_t = r_t + gamma r_t+1 + ...

Williams, 1992, "Simple statistical gradient-following algorithms for connectionist reinforcement learning";
Sutton and Barto, 2018, "Reinforcement Learning: An Introduction", sections 13.3 and 13.4

    python algos/reinforce.py --env CartPole-v1
    python algos/reinforce.py --env InvertedPendulum-v5 --total-steps 4e5 --critic-lr 5e-3

Departures from the book: one Adam step an episode; no gamma^t unless --discount-gradient, as it all but
ignores late steps; the rate is annealed; observations and rewards are normalised; a time limit bootstraps
from the baseline.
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
    total_steps: common.Size = 100_000  # environment steps, summed over all copies
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    initial_std: common.Positive = 1.0  # a Gaussian policy's first spread, where actions span -1 to 1
    lr: common.NonNegative = 1.5e-3  # the actor's learning rate
    critic_lr: common.NonNegative = 3e-3  # the critic's learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: common.Fraction = 0.99  # discount
    discount_gradient: bool = False  # weight step t by gamma^t, as the exact gradient does
    baseline: bool = True  # subtract a learned state value from the returns
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_reward: bool = True  # divide rewards by the running spread of their discounted sum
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


def discounted_returns(rewards: Tensor, last_value: float, gamma: float) -> Tensor:
    """G_t for each step, where `last_value` stands for all that would follow the last reward."""
    returns, later = [], last_value
    for reward in reversed(rewards.tolist()):
        later = reward + gamma * later
        returns.append(later)
    returns.reverse()
    return torch.tensor(returns, device=rewards.device)


def policy_gradient_loss(log_prob: Tensor, advantage: Tensor, age: Tensor, args: Args) -> Tensor:
    """A loss whose gradient is the negative of the policy gradient. `age` is each step's t."""
    weight = args.gamma**age if args.discount_gradient else 1
    return -(weight * advantage.detach() * log_prob).sum()


def train(args: Args) -> Path:
    run = common.Run(args, __file__, actions=["Discrete", "Box", "unbounded Box"])
    envs = common.Envs(run, reward_scale=args.reward_scale)
    actor = Actor(run.spaces, args).to(run.device)
    critic = nn.Sequential(actor.normalizer, mlp(run.spaces.obs_size, args.hidden, 1, gain=1)).to(run.device)
    groups = [{"params": actor.parameters()}, {"params": critic.parameters()}]
    optimizer = torch.optim.Adam(groups, fused=True)
    reward_normalizer = common.RewardNormalizer(1, args.gamma, args.normalize_reward)
    state = {
        "envs": envs,
        "actor": actor,
        "critic": critic,
        "optimizer": optimizer,
        "scaler": reward_normalizer,
    }
    run.start_from(args.init, state, policy=actor)

    act = run.compiled(actor.sample_action)  # but not the update, since episodes differ in length

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=actor, stochastic=args.eval_stochastic):
        for group, lr in zip(optimizer.param_groups, (args.lr, args.critic_lr), strict=True):
            group["lr"] = lr * (1 - progress) if args.anneal_lr else lr

        # 1. Play one episode.
        steps = []
        with torch.inference_mode():
            for _ in range(common.LONGEST_EPISODE):
                steps.append(envs.step(act(envs.obs)))
                if steps[-1].ended:
                    break
        episode = common.stack(steps, run.device)  # [steps, copies, ...], with just the one copy
        obs, action, age = episode.obs[:, 0], episode.action[:, 0], episode.age[:, 0]
        rewards = reward_normalizer(episode.reward[:, 0], age)

        # 2. Find each step's return. If time ran out, the baseline guesses what would have followed.
        last_value = 0.0
        if args.baseline and not episode.terminated[-1, 0]:
            last_value = critic(episode.next_obs[-1, 0]).item()
        returns = discounted_returns(rewards, last_value, args.gamma)
        baseline = critic(obs).squeeze(-1) if args.baseline else 0
        advantage = returns - baseline

        # 3. Step along the policy gradient, and move the baseline towards the returns.
        log_prob = actor(obs).log_prob(action)
        policy_loss = policy_gradient_loss(log_prob, advantage, age, args)
        value_loss = advantage.square().mean()
        optimizer.zero_grad()
        (policy_loss + value_loss).backward()
        optimizer.step()

        # Only now, so that a state has one value and one policy from its rollout to the end of the update.
        actor.normalizer.update(obs)
        run.log(policy_loss=policy_loss, value_loss=value_loss, entropy=-log_prob.mean())
    return run.dir


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
