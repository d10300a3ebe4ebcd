"""Data-regularised Q-learning, version 2 (DrQ-v2): continuous control from a camera.

Convolutions that a critic trains alone memorise the replay's pictures. Moving each picture by a few pixels,
anew whenever it is drawn, makes them learn what it shows. The rest is TD3 with less: no target actor, no
delay, and one falling spread for the noise in acting, in the target and in the actor's loss:

    critics, encoder: minimise  mean[ (r + gamma^3 min_j Q_target_j(h', mu(h') + noise) - Q_i(h, a))^2 ]
    actor:            maximise  mean[ min_j Q_j(h, mu(h) + noise) ],  where h = encoder(shift(s))

Yarats et al., 2021, "Mastering Visual Continuous Control: Improved Data-Augmented Reinforcement Learning",
https://arxiv.org/abs/2107.09645

    python algos/drq.py --env benchmarks.envs:Chase
    python algos/drq.py --env benchmarks.envs:dm_pixels --preset dmc

Departures from the paper: rewards and any vector beside the camera are normalised; the critics' losses are
averaged, not summed, which Adam does not notice.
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
    env: common.EnvSource = "benchmarks.envs:Chase"  # a Gymnasium id, or module:name
    preset: Literal["dmc"] | None = None  # take the defaults from PRESETS, below
    total_steps: common.Size = 6_000  # environment steps, summed over all copies
    num_envs: common.Size = 1  # copies of the environment
    buffer_size: common.Size = 1_000_000  # transitions kept for replay
    learning_starts: common.Count = 500  # steps of random actions before the first update
    train_every: common.Size = 2  # steps between rounds of learning
    gradient_steps: common.Size = 1  # updates in a round of learning
    batch_size: common.Size = 64  # samples in one gradient step
    channels: common.Size = 16  # of each convolution
    bfloat16: bool = False  # train the convolutions in 16 bits, which is quicker on hardware that has them
    code_size: common.Size = 50  # width of the layer through which actor and critic each read the encoder
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    lr: common.NonNegative = 1e-3  # the actor's learning rate
    critic_lr: common.NonNegative = 1e-3  # the learning rate of the critic and the encoder
    gamma: common.Fraction = 0.95  # discount; a longer horizon needs more steps
    n_step: common.Size = 3  # rewards in a target before it bootstraps
    tau: common.Fraction = 0.03  # how far the target networks move at each of their updates
    initial_std: common.Positive = 1.0  # the noise's first spread, where actions span -1 to 1
    noise_std: common.NonNegative = 0.1  # its spread once it has fallen
    noise_steps: common.Size = 5_000  # steps over which it falls
    target_noise_clip: common.NonNegative = 0.3  # largest size of the noise in both losses
    max_shift: common.Fraction = 0.05  # how far a picture is moved at random, as a share of its side
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_reward: bool = True  # divide rewards by the mean size of those that are not zero
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs


class RandomShift(nn.Module):
    """In training, moves each image by whole pixels, and fills the gap with its edge."""

    def __init__(self, camera: common.Camera, max_shift: float) -> None:
        super().__init__()
        self.pad = round(max_shift * min(camera.shape[1:]))

    def forward(self, image: Tensor) -> Tensor:
        if not (self.training and self.pad):
            return image
        batch, _, height, width = image.shape
        padded = nn.functional.pad(image, [self.pad] * 4, "replicate")
        crops = padded.unfold(2, height, 1).unfold(3, width, 1)  # [batch, channels, top, left, height, width]
        top, left = torch.randint(2 * self.pad + 1, (2, batch), device=image.device)
        return crops[torch.arange(batch, device=image.device), :, top, left]


class Centre(nn.Module):
    """From 0 to 1, to the authors' -0.5 to 0.5."""

    def forward(self, pixels: Tensor) -> Tensor:
        return pixels - 0.5


def fine_convolutions(camera: common.Camera, args: Args) -> list[nn.Module]:
    """A grid that is too small for a picture gets one layer, and stays in place."""
    layers: list[nn.Module] = [common.ScalePixels(camera)]
    if camera.is_picture:
        layers = [RandomShift(camera, args.max_shift), *layers, Centre()]
    channels = camera.shape[0]
    for stride in (2, 1, 1, 1) if camera.is_picture else (1,):
        layers += [nn.Conv2d(channels, args.channels, 3, stride), nn.ReLU(inplace=True)]
        channels = args.channels
    return [*layers, nn.Flatten()]


def mlp(inputs: int, hidden: tuple[int, ...], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU(inplace=True)]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def bottleneck(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.LayerNorm(outputs), nn.Tanh())


def start_orthogonal(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
        nn.init.orthogonal_(layer.weight, math.sqrt(2) if isinstance(layer, nn.Conv2d) else 1)
        nn.init.zeros_(layer.bias)


class Actor(nn.Module):
    """The policy holds the encoder, although only the critic's loss trains that."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = common.ObsNormalizer(spaces, args.normalize_obs)
        layers, self.feature_size = common.trunk(spaces, lambda camera: fine_convolutions(camera, args))
        self.encoder, self.in_16_bits = nn.Sequential(*layers), args.bfloat16
        head = mlp(args.code_size, args.hidden, spaces.action_size)
        self.net = nn.Sequential(bottleneck(self.feature_size, args.code_size), head)
        self.apply(start_orthogonal)

    def encode(self, obs: Tensor) -> Tensor:
        """h, [batch, feature_size]."""
        with torch.autocast(obs.device.type, torch.bfloat16, enabled=self.in_16_bits and self.training):
            return self.encoder(self.normalizer(obs)).float()

    def forward(self, features: Tensor, std: float, clip: float = math.inf) -> Tensor:
        """A noisy action, [batch, action_size], where -1 to 1 spans the action space."""
        mean = torch.tanh(self.net(features))
        action = mean + (std * torch.randn_like(mean)).clamp(-clip, clip)
        return action + (action.clamp(-1, 1) - action).detach()  # a gradient passes the clamp unchanged

    def best_action(self, obs: Tensor) -> Tensor:
        return torch.tanh(self.net(self.encode(obs)))


class Critic(nn.Module):
    """Two estimates of Q, so that the lower can be trusted."""

    def __init__(self, feature_size: int, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.bottleneck = bottleneck(feature_size, args.code_size)
        self.nets = nn.ModuleList(mlp(args.code_size + spaces.action_size, args.hidden, 1) for _ in range(2))
        self.apply(start_orthogonal)

    def forward(self, features: Tensor, action: Tensor) -> Tensor:
        """Q(h, action) by each, [2, batch]."""
        inputs = torch.cat([self.bottleneck(features), action], -1)
        return torch.stack([net(inputs).squeeze(-1) for net in self.nets])


def falling_std(step: int, args: Args) -> float:
    return args.initial_std + (args.noise_std - args.initial_std) * min(step / args.noise_steps, 1)


@torch.no_grad()
def td_target(batch: common.Batch, actor: Actor, target_critic: Critic, std: float, args: Args) -> Tensor:
    """[batch]. The encoder has no target network either."""
    features = actor.encode(batch.next_obs)
    next_q = target_critic(features, actor(features, std, args.target_noise_clip)).amin(0)
    return batch.reward + batch.discount * next_q


@torch.no_grad()
def move_towards(followers: list[Tensor], leaders: list[Tensor], tau: float) -> None:
    """follower += tau (leader - follower), for all the weights in one call."""
    torch._foreach_lerp_(followers, leaders, tau)


def train(args: Args) -> Path:
    run = common.Run(args, __file__, actions=["Box"], pixels=True)
    envs = common.Envs(run, args.num_envs, args.reward_scale)
    reward_size = common.RewardSize(args.normalize_reward)
    replay = common.Replay(run, args.buffer_size, args.num_envs, args.gamma, args.n_step, reward_size)
    actor = Actor(run.spaces, args).to(run.device)
    critic = Critic(actor.feature_size, run.spaces, args).to(run.device)
    target_critic = copy.deepcopy(critic)
    actor_weights: list[Tensor] = [*actor.net.parameters()]
    critic_weights: list[Tensor] = [*critic.parameters()]
    target_weights: list[Tensor] = [*target_critic.parameters()]
    actor_optimizer = torch.optim.Adam(actor_weights, lr=args.lr, fused=True)
    critic_optimizer = torch.optim.Adam(
        [*critic_weights, *actor.encoder.parameters()], lr=args.critic_lr, fused=True
    )
    state = {
        "envs": envs,
        "replay": replay,
        "actor": actor,
        "critic": critic,
        "target_critic": target_critic,
        "actor_optimizer": actor_optimizer,
        "critic_optimizer": critic_optimizer,
    }
    run.start_from(args.init, state, policy=actor)

    @run.compiled
    def act(obs: Tensor, std: float) -> Tensor:
        return actor(actor.encode(obs), std)

    @run.compiled
    def update(batch: common.Batch, std: float) -> None:
        actor.normalizer.update(batch.obs)
        target = td_target(batch, actor, target_critic, std, args)
        features = actor.encode(batch.obs)
        q = critic(features, batch.action)
        critic_loss = (q - target).square().mean()
        critic_optimizer.zero_grad()
        critic_loss.backward()
        critic_optimizer.step()

        features = features.detach()
        actor_loss = -critic(features, actor(features, std, args.target_noise_clip)).amin(0).mean()
        actor_optimizer.zero_grad()
        actor_loss.backward(inputs=actor_weights)  # through the critic, but not into it
        actor_optimizer.step()
        move_towards(target_weights, critic_weights, args.tau)
        run.log(critic_loss=critic_loss, actor_loss=actor_loss, q=q, action=batch.action)

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for _ in run.iterations(state, policy=actor):
        std = falling_std(run.step, args)
        actor.eval()  # so that it acts on pictures as they are
        with torch.inference_mode():
            if run.step < args.learning_starts:
                action = 2 * torch.rand(args.num_envs, run.spaces.action_size) - 1
            else:
                action = act(envs.obs, std)
        replay.add(envs.step(action))

        actor.train()
        for _ in run.due(args.train_every, after=args.learning_starts, times=args.gradient_steps):
            update(replay.sample(args.batch_size), std)
    return run.dir


Args.PRESETS = {
    "dmc": {  # the authors' code, on DeepMind Control's easy tasks; the medium ones have --noise-steps 5e5
        "total_steps": 5.5e5, "frame_stack": 3, "action_repeat": 2, "learning_starts": 2e3, "batch_size": 256,
        "channels": 32, "hidden": (1024, 1024), "lr": 1e-4, "critic_lr": 1e-4, "tau": 0.01,
        "gamma": 0.99, "noise_steps": 1e5, "normalize_reward": False, "eval_every": 5e3,
    },
}  # fmt: skip


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
