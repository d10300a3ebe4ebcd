"""Behaviour cloning (BC): learn a policy from recorded actions, by supervised learning.

Fit a network to give the recorded action for each recorded observation; rewards play no part. Whole episodes
are held out for validation, as neighbouring steps are too alike to test each other. The clone is the network
as it was at the lowest validation loss, and the environment serves only to give the spaces and to score it:

    minimise  mean[ w -log pi(a|s) ] for Discrete actions,  or  mean[ w (pi(s) - a)^2 ] for a Box

Pomerleau, 1989, "ALVINN: An Autonomous Land Vehicle in a Neural Network"

    python benchmarks/evaluate.py RUN --episodes 50 --record expert.npz
    python algos/bc.py --env CartPole-v1 --data expert.npz

There is no environment loop, so in every flag a step is one sample trained on, and an iteration is an epoch.
--lr-find is the range test of Smith, 2017, "Cyclical Learning Rates for Training Neural Networks".
"""

import copy
import importlib.util
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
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
    env: common.EnvSource = "CartPole-v1"  # a Gymnasium id, or module:name
    data: common.Location = None  # observations and actions: an .npz or HDF5 file, or a Minari dataset
    total_steps: common.Size = 10_000_000  # the most samples to train on, counted over all epochs
    eval_every: common.Count | None = 2_000_000  # samples between evaluations; 0 leaves only the final one
    checkpoint_every: common.Count = 200_000  # samples between writes of last.pt; 0 for the two ends only
    epochs: common.Count = 0  # the most epochs; 0 leaves that to --total-steps and --patience
    epoch_batches: common.Count = 0  # batches in an epoch, drawn with replacement; 0 for one shuffled pass
    batch_size: common.Size = 256  # samples in one gradient step
    hidden: common.Sizes = (64, 64)  # widths of the hidden layers
    dropout: common.Fraction = 0.0  # chance of dropping each hidden unit in training
    lr: common.NonNegative = 2e-3  # learning rate
    weight_decay: common.NonNegative = 0.0  # L2 penalty
    head_lr: common.NonNegative | None = None  # the last layer's, if not the trunk's
    head_weight_decay: common.NonNegative | None = None  # likewise
    optimizer: common.OptimizerName = "adam"  # the update rule
    optimizer_kwargs: common.Json = field(default_factory=dict)  # JSON: momentum, betas, eps and so on
    validation_fraction: common.Fraction = 0.1  # share of episodes held out; 0 watches the training loss
    patience: common.Count = 10  # stop after this many epochs without improvement; 0 never does
    min_improvement: common.NonNegative = 1e-4  # a smaller fall in the validation loss does not count
    balance: bool = False  # weight each discrete action by the inverse of its count
    normalize_obs: bool = True  # standardise observations by the training part's moments
    init: common.Location = None  # an earlier clone to fine-tune, whose normaliser is kept
    freeze_trunk: bool = False  # fine-tune only its last layer
    lr_find: bool = False  # train nothing: try rising rates, draw their losses and suggest one
    lr_find_min: common.Positive = 1e-5  # the first rate
    lr_find_max: common.Positive = 10.0  # the last
    lr_find_scale: Literal["log", "linear"] = "log"  # how the rates between are spaced
    lr_find_batches: common.Size = 200  # how many there are
    lr_find_chart: common.Location = "lr_find.png"  # where the picture goes


class Actor(nn.Module):
    def __init__(self, spaces: common.Spaces, args: Args) -> None:
        super().__init__()
        self.spaces, self.normalizer = spaces, common.Normalizer(spaces.obs_size, args.normalize_obs)
        self.trunk, inputs = nn.Sequential(), spaces.obs_size
        for width in args.hidden:
            self.trunk.extend([nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(args.dropout)])
            inputs = width
        self.head = nn.Linear(inputs, spaces.action_size)

    def forward(self, obs: Tensor) -> Tensor:
        """The logits or the action, [batch, action_size]."""
        output: Tensor = self.head(self.trunk(self.normalizer(obs)))
        return output

    def best_action(self, obs: Tensor) -> Tensor:
        return self.forward(obs) if self.spaces.continuous else self.forward(obs).argmax(-1)


def weighted_losses(actor: Actor, data: dict[str, Tensor], rows: Tensor) -> Tensor:
    """[rows]. The data stay on the CPU, and only these rows move."""
    device = actor.head.weight.device
    obs, action, weight = (data[name][rows].to(device) for name in ("observations", "actions", "weights"))
    output: Tensor = actor(actor.spaces.expand(obs))
    if actor.spaces.continuous:
        return weight * (output - action).square().mean(-1)
    return weight * nn.functional.cross_entropy(output, action, reduction="none")


@torch.no_grad()
def mean_loss(actor: Actor, data: dict[str, Tensor], rows: Tensor, batch_size: int = 4096) -> float:
    """Summed before it is divided, so that a short last batch counts for no more than its share."""
    total = sum(float(weighted_losses(actor.eval(), data, batch).sum()) for batch in rows.split(batch_size))
    return total / float(data["weights"][rows].sum())


def sample_weights(data: dict[str, Tensor], training: Tensor, choices: int, balance: bool) -> Tensor:
    """Every row's weight, scaled to a mean of 1 over the training part."""
    weights = data.get("weights", torch.ones(len(data["actions"])))
    if balance:
        counts = data["actions"][training].bincount(minlength=choices).clamp(min=1)
        weights = weights / counts[data["actions"]]
    return weights / weights[training].mean()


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


def learn(actor: Actor, optimizer: torch.optim.Optimizer, data: dict[str, Tensor], rows: Tensor) -> float:
    """One gradient step. Returns the loss before it."""
    loss = weighted_losses(actor.train(), data, rows).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def range_test(loss_at: Callable[[float], float], rates: list[float]) -> list[float]:
    """The smoothed loss after a step at each rate in turn, until it diverges."""
    losses: list[float] = []
    average = 0.0
    for count, rate in enumerate(rates, 1):
        average = 0.9 * average + 0.1 * loss_at(rate)
        loss = average / (1 - 0.9**count)  # as the average started at 0
        lowest = min(losses, default=loss)
        # A margin, not a multiple of the lowest loss, which would be below it if that is negative.
        if not math.isfinite(loss) or (losses and loss > lowest + 3 * max(abs(lowest), abs(losses[0]))):
            break
        losses.append(loss)
    return losses


def find_lr(
    actor: Actor, optimizer: torch.optim.Optimizer, data: dict[str, Tensor], training: Tensor, args: Args
) -> Path:
    first, last, chart = args.lr_find_min, args.lr_find_max, Path(args.lr_find_chart or "")
    common.require(first < last < math.inf, "--lr-find-max must be finite, and above --lr-find-min")
    common.require(
        chart.suffix == ".png" and chart.parent.is_dir(), "--lr-find-chart must be FOLDER/NAME.png"
    )
    common.require(importlib.util.find_spec("matplotlib"), '--lr-find needs an extra: pip install ".[plot]"')
    from matplotlib.figure import Figure

    def loss_at(rate: float) -> float:
        for group in optimizer.param_groups:
            group["lr"] = rate
        return learn(actor, optimizer, data, training[torch.randint(len(training), (args.batch_size,))])

    rates = (np.geomspace if args.lr_find_scale == "log" else np.linspace)(first, last, args.lr_find_batches)
    losses = range_test(loss_at, rates.tolist())
    common.require(losses, "the very first loss is not finite: check the scale of the data")
    suggestion = rates[np.argmin(losses)] / 10  # the lowest loss comes just before the rate is too high
    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xscale=args.lr_find_scale, xlabel="learning rate", ylabel="smoothed loss")
    axes.plot(rates[: len(losses)], losses)
    axes.axvline(suggestion, color="grey", linestyle=":")
    common.write_atomically(chart, lambda file: figure.savefig(file, format="png"))
    print(f"Suggested: --lr {suggestion:.2g}\nSaved the curve in {chart}")
    return chart


def start_from(actor: Actor, earlier: str | Path) -> None:
    saved = common.read_checkpoint(earlier)
    common.require(
        saved["spaces"] == actor.spaces.description, f"--init {earlier} has other spaces than --env"
    )
    try:
        actor.load_state_dict(saved["policy"])
    except RuntimeError as error:
        fix = "give a run of bc.py, and repeat its --hidden and --normalize-obs"
        raise common.BadInput(f"--init {earlier} has another network: {fix}") from error


def train(args: Args) -> Path:
    """Returns the run folder or, with `lr_find`, the picture."""
    common.require(args.data, "--data is needed: evaluate.py RUN --record FILE.npz writes such a file")
    common.require(args.validation_fraction <= 0.5, "--validation-fraction must be at most 0.5")
    common.require(args.init or not args.freeze_trunk, "--freeze-trunk needs --init")
    run = common.Run(args, __file__, actions=["Discrete", "Box", "unbounded Box"], offline=True)
    common.require(not (args.balance and run.spaces.continuous), "--balance needs Discrete actions")
    data = common.Dataset(
        str(args.data), run.spaces, ["observations", "actions"], ["weights"], env=args.env_name
    )
    data.pop("next_observations", None)
    training, validation = common.split_by_episode(data["ended"], args.validation_fraction)
    weights = data["weights"] = sample_weights(data, training, run.spaces.action_size, args.balance)
    usable = all(weights[rows].sum() > 0 for rows in (training, validation))
    common.require(usable, f"{args.data}: 'weights' are all 0 in the training or the validation episodes")

    actor = Actor(run.spaces, args).to(run.device)
    if not args.init:
        for rows in training.split(4096):
            actor.normalizer.update(run.spaces.expand(data["observations"][rows].to(run.device)))
    elif args.lr_find or not run.folder.resuming:  # a resumed run has the weights already
        start_from(actor, args.init)
    actor.trunk.requires_grad_(not args.freeze_trunk)
    head = {"params": actor.head.parameters(), "lr": args.head_lr, "weight_decay": args.head_weight_decay}
    groups = [{"params": actor.trunk.parameters()}, {key: v for key, v in head.items() if v is not None}]
    optimizer = common.make_optimizer(
        args.optimizer, groups, args.optimizer_kwargs, lr=args.lr, weight_decay=args.weight_decay
    )
    if args.lr_find:
        with run.cleanup:
            return find_lr(actor, optimizer, data, training, args)
    best_actor, patience = copy.deepcopy(actor), Patience(args.min_improvement)
    epoch_size = args.epoch_batches * args.batch_size or len(training)
    state = {
        "data": data,
        "actor": actor,
        "best_actor": best_actor,
        "optimizer": optimizer,
        "patience": vars(patience),
    }

    # Resumes `state` if the folder has a checkpoint; then logs, saves and evaluates between iterations.
    for _ in run.iterations(state, policy=best_actor):
        if args.epoch_batches:
            order = torch.randint(len(training), (epoch_size,))
        else:
            order = torch.randperm(epoch_size)
        batches = training[order].split(args.batch_size)
        total = sum(len(rows) * learn(actor, optimizer, data, rows) for rows in batches)
        run.step += epoch_size

        validation_loss = mean_loss(actor, data, validation)
        run.log(training_loss=total / epoch_size, validation_loss=validation_loss)
        if patience.note(validation_loss):
            best_actor.load_state_dict(actor.state_dict())
        run.stop_early = 0 < args.patience <= patience.waited or run.step == args.epochs * epoch_size
    return run.dir


def load_policy(path: str | Path) -> common.Policy:
    return common.load_policy(path, Args, Actor)


def main() -> None:
    with common.clear_errors():
        train(common.parse(Args, __doc__))


if __name__ == "__main__":
    main()
