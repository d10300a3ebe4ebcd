"""Scoring the policy on a batched simulator."""

import itertools

import numpy as np
import torch

from plainrun.batch_view import BatchView
from plainrun.errors import say
from plainrun.evaluation import Episodes, Evaluator
from plainrun.isolation import episode_seed
from plainrun.policies import LONGEST_EPISODE, Policy

MOST_COPIES = 1024  # more episodes than this are played in several rounds


class BatchedEvaluator(Evaluator):
    """Each copy counts its first episode alone. Taking the first to finish would favour short ones."""

    view: BatchView | None = None  # the second simulator
    only_one = False  # whether none can exist beside the one that trains

    def play_episodes(self, policy: Policy, stream: str, over: bool, numbers: range) -> Episodes:
        episodes: Episodes = []
        while wanted := min(len(numbers) - len(episodes), MOST_COPIES):
            view = self.second_view(policy, wanted) or (self.copies.view if over else None)
            if view is None:
                break
            seed = episode_seed(stream, self.args.seed, numbers[len(episodes)])
            episodes += first_episodes(view, policy, seed, min(wanted, len(view)))
        return episodes

    def second_view(self, policy: Policy, count: int) -> BatchView | None:
        if self.only_one or (self.view and len(self.view) == count):
            return self.view
        self.close_view()
        try:
            view = BatchView(self.blueprint, self.args.seed, count, index=len(self.copies))
            if view.env.unwrapped is self.copies.view.env.unwrapped:
                raise RuntimeError("it gives the same object each time")
        except Exception as error:
            if self.args.eval_env_kwargs:  # the one that trains would give another score than was asked for
                raise
            say(f"Only the final policy is scored, as a second {self.args.env_name} cannot be built: {error}")
            self.only_one = True
            return None
        self.view = view
        self.cleanup.callback(self.close_view)
        view.use(policy.spaces)
        return view

    def close_view(self) -> None:
        if self.view:
            self.view.simulator.close()
        self.view = None


def first_episodes(view: BatchView, policy: Policy, seed: int, count: int) -> Episodes:
    """One episode in each of the first `count` copies."""
    simulator, playing = view.simulator, np.arange(len(view)) < count
    totals, lengths = np.zeros(len(view)), np.zeros(len(view), int)
    choose = policy.network.sample_action if policy.stochastic else policy.network.best_action
    torch.manual_seed(seed)
    simulator.reset(seed)
    policy.reset()
    for length in itertools.count(1):
        obs, _ = view.with_mask(simulator.obs, simulator.infos)
        with torch.inference_mode():
            actions = choose(torch.from_numpy(view.encode(obs)).to(policy.device)).numpy(force=True)
        stepped = simulator.step(policy.spaces.decode(actions))
        totals[playing] += stepped.reward[playing]
        lengths += playing
        playing &= ~(stepped.terminated | stepped.truncated)
        if not playing.any():
            break
        if length == LONGEST_EPISODE and not simulator.longest:
            say(f"Episodes were cut off after {length:,} steps; --max-episode-steps sets another limit.")
            break
        if view.can_restart:  # or else it resets them itself
            simulator.restart()
    return list(zip(totals[:count].tolist(), lengths[:count].tolist(), strict=True))
