"""Parallelised Q-network (PQN): Q-learning with no replay and no target network.

Many copies of the environment give a batch varied enough to stand in for replay, and layer normalisation
keeps bootstrapping stable without a frozen copy of the network. Each short rollout is turned into Q(lambda)
returns, which the network fits for a few epochs:

    G_t = r_t + gamma [ (1 - lambda) max_a Q(s_t+1, a) + lambda G_t+1 ]
    minimise  mean[ (G_t - Q(s_t, a_t))^2 ]

Gallici et al., 2025, "Simplifying Deep Temporal Difference Learning", https://arxiv.org/abs/2407.04811

    python algos/pqn.py --env CartPole-v1
    python algos/pqn.py --env MinAtar/Breakout-v0 --preset minatar
    python algos/pqn.py --env BreakoutNoFrameskip-v4 --preset atari

Departures from the paper: Adam in place of RAdam; torch's initialisation in place of He's; a time limit
bootstraps; a convolution's output is normalised as a whole, not pixel by pixel. Vector observations are
normalised, and so are rewards, which keeps the values near the unit size of LayerNorm's features.
"""

import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Literal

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
    preset: Literal["atari", "minatar", "batched"] | None = None  # take the defaults from PRESETS, below
    total_steps: common.Size = 600_000  # environment steps, summed over all copies
    num_envs: common.Size = 64  # copies of the environment
    action_bins: common.Count = 0  # turn a Box of actions into a grid with this many points a dimension
    rollout_steps: common.Size = 64  # steps of each copy in a rollout
    epochs: common.Size = 4  # passes over each rollout
    batch_size: common.Size = 512  # samples in one gradient step
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    lr: common.NonNegative = 2e-3  # learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: common.Fraction = 0.99  # discount
    q_lambda: common.Fraction = 0.8  # 0 for one-step targets, 1 for the rollout's own returns
    max_grad_norm: common.Positive = 10.0  # longer gradients are scaled down to this norm
    epsilon_start: common.Fraction = 1.0  # chance of a random action at first
    epsilon_end: common.Fraction = 0.3  # that chance once fallen; if low, Q forgets how episodes fail
    exploration_fraction: common.Fraction = 0.4  # share of the run over which epsilon falls
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_fraction: common.Fraction = 0.4  # share of the run over which those moments are gathered
    normalize_reward: bool = True  # divide rewards by the running spread of their discounted sum
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs
    terminal_on_life_loss: bool = False  # learn as if a lost life ended the episode; the game goes on
    action_mask: bool = True  # if the environment offers a mask, take only the actions that it allows


def normalized_convolutions(camera: common.Camera) -> list[nn.Module]:
    """The layers that turn an image into a vector: Nature DQN's if it is large, and else MinAtar's."""
    layers: list[nn.Module] = [common.ScalePixels(camera)]
    channels = camera.shape[0]
    for outputs, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if camera.large else [(16, 3, 1)]:
        layers += [nn.Conv2d(channels, outputs, kernel, stride)]
        layers += [nn.GroupNorm(1, outputs), nn.ReLU(inplace=True)]  # a LayerNorm over the whole feature map
        channels = outputs
    return [*layers[:-1], nn.Flatten(), layers[-1]]  # the last ReLU is quicker on flat rows


def mask_illegal(scores: Tensor, obs: Tensor, spaces: common.Spaces) -> Tensor:
    """Logits or values, those of illegal actions too low to be chosen. Infinity would give 0 * inf = NaN."""
    return scores.masked_fill(spaces.part(obs, "action_mask") == 0, -1e30) if spaces.masked else scores


class QNetwork(nn.Module):
    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces = spaces
        self.normalizer = common.ObsNormalizer(spaces, args.normalize_obs)
        layers, inputs = common.trunk(spaces, normalized_convolutions)
        for width in args.hidden:
            layers += [nn.Linear(inputs, width), nn.LayerNorm(width), nn.ReLU(inplace=True)]
            inputs = width
        self.net = nn.Sequential(*layers, nn.Linear(inputs, spaces.action_size))

    def forward(self, obs: Tensor) -> Tensor:
        """The value of each action, [batch, actions]."""
        return mask_illegal(self.net(self.normalizer(obs)), obs, self.spaces)

    def best_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs).argmax(-1)


def epsilon_at(progress: float, args: Args) -> float:
    fallen = progress / args.exploration_fraction if progress < args.exploration_fraction else 1
    return args.epsilon_start + fallen * (args.epsilon_end - args.epsilon_start)


@torch.inference_mode()
def epsilon_greedy(q_network: QNetwork, obs: Tensor, epsilon: float) -> Tensor:
    lottery = torch.rand(len(obs), q_network.spaces.action_size, device=obs.device)
    random_action = mask_illegal(lottery, obs, q_network.spaces).argmax(-1)
    explore = torch.rand(len(obs), device=obs.device) < epsilon
    return torch.where(explore, random_action, q_network.best_action(obs))


@torch.no_grad()
def lambda_returns(rollout: common.Transition[Tensor], next_q: Tensor, gamma: float, lam: float) -> Tensor:
    """Peng's Q(lambda), [steps, copies] like `next_q`, the highest value in each next state."""
    returns = rollout.reward + gamma * next_q * ~rollout.terminated
    decay = gamma * lam * ~rollout.ended
    for t in reversed(range(len(returns) - 1)):
        returns[t] += decay[t] * (returns[t + 1] - next_q[t])
    return returns


def train(args: Args) -> Path:
    run = common.Run(
        args, __file__, ["Discrete"], pixels=True, masked=args.action_mask, action_bins=args.action_bins
    )
    run.require_room_for(args.num_envs * args.rollout_steps)
    envs = common.Envs(run, args.num_envs, args.reward_scale, args.terminal_on_life_loss)
    q_network = QNetwork(run.spaces, args).to(run.device)
    parameters = [*q_network.parameters()]
    optimizer = torch.optim.Adam(parameters, lr=args.lr, fused=True)
    reward_normalizer = common.RewardNormalizer(args.num_envs, args.gamma, args.normalize_reward)
    state = {
        "envs": envs,
        "q_network": q_network,
        "optimizer": optimizer,
        "reward_normalizer": reward_normalizer,
    }
    run.start_from(args.init, state, policy=q_network)

    act = run.compiled(epsilon_greedy)

    @run.compiled
    def update(obs: Tensor, action: Tensor, target: Tensor) -> None:
        q = q_network(obs).gather(-1, action[:, None]).squeeze(-1)
        loss = nn.functional.mse_loss(q, target)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
        optimizer.step()
        run.log(td_loss=loss, q=q)

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=q_network):
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = args.lr * (1 - progress)
        epsilon = epsilon_at(progress, args)

        steps = [envs.step(act(q_network, envs.obs, epsilon)) for _ in range(args.rollout_steps)]
        rollout = common.stack(steps, run.device)  # [rollout_steps, num_envs, ...]
        rollout = rollout._replace(reward=reward_normalizer(rollout.reward, rollout.age))
        obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
        with torch.no_grad():
            next_q = torch.stack([q_network(next_obs).amax(-1) for next_obs in rollout.next_obs])
        target = lambda_returns(rollout, next_q, args.gamma, args.q_lambda).flatten()

        for batch in common.minibatches(common.real_steps(rollout.age), args.batch_size, args.epochs):
            update(obs[batch], action[batch], target[batch])

        # Only now, so that a state has one value and one policy from its rollout to the end of the update.
        if progress < args.normalize_fraction:  # a mean that follows the policy's drift drags it further
            q_network.normalizer.update(obs)
        run.log(action=action, epsilon=epsilon)
    return run.dir


Args.PRESETS = {
    "atari": {  # the authors' code, whose clip of 10 is on half the squared error
        "total_steps": 5e7, "num_envs": 128, "rollout_steps": 32, "epochs": 2, "batch_size": 128,
        "hidden": (512,), "lr": 2.5e-4, "anneal_lr": False, "q_lambda": 0.65, "max_grad_norm": 20,
        "epsilon_end": 0.001, "exploration_fraction": 0.1, "normalize_reward": False,
        "terminal_on_life_loss": True,
    },
    "minatar": {  # likewise
        "total_steps": 1e7, "num_envs": 128, "rollout_steps": 32, "epochs": 2, "batch_size": 128,
        "hidden": (128,), "lr": 5e-4, "q_lambda": 0.65, "max_grad_norm": 20, "epsilon_end": 0.05,
        "exploration_fraction": 0.1, "normalize_reward": False,
    },
    "batched": {  # our own measured setting, for a simulator that steps its copies in one call
        "total_steps": 3e5, "num_envs": 128, "rollout_steps": 16, "epochs": 4, "batch_size": 512, "lr": 4e-3,
    },
}  # fmt: skip


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, QNetwork)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
