"""The types of flags, each with the range that it accepts."""

import itertools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tyro

from plainrun.stored_values import plain, read_json, shallow


class Rule(NamedTuple):
    """What a flag accepts, on the command line and from Python alike."""

    expected: str
    convert: Callable[[Any], Any]
    accepts: Callable[[Any], object]


def whole(number: Any) -> int:
    if float(number) % 1:
        raise ValueError(f"{number} is not a whole number")
    return int(float(number))


def text_parser(name: str, parse: Callable[[str], Any]) -> Any:
    return tyro.constructors.PrimitiveConstructorSpec(
        1,
        name,
        lambda words: parse(words[0]),
        lambda _: True,
        lambda value: [json.dumps(value, default=repr)],
    )


def buildable(widths: tuple[int, ...]) -> bool:
    weights = sum(inputs * outputs for inputs, outputs in itertools.pairwise(widths))
    return all(1 <= width <= 100_000 for width in widths) and len(widths) <= 1000 and weights <= 1e9


INT, JSON = text_parser("INT", whole), text_parser("JSON", read_json)
Count = Annotated[int, INT, Rule("a whole number from 0", whole, lambda x: x >= 0)]
Size = Annotated[int, INT, Rule("a whole number from 1", whole, lambda x: x >= 1)]
WIDTHS = Rule("sizes from 1 to 100,000, with at most 1e9 weights", lambda x: tuple(map(whole, x)), buildable)
Sizes = Annotated[tuple[int, ...], WIDTHS]
Real = Annotated[float, Rule("a finite number", float, math.isfinite)]
NonNegative = Annotated[float, Rule("a finite number from 0", float, lambda x: 0 <= x < math.inf)]
Positive = Annotated[float, Rule("a number above 0", float, lambda x: x > 0)]
Fraction = Annotated[float, Rule("between 0 and 1", float, lambda x: 0 <= x <= 1)]
OBJECT = Rule("a JSON object at most 50 deep", plain, lambda x: isinstance(x, dict) and shallow(x))
Json = Annotated[dict[str, Any], JSON, OBJECT]
ARGUMENTS = Rule("a JSON object at most 50 deep", lambda x: x, lambda x: isinstance(x, dict) and shallow(x))
Kwargs = Annotated[dict[str, Any], JSON, ARGUMENTS]  # unlike Json, passed on as it was given
EnvSource = Annotated[str | Callable[..., Any], text_parser("ID", str)]
Location = Annotated[str | Path | None, tyro.conf.arg(metavar="PATH")]
