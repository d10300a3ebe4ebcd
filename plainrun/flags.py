"""The flags that every script has, and how a script's flags are read."""

import argparse
import dataclasses
import functools
import os
import reprlib
import shlex
import sys
import textwrap
import typing
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import gymnasium as gym
import tyro

from plainrun.errors import BadInput, require
from plainrun.files import read_config
from plainrun.flag_types import Count, EnvSource, Kwargs, Location, Real, Rule, Size
from plainrun.stored_values import name_of, plain, store_kwargs, untag

NOT_STORED = ("run_dir", "resume", "dry_run")
# Like total_steps, these may change on resume: they have no effect on what is learned.
RESUME_MAY_CHANGE = {
    *("device", "threads", "parallel_envs", "exact_resume", "log_every"),
    *("eval_every", "eval_episodes", "eval_stochastic", "stop_at_return", "checkpoint_every", "keep_every"),
}
LIMITS = {  # far above real use, so that a slip of the finger is refused before it fills the memory
    "seed": 2**32 - 1, "threads": 1024, "num_envs": 10**5, "rollout_steps": 10**7, "batch_size": 10**7,
    "n_step": 10**4, "atoms": 10**4, "memory_size": 10**4, "eval_episodes": 10**6, "reward_scale": 10**30,
    "epoch_batches": 10**6, "lr_find_batches": 10**6, "epochs": 10**12,
}  # fmt: skip


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclasses.dataclass(kw_only=True)
class RunArgs:
    """The flags of every script. One that is not given comes from the resumed run, or else the preset."""

    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {}

    env: EnvSource = "CartPole-v1"  # a Gymnasium id, or module:name
    env_kwargs: Kwargs = dataclasses.field(default_factory=dict)  # a JSON object for the environment
    max_episode_steps: Count = 0  # a time limit; 0 keeps the environment's own
    seed: Count = 1  # of the networks, the exploration and the episodes
    total_steps: Size = 100_000  # environment steps, summed over all copies
    stop_at_return: Real | None = None  # end the run once an evaluation's mean return reaches this
    init: Location = None  # an earlier run, whose networks and normalisers this one starts from
    device: str = "cpu"  # cpu, cuda or mps
    threads: Size = 1  # torch's CPU threads; more help only large networks
    parallel_envs: bool = False  # step each copy in a process of its own, which helps a slow environment
    run_dir: Location = None  # by default a new folder under runs/; the same command continues it
    resume: Location = None  # a run folder to continue with its saved flags
    dry_run: bool = False  # only check the flags, the environment and the data; write nothing
    exact_resume: bool = True  # rebuild unfinished episodes on resume by repeating their actions
    eval_every: Count | None = None  # steps between evaluations; None is a fifth of the run, 0 only its end
    eval_episodes: Count | None = None  # episodes in an evaluation; None is 8, and up to 50 in the final one
    eval_env_kwargs: Kwargs = dataclasses.field(default_factory=dict)  # override --env-kwargs in evaluations
    checkpoint_every: Count = 10_000  # steps between writes of last.pt; by default, fewer if they are slow
    keep_every: Count = 0  # steps between kept snapshots of the policy, step-N.pt; 0 for none
    log_every: Size = 1_000  # steps between points on the loss curves

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["_given"] = set(given)  # __init__ cannot tell a default from a value that equals it
        return self

    def __post_init__(self) -> None:
        given = vars(self).pop("_given")
        defaults = dict(self.PRESETS.get(str(getattr(self, "preset", None)), {}))
        if self.resume is not None:
            defaults = untag(complete_flags(type(self), read_config(Path(self.resume))["args"]))
            require_typed_env(defaults["env"], self.env if "env" in given else None)
        elif self.run_dir is not None and os.path.isfile(Path(self.run_dir, "config.json")):
            config = read_config(Path(self.run_dir))
            if "first_format" in config:  # defaults have changed since, but its command must continue it
                defaults = {name: value for name, value in untag(config["args"]).items() if name != "env"}
        for name in (defaults.keys() & vars(self).keys()) - given:
            setattr(self, name, defaults[name])
        self.validate()

    def validate(self) -> None:
        for field in dataclasses.fields(self):
            name, value, kind = field.name, getattr(self, field.name), field.type
            if value is not None and type(None) in typing.get_args(kind):  # X | None
                kind = typing.get_args(kind)[0]
            details = typing.get_args(kind)
            if typing.get_origin(kind) is Literal:
                require(value in details, f"{flag(name)} must be one of {details}, not {value!r}")
            for rule in (detail for detail in details if isinstance(detail, Rule)):
                converted = None
                with suppress(TypeError, ValueError, OverflowError, RecursionError):
                    converted = rule.convert(value)
                if converted is None or not rule.accepts(converted):
                    raise BadInput(f"{flag(name)} must be {rule.expected}, not {reprlib.repr(value)}")
                if name in LIMITS:
                    require(converted <= LIMITS[name], f"{flag(name)} must be at most {LIMITS[name]:,}")
                setattr(self, name, converted)
        self.device = str(self.device)
        if isinstance(self.env, gym.Env):
            fix = f"env=lambda: {type(self.env.unwrapped).__name__}(...)"
            raise BadInput(f"a run builds several copies, so env must be a way to build one: {fix}")
        usable = isinstance(self.env, str) or callable(self.env)
        require(usable, f"--env must be an id, module:name, a class or a function, not {self.env!r}")
        watched = self.stop_at_return is None or (self.eval_every != 0 and self.eval_episodes != 0)
        require(watched, "--stop-at-return needs evaluations: --eval-every and --eval-episodes must not be 0")

    @property
    def env_name(self) -> str:
        return name_of(self.env)


ArgsT = TypeVar("ArgsT", bound=RunArgs)


def stored_flags(args: RunArgs) -> dict[str, Any]:
    """The flags as a config and a checkpoint hold them."""
    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(args)}
    flags |= {name: store_kwargs(flags[name]) for name in ("env_kwargs", "eval_env_kwargs")}
    flags["env"] = args.env_name
    return dict(plain({name: value for name, value in flags.items() if name not in NOT_STORED}))


def complete_flags(args_type: type[RunArgs], saved: dict[str, Any]) -> dict[str, Any]:
    """A stored run's flags, and the default of each one that has been added since."""
    added = {}
    for field in dataclasses.fields(args_type):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if field.name not in {*NOT_STORED, *saved} and default is not dataclasses.MISSING:
            added[field.name] = default
    return dict(plain(added) | saved)


def stored_args(args_type: type[ArgsT], saved: dict[str, Any]) -> ArgsT:
    return args_type(**untag(complete_flags(args_type, saved)))


def differences(old: dict[str, Any], args: RunArgs, ignored: set[str]) -> str:
    """Those of a stored run's flags that `args` has other values for."""
    new = stored_flags(args)
    changed = [name for name, value in old.items() if name not in ignored and new.get(name, value) != value]
    return ", ".join(f"{flag(name)} {textwrap.shorten(str(old[name]), 200)}" for name in sorted(changed))


def is_importable(env: str) -> bool:
    """Whether --env can name it. It cannot name a lambda, a partial, or what a notebook has defined."""
    return not (env.startswith("__main__:") or "<" in env or "(" in env)


def require_typed_env(saved: str, typed: object) -> None:
    """A stored file must not choose code to run, and `module:name` would import a module."""
    message = f"this run's environment imports a module; if you trust it, add --env {shlex.quote(saved)}"
    if not is_importable(saved):
        message = f"this run's environment was {saved}, which only Python can give: pass it as env again"
    require(":" not in saved or typed is not None, message)


def parse(args_type: type[ArgsT], description: str | None, words: Sequence[str] | None = None) -> ArgsT:
    """Read the command line, after a look at the flags that decide the others' defaults."""
    words = sys.argv[1:] if words is None else list(words)
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in ["env", "resume", "run_dir", *(["preset"] if args_type.PRESETS else [])]:
        peek.add_argument(*{flag(name), f"--{name}"}, nargs="?")
    known, _ = peek.parse_known_args(words)
    defaults = args_type(**{name: word for name, word in vars(known).items() if word not in (None, "None")})
    if "--help" in words or "-h" in words:
        show_help(defaults, description)
    return tyro.cli(args_type, default=defaults, description=description, args=words)


def show_help(defaults: RunArgs, description: str | None) -> None:
    """The algorithm's flags, and then the run's. tyro gives each nested dataclass a group."""
    kind, shared = type(defaults), vars(RunArgs()).keys() - {"env", "total_steps"}
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    groups = []
    for title, hidden in ("algorithm", shared), ("run", types.keys() - shared):
        fields = [(name, Annotated[types[name], tyro.conf.Suppress], None) for name in hidden]
        view = dataclasses.make_dataclass(kind.__name__, fields, bases=(kind,), kw_only=True)
        view.__module__, view.__doc__ = kind.__module__, " "  # so that tyro finds the comments
        build = functools.partial(view, **{name: getattr(defaults, name) for name in types})
        default = dataclasses.field(default_factory=build)
        groups.append((title, view, default))
    flags = dataclasses.make_dataclass("Flags", groups)
    tyro.cli(flags, description=description, args=["--help"], config=(tyro.conf.OmitArgPrefixes,))
