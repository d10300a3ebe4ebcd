"""Scoring the policy during a run, and at its end."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from plainrun.arrays import Env
from plainrun.errors import BadInput, RunFailed, say
from plainrun.files import read_checkpoint, write_json
from plainrun.flags import LIMITS
from plainrun.logs import Logs
from plainrun.policies import Policy, play
from plainrun.randomness import episode_seed, preserved_random_state


class Evaluator:
    """The second environment, which is built when it is first needed, and the best score so far."""

    def __init__(self, logs: Logs, new_env: Callable[[int], Env], training_env: Env) -> None:
        self.logs, self.args, self.new_env, self.training_env = logs, logs.folder.args, new_env, training_env
        self.env: Env | None = None
        self.best_return, self.due, self.stochastic = -math.inf, False, False

    def resume(self, step: int, due: bool) -> None:
        """A checkpoint is written before its step's evaluation, which may or may not have followed."""
        self.due = due and all(float(row["step"]) != step for row in self.logs.rows["eval"])
        if (best := self.logs.folder.file("best.pt")).exists():
            try:
                self.best_return = read_checkpoint(best).get("eval_return", -math.inf)
            except BadInput:
                say(f"warning: {best} is damaged, and the next evaluation will replace it.")

    def score(self, policy: Policy, stream: str, training_over: bool) -> tuple[float, float]:
        """The mean and spread of the policy's return. Training cannot tell that this happened."""
        with preserved_random_state(torch.device(policy.device)):
            env, returns = self.second_env(training_over), []
            for number in range(self.args.eval_episodes):
                seed = episode_seed(stream, self.args.seed, number)
                if policy.stochastic:
                    torch.manual_seed(seed)
                returns.append(sum(reward for _, _, reward, *_ in play(env, policy, seed)))
            return float(np.mean(returns)), float(np.std(returns))

    def second_env(self, training_over: bool) -> Env:
        name, fix = self.args.env, "The run is saved: resume it with --eval-episodes 0."
        try:
            if self.env is None:
                self.env = self.new_env(LIMITS["num_envs"])  # an index that no training copy has
        except Exception as error:
            raise RunFailed(f"cannot build a second {name} to evaluate on: {error!r}\n{fix}") from error
        if self.env.unwrapped is self.training_env.unwrapped and not training_over:
            raise RunFailed(f"{name} gives the same object each time, which training still needs.\n{fix}")
        return self.env

    def select(self, step: int, seconds: float, evaluate: Callable[[str], Any], save: Any) -> None:
        """Evaluate, and keep the best policy. Without evaluations, the latest counts as the best."""
        mean, std = evaluate("select") if self.args.eval_episodes else (-math.inf, 0)
        if mean >= self.best_return:
            self.best_return = mean
            save("best.pt", eval_return=mean)
        if self.args.eval_episodes:
            self.logs.add_row("eval", step, seconds, mean, std)
            self.logs.points.append((step, {"eval/return_mean": mean, "eval/return_std": std}))
            self.logs.flush()
        self.due = False

    def report(self, step: int, seconds: float, evaluate: Callable[[str], Any]) -> None:
        args, folder = self.args, self.logs.folder
        mean, std = evaluate("report") if args.eval_episodes else (None, None)
        result = {"algo": folder.script.stem, "env": args.env, "seed": args.seed, "steps": step}
        result |= {"train_seconds": seconds, "eval_return_mean": mean, "eval_return_std": std}
        write_json(folder.file("result.json"), result)
        self.logs.conclude(step, seconds, result, args.eval_episodes)
