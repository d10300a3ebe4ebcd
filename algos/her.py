"""Hindsight experience replay (HER): DDPG that learns from failures, by changing what their goal was.

Where only reaching a goal is rewarded, a new policy may never see a reward. But every episode shows how to
reach the places that it did reach. So most replayed transitions swap their goal g for one that was achieved
later in the same episode, and the environment computes the reward r that they would then have had:

    critic:  minimise  mean[ (r(s', g) + gamma Q_target(s', g, mu_target(s', g)) - Q(s, g, a))^2 ]
    actor:   maximise  mean[ Q(s, g, mu(s, g)) - action_penalty mu(s, g)^2 ]

Andrychowicz et al., 2017, "Hindsight Experience Replay", https://arxiv.org/abs/1707.01495

    python algos/her.py --env panda_gym:PandaReach-v3
    python algos/her.py --env benchmarks.envs:Puck --no-relabel
    python algos/her.py --env panda_gym:PandaPush-v3 --preset fetch

Departures from the paper: as in the authors' code, goals are drawn at replay rather than stored, and the
penalty is on actions after their tanh. Unlike there, targets are not clipped; the target networks move at
every update; layers start as torch starts them; inputs are clipped at 10 spreads, not 5, and a spread has no
floor of 0.01, which would assume their units; the networks also see the achieved goal; rewards are divided by
their mean size; a run starts with random actions; reaching a new goal ends an episode if reaching a real one
does. There is no --n-step, as the later actions of a window were aimed at the old goal.
"""

import copy
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor, nn

if TYPE_CHECKING or __package__ != "plainrl.algos":  # a copy needs only `import common`
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:
    from .. import common


@dataclass(kw_only=True)
class Args(common.RunArgs):
    env: common.EnvSource = "panda_gym:PandaReach-v3"  # a Gymnasium id, or module:name, that has goals
    preset: Literal["fetch"] | None = None  # take the defaults from PRESETS, below
    total_steps: common.Size = 4_000  # environment steps, summed over all copies
    num_envs: common.Size = 1  # copies of the environment
    buffer_size: common.Size = 1_000_000  # transitions kept for replay
    learning_starts: common.Count = 500  # steps of random actions before the first update
    train_every: common.Size = 1  # steps between rounds of learning
    gradient_steps: common.Size = 1  # updates in a round of learning
    batch_size: common.Size = 128  # samples in one gradient step
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    lr: common.NonNegative = 2e-3  # the actor's learning rate
    critic_lr: common.NonNegative = 4e-3  # the critic's learning rate
    gamma: common.Fraction = 0.95  # discount
    tau: common.Fraction = 0.03  # how far the target networks move at each of their updates
    critic_weight_decay: common.NonNegative = 0.0  # L2 penalty on the critic's weights
    noise: Literal["gaussian", "ou"] = "gaussian"  # exploration: independent, or Ornstein-Uhlenbeck
    noise_std: common.NonNegative = 0.1  # spread of each step's new noise, where actions span -1 to 1
    ou_theta: common.Fraction = 0.15  # share of Ornstein-Uhlenbeck noise that fades at each step
    epsilon: common.Fraction = 0.2  # chance of a random action, in place of a noisy one
    action_penalty: common.NonNegative = 0.1  # weight of the mean squared action in the actor's loss
    relabel: bool = True  # replay with goals that were achieved; without it, this is DDPG
    relabel_fraction: common.Fraction = 0.8  # chance that a replayed transition gets an achieved goal
    normalize_obs: bool = True  # standardise observations and goals by their running moments
    normalize_reward: bool = True  # divide rewards by the mean size of those that are not zero
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs


Args.PRESETS = {
    "fetch": {  # one worker of the authors' code, whose targets move by 0.05 in 40 updates
        "total_steps": 1e6, "num_envs": 2, "learning_starts": 0, "train_every": 100, "gradient_steps": 40,
        "batch_size": 256, "hidden": (256, 256, 256), "lr": 1e-3, "critic_lr": 1e-3, "gamma": 0.98,
        "tau": 1.3e-3, "noise_std": 0.2, "epsilon": 0.3, "action_penalty": 1, "normalize_reward": False,
        "eval_every": 1e4,
    },
}  # fmt: skip


def mlp(inputs: int, hidden: tuple[int, ...], outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU(inplace=True)]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class Actor(nn.Module):
    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = common.Normalizer(spaces.obs_size, args.normalize_obs)
        self.net = mlp(spaces.obs_size, args.hidden, spaces.action_size)

    def forward(self, obs: Tensor) -> Tensor:
        """[batch, action_size], where -1 to 1 spans the action space."""
        return torch.tanh(self.net(self.normalizer(obs)))

    best_action = forward


class Critic(nn.Module):
    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = common.Normalizer(spaces.obs_size, args.normalize_obs)
        self.net = mlp(spaces.obs_size + spaces.action_size, args.hidden, 1)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q(obs, action), [batch]."""
        q: Tensor = self.net(torch.cat([self.normalizer(obs), action], -1))
        return q.squeeze(-1)


def relabel(batch: common.Batch, replay: common.Replay, goals: common.Goals, fraction: float) -> None:
    """Change the batch in place. A new goal was achieved by its own step, or a later one of its episode."""
    chosen = np.flatnonzero(np.random.rand(len(batch.indices)) < fraction)
    indices = batch.indices[chosen]
    future = replay.gather(indices + np.random.randint(steps_left(replay, indices) + 1) * replay.num_envs)
    goal = goals.achieved(future.next_obs)
    terminated = replay.arrays["terminated"][indices % replay.slots]
    reward, terminal = goals.outcome(batch.next_obs[chosen], goal, indices, terminated)
    batch.obs[chosen, goals.desired] = batch.next_obs[chosen, goals.desired] = goal
    batch.reward[chosen], batch.discount[chosen] = reward, replay.gamma * ~terminal


def steps_left(replay: common.Replay, indices: common.Array) -> common.Array:
    """How many later steps of each transition's episode are stored, found by bisection.

    A copy's transition k steps on is of the same episode exactly if its age is greater by k.
    """
    age, left = replay.arrays["age"], np.zeros_like(indices)
    first_age = age[indices % replay.slots]
    for bit in reversed(range(len(replay).bit_length())):
        guess = left + 2**bit
        later = indices + guess * replay.num_envs
        same_episode = (later < replay.added) & (age[later % replay.slots] == first_age + guess)
        left = np.where(same_episode, guess, left)
    return left


def next_noise(noise: Tensor, args: Args) -> Tensor:
    """Gaussian noise is the Ornstein-Uhlenbeck process that remembers nothing."""
    remembered = 1 - args.ou_theta if args.noise == "ou" else 0
    return remembered * noise + args.noise_std * torch.randn_like(noise)


@torch.no_grad()
def td_target(batch: common.Batch, target_actor: Actor, target_critic: Critic) -> Tensor:
    """[batch]"""
    next_action = target_actor(batch.next_obs)
    next_q: Tensor = target_critic(batch.next_obs, next_action)
    return batch.reward + batch.discount * next_q


@torch.no_grad()
def move_towards(followers: list[Tensor], leaders: list[Tensor], tau: float) -> None:
    """follower += tau (leader - follower), for all the weights in one call."""
    torch._foreach_lerp_(followers, leaders, tau)


def train(args: Args) -> Path:
    run = common.Run(args, __file__, actions=["Box"])
    envs = common.Envs(run, args.num_envs, args.reward_scale)
    replay = common.Replay(run, args.buffer_size, args.num_envs, args.gamma)
    goals = common.Goals(run, replay.capacity, args.reward_scale, args.relabel)
    reward_size = common.RewardSize(args.normalize_reward)  # after relabelling: real ones may all be 0
    actor, critic = Actor(run.spaces, args).to(run.device), Critic(run.spaces, args).to(run.device)
    target_actor, target_critic = copy.deepcopy(actor), copy.deepcopy(critic)
    critic.normalizer = target_actor.normalizer = target_critic.normalizer = actor.normalizer
    actor_weights: list[Tensor] = [*actor.parameters()]
    weights = [*actor_weights, *critic.parameters()]
    target_weights: list[Tensor] = [*target_actor.parameters(), *target_critic.parameters()]
    actor_optimizer = torch.optim.Adam(actor_weights, lr=args.lr, fused=True)
    critic_optimizer = torch.optim.Adam(
        critic.parameters(), lr=args.critic_lr, weight_decay=args.critic_weight_decay, fused=True
    )
    noise = torch.zeros(args.num_envs, run.spaces.action_size, device=run.device)
    state = {
        "envs": envs,
        "replay": replay,
        "goals": goals,
        "reward_size": reward_size,
        "actor": actor,
        "critic": critic,
        "target_actor": target_actor,
        "target_critic": target_critic,
        "actor_optimizer": actor_optimizer,
        "critic_optimizer": critic_optimizer,
        "noise": noise,
    }
    run.start_from(args.init, state, policy=actor)

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for _ in run.iterations(state, policy=actor):
        with torch.no_grad():
            action = 2 * torch.rand_like(noise) - 1
            if run.step >= args.learning_starts:
                noise[envs.age == 0] = 0
                noise[:] = next_noise(noise, args)
                explore = torch.rand(args.num_envs, 1, device=run.device) < args.epsilon
                action = torch.where(explore, action, (actor(envs.obs) + noise).clamp(-1, 1))
        step = envs.step(action)
        replay.add(step)
        goals.add(step, envs.infos)

        for _ in run.due(args.train_every, after=args.learning_starts, times=args.gradient_steps):
            batch = replay.sample(args.batch_size)
            if args.relabel:
                relabel(batch, replay, goals, args.relabel_fraction)
            reward_size.update(batch.reward.numpy(force=True))
            batch.reward.div_(reward_size.unit)
            actor.normalizer.update(batch.obs)
            target = td_target(batch, target_actor, target_critic)
            q = critic(batch.obs, batch.action)
            critic_loss = (q - target).square().mean()
            critic_optimizer.zero_grad()
            critic_loss.backward()
            critic_optimizer.step()
            run.log(critic_loss=critic_loss, q=q, action=batch.action)

            action = actor(batch.obs)
            actor_loss = args.action_penalty * action.square().mean() - critic(batch.obs, action).mean()
            actor_optimizer.zero_grad()
            actor_loss.backward(inputs=actor_weights)  # through the critic, but not into it
            actor_optimizer.step()
            move_towards(target_weights, weights, args.tau)
            run.log(actor_loss=actor_loss)
    return run.dir


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
