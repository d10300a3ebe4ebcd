"""MR.Q: TD3 on a representation that a model of the task has shaped, with one setting for many tasks.

An encoder turns a state into a code z_s, and that and an action into z_sa. It is trained so that one linear
map of z_sa predicts the next code, the reward and the episode's end, several steps ahead. The model is never
used to plan: values are nearly linear in such codes, so actor and critics learn quickly on top of them:

    encoder: minimise  sum_t |z_t - z_target(s_t)|^2 + 0.1 CrossEntropy(reward_t) + 0.1 (end_t error)^2
    critics: minimise  Huber( r + gamma^3 min_j Q_target_j(z_s'a') - Q_i(z_sa) ),  on prioritised steps
    actor:   maximise  mean[ Q_i(z_sa) ],  where a = mu(z_s)

Fujimoto et al., 2025, "Towards General-Purpose Model-Free Reinforcement Learning",
https://arxiv.org/abs/2501.16142

    python algos/mrq.py --env Pendulum-v1
    python algos/mrq.py --env CartPole-v1
    python algos/mrq.py --env HalfCheetah-v4 --preset mujoco

Departures from the paper: the rates are annealed; observations are normalised, and pixels span 0 to 1; the
rewards' unit leaves out zeros, is measured at every step, and scales the model's rewards too; a time limit
shortens a window, where the authors drop it; the end is predicted before any has been seen; evaluation takes
the likeliest choice.
"""

import copy
import itertools
import math
import sys
from dataclasses import dataclass
from functools import partial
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
    env: common.EnvSource = "Pendulum-v1"  # a Gymnasium id, or module:name
    preset: Literal["mujoco"] | None = None  # take the defaults from PRESETS, below
    total_steps: common.Size = 40_000  # environment steps, summed over all copies
    num_envs: common.Size = 4  # copies of the environment
    buffer_size: common.Size = 1_000_000  # transitions kept for replay
    learning_starts: common.Count = 1_000  # steps of random actions before the first update
    train_every: common.Size = 4  # steps between rounds of learning
    gradient_steps: common.Size = 1  # updates in a round of learning
    batch_size: common.Size = 64  # samples in one gradient step
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers; the critics have one more
    code_size: common.Size = 64  # width of z_s and z_sa
    lr: common.NonNegative = 1e-3  # the actor's learning rate
    critic_lr: common.NonNegative = 1e-3  # the critic's learning rate
    encoder_lr: common.NonNegative = 5e-4  # the encoder's learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    weight_decay: common.NonNegative = 1e-4  # share of each weight that AdamW removes, for each unit of rate
    gamma: common.Fraction = 0.99  # discount
    n_step: common.Size = 3  # rewards in a target before it bootstraps
    window_steps: common.Size = 5  # consecutive steps that are trained on together
    target_every: common.Size = 50  # updates between copies to the target networks
    priority_alpha: common.Fraction = 0.4  # exponent of the priorities; 0 is uniform
    noise_std: common.NonNegative = 0.2  # spread of each step's new noise, where actions span -1 to 1
    target_noise_std: common.NonNegative = 0.2  # spread of the noise on target actions
    target_noise_clip: common.NonNegative = 0.3  # largest size of the noise on target actions
    max_shift: common.Fraction = 0.05  # how far a picture is moved at random, as a share of its side
    max_grad_norm: common.Positive = 20.0  # the critics' longer gradients are scaled down to this norm
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_reward: bool = True  # divide rewards by the mean size of those that are not zero
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs


BINS = 65  # of the predicted reward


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


def strided_convolutions(camera: common.Camera, args: Args) -> list[nn.Module]:
    """A grid that is too small for a picture gets one layer, and stays in place."""
    shift = RandomShift(camera, args.max_shift if camera.is_picture else 0)
    layers, channels = [shift, common.ScalePixels(camera)], camera.shape[0]
    for stride in (2, 2, 2, 1) if camera.is_picture else (1,):
        layers += [nn.Conv2d(channels, 32, 3, stride), nn.ELU()]
        channels = 32
    return [*layers, nn.Flatten()]


def normed_mlp(sizes: list[int], activation: type[nn.Module] = nn.ELU) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(sizes):
        layers += [nn.Linear(inputs, outputs), nn.LayerNorm(outputs, elementwise_affine=False), activation()]
    return nn.Sequential(*layers[:-2])


def start_xavier(layer: nn.Module) -> None:
    if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
        nn.init.xavier_uniform_(layer.weight, math.sqrt(2))
        nn.init.zeros_(layer.bias)


class Actor(nn.Module):
    """The encoder of states, and the policy that reads its codes."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.continuous, self.normalizer = spaces.continuous, common.ObsNormalizer(spaces, args.normalize_obs)
        layers, inputs = common.trunk(spaces, lambda camera: strided_convolutions(camera, args))
        layers += normed_mlp([inputs, *(() if spaces.image else args.hidden), args.code_size])
        layers += [nn.LayerNorm(args.code_size, elementwise_affine=False), nn.ELU()]
        self.encoder = nn.Sequential(*layers)
        self.net = normed_mlp([args.code_size, *args.hidden, spaces.action_size], nn.ReLU)
        self.apply(start_xavier)

    def encode(self, obs: Tensor) -> Tensor:
        """z_s, [batch, code_size]."""
        return self.encoder(self.normalizer(obs))

    def forward(self, code: Tensor) -> tuple[Tensor, Tensor]:
        """Reals from -1 to 1 or a soft random choice, [batch, action_size], and what was squashed to that."""
        raw = self.net(code)
        return raw.tanh() if self.continuous else nn.functional.gumbel_softmax(raw, tau=10), raw

    def best_action(self, obs: Tensor) -> Tensor:
        raw = self.net(self.encode(obs))
        return raw.tanh() if self.continuous else raw.argmax(-1)


class Model(nn.Module):
    """The encoder of actions, and the linear map that predicts what follows."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.action_size, width, half = spaces.action_size, args.code_size, (args.code_size + 1) // 2
        self.embedding = nn.Sequential(nn.Linear(spaces.action_size, half), nn.ELU())
        self.net = normed_mlp([width + half, *args.hidden, width])
        self.head, self.outputs = nn.Linear(width, width + BINS + 1), [width, BINS, 1]
        self.apply(start_xavier)

    def forward(self, code: Tensor, action: Tensor) -> Tensor:
        """z_sa, [batch, code_size]. A choice may be an index."""
        if not action.is_floating_point():
            action = nn.functional.one_hot(action, self.action_size).float()
        return self.net(torch.cat([code, self.embedding(action)], -1))


class Critic(nn.Module):
    """Two independent estimates of Q, so that the lower can be trusted."""

    unit: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.nets = nn.ModuleList(
            normed_mlp([args.code_size, *args.hidden, args.code_size, 1]) for _ in range(2)
        )
        self.register_buffer("unit", torch.tensor(0.0))  # of the rewards that it last learned from
        self.apply(start_xavier)

    def forward(self, joint_code: Tensor) -> Tensor:
        """Q by each, [2, batch]."""
        return torch.stack([net(joint_code).squeeze(-1) for net in self.nets])


def two_hot(reward: Tensor) -> Tensor:
    """Weights, [..., BINS], on the two bins whose mean is the reward. Bins widen away from 0."""
    even = torch.linspace(-10, 10, BINS, device=reward.device)
    bins = even.sign() * even.abs().expm1()
    passed = ((reward[..., None] - bins[:-1]) / bins.diff()).clamp(0, 1)  # the share of each gap below it
    return nn.functional.pad(passed, [1, 0], value=1) - nn.functional.pad(passed, [0, 1])


def model_loss(code: Tensor, model: Model, window: common.Batch, next_codes: Tensor, mask: Tensor) -> Tensor:
    """Equation 14. From the first `code` on, the model runs on its own predictions."""
    losses = []
    for t in range(len(mask)):
        code, logits, end = model.head(model(code, window.action[t])).split(model.outputs, -1)
        code_loss = (code - next_codes[t]).square().mean(-1)
        reward_loss = -(two_hot(window.reward[t]) * logits.log_softmax(-1)).sum(-1)
        end_loss = (end[:, 0] - (window.discount[t] == 0).float()).square()
        losses.append(code_loss + 0.1 * reward_loss + 0.1 * end_loss)
    return (torch.stack(losses) * mask).sum(0).mean()


def noisy_action(actor: Actor, code: Tensor, std: float, clip: float = math.inf) -> Tensor:
    """As the environment takes it. A one-hot code spans half as much as -1 to 1, so its noise is halved."""
    action, _ = actor(code)
    noise = (std * torch.randn_like(action)).clamp(-clip, clip)
    return (action + noise).clamp(-1, 1) if actor.continuous else (action + noise / 2).argmax(-1)


@torch.no_grad()
def td_target(batch: common.Batch, targets: Any, unit: float, args: Args) -> Tensor:
    """[batch], in the rewards' present `unit`, which may not be the one that the target critic learned."""
    actor, model, critic = targets
    code = actor.encode(batch.next_obs)
    next_action = noisy_action(actor, code, args.target_noise_std, args.target_noise_clip)
    next_q = critic(model(code, next_action)).amin(0)
    return batch.reward + batch.discount * next_q * critic.unit / unit


def train(args: Args) -> Path:
    run = common.Run(args, __file__, actions=["Discrete", "Box"], pixels=True)
    envs = common.Envs(run, args.num_envs, args.reward_scale)
    reward_size = common.RewardSize(args.normalize_reward)
    replay = common.Replay(run, args.buffer_size, args.num_envs, args.gamma, args.n_step, reward_size)
    priorities = common.Priorities(replay, args.priority_alpha)
    actor, model, critic = Actor(run.spaces, args), Model(run.spaces, args), Critic(args)
    networks = nn.ModuleList([actor, model, critic]).to(run.device)
    targets: Any = copy.deepcopy(networks)
    adamw = partial(torch.optim.AdamW, weight_decay=args.weight_decay, fused=True)
    actor_weights: list[Tensor] = [*actor.net.parameters()]
    actor_optimizer = adamw(actor_weights, lr=args.lr)
    critic_optimizer = adamw(critic.parameters(), lr=args.critic_lr)
    encoder_optimizer = adamw([*actor.encoder.parameters(), *model.parameters()], lr=args.encoder_lr)
    state = {
        "envs": envs,
        "replay": replay,
        "priorities": priorities,
        "actor": actor,
        "model": model,
        "critic": critic,
        "targets": targets,
        "actor_optimizer": actor_optimizer,
        "critic_optimizer": critic_optimizer,
        "encoder_optimizer": encoder_optimizer,
    }
    run.start_from(args.init, state, policy=actor)

    @run.compiled
    def act(obs: Tensor) -> Tensor:
        return noisy_action(actor, actor.encode(obs), args.noise_std)

    @run.compiled
    def update_encoder(window: common.Batch, mask: Tensor) -> None:
        with torch.no_grad():
            next_codes = targets[0].encode(window.next_obs.flatten(0, 1)).unflatten(0, mask.shape)
        encoder_loss = model_loss(actor.encode(window.obs[0]), model, window, next_codes, mask)
        encoder_optimizer.zero_grad()
        encoder_loss.backward()
        encoder_optimizer.step()
        run.log(encoder_loss=encoder_loss)

    @run.compiled
    def update(batch: common.Batch, unit: float) -> Tensor:
        """One step of the critics and of the actor, neither of which trains the encoder. Gives the errors."""
        with torch.no_grad():
            code = actor.encode(batch.obs)
            joint_code = model(code, batch.action)
        q, target = critic(joint_code), td_target(batch, targets, unit, args)
        critic_loss = nn.functional.smooth_l1_loss(q, target.expand_as(q))
        critic_optimizer.zero_grad()
        critic_loss.backward()
        nn.utils.clip_grad_norm_(critic.parameters(), args.max_grad_norm)
        critic_optimizer.step()
        critic.unit.fill_(unit)

        action, raw = actor(code)
        actor_loss = -critic(model(code, action)).mean() + 1e-5 * raw.square().mean()
        actor_optimizer.zero_grad()
        actor_loss.backward(inputs=actor_weights)  # through the critic, but not into it
        actor_optimizer.step()
        run.log(critic_loss=critic_loss, actor_loss=actor_loss, q=q)
        return (q.detach() - target).abs().amax(0)

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=actor):
        if args.anneal_lr:
            for optimizer in (actor_optimizer, critic_optimizer, encoder_optimizer):
                optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * (1 - progress)

        actor.eval()  # so that it acts on pictures as they are
        with torch.inference_mode():
            if run.step >= args.learning_starts:
                action = act(envs.obs)
            elif actor.continuous:
                action = 2 * torch.rand(args.num_envs, run.spaces.action_size) - 1
            else:
                action = torch.randint(run.spaces.action_size, (args.num_envs,))
        replay.add(envs.step(action))

        actor.train()
        for number in run.due(args.train_every, after=args.learning_starts, times=args.gradient_steps):
            # The codes change only here, so between copies the critics learn from inputs that stand still.
            if number % args.target_every == 0:
                actor.normalizer.update(replay.sample(4 * args.batch_size).obs)
                targets.load_state_dict(networks.state_dict())
                for _ in range(args.target_every):
                    starts = priorities.draw(args.batch_size)
                    update_encoder(*replay.windows(starts, args.window_steps))
            batch = replay.gather(priorities.draw(args.batch_size))
            priorities.update(batch.indices, update(batch, reward_size.unit).clamp(min=1))
    return run.dir


Args.PRESETS = {
    "mujoco": {  # the authors' one setting; on DeepMind Control they add --action-repeat 2
        "total_steps": 1e6, "num_envs": 1, "learning_starts": 1e4, "train_every": 1, "batch_size": 256,
        "hidden": (512, 512), "code_size": 512, "lr": 3e-4, "critic_lr": 3e-4, "encoder_lr": 1e-4,
        "anneal_lr": False, "target_every": 250, "normalize_obs": False, "eval_every": 1e4,
    },
}  # fmt: skip


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
