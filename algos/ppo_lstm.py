"""Recurrent PPO: PPO with an LSTM, for environments that one observation does not describe.

The LSTM sums up the episode so far, and actor and critic read its output beside the observation. To train it,
a rollout is cut into chunks of consecutive steps, and minibatches shuffle whole chunks. Each chunk is
unrolled from the memory that it began with when it was played, and the memory is wiped wherever an episode
starts:

    m_t = LSTM(s_t, m_t-1),   maximise PPO's objective with pi(a_t|s_t, m_t) and V(s_t, m_t)

Schulman et al., 2017, "Proximal Policy Optimization Algorithms", https://arxiv.org/abs/1707.06347

    python algos/ppo_lstm.py --env benchmarks.envs:cartpole_without_velocities

Departures from the paper: those of ppo.py, except that actor and critic share the LSTM. Gradients reach back
no further than a chunk, although the memory itself lasts for the episode.
"""

import math
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING or __package__ != "plainrl.algos":  # a copy needs only `import common`
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:
    from .. import common


@dataclass(kw_only=True)
class Args(common.RunArgs):
    env: common.EnvSource = "CartPole-v1"  # a Gymnasium id, or module:name
    total_steps: common.Size = 120_000  # environment steps, summed over all copies
    num_envs: common.Size = 16  # copies of the environment
    rollout_steps: common.Size = 64  # steps of each copy in a rollout
    chunk_steps: common.Size = 8  # consecutive steps that are trained on together
    epochs: common.Size = 4  # passes over each rollout
    batch_size: common.Size = 256  # samples in one gradient step
    memory_size: common.Size = 32  # width of the LSTM
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    initial_std: common.Positive = 1.0  # of a Gaussian policy at first, where actions span -1 to 1
    lr: common.NonNegative = 2e-3  # learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    optimizer: common.OptimizerName = "adam"  # the paper's is Adam
    optimizer_kwargs: common.Json = field(default_factory=dict)  # JSON: momentum, betas, eps and so on
    gamma: common.Fraction = 0.99  # discount
    gae_lambda: common.Fraction = 0.95  # 0 for one-step advantages, 1 for Monte Carlo
    clip: common.Positive = 0.2  # eps, how far the probability ratio may move from 1
    value_clip: common.NonNegative = 0.0  # how far a value may move in one update; 0 for no limit
    target_kl: common.NonNegative = 0.0  # end an update once the approximate KL passes this; 0 never does
    value_coef: common.NonNegative = 0.5  # weight of the value loss
    entropy_coef: common.NonNegative = 0.0  # weight of the entropy bonus
    max_grad_norm: common.Positive = 0.5  # longer gradients are scaled down to this norm
    normalize_obs: bool = True  # standardise observations by their running moments
    normalize_reward: bool = True  # divide rewards by the running spread of their discounted sum
    normalize_advantage: bool = True  # standardise each rollout's advantages
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs
    action_mask: bool = True  # if the environment offers a mask, take only the actions that it allows
    eval_stochastic: bool = False  # evaluate with sampled actions, not the most likely ones


def orthogonal(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    return layer


def mlp(inputs: int, hidden: tuple[int, ...], outputs: int, gain: float) -> nn.Sequential:
    """Orthogonal weights throughout, with `gain` as the scale of the last layer's."""
    layers: list[nn.Module] = []
    for width in hidden:
        layers += [orthogonal(inputs, width, math.sqrt(2)), nn.Tanh()]
        inputs = width
    last = orthogonal(inputs, outputs, gain)
    nn.init.zeros_(last.bias)  # the others stay random: without them, tanh can only make odd functions
    return nn.Sequential(*layers, last)


def mask_illegal(scores: Tensor, legal: Tensor) -> Tensor:
    """Logits or values, those of illegal actions too low to be chosen. Infinity would give 0 * inf = NaN."""
    return scores.masked_fill(legal == 0, -1e30)


class Actor(nn.Module):
    """A Gaussian policy for Box actions; otherwise a categorical one for each part of the action."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.normalizer = common.Normalizer(spaces.obs_size, args.normalize_obs)
        self.lstm = nn.LSTM(spaces.obs_size, args.memory_size)
        self.spaces, self.mask_size = spaces, spaces.action_size if spaces.masked else 0
        self.feature_size = spaces.obs_size + args.memory_size + self.mask_size
        self.net = mlp(self.feature_size, args.hidden, spaces.action_size, gain=0.01)  # starts nearly uniform
        log_std = torch.full([spaces.action_size], math.log(args.initial_std))
        self.log_std = nn.Parameter(log_std) if spaces.continuous else None
        self.choices = spaces.choices
        self.reset()

    def reset(self) -> None:
        """Forget the episode that `best_action` and `sample_action` have seen so far."""
        self.memory = torch.zeros(2, 1, self.lstm.hidden_size)
        self.lstm.flatten_parameters()  # cuDNN wants them in one block, which copying the actor undoes

    def remember(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Features for actor and critic, [steps, batch, ...] like `obs`, and the memory after the last step.

        A memory is the LSTM's output and its cell, [2, batch, memory_size].
        """
        normalized = self.normalizer(obs)
        output, last = self.lstm(normalized, memory.chunk(2))
        legal = [self.spaces.part(obs, "action_mask")] if self.mask_size else []  # for `forward` to read
        return torch.cat([normalized, output, *legal], -1), torch.cat(last)

    def unroll(self, obs: Tensor, age: Tensor, memory: Tensor) -> Tensor:
        """The same features where episodes start on the way. Each stretch between starts is one call."""
        starts = [t for t, start in enumerate((age == 0).any(1).tolist()) if start and t > 0]
        features = []
        for stretch, ages in zip(obs.tensor_split(starts), age.tensor_split(starts), strict=True):
            stretch_features, memory = self.remember(stretch, memory * (ages[0, :, None] > 0))
            features.append(stretch_features)
        return torch.cat(features)

    def forward(self, features: Tensor) -> Tensor:
        """The means or the logits, [batch, action_size]."""
        output: Tensor = self.net(features)
        return mask_illegal(output, features[..., -self.mask_size :]) if self.mask_size else output

    def most_likely(self, logits: Tensor) -> Tensor:
        if len(self.choices) == 1:  # the usual case, which is quicker without splitting and stacking
            return logits.argmax(-1, keepdim=True)
        return torch.stack([part.argmax(-1) for part in logits.split_with_sizes(self.choices, -1)], -1)

    def best_action(self, obs: Tensor) -> Tensor:
        [features], self.memory = self.remember(obs[None], self.memory.to(obs.device))
        return self.most_likely(self(features)) if self.log_std is None else self.forward(features)

    def sample_action(self, obs: Tensor) -> Tensor:
        [features], self.memory = self.remember(obs[None], self.memory.to(obs.device))
        return self.sample(features)

    def sample(self, features: Tensor) -> Tensor:
        output: Tensor = self(features)
        if self.log_std is None:  # the argmax of logits plus Gumbel noise is a draw from their softmax
            return self.most_likely(output - torch.empty_like(output).exponential_().log())
        return output + self.log_std.exp() * torch.randn_like(output)

    def log_prob_and_entropy(self, features: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """log pi(action), [batch], and the mean entropy. torch.distributions takes twice as long."""
        output = self(features)
        if self.log_std is None:
            parts = [part.log_softmax(-1) for part in output.split_with_sizes(self.choices, -1)]
            log_prob = torch.cat([part.gather(-1, action[:, i, None]) for i, part in enumerate(parts)], -1)
            log_probs = torch.cat(parts, -1)
            return log_prob.sum(-1), -(log_probs.exp() * log_probs).sum(-1).mean()
        log_scale = self.log_std + 0.5 * math.log(2 * math.pi)
        log_prob = -0.5 * ((action - output) / self.log_std.exp()).square() - log_scale
        return log_prob.sum(-1), (log_scale + 0.5).sum()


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


def chunks(rollout_field: Tensor, steps: int) -> Tensor:
    """From [rollout_steps, copies, ...] to [steps, chunks, ...]."""
    return torch.cat(rollout_field.split(steps), 1)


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

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=actor, stochastic=args.eval_stochastic):
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = args.lr * (1 - progress)

        # Collect a rollout. Only the actor runs; the rest is computed afterwards, in one batch.
        steps, seen, remembered = [], [], [memory.clone()]
        with torch.inference_mode():
            for _ in range(args.rollout_steps):
                memory[:, envs.age == 0] = 0
                [features], memory[:] = actor.remember(envs.obs[None], memory)
                steps.append(envs.step(actor.sample(features)))
                seen.append(features)
                remembered.append(memory.clone())
        rollout = common.stack(steps, run.device)  # [rollout_steps, num_envs, ...]
        rollout = rollout._replace(reward=reward_normalizer(rollout.reward, rollout.age))
        obs, action = rollout.obs.flatten(0, 1), rollout.action.flatten(0, 1)
        features, age = torch.cat(seen), rollout.age.flatten()
        before, after = torch.cat(remembered[:-1], 1), torch.cat(remembered[1:], 1)  # each step's memories

        with torch.no_grad():
            old_log_prob, _ = actor.log_prob_and_entropy(features, action)
            old_value = critic(features).view_as(rollout.reward)
            next_features, _ = actor.remember(rollout.next_obs.flatten(0, 1)[None], after)
            next_value = critic(next_features).view_as(rollout.reward)
        advantage = common.gae(rollout, old_value, next_value, args.gamma, args.gae_lambda)
        rows = chunks(torch.arange(len(features)).view_as(advantage), args.chunk_steps)  # of the flat rollout
        advantage, old_value = advantage.flatten(), old_value.flatten()
        target = advantage + old_value
        if args.normalize_advantage:
            advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)

        ratios = []
        for chosen in common.minibatches(rows.shape[1], args.batch_size // args.chunk_steps, args.epochs):
            batch = rows[:, chosen]  # [chunk_steps, chunks]
            features = actor.unroll(obs[batch], age[batch], before[:, batch[0]]).flatten(0, 1)
            batch = batch.flatten()
            log_prob, entropy = actor.log_prob_and_entropy(features, action[batch])
            ratio = (log_prob - old_log_prob[batch]).exp()
            ratios.append(ratio.detach())
            policy_loss = clipped_policy_loss(ratio, advantage[batch], args.clip)
            value = critic(features).squeeze(-1)
            value_loss = clipped_value_loss(value, old_value[batch], target[batch], args.value_clip)
            if args.target_kl and approximate_kl(ratio) > args.target_kl:
                break
            loss = policy_loss + args.value_coef * value_loss
            if args.entropy_coef:
                loss = loss - args.entropy_coef * entropy
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
            optimizer.step()

        # Only now, so that a state has one value and one policy from its rollout to the end of the update.
        actor.normalizer.update(obs)
        ratio = torch.cat(ratios)  # of the whole update
        run.log(
            policy_loss=policy_loss,
            value_loss=value_loss,
            entropy=entropy,
            approx_kl=approximate_kl(ratio),
            clip_fraction=((ratio - 1).abs() > args.clip).float().mean(),
            explained_variance=common.explained_variance(old_value, target),
        )
    return run.dir


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
