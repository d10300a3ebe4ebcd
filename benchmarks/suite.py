"""Read a suite: a TOML file that names scripts, environments, flags, seeds and the scores to compare with.

Reading one runs no code. What only a script can judge, its flags and environments, is checked in jobs.py.
"""

import difflib
import math
import re
import sys
import tomllib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__ != "plainrl.benchmarks":  # a checkout
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:
    from .. import common

DEFAULTS = ("script", "env", "seeds", "flags", "target")  # keys that the file may set for all its entries
PROTOCOLS = {
    "final": "final evaluation",
    "last100": "last 100 training episodes",
    "best": "best evaluation",
}


@dataclass(frozen=True, kw_only=True)
class Published:
    env: str
    mean: float
    library: str
    protocol: str  # which of our scores it is compared with: a key of PROTOCOLS
    source: str
    std: float | None = None
    steps: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Entry:
    name: str
    script: str
    envs: list[str]
    seeds: list[int]
    flags: dict[str, Any]
    targets: dict[str, float]  # by environment
    published: list[Published]


@dataclass(frozen=True)
class Suite:
    path: Path
    measured: bool
    entries: dict[str, Entry]


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Say where bad input was found. A user's copy of common.py has a BadInput class of its own."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "BadInput":
            raise
        raise common.BadInput(f"{place}: {error}") from error


def require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        close = difflib.get_close_matches(name, known, n=1)
        fix = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"
        common.require(name in known, f"unknown {kind} {name!r}; {fix}")


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def file_name(text: str) -> str:
    return re.sub(r"[^\w-]", "-", text)


def read_list(table: dict[str, Any], key: str, kind: type, example: str) -> list[Any]:
    """One value, or a list of different ones."""
    common.require(key in table, f"{key} is missing: add {key} = {example}")
    values = table[key] if isinstance(table[key], list) else [table[key]]
    valid = values and all(type(value) is kind for value in values)
    common.require(valid, f"{key} must look like {example}, not {table[key]!r}")
    common.require(len(set(values)) == len(values), f"{key} repeats a value: {values}")
    return list(values)


def read_flags(table: dict[str, Any]) -> dict[str, Any]:
    given = table.get("flags", {})
    common.require(isinstance(given, dict), "flags must be a table, such as { lr = 1e-3 }")
    flags = {name.replace("-", "_"): value for name, value in given.items()}
    common.require(len(flags) == len(given), "a flag is given twice, once with - and once with _")
    for name in ("env", "seed", "run_dir", "resume"):
        common.require(name not in flags, f"take {name} out of flags: it comes from env, seeds and --out")
    return flags


def read_targets(table: dict[str, Any], envs: list[str]) -> dict[str, float]:
    target = table.get("target", {})
    targets = target if isinstance(target, dict) else dict.fromkeys(envs, target)
    valid = all(map(is_number, targets.values()))
    common.require(valid, f"target must look like 475 or {{ CartPole-v1 = 475 }}, not {target!r}")
    return targets


def read_published(score: Any, envs: list[str]) -> Published:
    common.require(isinstance(score, dict), "a score is a table, such as { mean = 490, library = ... }")
    require_known("key", score, [field.name for field in fields(Published)])
    score = {"env": envs[0]} | score if len(envs) == 1 else score
    for key in ("env", "mean", "library", "protocol", "source"):
        common.require(key in score, f"{key} is missing")
    for key, value in score.items():
        if key in ("mean", "std", "steps"):
            common.require(is_number(value), f"{key} must be a number, not {value!r}")
            common.require(key == "mean" or value >= 0, f"{key} cannot be negative")
        else:
            common.require(is_text(value), f"{key} must be text, not {value!r}")
    require_known("env", [score["env"]], envs)
    require_known("protocol", [score["protocol"]], PROTOCOLS)
    return Published(**score)


def read_entry(name: str, own: dict[str, Any], defaults: dict[str, Any]) -> Entry:
    common.require(re.fullmatch(r"\w[\w-]*", name), "the name becomes a folder: use letters, digits, - and _")
    require_known("key", own, [*DEFAULTS, "published"])
    table = {"script": name} | defaults | own
    common.require(is_text(table["script"]), 'script must be a name such as "ppo", or a path to a .py file')
    envs = read_list(table, "env", str, '"CartPole-v1"')
    seeds = read_list(table, "seeds", int, "[1, 2, 3]")
    common.require(isinstance(table["seeds"], list), "seeds must be a list, such as [1, 2, 3]")
    common.require(all(0 <= seed < 2**32 for seed in seeds), "seeds must be from 0 to 2^32 - 1")
    require_known("env in target", read_targets(own, envs), envs)
    scores = own.get("published", [])
    published = []
    for number, score in enumerate(scores if isinstance(scores, list) else [scores], 1):
        with naming(f"published score {number}"):
            published.append(read_published(score, envs))
    flags = read_flags(defaults) | read_flags(own)
    targets = read_targets(defaults, envs) | read_targets(own, envs)
    return Entry(name, table["script"], envs, seeds, flags, targets, published)


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except OSError as error:
        raise common.BadInput(f"{error.strerror}: give the path of a suite's .toml file") from error
    except UnicodeError as error:
        raise common.BadInput("this is not UTF-8 text: save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        message = f"this is not valid TOML: {error}"
        if place := re.search(r"at line (\d+)", message):  # escaped, to show a pasted no-break space
            message += "\n  " + ascii(text.split("\n")[int(place[1]) - 1])
        raise common.BadInput(message) from error


def read(path: Path) -> Suite:
    with naming(path):
        document = read_toml(path)
        measured = document.pop("measured", True)
        common.require(isinstance(measured, bool), "measured must be true or false, without quotes")
        defaults = {key: document.pop(key) for key in DEFAULTS if key in document}
        strays = [key for key, value in document.items() if not isinstance(value, dict)]
        require_known("key", strays, [*DEFAULTS, "measured"])
        entries = {}
        for name, table in document.items():
            with naming(f"[{name}]"):
                entries[name] = read_entry(name, table, defaults)
        common.require(entries, "there is no entry: add a table such as [ppo]")
        envs = list(dict.fromkeys(env for entry in entries.values() for env in entry.envs))
        require_known("env in target", read_targets(defaults, envs), envs)
    return Suite(path, measured, entries)
