"""Rainbow: DQN with six extensions, each of which can be switched off.

The network gives each action a distribution of returns over fixed atoms z, not just a mean, and explores
through learned noise on its weights. The target distribution is the next state's, shifted by the rewards,
shrunk by the discount and projected back onto the atoms. Double Q, dueling, prioritised replay and n-step
returns complete it:

    minimise  KL( project(R_n + gamma^n z, p_target(s', a*)) || p(s, a) ),  where a* = argmax_a' Q(s', a')

Hessel et al., 2018, "Rainbow: Combining Improvements in Deep Reinforcement Learning",
https://arxiv.org/abs/1710.02298

    python algos/rainbow.py --env CartPole-v1
    python algos/rainbow.py --env BreakoutNoFrameskip-v4 --preset atari

Plain C51 is --no-noisy --no-double-q --no-dueling --no-prioritized --n-step 1.

Departures from the paper: a run starts with random actions; gradients are not clipped; evaluation has no
noise; vector observations and rewards are normalised; a time limit bootstraps; the two dueling streams share
their hidden layers.
"""

import copy
import math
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
    preset: Literal["atari"] | None = None  # take the defaults from PRESETS, below
    total_steps: common.Size = 160_000  # environment steps, summed over all copies
    num_envs: common.Size = 16  # copies of the environment
    action_bins: common.Count = 0  # turn a Box of actions into a grid with this many points a dimension
    buffer_size: common.Size = 1_000_000  # transitions kept for replay
    learning_starts: common.Count = 3_000  # steps before the first update
    train_every: common.Size = 16  # steps between rounds of learning
    gradient_steps: common.Size = 1  # updates in a round of learning
    batch_size: common.Size = 128  # samples in one gradient step
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    lr: common.NonNegative = 4e-3  # learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: common.Fraction = 0.99  # discount
    target_every: common.Size = 400  # steps between updates of the target network
    tau: common.Fraction = 1.0  # how far each update moves the target network; 1 copies the weights
    distributional: bool = True  # learn distributions of returns (Bellemare et al., 2017), not means
    atoms: common.Size = 51  # points in the support
    v_min: common.Real = -100.0  # the lowest discounted return in the support, after rewards are scaled
    v_max: common.Real = 100.0  # the highest discounted return in the support
    noisy: bool = True  # explore with noisy layers (Fortunato et al., 2018), not epsilon-greedily
    noise_std: common.NonNegative = 0.5  # noisy layers' first spread, times the root of their fan-in
    epsilon_start: common.Fraction = 1.0  # without noisy layers, the chance of a random action at first
    epsilon_end: common.Fraction = 0.02  # chance of a random action once that has finished falling
    exploration_fraction: common.Fraction = 0.2  # share of the run over which epsilon falls
    double_q: bool = True  # the online network picks the next action (van Hasselt et al., 2016)
    dueling: bool = True  # learn a state value and advantages (Wang et al., 2016)
    n_step: common.Size = 3  # rewards in a target before it bootstraps
    prioritized: bool = True  # replay large errors more often (Schaul et al., 2016)
    priority_alpha: common.Fraction = 0.5  # exponent of the priorities; 0 is uniform
    priority_beta: common.Fraction = 0.4  # exponent of the importance weights, rising to 1 over the run
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_reward: bool = True  # scale rewards so that their discounted sums fit the support
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs
    terminal_on_life_loss: bool = False  # learn as if a lost life ended the episode; the game goes on
    action_mask: bool = True  # if the environment offers a mask, take only the actions that it allows


def convolutions(camera: common.Camera) -> list[nn.Module]:
    """The layers that turn an image into a vector: Nature DQN's if it is large, and else MinAtar's."""
    layers: list[nn.Module] = [common.ScalePixels(camera)]
    channels = camera.shape[0]
    for outputs, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if camera.large else [(16, 3, 1)]:
        layers += [nn.Conv2d(channels, outputs, kernel, stride), nn.ReLU(inplace=True)]
        channels = outputs
    return [*layers[:-1], nn.Flatten(), layers[-1]]  # the last ReLU is quicker on flat rows


def dueling_q(value: Tensor, advantage: Tensor) -> Tensor:
    """Wang et al.'s equation 9, from [batch, 1, ...] and [batch, actions, ...]."""
    return value + advantage - advantage.mean(1, keepdim=True)


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights, drawn afresh at each call. In eval mode there is none."""

    def __init__(self, inputs: int, outputs: int, std: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_std = nn.Parameter(torch.full((outputs, inputs), std / math.sqrt(inputs)))
        self.bias_std = nn.Parameter(torch.full((outputs,), std / math.sqrt(inputs)))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        noise = torch.randn(self.in_features + self.out_features, device=x.device)
        noise = noise.sign() * noise.abs().sqrt()
        input_noise, output_noise = noise[: self.in_features], noise[self.in_features :]
        weight = self.weight.addcmul(self.weight_std, output_noise.outer(input_noise))
        return nn.functional.linear(x, weight, self.bias.addcmul(self.bias_std, output_noise))


def mask_illegal(scores: Tensor, obs: Tensor, spaces: common.Spaces) -> Tensor:
    """Logits or values, those of illegal actions too low to be chosen. Infinity would give 0 * inf = NaN."""
    return scores.masked_fill(spaces.part(obs, "action_mask") == 0, -1e30) if spaces.masked else scores


class QNetwork(nn.Module):
    support: Tensor

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.dueling = spaces, args.dueling
        self.atoms = args.atoms if args.distributional else 1
        self.register_buffer("support", torch.linspace(args.v_min, args.v_max, self.atoms))
        self.normalizer = common.ObsNormalizer(spaces, args.normalize_obs)
        layers, inputs = common.trunk(spaces, convolutions)

        def linear(inputs: int, outputs: int, noisy: bool) -> nn.Linear:
            return NoisyLinear(inputs, outputs, args.noise_std) if noisy else nn.Linear(inputs, outputs)

        # Only the last two layers are noisy, as in the paper. In a first, noise would drown small inputs.
        for depth, width in enumerate(args.hidden, 1):
            layers += [linear(inputs, width, args.noisy and depth == len(args.hidden)), nn.ReLU(inplace=True)]
            inputs = width
        outputs = (spaces.action_size + self.dueling) * self.atoms
        self.net = nn.Sequential(*layers, linear(inputs, outputs, args.noisy))

    def forward(self, obs: Tensor) -> Tensor:
        """Logits, [batch, actions, atoms]. With no distribution, the one output is the value itself."""
        output = self.net(self.normalizer(obs)).view(len(obs), -1, self.atoms)
        return dueling_q(output[:, :1], output[:, 1:]) if self.dueling else output

    def mean(self, output: Tensor) -> Tensor:
        """The expected return, from [..., atoms] to [...]."""
        return output.softmax(-1) @ self.support if self.atoms > 1 else output.squeeze(-1)

    def best_action(self, obs: Tensor) -> Tensor:
        return mask_illegal(self.mean(self(obs)), obs, self.spaces).argmax(-1)


def epsilon_at(progress: float, args: Args) -> float:
    fallen = progress / args.exploration_fraction if progress < args.exploration_fraction else 1
    return args.epsilon_start + fallen * (args.epsilon_end - args.epsilon_start)


@torch.inference_mode()
def epsilon_greedy(q_network: QNetwork, obs: Tensor, epsilon: float) -> Tensor:
    lottery = torch.rand(len(obs), q_network.spaces.action_size, device=obs.device)
    random_action = mask_illegal(lottery, obs, q_network.spaces).argmax(-1)
    explore = torch.rand(len(obs), device=obs.device) < epsilon
    return torch.where(explore, random_action, q_network.best_action(obs))


def project(returns: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Split each return's probability between the two atoms around it. In and out, [batch, atoms]."""
    last = len(support) - 1
    position = ((returns - support[0]) / (support[-1] - support[0]) * last).clamp(0, last)
    below = position.nan_to_num().long().clamp(max=last - 1)
    upper_share = position - below  # 0 on an exact atom, whose mass then all stays below
    projected = torch.zeros_like(probs).scatter_add(-1, below, probs * (1 - upper_share))
    return projected.scatter_add(-1, below + 1, probs * upper_share)


@torch.no_grad()
def td_target(batch: common.Batch, q_network: QNetwork, target_network: QNetwork, double_q: bool) -> Tensor:
    """Probabilities, [batch, atoms]; with no distribution, values, [batch, 1]."""
    output = target_network(batch.next_obs)
    next_q = q_network.mean(q_network(batch.next_obs) if double_q else output)
    next_action = mask_illegal(next_q, batch.next_obs, q_network.spaces).argmax(-1)
    output = output[torch.arange(len(output), device=output.device), next_action]
    reward, discount = batch.reward[:, None], batch.discount[:, None]
    if q_network.atoms == 1:
        return reward + discount * output
    return project(reward + discount * q_network.support, output.softmax(-1), q_network.support)


def losses_and_priorities(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each [batch]: both the KL divergence or, with no distribution, the squared and the plain error."""
    if output.shape[-1] == 1:
        error = (target - output).squeeze(-1)
        return error.square(), error
    divergence = nn.functional.kl_div(output.log_softmax(-1), target, reduction="none").sum(-1)
    return divergence, divergence


@torch.no_grad()
def move_towards(followers: list[Tensor], leaders: list[Tensor], tau: float) -> None:
    """follower += tau (leader - follower), for all the weights in one call."""
    torch._foreach_lerp_(followers, leaders, tau)


def train(args: Args) -> Path:
    common.require(args.atoms > 1 and args.v_min < args.v_max, "need --atoms above 1, --v-min below --v-max")
    run = common.Run(
        args, __file__, ["Discrete"], pixels=True, masked=args.action_mask, action_bins=args.action_bins
    )
    envs = common.Envs(run, args.num_envs, args.reward_scale, args.terminal_on_life_loss)
    reward_size = common.RewardSize(args.normalize_reward, args.gamma, max(-args.v_min, args.v_max))
    replay = common.Replay(run, args.buffer_size, args.num_envs, args.gamma, args.n_step, reward_size)
    priorities = common.Priorities(replay, args.priority_alpha)
    q_network = QNetwork(run.spaces, args).to(run.device)
    target_network = copy.deepcopy(q_network)
    target_network.normalizer = q_network.normalizer
    optimizer = torch.optim.Adam(q_network.parameters(), lr=args.lr, eps=1.5e-4, fused=True)
    state = {
        "envs": envs,
        "replay": replay,
        "priorities": priorities,
        "q_network": q_network,
        "target_network": target_network,
        "optimizer": optimizer,
    }
    support = q_network.support.clone()
    run.start_from(args.init, state, policy=q_network)
    common.require(q_network.support.allclose(support), "--init needs that run's --v-min and --v-max")

    act = run.compiled(epsilon_greedy)

    @run.compiled
    def update(batch: common.Batch, weight: Tensor) -> Tensor:
        """One gradient step. Returns each sample's error before it, for the priorities."""
        q_network.normalizer.update(batch.obs)
        target = td_target(batch, q_network, target_network, args.double_q)
        output = q_network(batch.obs)[torch.arange(args.batch_size, device=run.device), batch.action]
        losses, priority = losses_and_priorities(output, target)
        loss = (weight * losses).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        run.log(td_loss=loss, q=q_network.mean(output), action=batch.action)
        return priority.detach()

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=q_network):
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = args.lr * (1 - progress)
        epsilon = float(run.step < args.learning_starts) if args.noisy else epsilon_at(progress, args)
        beta = args.priority_beta + progress * (1 - args.priority_beta)

        replay.add(envs.step(act(q_network, envs.obs, epsilon)))

        for _ in run.due(args.train_every, after=args.learning_starts, times=args.gradient_steps):
            if args.prioritized:
                batch, weight = priorities.sample(args.batch_size, beta)
            else:
                batch, weight = replay.sample(args.batch_size), torch.ones((), device=run.device)
            error = update(batch, weight)
            if args.prioritized:
                priorities.update(batch.indices, error)
            run.log(epsilon=epsilon)

        for _ in run.due(args.target_every):
            move_towards([*target_network.parameters()], [*q_network.parameters()], args.tau)
    return run.dir


Args.PRESETS = {
    "atari": {  # the paper's table 1, with the noise that its footnote advises
        "total_steps": 5e7, "num_envs": 1, "buffer_size": 1e6, "learning_starts": 2e4, "train_every": 4,
        "batch_size": 32, "hidden": (512,), "lr": 6.25e-5, "anneal_lr": False, "target_every": 8e3,
        "v_min": -10, "v_max": 10, "noise_std": 0.1, "n_step": 3, "terminal_on_life_loss": True,
        "normalize_reward": False, "checkpoint_every": 1e6,
    },
}  # fmt: skip


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, QNetwork)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
