"""One training run, and its loop."""

import copy
import functools
import sys
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plainrun.arrays import Array, check_finite
from plainrun.copies import Episode
from plainrun.datasets import Dataset
from plainrun.diagnosis import accept_env, introduce, try_env
from plainrun.environments import Env, build_env
from plainrun.errors import require, say
from plainrun.evaluation import Evaluator
from plainrun.flags import RunArgs
from plainrun.folder import RunFolder
from plainrun.games import is_atari, is_atari_id
from plainrun.logs import Logs
from plainrun.machine import prepare_process
from plainrun.policies import Policy, load_networks
from plainrun.randomness import random_state, set_random_state
from plainrun.signals import Signals
from plainrun.state import check_weights, pack, require_restorable, restore_state


class Run:
    """One training run: its seeds, environment, step clock and loop.

    `actions` names the action spaces that the script handles, and `pixels` says that it has convolutions.
    Nothing is written until `iterations` starts, so bad input leaves no folder.
    """

    def __init__(
        self, args: RunArgs, script: str, actions: Sequence[str], pixels: bool = False, masked: bool = False
    ) -> None:
        args.validate()
        self.args, self.script, self.algo = args, Path(script).resolve(), Path(script).stem
        self.device, self.folder = prepare_process(args), RunFolder(args, self.script)
        self.build_env, self.mask_offered = functools.partial(build_env, args, masked), False
        with ExitStack() as unless_accepted:
            self.env = unless_accepted.enter_context(self.build_env(0))
            self.spaces = accept_env(self.env, self.script, args, actions, pixels)
            self.atari = is_atari_id(args.env) if args.conventions > 1 else is_atari(self.env)
            never_played = getattr(args, "data", None) and not args.eval_episodes
            if not (self.folder.resuming or never_played):
                peak, self.mask_offered = try_env(self.env, self.spaces)
                self.spaces.first_peak = 0 if self.atari else peak  # a game may well open on a dark screen
            self.cleanup = unless_accepted.pop_all()
        weakref.finalize(self, self.cleanup.close)  # in case the script refuses something before it iterates
        self.logs, self.signals = Logs(self.folder), Signals()
        self.evaluator = Evaluator(self.logs, self.new_env, self.env)
        self.state: dict[str, Any] = {}
        self.policy, self.step, self.previous_step = nn.Module(), 0, 0
        self.stop_early = False  # a script may set this to make the current iteration its last
        self.saved = self.left_early = False
        self.train_seconds, self.iteration_start = 0.0, time.perf_counter()

    def new_env(self, index: int) -> Env:
        return self.cleanup.enter_context(self.build_env(index))

    def start_from(self, source: str | Path | None, state: dict[str, Any], policy: nn.Module) -> None:
        """With --init, load another run's networks, unless this run is resuming and has its own."""
        if source and not self.folder.resuming:
            load_networks(source, self.args, self.spaces, state, policy)

    def iterations(self, state: dict[str, Any], policy: Any, stochastic: bool = False) -> Iterator[float]:
        """Yield the share of the run that is done, once an iteration; log, save and evaluate in between.

        `state` names all that is checkpointed: anything with a `state_dict`, and tensors, arrays, lists and
        dicts that are changed in place. `policy` is evaluated, or whatever takes its place in `state`.
        """
        require_restorable(state)
        self.state, self.policy, self.evaluator.stochastic = state, policy, stochastic
        policy_name = next((name for name, item in state.items() if item is policy), "")
        with self.cleanup:
            if self.args.dry_run:
                introduce(self.args, self.spaces, self.mask_offered)
                sys.exit(0)
            torch.set_flush_denormal(True)  # Adam's moments for dead units decay into slow denormal floats
            self.cleanup.callback(torch.set_flush_denormal, False)
            if not self.open():
                return
            while not self.finished:
                self.previous_step, self.iteration_start = self.step, time.perf_counter()
                try:
                    yield self.step / self.args.total_steps
                except GeneratorExit:  # a break or an exception, either of which leaves the state half done
                    self.left_early = True
                    raise
                self.train_seconds, self.policy = self.seconds(), state.get(policy_name, policy)
                self.end_iteration()
            self.evaluator.report(self.step, self.train_seconds, self.evaluate)

    def open(self) -> bool:
        """Start the folder, or pick up from its last.pt. False for a finished run, which stays untouched."""
        folder, logs = self.folder, self.logs
        folder.claim(self.cleanup)
        if saved := folder.load(has_dataset=any(isinstance(item, Dataset) for item in self.state.values())):
            vars(self).update({name: saved[name] for name in ("step", "train_seconds", "stop_early")})
            logs.rewind(self.step)
            if self.finished and (result := folder.read_result()):
                say("This run had finished already, so nothing was trained.")
                logs.conclude(self.step, self.train_seconds, result, folder.old_args["eval_episodes"])
                return False
            require(saved["spaces"] == self.spaces.description, f"the spaces of {self.args.env} have changed")
            restore_state(self.state, saved["state"], folder.path)
            set_random_state(saved["random"], self.device)
            self.evaluator.resume(self.step, due=saved.get("evaluation_due") or self.finished)
            say(f"Resuming {folder.path} at step {self.step:,}.")
        introduce(self.args, self.spaces, self.mask_offered)
        folder.begin(fresh=not saved)
        logs.open(self.step, self.cleanup)
        self.signals.catch(self.cleanup)
        self.saved = bool(saved)
        self.save_last()
        if self.evaluator.due:
            self.evaluator.select(self.step, self.train_seconds, self.evaluate, self.save)
        return True

    def end_iteration(self) -> None:
        args, evaluator, last = self.args, self.evaluator, self.finished
        self.saved, evaluator.due = False, last or bool(self.due(args.eval_every))
        if last or self.due(args.log_every):
            self.write_metrics()
        if self.due(args.keep_every):
            self.save(f"step-{self.step}.pt")
        if last or ((evaluator.due or self.due(args.checkpoint_every)) and self.folder.can_afford_a_save()):
            self.save_last()
        if evaluator.due:
            evaluator.select(self.step, self.train_seconds, self.evaluate, self.save)
        if not last:
            self.stop_if_signalled()

    def stop_if_signalled(self) -> None:
        if self.signals.number:
            self.save_last()
            self.logs.bar.close()
            say(f"Saved at step {self.step:,}. To go on:\n  {self.logs.command(self.script, '--resume')}")
            sys.exit(128 + self.signals.number)

    def evaluate(self, stream: str) -> tuple[float, float]:
        check_weights(self.state, self.step)
        policy = Policy(copy.deepcopy(self.policy), self.spaces, self.device, self.evaluator.stochastic)
        try:
            mean, std = self.signals.interruptible(self.evaluator.score, policy, stream, self.finished)
        except (Exception, KeyboardInterrupt):
            self.stop_if_signalled()
            self.save_last()
            raise
        self.check_finite("evaluation return", mean)
        return mean, std

    def save(self, name: str, **extra: Any) -> None:
        check_weights(self.state, self.step)
        content = {"step": self.step, "spaces": self.spaces.description}
        self.folder.save(name, content | pack({"policy": self.policy} | extra))

    def save_last(self) -> None:
        if not self.saved:
            self.logs.flush()
            clock = {"train_seconds": self.train_seconds, "stop_early": self.stop_early}
            clock["evaluation_due"] = self.evaluator.due
            self.save("last.pt", state=self.state, random=random_state(self.device), **clock)
            self.saved = True

    @property
    def dir(self) -> Path:
        if self.left_early:  # a script gets this far after a break, but not after an exception
            say("warning: the loop was left without saving. In place of break, set run.stop_early = True.")
        return self.folder.path

    @property
    def finished(self) -> bool:
        return self.stop_early or self.step >= self.args.total_steps

    def seconds(self) -> float:
        return self.train_seconds + time.perf_counter() - self.iteration_start

    def due(self, every: int, after: int = 0, times: int = 1) -> range:
        """The events that fall in this iteration, numbered over the run: `times` for each `every` steps that
        follow the first `after`. Unlike `step % every`, it skips none when the step count moves in strides.
        """
        if not every or self.step < after:
            return range(0)
        done = (self.previous_step - after) // every if self.previous_step > after else 0
        return range(done * times, (self.step - after) // every * times)

    def check_finite(self, name: str, value: Array | float) -> None:
        check_finite(name, value, self.step)

    def log(self, **metrics: Tensor | Array | float) -> None:
        """Note the latest values for losses/NAME. A batch is charted as NAME_mean and NAME_std."""
        self.logs.add_metrics(self.step, metrics)

    def log_episodes(self, episodes: list[Episode]) -> None:
        self.logs.add_episodes(self.step, self.seconds(), episodes)

    def write_metrics(self) -> None:
        self.logs.write_metrics(self.step, speed=self.step / self.train_seconds)
