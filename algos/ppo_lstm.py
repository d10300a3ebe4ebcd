"""Recurrent PPO: PPO with an LSTM, for environments that one observation does not describe.

The LSTM sums up the episode so far, and actor and critic read its output beside the observation. To train it,
a rollout is cut into chunks of consecutive steps, and minibatches shuffle whole chunks. Each is unrolled from
the memory that it began with when it was played, and the memory is wiped wherever an episode starts:

    m_t = LSTM(s_t, m_t-1),   maximise PPO's objective with pi(a_t|s_t, m_t) and V(s_t, m_t)

Schulman et al., 2017, "Proximal Policy Optimization Algorithms", https://arxiv.org/abs/1707.06347

    python algos/ppo_lstm.py --env benchmarks.envs:cartpole_without_velocities

Departures from the paper: those of ppo.py, except that actor and critic share the LSTM. Gradients reach back
no further than a chunk, although the memory itself lasts for the episode.
"""

import math
import sys
from dataclasses import dataclass, field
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
    num_envs: common.Size = 16  # copies of the environment
    rollout_steps: common.Size = 128  # steps of each copy in a rollout
    chunk_steps: common.Size = 8  # consecutive steps that are trained on together
    epochs: common.Size = 10  # passes over each rollout
    batch_size: common.Size = 256  # samples in one gradient step
    memory_size: common.Size = 32  # width of the LSTM
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    initial_std: common.Positive = 1.0  # a Gaussian policy's first spread, where actions span -1 to 1
    lr: common.NonNegative = 1e-3  # learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    optimizer: common.OptimizerName = "adam"  # the update rule; the paper's is Adam
    optimizer_kwargs: common.Json = field(default_factory=dict)  # JSON for the optimiser, such as momentum
    gamma: common.Fraction = 0.99  # discount
    gae_lambda: common.Fraction = 0.95  # 0 for one-step advantages, 1 for Monte Carlo
    clip: common.Positive = 0.2  # eps, how far the probability ratio may move from 1
    value_clip: common.NonNegative = 0.0  # how far a value may move in one update; 0 for no limit
    target_kl: common.NonNegative = 0.0  # end an update once the approximate KL passes this; 0 never does
    value_coef: common.NonNegative = 0.5  # weight of the value loss
    entropy_coef: common.NonNegative = 0.01  # weight of the entropy bonus
    max_grad_norm: common.Positive = 0.5  # longer gradients are scaled down to this norm
    normalize_obs: bool = True  # standardise vector observations by their running moments
    normalize_fraction: common.Fraction = 0.25  # share of the run over which those moments are gathered
    normalize_reward: bool = True  # divide rewards by the running spread of their discounted sum
    normalize_advantage: bool = True  # standardise each rollout's advantages
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs
    action_mask: bool = True  # if the environment offers a mask, take only the actions that it allows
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


def mask_illegal(scores: Tensor, obs: Tensor, spaces: common.Spaces) -> Tensor:
    """Logits or values, those of illegal actions too low to be chosen. Infinity would give 0 * inf = NaN."""
    return scores.masked_fill(spaces.part(obs, "action_mask") == 0, -1e30) if spaces.masked else scores


class Actor(nn.Module):
    """A Gaussian policy for Box actions; otherwise a categorical one for each part of the action."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.normalizer = spaces, common.Normalizer(spaces.obs_size, args.normalize_obs)
        self.lstm = nn.LSTM(spaces.obs_size, args.memory_size)
        for gate in self.lstm.get_parameter("weight_hh_l0").detach().chunk(4):
            nn.init.orthogonal_(gate, math.sqrt(2))  # torch's own start forgets within a few steps
        self.feature_size = spaces.obs_size + args.memory_size + (spaces.action_size if spaces.masked else 0)
        self.net = mlp(self.feature_size, args.hidden, spaces.action_size, gain=0.01)  # starts nearly uniform
        log_std = torch.full([spaces.action_size], math.log(args.initial_std))
        self.log_std = nn.Parameter(log_std) if spaces.continuous else None
        self.reset()

    def reset(self) -> None:
        """Forget the episode that `forward` has seen so far."""
        self.memory = torch.zeros(2, 1, self.lstm.hidden_size)
        self.lstm.flatten_parameters()  # cuDNN wants them in one block, which copying the actor undoes

    def remember(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Features, [steps, batch, ...] like `obs`, and the last memory: output and cell, [2, batch, ...]."""
        normalized = self.normalizer(obs)
        output, last = self.lstm(normalized, memory.chunk(2))
        legal = [self.spaces.part(obs, "action_mask")] if self.spaces.masked else []
        return torch.cat([normalized, output, *legal], -1), torch.cat(last)

    def unroll(self, obs: Tensor, age: Tensor, memory: Tensor) -> Tensor:
        """The same features where episodes start on the way. Each stretch between starts is one call."""
        starts = [t for t, start in enumerate((age == 0).any(1).tolist()) if start and t > 0]
        features = []
        for stretch, ages in zip(obs.tensor_split(starts), age.tensor_split(starts), strict=True):
            stretch_features, memory = self.remember(stretch, memory * (ages[0, :, None] > 0))
            features.append(stretch_features)
        return torch.cat(features)

    def forward(self, obs: Tensor) -> common.Distribution:
        """The policy at the next step of the episodes that `reset` began, one for each row of `obs`."""
        memory = self.memory.to(obs.device).expand(-1, obs.shape[0], -1).contiguous()
        [features], self.memory = self.remember(obs[None], memory)
        return self.distribution(self.net(features), obs)

    def distribution(self, output: Tensor, obs: Tensor) -> common.Distribution:
        if self.log_std is not None:
            return common.Gaussian(output, self.log_std)
        return common.Categorical(mask_illegal(output, obs, self.spaces), self.spaces.choices)

    def best_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs).mode

    def sample_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs).sample()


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
    whole_chunks = args.rollout_steps % args.chunk_steps == 0 and args.batch_size % args.chunk_steps == 0
    common.require(whole_chunks, "--rollout-steps and --batch-size must be multiples of --chunk-steps")
    actions = ["Discrete", "MultiDiscrete", "MultiBinary", "Box", "unbounded Box"]
    run = common.Run(args, __file__, actions, masked=args.action_mask)
    run.require_room_for(args.num_envs * args.rollout_steps)
    envs = common.Envs(run, args.num_envs, args.reward_scale)
    actor = Actor(run.spaces, args).to(run.device)
    critic = mlp(actor.feature_size, args.hidden, 1, gain=1).to(run.device)
    parameters = [*actor.parameters(), *critic.parameters()]
    optimizer = common.make_optimizer(args.optimizer, parameters, args.optimizer_kwargs, lr=args.lr, eps=1e-5)
    reward_normalizer = common.RewardNormalizer(args.num_envs, args.gamma, args.normalize_reward)
    memory = torch.zeros(2, args.num_envs, args.memory_size, device=run.device)
    state = {
        "envs": envs,
        "actor": actor,
        "critic": critic,
        "optimizer": optimizer,
        "reward_normalizer": reward_normalizer,
        "memory": memory,
    }
    run.start_from(args.init, state, policy=actor)

    def policy_and_value(
        obs: Tensor, age: Tensor, memory: Tensor, kept: Tensor | slice = slice(None)
    ) -> tuple[common.Distribution, Tensor]:
        features = actor.unroll(obs, age, memory).flatten(0, 1)[kept]  # from [steps, batch, ...] to rows
        return actor.distribution(actor.net(features), obs.flatten(0, 1)[kept]), critic(features)[:, 0]

    def update(samples: tuple[Tensor, ...], rows: Tensor, memory: Tensor) -> Tensor:
        """One step on the chunks in the columns of `rows`, unless past --target-kl. Gives their ratios."""
        obs, age, *fields = samples
        real = common.real_steps(age[rows])
        action, old_log_prob, old_value, advantage, target = (each[rows.flatten()[real]] for each in fields)
        pi, value = policy_and_value(obs[rows], age[rows], memory, real)
        ratio = (pi.log_prob(action) - old_log_prob).exp()
        policy_loss = clipped_policy_loss(ratio, advantage, args.clip)
        value_loss = clipped_value_loss(value, old_value, target, args.value_clip)
        loss, entropy = policy_loss + args.value_coef * value_loss, pi.entropy()
        if args.entropy_coef:
            loss = loss - args.entropy_coef * entropy
        if not (args.target_kl and approximate_kl(ratio) > args.target_kl):
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
            optimizer.step()
        run.log(policy_loss=policy_loss, value_loss=value_loss, entropy=entropy)
        return ratio.detach()

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=actor, stochastic=args.eval_stochastic):
        optimizer.param_groups[0]["lr"] = args.lr * (1 - progress) if args.anneal_lr else args.lr

        # 1. Run pi_old in each copy, and note the memory before and after each step.
        steps, memories = [], [memory.clone()]
        with torch.inference_mode():
            for _ in range(args.rollout_steps):
                memory[:, envs.age == 0] = 0
                [features], memory[:] = actor.remember(envs.obs[None], memory)
                steps.append(envs.step(actor.distribution(actor.net(features), envs.obs).sample()))
                memories.append(memory.clone())
        rollout = common.stack(steps, run.device)  # [rollout_steps, num_envs, ...]
        rollout = rollout._replace(reward=reward_normalizer(rollout.reward, rollout.age))
        obs, action, age = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1), rollout.age.flatten()
        before, after = torch.cat(memories[:-1], 1), torch.cat(memories[1:], 1)

        # 2. Estimate the advantages: equation 11.
        with torch.no_grad():
            old_pi, old_value = policy_and_value(obs[None], age[None], before)
            _, next_value = policy_and_value(rollout.next_obs.flatten(0, 1)[None], age[None] + 1, after)
            old_log_prob = old_pi.log_prob(action)
        value, next_value = old_value.view_as(rollout.reward), next_value.view_as(rollout.reward)
        advantage = common.gae(rollout, value, next_value, args.gamma, args.gae_lambda).flatten()
        target = advantage + old_value
        if args.normalize_advantage:
            counted = advantage[common.real_steps(age)]
            advantage = (advantage - counted.mean()) / (counted.std(correction=0) + 1e-8)

        # 3. Optimise the surrogate, equation 9, for several epochs of minibatches of whole chunks.
        rows = torch.arange(len(obs), device=run.device).view_as(rollout.reward)
        chunks = torch.cat(rows.split(args.chunk_steps), 1)  # each column lists one chunk's rows
        samples, ratios = (obs, age, action, old_log_prob, old_value, advantage, target), []
        for chosen in common.minibatches(chunks.shape[1], args.batch_size // args.chunk_steps, args.epochs):
            rows = chunks[:, chosen]
            ratios.append(update(samples, rows, before[:, rows[0]]))
            if args.target_kl and approximate_kl(ratios[-1]) > args.target_kl:
                break

        # Only now, so that a state has one value and one policy from its rollout to the end of the update.
        if progress < args.normalize_fraction:  # a mean that follows the policy's drift drags it further
            actor.normalizer.update(obs)
        ratio = torch.cat(ratios)  # of the whole update
        run.log(approx_kl=approximate_kl(ratio), clip_fraction=((ratio - 1).abs() > args.clip).float().mean())
        run.log(explained_variance=common.explained_variance(old_value, target))
    return run.dir


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
