"""Search a script's flags with Optuna, then compare the best setting with the defaults on other seeds.

    python benchmarks/tune.py search.toml --out runs/search --trials 40

The same command again goes on with the search. docs/tuning.md describes the file.
"""

import importlib.util
import json
import math
import shlex
import statistics
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import tyro

if not __package__:  # run as a file, so start again inside the package
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    sys.exit(importlib.import_module("benchmarks.tune").main())

from plainrun.errors import BadInput, RunFailed, clear_errors, require, say
from plainrun.flag_types import Count, Size
from plainrun.flags import flag

from .formats import run_files, suite, words
from .formats.checks import naming
from .playing import scripts
from .sweeping import jobs, pool, search

if TYPE_CHECKING:
    import optuna


UNPRUNED_TRIALS = 3  # those that must have run all their seeds before any other is cut short


@dataclass(kw_only=True)
class Args:
    search: tyro.conf.Positional[Path]  # a .toml file
    out: Path  # for the runs, and Optuna's record of the trials
    trials: Size = 30  # settings to try, in all; raise it to go on with a finished search
    jobs: int | None = None  # trials at a time; by default as many as the cores can take
    script: Path | None = None  # your copy of a script, in place of the one that the file names
    seed: Count = 1  # of the choice of settings


# Settings ---------------------------------------------------------------------------------------------------


def suggest(trial: "optuna.Trial", flag: str, span: search.Range) -> Any:
    if isinstance(span, list):  # Optuna stores only simple choices, so it gets each one as JSON
        texts = [json.dumps(choice, default=str) for choice in span]
        return json.loads(trial.suggest_categorical(flag, texts))
    if span.whole:
        return trial.suggest_int(flag, int(span.low), int(span.high), log=span.log)
    value = trial.suggest_float(flag, span.low, span.high, log=span.log)
    return min(max(float(f"{value:.4g}"), span.low), span.high)  # the printed command is the one that ran


def score(job: jobs.Job, protocol: str) -> float:
    value = run_files.read_run(job.folder).score(protocol)
    require(not math.isnan(value), f"{job.folder} has no score of the kind {protocol}: choose another")
    return value


def require_own_folders(planned: list[jobs.Job]) -> None:
    for job in planned:
        conflict = job.conflict() or " ".join(f"another {flag(name)}" for name in job.harmless_changes())
        require(not conflict, f"{job.folder} was run with {conflict}: use another --out")


# The study --------------------------------------------------------------------------------------------------


def require_same_search(study: "optuna.Study", spec: search.Search, source_hash: str, out: Path) -> None:
    """Trials can be compared only if all of this stays the same."""
    entry = spec.entry
    parts = {"code": source_hash, "env": entry.envs, "seeds": entry.seeds, "score": spec.score}
    for name, part in (parts | {"flags": entry.flags, "ranges": spec.ranges}).items():
        text = json.dumps(part, sort_keys=True, default=str)
        same = study.user_attrs.get(name, text) == text
        require(same, f"the search in {out} cannot go on after a change of {name}: use another --out")
        study.set_user_attr(name, text)


def requeue_interrupted(study: "optuna.Study") -> None:
    """A trial that was stopped comes back as a new one of the same name, and so resumes its runs."""
    from optuna.trial import TrialState

    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.tell(trial.number, state=TrialState.FAIL)
        if "name" in trial.user_attrs:
            study.enqueue_trial(trial.params, trial.user_attrs)


@contextmanager
def open_study(spec: search.Search, source_hash: str, args: Args) -> Iterator["optuna.Study"]:
    import optuna
    from optuna.storages import journal

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    path = args.out / "trials.journal"
    with ExitStack() as locks:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
            locks.enter_context(filelock.FileLock(args.out / "search.lock", timeout=0))
        except filelock.Timeout:
            raise BadInput(f"another search is at work in {args.out}: stop it first") from None
        except OSError as error:
            raise BadInput(f"cannot write to {args.out} ({error.strerror})") from error
        Path(f"{path}.lock").unlink(missing_ok=True)  # Optuna's own, if a kill left it behind
        try:
            backend = journal.JournalFileBackend(str(path), journal.JournalFileOpenLock(str(path)))
            study = optuna.create_study(
                storage=journal.JournalStorage(backend),
                study_name="plainrl",
                load_if_exists=True,
                direction="maximize",
                pruner=optuna.pruners.MedianPruner(n_startup_trials=UNPRUNED_TRIALS),
            )
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{path} is damaged ({error}): use another --out") from error
        require_same_search(study, spec, source_hash, args.out)
        requeue_interrupted(study)
        # With the same seed, a search that is continued would draw its first settings again.
        study.sampler = optuna.samplers.TPESampler(
            seed=(args.seed * 10**6 + len(study.trials)) % 2**32, constant_liar=True
        )
        yield study


# Trials -----------------------------------------------------------------------------------------------------


def begin_trial(study: "optuna.Study", spec: search.Search) -> tuple["optuna.Trial", str, dict[str, Any]]:
    """The trial, its name and its setting. A repeat of a completed trial takes its name and runs."""
    from optuna.trial import TrialState

    trial = study.ask()
    setting = {flag: suggest(trial, flag, span) for flag, span in spec.ranges.items()}
    completed = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
    twins = [other.user_attrs["name"] for other in completed if other.user_attrs["setting"] == setting]
    name = trial.user_attrs.get("name") or (twins[0] if twins else f"trial{trial.number}")
    trial.set_user_attr("setting", setting)
    trial.set_user_attr("name", name)
    return trial, name, setting


def run_trial(study: "optuna.Study", spec: search.Search, out: Path) -> Iterator[jobs.Job]:
    """Yields one seed's job at a time, and goes on when that has ended."""
    from optuna.trial import TrialState

    trial, name, setting = begin_trial(study, spec)

    def drop(reason: str) -> None:  # Optuna avoids the settings of pruned trials, but ignores failed ones
        study.tell(trial, state=TrialState.PRUNED)
        say(f"{name}: {reason}: {words.describe(setting)}")

    try:
        planned = spec.plan(name, setting, spec.entry.seeds, out)
    except BadInput as error:  # each flag is valid, but not with the others
        return drop(f"refused ({error})")
    require_own_folders(planned)
    scores: list[float] = []
    for job in planned:
        if scores and trial.should_prune():
            return drop(
                f"pruned at {statistics.mean(scores):.1f} after {len(scores)} of {len(planned)} seeds"
            )
        if not job.finished:
            yield job
        if not job.finished:
            return drop("failed")
        scores.append(score(job, spec.score))
        trial.report(statistics.mean(scores), step=len(scores))
    study.tell(trial, statistics.mean(scores))
    say(f"{name}: {statistics.mean(scores):.1f}: {words.describe(setting)}")


def run_trials(trials: Iterator[Iterator[jobs.Job]], at_once: int) -> int:
    """Keep `at_once` trials going until all have ended. Returns 0, or the exit status for a signal."""
    owners: dict[Path, Iterator[jobs.Job]] = {}
    with pool.open_pool(at_once) as workers:

        def advance(trial: Iterator[jobs.Job]) -> None:
            if job := next(trial, None):
                workers.start(job)
                owners[job.folder] = trial

        while not workers.stops:
            if workers.has_room and (trial := next(trials, None)):
                advance(trial)
            elif workers.running:
                for job in workers.wait():
                    advance(owners.pop(job.folder))
            else:
                return 0
    return workers.stopped()


# The verdict ------------------------------------------------------------------------------------------------


def command(job: jobs.Job) -> str:
    """What a user would type for this job's setting."""
    script, here = job.script, Path.cwd()
    program = ["python", str(script.relative_to(here) if script.is_relative_to(here) else script)]
    if scripts.INSTALLED and script.is_relative_to(scripts.HOME):
        program = ["plainrl-" + script.stem.replace("_", "-")]
    flags = {flag: value for flag, value in job.flags.items() if flag != "seed"}
    return shlex.join([*program, *words.to_words(flags)])


def compare(
    best: "optuna.trial.FrozenTrial", spec: search.Search, defaults: list[jobs.Job], out: Path, at_once: int
) -> int:
    """The best trial's own score flatters it, as it was chosen for that score. New seeds do not."""
    name = best.user_attrs["name"]
    tuned = spec.plan(f"test-{name}", best.user_attrs["setting"], spec.test_seeds, out)
    require_own_folders(tuned)
    print(f"The best is {name}, with {best.value:.1f} on the seeds that it was tuned on.", flush=True)
    if status := pool.run_here([job for job in tuned + defaults if not job.finished], at_once):
        return status
    print(f"The {suite.PROTOCOLS[spec.score]} on the new seeds {', '.join(map(str, spec.test_seeds))}:")
    means = {}
    for label, runs in {"defaults": defaults, "tuned": tuned}.items():
        scores = [score(job, spec.score) for job in runs]
        means[label] = statistics.mean(scores)
        print(f"  {label:<8} mean {means[label]:.1f} of {', '.join(f'{value:.1f}' for value in scores)}")
    if means["tuned"] <= means["defaults"]:
        print("On these seeds, tuning did not beat the defaults.")
    print(f"The tuned command:\n  {command(tuned[0])}")
    return 0


def tune(args: Args) -> int:
    for option, least in {"trials": 1, "jobs": 1, "seed": 0}.items():
        value = getattr(args, option)
        require(value is None or value >= least, f"--{option} must be at least {least}")
    require(importlib.util.find_spec("optuna"), 'tuning needs an extra: pip install ".[tune]"')
    from optuna.trial import TrialState

    spec = search.read(args.search, args.script)
    with naming(args.search):
        defaults = spec.plan("test-defaults", {}, spec.test_seeds, args.out)
        scored = defaults[0].args["eval_episodes"] != 0 or spec.score == "last100"
        require(scored, 'with eval_episodes = 0 there is no evaluation: set score = "last100"')
    at_once = args.jobs or jobs.default_at_once(defaults)
    with open_study(spec, defaults[0].source_hash, args) as study:
        require_own_folders(defaults)
        done = len(study.get_trials(states=[TrialState.COMPLETE, TrialState.PRUNED]))
        say(f"{done} of {args.trials} trials are finished.")
        if status := run_trials(
            (run_trial(study, spec, args.out) for _ in range(done, args.trials)), at_once
        ):
            return status
        if not study.get_trials(states=[TrialState.COMPLETE]):
            raise RunFailed("no trial ran to its end: mend the cause above, or raise --trials")
        return compare(study.best_trial, spec, defaults, args.out, at_once)


def main() -> None:
    with clear_errors():
        sys.exit(tune(tyro.cli(Args, description=__doc__)))


if __name__ == "__main__":
    main()
