"""The types of flags, the flags that every script has, and how they are read."""

import argparse
import dataclasses
import inspect
import itertools
import json
import math
import os
import reprlib
import shlex
import sys
import typing
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import gymnasium as gym
import torch
import tyro

from plainrun.environments import name_of
from plainrun.errors import BadInput, require
from plainrun.files import read_config, read_json, shallow


class Rule(NamedTuple):
    """What a flag accepts, on the command line and from Python alike."""

    expected: str
    convert: Callable[[Any], Any]
    accepts: Callable[[Any], object]


def whole(number: Any) -> int:
    if float(number) % 1:
        raise ValueError(f"{number} is not a whole number")
    return int(float(number))


def plain(value: Any) -> Any:
    """A copy made of JSON's types. A NumPy scalar would make a checkpoint unloadable."""
    return json.loads(
        json.dumps(value, default=lambda v: v.tolist() if hasattr(v, "dtype") else os.fspath(v))
    )


def text_parser(name: str, parse: Callable[[str], Any]) -> Any:
    spec = tyro.constructors.PrimitiveConstructorSpec
    return spec(
        1, name, lambda words: parse(words[0]), lambda _: True, lambda x: [json.dumps(x, default=repr)]
    )


def buildable(widths: tuple[int, ...]) -> bool:
    weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    return all(1 <= width <= 100_000 for width in widths) and len(widths) <= 1000 and weights <= 1e9


INT, JSON = text_parser("INT", whole), text_parser("JSON", read_json)
WIDTHS = Rule("sizes from 1 to 100,000, with at most 1e9 weights", lambda x: tuple(map(whole, x)), buildable)
OBJECT = Rule("a JSON object at most 50 deep", plain, lambda x: isinstance(x, dict) and shallow(x))
SPAN = Rule("two rising numbers", lambda x: tuple(map(float, x)), lambda x: len(x) == 2 and x[0] < x[1])

Count = Annotated[int, INT, Rule("a whole number from 0", whole, lambda x: x >= 0)]
Size = Annotated[int, INT, Rule("a whole number from 1", whole, lambda x: x >= 1)]
Sizes = Annotated[tuple[int, ...], WIDTHS]
Real = Annotated[float, Rule("a finite number", float, math.isfinite)]
NonNegative = Annotated[float, Rule("a finite number from 0", float, lambda x: 0 <= x < math.inf)]
Positive = Annotated[float, Rule("a number above 0", float, lambda x: x > 0)]
Fraction = Annotated[float, Rule("between 0 and 1", float, lambda x: 0 <= x <= 1)]
Span = Annotated[tuple[float, float], SPAN]
Json = Annotated[dict[str, Any], JSON, OBJECT]
Kwargs = Annotated[dict[str, Any], JSON, OBJECT._replace(convert=lambda x: x)]  # passed on as it was given
EnvSource = Annotated[str | Callable[..., Any], text_parser("ID", str)]
Location = Annotated[str | Path | None, tyro.conf.arg(metavar="PATH")]
OptimizerName = Literal["adam", "rmsprop", "sgd", "adadelta"]

NOT_STORED = ("run_dir", "resume", "dry_run")
# Like total_steps, these may change on resume: they have no effect on what is learned.
RESUME_MAY_CHANGE = {
    *("device", "threads", "compile", "parallel_envs", "exact_resume", "log_every"),
    *("eval_every", "eval_episodes", "eval_stochastic", "stop_at_return", "checkpoint_every", "keep_every"),
}
LIMITS = {  # far above real use, so that a slip of the finger is refused before it fills the memory
    "seed": 2**32 - 1, "threads": 1024, "num_envs": 10**5, "rollout_steps": 10**7, "batch_size": 10**7,
    "n_step": 10**4, "atoms": 10**4, "memory_size": 10**4, "eval_episodes": 10**6, "reward_scale": 10**30,
    "epoch_batches": 10**6, "lr_find_batches": 10**6, "epochs": 10**12, "critics": 100, "frame_stack": 1000,
    "channels": 1000, "action_repeat": 10**4, "window_steps": 10**4, "code_size": 10**4,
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
    frame_stack: Size = 1  # show the network this many of the latest observations
    action_repeat: Size = 1  # hold each action for this many of the environment's steps, which count as one
    action_range: Span | None = None  # what the network's -1 to 1 spans, if not a Box's own bounds
    seed: Count = 1  # of the networks, the exploration and the episodes
    total_steps: Size = 100_000  # environment steps, summed over all copies
    stop_at_return: Real | None = None  # end the run once an evaluation's mean return reaches this
    init: Location = None  # an earlier run, whose networks and normalisers this one starts from
    device: str = "cpu"  # cpu, cuda or mps
    threads: Size = 1  # torch's CPU threads; more help only large networks
    compile: bool = False  # compile the update and the acting, which pays in a long run on vectors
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
            defaults = as_given(complete_flags(type(self), read_config(Path(self.resume))["args"]))
            require_typed_env(defaults["env"], self.env if "env" in given else None)
        elif self.run_dir is not None and os.path.isfile(Path(self.run_dir, "config.json")):
            config = read_config(Path(self.run_dir))
            if "first_format" in config:  # defaults have changed since, but its command must continue it
                defaults = {name: value for name, value in as_given(config["args"]).items() if name != "env"}
        for name in (defaults.keys() & vars(self).keys()) - given:
            setattr(self, name, defaults[name])
        self.validate()

    def validate(self) -> None:
        for field in dataclasses.fields(self):
            name, value, kind = field.name, getattr(self, field.name), field.type
            if value is not None and type(None) in typing.get_args(kind):  # X | None
                kind = typing.get_args(kind)[0]
            if kind is bool:  # it may be a NumPy bool, which torch refuses
                setattr(self, name, bool(value))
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
    if args.env_kwargs or args.eval_env_kwargs:
        from plainrun.adapters.arguments import store_kwargs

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


def as_given(stored: dict[str, Any]) -> dict[str, Any]:
    """Undo `stored_flags`."""
    from plainrun.adapters.arguments import untag

    return dict(untag(stored))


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
        from plainrun.adapters.advice import show_help

        show_help(defaults, description)
    return tyro.cli(args_type, default=defaults, description=description, args=words)


def make_optimizer(
    name: OptimizerName, parameters: Iterable[Any], kwargs: dict[str, Any], **defaults: Any
) -> torch.optim.Optimizer:
    """The named optimiser with the user's `kwargs`, over those of the script's `defaults` that it takes."""
    kinds = torch.optim.Adam, torch.optim.RMSprop, torch.optim.SGD, torch.optim.Adadelta
    kind: Any = dict(zip(typing.get_args(OptimizerName), kinds, strict=True))[name]
    require("lr" not in kwargs, "give the learning rate as --lr, not in --optimizer-kwargs")
    defaults["fused" if name == "adam" else "foreach"] = True  # one call for all parameters, not one each
    defaults = {key: value for key, value in defaults.items() if key in inspect.signature(kind).parameters}
    try:
        kwargs = {key: tuple(map(float, v)) if isinstance(v, list) else v for key, v in kwargs.items()}
        optimizer: torch.optim.Optimizer = kind(parameters, **defaults | kwargs)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        raise BadInput(f"--optimizer-kwargs do not suit {name}: {error}") from error
    return optimizer
