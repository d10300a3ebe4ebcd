"""Scoring the policy during a run, and at its end."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch

from plainrun.arrays import Env
from plainrun.environments import Blueprint
from plainrun.errors import BadInput, RunFailed, say
from plainrun.files import read_checkpoint, write_json
from plainrun.isolation import episode_seed
from plainrun.logs import Logs
from plainrun.masks import ActionMask
from plainrun.one_copy import build_env
from plainrun.policies import Policy, play
from plainrun.randomness import preserved_random_state

USUAL_EPISODES, MOST_FINAL_EPISODES = 8, 50
POINTS, LONGEST_INTERVAL = 5, 100_000  # of an evaluation curve

Episodes = list[tuple[float, int]]  # the return and the length of each
# Plays the run's present policy, sampled or not, through a function, and gives that function's returns.
Player = Callable[[Callable[[Policy], list[float]], bool], list[float]]


def far_below(returns: Sequence[float], others: Sequence[float]) -> bool:
    """By a tenth, and by more than chance explains."""
    if not others:
        return False
    gap, size = np.mean(others) - np.mean(returns), max(abs(np.mean(others)), abs(np.mean(returns)))
    error = math.sqrt(np.var(returns) / len(returns) + np.var(others) / len(others))
    return bool(gap > max(0.1 * size, 3 * error))


class Evaluator:
    """The second environment, which is built when it is first needed, and the scores so far."""

    def __init__(self, logs: Logs, copies: Any, masked: bool, cleanup: ExitStack) -> None:
        self.logs, self.args, self.copies = logs, logs.folder.args, copies
        self.masked, self.cleanup = masked, cleanup
        self.env: Env | None = None
        self.best_return = self.latest_return = -math.inf
        self.due = self.stochastic = False
        every, episodes = self.args.eval_every, self.args.eval_episodes
        self.episodes = USUAL_EPISODES if episodes is None else episodes
        usual = min(-(-self.args.total_steps // POINTS), LONGEST_INTERVAL) if self.episodes else 0
        self.every = usual if every is None else every

    @property
    def reached_the_goal(self) -> bool:
        return self.args.stop_at_return is not None and self.latest_return >= self.args.stop_at_return

    def rewind(self) -> None:
        if rows := self.logs.earlier["eval"]:
            self.latest_return = float(rows[-1]["return_mean"])

    def resume(self, step: int, due: bool) -> None:
        """A checkpoint is written before its step's evaluation, which may or may not have followed."""
        self.due = due and all(float(row["step"]) != step for row in self.logs.earlier["eval"])
        if (best := self.logs.folder.file("best.pt")).exists():
            try:
                self.best_return = read_checkpoint(best).get("eval_return", -math.inf)
            except BadInput:
                say(f"warning: {best} is damaged, and the next evaluation will replace it.")

    @property
    def blueprint(self) -> Blueprint:
        args = self.args
        return Blueprint(args.env, args.env_kwargs | args.eval_env_kwargs, args.max_episode_steps)

    def build_env(self) -> Env:
        env = self.cleanup.enter_context(build_env(self.blueprint, self.args.seed, len(self.copies)))
        self.env = ActionMask(env) if self.masked else env
        self.cleanup.callback(setattr, self, "env", None)
        return self.env

    def second_env(self, training_over: bool) -> Env:
        name, fix = self.args.env_name, "The run is saved: resume it with --eval-episodes 0."
        try:
            env = self.build_env() if self.env is None else self.env
        except Exception as error:
            raise RunFailed(f"cannot build a second {name} to evaluate on: {error!r}\n{fix}") from error
        if self.copies.includes(env) and not training_over:
            raise RunFailed(f"{name} gives the same object each time, which training still needs.\n{fix}")
        return env

    def returns(
        self, policy: Policy, stream: str, over: bool, count: int, spare_steps: int = 0
    ) -> list[float]:
        """Of `count` episodes, or of as many more as fit in `spare_steps`. Training cannot tell."""
        with preserved_random_state(torch.device(policy.device)):
            episodes = self.play_episodes(policy, stream, over, range(count))
            if episodes and spare_steps:  # decided once, or short episodes would be favoured
                most = min(spare_steps * count // sum(length for _, length in episodes), MOST_FINAL_EPISODES)
                episodes += self.play_episodes(policy, stream, over, range(count, most))
            return [total for total, _ in episodes]

    def play_episodes(self, policy: Policy, stream: str, over: bool, numbers: range) -> Episodes:
        env, episodes = self.second_env(over), []
        for number in numbers:
            seed = episode_seed(stream, self.args.seed, number)
            if policy.stochastic:
                torch.manual_seed(seed)
            rewards = [reward for _, _, reward, *_ in play(env, policy, seed, first=number == 0)]
            episodes.append((sum(rewards), len(rewards)))
        return episodes

    def select(self, step: int, seconds: float, over: bool, player: Player, save: Any) -> None:
        """Evaluate, and keep the best policy. Without evaluations, the latest counts as the best."""
        returns: list[float] = []
        if self.episodes:
            returns = player(
                lambda policy: self.returns(policy, "select", over, self.episodes), self.stochastic
            )
        if returns:
            self.latest_return, std = float(np.mean(returns)), float(np.std(returns))
        if (score := self.latest_return if returns else -math.inf) >= self.best_return:
            self.best_return = score
            save("best.pt", eval_return=self.best_return)
        if returns:
            self.logs.add_rows("eval", step, seconds, [self.latest_return], [std])
            self.logs.points.append((step, {"eval/return_mean": self.latest_return, "eval/return_std": std}))
            self.logs.flush()
        self.due = False

    def report(self, step: int, seconds: float, player: Player, can_sample: bool) -> None:
        """Score the final policy on episodes that did not pick the best, and end the run."""
        args, folder = self.args, self.logs.folder
        result = {"algo": folder.script.stem, "env": args.env_name, "seed": args.seed, "steps": step}
        result |= {"train_seconds": seconds, "eval_return_mean": None, "eval_return_std": None}
        returns: list[float] = []
        if self.episodes:
            spare = step // 5 if args.eval_episodes is None else 0
            returns = player(lambda p: self.returns(p, "report", True, self.episodes, spare), self.stochastic)
            result |= {"eval_return_mean": float(np.mean(returns)), "eval_return_std": float(np.std(returns))}
        if returns and can_sample and not self.stochastic and far_below(returns, self.logs.recent_returns):
            sampled = player(lambda policy: self.returns(policy, "report", True, len(returns)), True)
            result["sampled_return_mean"] = float(np.mean(sampled))
            result["sampled_return_std"] = float(np.std(sampled))
        result["eval_episodes"] = len(returns)
        write_json(folder.file("result.json"), result)
        self.logs.conclude(step, seconds, result)
