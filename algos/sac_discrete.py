"""Discrete SAC: soft actor-critic for a finite set of actions.

The actor gives a probability for each action and the critics give a value for each, so what SAC estimates
from one sampled action is here an exact sum. The temperature alpha holds the entropy at a share of the
largest possible, and learning is sensitive to that share:

    V(s) = sum_a pi(a|s) (min_j Q_j(s, a) - alpha log pi(a|s))
    critics: minimise  mean[ (r + gamma V_target(s') - Q_i(s, a))^2 ]
    actor:   maximise  mean[ V(s) ]

Christodoulou, 2019, "Soft Actor-Critic for Discrete Action Settings", https://arxiv.org/abs/1910.07207

    python algos/sac_discrete.py --env CartPole-v1
    python algos/sac_discrete.py --env Pendulum-v1 --action-bins 5
    python algos/sac_discrete.py --env BreakoutNoFrameskip-v4 --preset atari

Departures from the paper: vector observations, rewards and hidden layers are normalised; the temperature's
loss has log alpha in place of alpha; layers start as torch starts them; Adam's eps is 1e-8, not 1e-4. With
--n-step above 1, only the last step's entropy counts.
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
    total_steps: common.Size = 60_000  # environment steps, summed over all copies
    num_envs: common.Size = 8  # copies of the environment
    action_bins: common.Count = 0  # turn a Box of actions into a grid with this many points a dimension
    buffer_size: common.Size = 1_000_000  # transitions kept for replay
    learning_starts: common.Count = 5_000  # steps of random actions before the first update
    train_every: common.Size = 8  # steps between rounds of learning
    gradient_steps: common.Size = 1  # updates in a round of learning
    batch_size: common.Size = 128  # samples in one gradient step
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    layer_norm: bool = True  # normalise each hidden layer, which bounds the values of unfamiliar states
    lr: common.NonNegative = 2e-3  # the actor's learning rate
    critic_lr: common.NonNegative = 4e-3  # the critic's learning rate
    gamma: common.Fraction = 0.99  # discount
    n_step: common.Size = 5  # rewards in a target before it bootstraps
    target_every: common.Size = 8  # steps between updates of the target networks
    tau: common.Fraction = 0.03  # how far the target networks move at each of their updates
    alpha: common.Positive = 0.05  # the temperature at first
    learn_alpha: bool = True  # tune the temperature to hold the entropy at its target
    target_entropy: common.Fraction = 0.2  # the entropy to hold, as a share of a uniform policy's
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_reward: bool = True  # divide rewards by the mean size of those that are not zero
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


def network(spaces: common.Spaces, args: Args) -> nn.Sequential:
    """From an observation to one number for each action."""
    layers, inputs = common.trunk(spaces, convolutions)
    for width in args.hidden:
        norm = [nn.LayerNorm(width)] if args.layer_norm else []
        layers += [nn.Linear(inputs, width), *norm, nn.ReLU(inplace=True)]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, spaces.action_size))


def mask_illegal(scores: Tensor, obs: Tensor, spaces: common.Spaces) -> Tensor:
    """Logits or values, those of illegal actions too low to be chosen. Infinity would give 0 * inf = NaN."""
    return scores.masked_fill(spaces.part(obs, "action_mask") == 0, -1e30) if spaces.masked else scores


class Actor(nn.Module):
    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.normalizer = spaces, common.ObsNormalizer(spaces, args.normalize_obs)
        self.net = network(spaces, args)

    def forward(self, obs: Tensor) -> Tensor:
        """The log-probability of each action, [batch, actions]."""
        return mask_illegal(self.net(self.normalizer(obs)), obs, self.spaces).log_softmax(-1)

    def best_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs).argmax(-1)

    def sample_action(self, obs: Tensor) -> Tensor:
        return common.sample_categorical(self.forward(obs))


class Critic(nn.Module):
    """Two independent estimates of Q, so that the lower can be trusted."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = common.ObsNormalizer(spaces, args.normalize_obs)
        self.nets = nn.ModuleList(network(spaces, args) for _ in range(2))

    def forward(self, obs: Tensor) -> Tensor:
        """The value of every action by each, [2, batch, actions]."""
        inputs = self.normalizer(obs)
        return torch.stack([net(inputs) for net in self.nets])


def soft_value(log_prob: Tensor, q: Tensor, alpha: Tensor) -> Tensor:
    """V, [batch], from the policy's [batch, actions] and the critics' [2, batch, actions]."""
    return (log_prob.exp() * (q.amin(0) - alpha * log_prob)).sum(-1)


def q_and_target(
    batch: common.Batch, actor: Actor, critic: Critic, target_critic: Critic, alpha: Tensor
) -> tuple[Tensor, Tensor]:
    """Both critics' values, [2, batch], and the soft value that they should have, [batch]."""
    with torch.no_grad():
        next_value = soft_value(actor(batch.next_obs), target_critic(batch.next_obs), alpha)
    q = critic(batch.obs).take_along_dim(batch.action[None, :, None], -1).squeeze(-1)
    return q, batch.reward + batch.discount * next_value


@torch.no_grad()
def move_towards(followers: list[Tensor], leaders: list[Tensor], tau: float) -> None:
    """follower += tau (leader - follower), for all the weights in one call."""
    torch._foreach_lerp_(followers, leaders, tau)


def train(args: Args) -> Path:
    run = common.Run(
        args, __file__, ["Discrete"], pixels=True, masked=args.action_mask, action_bins=args.action_bins
    )
    envs = common.Envs(run, args.num_envs, args.reward_scale, args.terminal_on_life_loss)
    reward_size = common.RewardSize(args.normalize_reward)
    replay = common.Replay(run, args.buffer_size, args.num_envs, args.gamma, args.n_step, reward_size)
    actor, critic = Actor(run.spaces, args).to(run.device), Critic(run.spaces, args).to(run.device)
    target_critic = copy.deepcopy(critic)
    critic.normalizer = target_critic.normalizer = actor.normalizer
    target_weights: list[Tensor] = [*target_critic.parameters()]
    log_alpha = torch.tensor(math.log(args.alpha), device=run.device, requires_grad=True)
    actor_weights = [*actor.parameters(), log_alpha] if args.learn_alpha else [*actor.parameters()]
    critic_weights: list[Tensor] = [*critic.parameters()]
    actor_optimizer = torch.optim.Adam(actor_weights, lr=args.lr, fused=True)
    critic_optimizer = torch.optim.Adam(critic_weights, lr=args.critic_lr, fused=True)
    state = {
        "envs": envs,
        "replay": replay,
        "actor": actor,
        "critic": critic,
        "target_critic": target_critic,
        "log_alpha": log_alpha,
        "actor_optimizer": actor_optimizer,
        "critic_optimizer": critic_optimizer,
    }
    run.start_from(args.init, state, policy=actor)

    act = run.compiled(actor.sample_action)

    @run.compiled
    def update_critic(batch: common.Batch) -> None:
        alpha = log_alpha.detach().exp()
        actor.normalizer.update(batch.obs)
        q, target = q_and_target(batch, actor, critic, target_critic, alpha)
        critic_loss = (q - target).square().mean()
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()
        run.log(critic_loss=critic_loss, q=q, action=batch.action)

    @run.compiled
    def update_actor_and_alpha(obs: Tensor) -> None:
        alpha = log_alpha.detach().exp()
        with torch.no_grad():
            every_q = critic(obs)
        log_prob = actor(obs)
        actor_loss = -soft_value(log_prob, every_q, alpha).mean()
        actor_optimizer.zero_grad()
        actor_loss.backward()

        # The temperature rises while the entropy is below its target, and falls while it is above.
        entropy = -(log_prob.exp() * log_prob).detach().sum(-1).mean()
        choices = (log_prob > -1e29).sum(-1)  # those that are legal
        alpha_loss = log_alpha * (entropy - args.target_entropy * choices.log().mean())
        if args.learn_alpha:
            alpha_loss.backward()

        actor_optimizer.step()  # which holds log_alpha too
        run.log(actor_loss=actor_loss, alpha_loss=alpha_loss, alpha=alpha, entropy=entropy)

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for _ in run.iterations(state, policy=actor, stochastic=args.eval_stochastic):
        with torch.inference_mode():
            if run.step < args.learning_starts:
                lottery = torch.rand(args.num_envs, run.spaces.action_size, device=run.device)
                action = mask_illegal(lottery, envs.obs, run.spaces).argmax(-1)
            else:
                action = act(envs.obs)
        replay.add(envs.step(action))

        for _ in run.due(args.train_every, after=args.learning_starts, times=args.gradient_steps):
            batch = replay.sample(args.batch_size)
            update_critic(batch)
            update_actor_and_alpha(batch.obs)

        for _ in run.due(args.target_every):
            move_towards(target_weights, critic_weights, args.tau)
    return run.dir


Args.PRESETS = {
    "atari": {  # the paper's; CleanRL's longer runs have --target-entropy 0.89 --terminal-on-life-loss
        "total_steps": 1e5, "num_envs": 1, "learning_starts": 2e4, "train_every": 4, "batch_size": 64,
        "hidden": (512,), "lr": 3e-4, "critic_lr": 3e-4, "n_step": 1, "target_every": 8e3, "tau": 1,
        "alpha": 1, "target_entropy": 0.98, "layer_norm": False, "normalize_reward": False, "eval_every": 1e4,
    },
}  # fmt: skip


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
