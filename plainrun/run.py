"""One training run, and its loop."""

import copy
import signal
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plainrun import diagnosis
from plainrun.arrays import Array, check_finite
from plainrun.batched import Batched
from plainrun.batched_evaluation import BatchedEvaluator
from plainrun.copies import Copies, Outcome
from plainrun.datasets import Dataset
from plainrun.environments import find_env
from plainrun.errors import BadInput, require, say
from plainrun.evaluation import Evaluator
from plainrun.files import read_checkpoint
from plainrun.flags import RunArgs
from plainrun.folder import RunFolder
from plainrun.inheritance import inherit
from plainrun.logs import Logs
from plainrun.machine import prepare_process, require_memory
from plainrun.policies import Policy
from plainrun.randomness import random_state, set_random_state
from plainrun.signals import Signals
from plainrun.simulators import is_batched
from plainrun.spaces import Spaces
from plainrun.state import check_weights, pack, require_restorable, restore_state


class Run:
    """One training run: its seeds, environment, step clock and loop.

    `actions` names the action spaces that the script handles, `pixels` says that it has convolutions, and
    `masked` that it obeys a mask if there is one. An `offline` script plays only to be evaluated. Nothing is
    written until `iterations` starts, so bad input leaves no folder.
    """

    def __init__(
        self,
        args: RunArgs,
        script: str,
        actions: Sequence[str],
        pixels: bool = False,
        masked: bool = False,
        action_bins: int | None = None,
        offline: bool = False,
    ) -> None:
        args.validate()
        self.args, self.script = args, Path(script).resolve()
        self.device, self.folder = prepare_process(args), RunFolder(args, self.script)
        self.abilities = diagnosis.Abilities(self.script.name, actions, pixels, masked, action_bins)
        self.cleanup, self.mask_offered = ExitStack(), False
        weakref.finalize(self, self.cleanup.close)  # in case the script refuses something before it iterates
        with ExitStack() as unless_accepted:
            unless_accepted.push(self.cleanup)
            batched = is_batched(find_env(args.env))
            self.copies = Batched(args, self.cleanup) if batched else Copies(args, self.cleanup)
            self.atari = self.copies.atari
            self.spaces = self.settle_spaces(may_play=not offline or args.eval_episodes != 0)
            unless_accepted.pop_all()
        self.logs, self.signals = Logs(self.folder), Signals()
        evaluator_type = BatchedEvaluator if batched else Evaluator
        self.evaluator = evaluator_type(self.logs, self.copies, self.spaces.masked, self.cleanup)
        self.state: dict[str, Any] = {}
        self.state_at_break: dict[str, Any] | None = None
        self.policy, self.step, self.previous_step = nn.Module(), 0, 0
        self.stop_early = False  # a script may set this to make the current iteration its last
        self.saved = self.warned_of_delay = False
        self.train_seconds, self.iteration_start = 0.0, time.perf_counter()

    def settle_spaces(self, may_play: bool) -> Spaces:
        script, env, first = self.abilities, self.args.env_name, self.copies.first
        observation_space, action_space = first.spaces()
        spaces = diagnosis.plain_spaces(observation_space, action_space, script, env)
        earlier = self.folder.earlier_spaces()
        obey_mask = earlier["masked"] if earlier else script.masked
        observations, self.mask_offered = first.try_out(obey_mask) if may_play else ([], False)
        if earlier:
            return diagnosis.as_before(spaces, earlier, env)
        first.require_no_learning_wrapper()
        spaces = diagnosis.with_mask(spaces) if self.mask_offered and script.masked else spaces
        spaces = diagnosis.fit_to_observations(spaces, observations, script.pixels, self.atari)
        if self.args.init:
            return diagnosis.as_in_source(
                spaces, read_checkpoint(self.args.init, False)["spaces"], script.pixels
            )
        return spaces

    def require_room_for(self, steps: int) -> None:
        """Refuse a rollout of this many steps, summed over the copies, if it would fill the memory."""
        size = 4 * self.spaces.obs_size * self.spaces.obs_dtype.itemsize + 100  # two observations, held twice
        require_memory(steps * size, "a rollout", "--num-envs or --rollout-steps")

    def start_from(self, source: str | Path | None, state: dict[str, Any], policy: nn.Module) -> None:
        """With --init, load another run's networks, unless this run is resuming and has its own."""
        if source and not self.folder.resuming:
            inherit(source, self.script.stem, self.args, self.spaces, state, policy)

    def advance(self, action: Array) -> Outcome:
        """Step every copy with the network's actions, and count and log what that gave."""
        self.check_finite("action", action)
        outcome = self.copies.step(self.spaces.decode(action))
        self.step += len(action)
        self.check_finite("observation", outcome.next_obs)
        self.check_finite("reward", outcome.reward)
        if outcome.finished:
            self.logs.add_episodes(self.step, self.seconds(), outcome.finished)
        return outcome

    def iterations(self, state: dict[str, Any], policy: Any, stochastic: bool = False) -> Iterator[float]:
        """Yield the share of the run that is done, once an iteration; log, save and evaluate in between.

        `state` names all that is checkpointed: anything with a `state_dict`, and tensors, arrays, lists and
        dicts that are changed in place. `policy` is evaluated, or whatever takes its place in `state`.
        """
        require_restorable(state)
        self.state, self.policy, self.evaluator.stochastic = state, policy, stochastic
        policy_name = next((name for name, item in state.items() if item is policy), "")
        with self.cleanup:
            torch.set_flush_denormal(True)  # Adam's moments for dead units decay into slow denormal floats
            self.cleanup.callback(torch.set_flush_denormal, False)
            if not self.open():
                return
            while not self.finished:
                self.previous_step, self.iteration_start = self.step, time.perf_counter()
                try:
                    yield self.step / self.args.total_steps
                except GeneratorExit:  # a break or an exception; only after a break does `dir` follow
                    with suppress(Exception):
                        self.state_at_break = pack(state)  # while the environments are still open
                    raise
                finally:
                    self.train_seconds, self.policy = self.seconds(), state.get(policy_name, policy)
                self.end_iteration()
            self.report()

    @property
    def dir(self) -> Path:
        """The run folder. If the script has left its loop with a break, this first ends the run."""
        if self.state_at_break is not None:
            with self.cleanup:
                self.folder.claim(self.cleanup)
                self.logs.open_curves(self.step + 1, self.cleanup)
                self.state, self.state_at_break, self.stop_early = self.state_at_break, None, True
                self.end_iteration()
                self.report()
        return self.folder.path

    def open(self) -> bool:
        """Start the folder, or pick up from its last.pt. False for a finished run, which stays untouched."""
        args, folder, logs = self.args, self.folder, self.logs
        if args.eval_env_kwargs and self.evaluator.episodes:  # a mistake in them must not wait for its turn
            try:
                fits = diagnosis.fits(self.spaces, self.evaluator.build_env())
            except BadInput as error:
                raise BadInput(f"with --eval-env-kwargs, {error}") from error
            require(fits, f"with --eval-env-kwargs, {args.env_name} has other spaces than it trains with")
        if args.dry_run:
            self.introduce()
            sys.exit(0)
        folder.claim(self.cleanup)
        if saved := folder.load(has_dataset=any(isinstance(item, Dataset) for item in self.state.values())):
            self.step, self.train_seconds = saved["step"], saved["train_seconds"]
            self.stop_early = saved["stop_early"]
            logs.rewind(self.step)
            self.evaluator.rewind()
            if self.finished and (result := folder.read_result()):
                say("This run had finished already, so nothing was trained.")
                logs.conclude(self.step, self.train_seconds, result)
                return False
            restore_state(self.state, saved["state"], folder.path)
            set_random_state(saved["random"], self.device)
            self.evaluator.resume(self.step, due=saved.get("evaluation_due") or self.finished)
            say(f"Resuming {folder.path} at step {self.step:,}.")
        self.introduce()
        folder.begin(fresh=not saved)
        logs.open(self.step, self.cleanup)
        self.signals.catch(self.cleanup)
        self.saved = bool(saved)
        self.save_last()
        if self.evaluator.due:
            self.select()
        return True

    def introduce(self) -> None:
        say(diagnosis.introduction(self.spaces, self.args.env_name), sys.stdout)
        diagnosis.advise(self.spaces, self.abilities, self.mask_offered)

    def end_iteration(self) -> None:
        args, evaluator, last = self.args, self.evaluator, self.finished
        self.saved, evaluator.due = False, last or bool(self.due(evaluator.every))
        may_be_last = last or (evaluator.due and args.stop_at_return is not None)
        if may_be_last or self.due(args.log_every):
            self.logs.write_metrics(self.step, speed=self.step / self.train_seconds)
        if self.due(args.keep_every):
            self.save(f"step-{self.step}.pt")
        if last or ((evaluator.due or self.due(args.checkpoint_every)) and self.folder.can_afford_a_save()):
            self.save_last()
        if evaluator.due:
            self.select()
        if self.finished:
            self.save_last()
        else:
            self.stop_if_signalled()

    def select(self) -> None:
        self.evaluator.select(self.step, self.train_seconds, self.finished, self.play, self.save)

    def report(self) -> None:
        self.evaluator.report(self.step, self.train_seconds, self.play, hasattr(self.policy, "sample_action"))

    def play(self, episodes: Callable[[Policy], list[float]], stochastic: bool) -> list[float]:
        """Give a copy of the policy to an evaluation, which any signal or fault ends with the run saved."""
        check_weights(self.state, self.step)
        policy = Policy(copy.deepcopy(self.policy), self.spaces, self.device, stochastic)
        try:
            returns = self.signals.interruptible(episodes, policy)
        except (Exception, KeyboardInterrupt):
            self.stop_if_signalled()
            self.save_last()
            raise
        self.check_finite("evaluation return", sum(returns))
        return returns

    def stop_if_signalled(self) -> None:
        if self.signals.number:
            self.save_last()
            self.logs.bar.close()
            say(f"Saved at step {self.step:,}. To go on:\n  {self.logs.how_to_resume()}")
            if self.signals.number == signal.SIGINT:
                raise KeyboardInterrupt from None  # which a notebook survives
            sys.exit(128 + self.signals.number)

    def save(self, name: str, **extra: Any) -> None:
        check_weights(self.state | {"the policy": self.policy}, self.step)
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
    def finished(self) -> bool:
        return self.stop_early or self.step >= self.args.total_steps or self.evaluator.reached_the_goal

    def seconds(self) -> float:
        return self.train_seconds + time.perf_counter() - self.iteration_start

    def due(self, every: int, after: int = 0, times: int = 1) -> range:
        """The events that fall in this iteration, numbered over the run: `times` for each `every` steps that
        follow the first `after`. Unlike `step % every`, it skips none when the step count moves in strides.
        """
        if after >= self.args.total_steps and not self.warned_of_delay:
            say(
                f"warning: updates wait for step {after:,}, as --learning-starts says, so there will be none."
            )
            self.warned_of_delay = True
        if not every or self.step < after:
            return range(0)
        done = (self.previous_step - after) // every if self.previous_step > after else 0
        return range(done * times, (self.step - after) // every * times)

    def check_finite(self, name: str, value: Array | float) -> None:
        check_finite(name, value, self.step)

    def log(self, **metrics: Tensor | Array | float) -> None:
        """Note the latest values for losses/NAME. A batch is charted as NAME_mean and NAME_std."""
        self.logs.add_metrics(self.step, metrics)
