"""Neural fitted Q iteration (FQI): Q-learning as a series of supervised problems.

Compute a one-step target for every transition in a batch, freeze the targets, and fit the network to them
until the loss on held-out episodes stops falling. Each such iteration is one step of value iteration, and
looks one step further ahead. The batch comes from a file, or grows as the current network plays:

    Q_k+1 = argmin_Q  mean[ (r + gamma max_a' Q_k(s', a') - Q(s, a))^2 ]

Riedmiller, 2005, "Neural Fitted Q Iteration - First Experiences with a Data Efficient Neural Reinforcement
Learning Method"

    python algos/fqi.py --env CartPole-v1
    python algos/fqi.py --env CartPole-v1 --data transitions.npz

With --data nothing is collected, but each iteration still counts as --rollout-steps steps in every flag. Nor
can a wrong value ever be put right by trying its action. So another network learns how likely the data's own
policy was to take each action, and the maximum leaves out those that it hardly took, as in Fujimoto et al.,
2019, "Benchmarking Batch Deep Reinforcement Learning Algorithms".

Departures from the paper: that limit; Q is the lower of two networks' values; SiLU units; Adam on minibatches
in place of Rprop; early stopping; one output for each action; the rate is annealed; observations and rewards
are normalised; a time limit bootstraps.
"""

import copy
import itertools
import math
import sys
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
    data: common.Location = None  # an .npz or HDF5 file or a local Minari dataset, in place of collecting
    total_steps: common.Size = 40_000  # steps collected; with --data, iterations times --rollout-steps
    rollout_steps: common.Size = 200  # steps collected before each iteration
    epochs: common.Size = 3  # the most passes over the batch in an iteration
    batch_size: common.Size = 1024  # samples in one gradient step
    hidden: common.Sizes = (32, 32)  # widths of the hidden layers
    critics: common.Size = 2  # networks fitted to the same targets; Q is the lowest of their values
    lr: common.NonNegative = 2e-2  # learning rate
    anneal_lr: bool = True  # lower the rate linearly to 0 over the run
    gamma: common.Fraction = 0.99  # discount
    validation_fraction: common.Fraction = 0.1  # share of episodes held out; 0 watches the training loss
    patience: common.Count = 1  # stop after this many epochs without improvement; 0 never does
    min_improvement: common.NonNegative = 0.0  # a smaller fall in the validation loss does not count
    reinitialize: bool = False  # fit each iteration from new weights; raise --epochs, use --no-anneal-lr
    normalize_obs: bool = True  # standardise observations by the training part's moments
    epsilon_start: common.Fraction = 1.0  # chance of a random action at first
    epsilon_end: common.Fraction = 0.02  # chance of a random action once that has finished falling
    exploration_fraction: common.Fraction = 0.5  # share of the run over which epsilon falls
    normalize_reward: bool = True  # divide rewards by the mean size of those that are not zero
    reward_scale: common.Positive = 1.0  # multiplies the rewards that are learned from, and not the logs
    action_mask: bool = True  # if the environment offers a mask, take only the actions that it allows
    min_support: common.Fraction = 0.05  # with --data, drop actions under this share of the top chance
    support_steps: common.Size = 1_000  # with --data, gradient steps to learn how likely each action was


def mask_illegal(scores: Tensor, obs: Tensor, spaces: common.Spaces) -> Tensor:
    """Logits or values, those of illegal actions too low to be chosen. Infinity would give 0 * inf = NaN."""
    return scores.masked_fill(spaces.part(obs, "action_mask") == 0, -1e30) if spaces.masked else scores


def network(spaces: common.Spaces, hidden: tuple[int, ...]) -> nn.Sequential:
    """Small and smooth: greedy actions hang on tiny differences in Q, which a ragged fit would drown."""
    layers: list[Any] = []
    for inputs, outputs in itertools.pairwise([spaces.obs_size, *hidden, spaces.action_size]):
        layers += [nn.Linear(inputs, outputs), nn.SiLU()]
    if spaces.masked:  # data without masks would leave these weights as they start
        layers[0].weight.detach()[:, spaces.columns["action_mask"]] = 0
    return nn.Sequential(*layers[:-1])


class QNetwork(nn.Module):
    """The lowest of several fits. One alone overestimates where data are few, and draws the policy there."""

    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.min_support = spaces, args.min_support if args.data else 0
        self.normalizer = common.Normalizer(spaces.obs_size, args.normalize_obs)
        self.nets = nn.ModuleList(network(spaces, args.hidden) for _ in range(args.critics))
        self.behaviour = copy.deepcopy(self.nets[0])  # the logits of the policy that made the data

    def inputs(self, obs: Tensor) -> Tensor:
        return self.normalizer(self.spaces.expand(obs))

    def estimates(self, inputs: Tensor) -> Tensor:
        """Each network's values, [critics, batch, actions]."""
        return torch.stack([net(inputs) for net in self.nets])

    def forward(self, obs: Tensor) -> Tensor:
        """The value of each action, [batch, actions]. One that is illegal or unsupported is never best."""
        inputs = self.inputs(obs)
        q = mask_illegal(self.estimates(inputs).amin(0), obs, self.spaces)
        if not self.min_support:
            return q
        logits = mask_illegal(self.behaviour(inputs), obs, self.spaces)
        return q.masked_fill(logits - logits.amax(-1, keepdim=True) < math.log(self.min_support), -1e30)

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


def extend(data: dict[str, Tensor], rollout: common.Transition[Tensor]) -> None:
    """Add one copy's rollout to the batch, under the names that a Dataset has."""
    names = "observations", "actions", "rewards", "next_observations", "terminals", "ended"
    for name, new in zip(names, rollout, strict=False):
        data[name] = torch.cat([data[name].to(new.device), new[:, 0]]) if name in data else new[:, 0]


@torch.no_grad()
def td_targets(q_network: QNetwork, data: dict[str, Tensor], rewards: Tensor, gamma: float) -> Tensor:
    """One for each row of the batch, whose `rewards` have been scaled."""
    next_q = torch.cat([q_network(obs).amax(-1) for obs in data["next_observations"].split(4096)])
    return rewards + gamma * next_q * ~data["terminals"]


def fit_behaviour(q_network: QNetwork, data: dict[str, Tensor], args: Args) -> None:
    """Clone the policy that made the data."""
    q_network.behaviour.load_state_dict(network(q_network.spaces, args.hidden).state_dict())
    optimizer = torch.optim.Adam(q_network.behaviour.parameters(), lr=args.lr, fused=True)
    for _ in range(args.support_steps):
        rows = torch.randint(len(data["actions"]), (args.batch_size,)).to(data["actions"].device)
        logits = q_network.behaviour(q_network.inputs(data["observations"][rows]))
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, data["actions"][rows]).backward()
        optimizer.step()


@dataclass
class Patience:
    """Early stopping: how many epochs have passed since the validation loss last fell by enough."""

    min_improvement: float
    lowest: float = math.inf
    to_beat: float = math.inf
    waited: int = 0

    def note(self, loss: float) -> bool:
        """Count an epoch, and tell whether it is the best so far."""
        self.waited += 1
        if loss < self.to_beat:
            self.to_beat, self.waited = loss - self.min_improvement, 0
        best, self.lowest = loss < self.lowest, min(loss, self.lowest)
        return best


def fit(
    q_network: QNetwork,
    optimizer: torch.optim.Optimizer,
    data: dict[str, Tensor],
    targets: Tensor,
    split: tuple[Tensor, Tensor],
    args: Args,
) -> float:
    """Leave the network as it was after its best epoch, and return that epoch's validation loss."""

    def squared_errors(rows: Tensor) -> Tensor:
        obs, action = data["observations"][rows], data["actions"][rows]
        estimates = q_network.estimates(q_network.inputs(obs))
        q = estimates[:, torch.arange(len(rows), device=rows.device), action]  # [critics, rows]
        return (q - targets[rows]).square().mean(0)

    def update(rows: Tensor) -> None:
        optimizer.zero_grad()
        squared_errors(rows).mean().backward()
        optimizer.step()

    training, validation = (rows.to(targets.device) for rows in split)
    best_weights, patience = q_network.state_dict(), Patience(args.min_improvement)
    for _ in range(args.epochs):
        for batch in common.minibatches(training, args.batch_size):
            update(batch)
        with torch.no_grad():
            loss = sum(float(squared_errors(rows).sum()) for rows in validation.split(4096)) / len(validation)
        if patience.note(loss):
            best_weights = copy.deepcopy(q_network.state_dict())
        if 0 < args.patience <= patience.waited:
            break
    q_network.load_state_dict(best_weights)
    return patience.lowest


def train(args: Args) -> Path:
    common.require(args.validation_fraction <= 0.5, "--validation-fraction must be at most 0.5")
    run = common.Run(args, __file__, actions=["Discrete"], masked=args.action_mask)
    run.require_room_for(args.rollout_steps)
    data: dict[str, Tensor] = {}
    if args.data:
        required = ["observations", "actions", "rewards", "next_observations", "terminals"]
        data = common.Dataset.for_run(run, required)
        data["rewards"] *= args.reward_scale
        data.update({name: tensor.to(run.device) for name, tensor in data.items()})
    envs = common.Envs(run, reward_scale=args.reward_scale)
    reward_size = common.RewardSize(args.normalize_reward)
    q_network = QNetwork(run.spaces, args).to(run.device)
    optimizer = torch.optim.Adam(q_network.nets.parameters(), lr=args.lr, fused=True)
    state = {
        "envs": envs,
        "data": data,
        "reward_size": reward_size,
        "q_network": q_network,
        "optimizer": optimizer,
    }
    run.start_from(args.init, state, policy=q_network)

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for progress in run.iterations(state, policy=q_network):
        if args.anneal_lr:
            optimizer.param_groups[0]["lr"] = args.lr * (1 - progress)
        epsilon = epsilon_at(progress, args)

        rows_seen = len(data["ended"]) if run.step else 0
        if args.data:
            run.step += args.rollout_steps
        else:
            steps = [
                envs.step(epsilon_greedy(q_network, envs.obs, epsilon)) for _ in range(args.rollout_steps)
            ]
            extend(data, common.stack(steps, run.device))
        training, validation = common.split_by_episode(data["ended"].cpu(), args.validation_fraction)
        reward_size.update(data["rewards"][rows_seen:].numpy(force=True))
        targets = td_targets(q_network, data, reward_size.scale(data["rewards"]), args.gamma)

        for rows in filter(len, training[training >= rows_seen].split(4096)):
            q_network.normalizer.update(run.spaces.expand(data["observations"][rows]))
        if q_network.min_support and not rows_seen:
            fit_behaviour(q_network, data, args)
        if args.reinitialize:
            for net in q_network.nets:
                net.load_state_dict(network(run.spaces, args.hidden).state_dict())
            optimizer.state.clear()
        validation_loss = fit(q_network, optimizer, data, targets, (training, validation), args)
        run.log(validation_loss=validation_loss, target=targets, epsilon=epsilon)
    return run.dir


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, QNetwork)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
