"""The options of a prediction, read from Python values or from text."""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Literal, TypeVar

import numpy as np

from handhold.errors import InputError

Box = tuple[int, int, int, int]
Intrinsics = tuple[float, float, float, float]
HandChoice = Literal["right", "left", "auto"]

HANDS: tuple[HandChoice, ...] = ("right", "left", "auto")
MAX_HANDS_RANGE = (1, 8)
MAX_COORDINATE = 1e6  # pixels
WRIST_DEPTH_RANGE = (0.01, 100.0)  # metres
CONTACT_THRESHOLD_RANGE = (0.0, 1.0)  # metres

_Value = TypeVar("_Value")
_Word = TypeVar("_Word", bound=str)


@dataclass(frozen=True)
class Options:
    object: str = "auto"  # a template's full name, "none" or "auto"
    hand: HandChoice = "auto"
    intrinsics: Intrinsics | None = None  # fx, fy, cx, cy
    box: Box | None = None  # x0, y0, x1, y1 in whole pixels, ends excluded, not yet clipped
    wrist_depth: float | None = None
    contact_threshold: float = 0.005
    max_hands: int = 4
    hand_box: Box | None = None  # like `box`, around the main hand


OPTION_NAMES = tuple(field.name for field in fields(Options))


def parse_options(raw: Mapping[str, object], object_names: Sequence[str]) -> Options:
    """Check `raw`, whose values are Python values or text. A value of None leaves the default."""
    given = {name: value for name, value in name_options(raw.items(), OPTION_NAMES).items() if value is not None}
    return Options(
        object=match_object(given.get("object", Options.object), (*object_names, "none", "auto")),
        hand=choose("hand", given.get("hand", Options.hand), HANDS),
        intrinsics=_intrinsics(given["intrinsics"]) if "intrinsics" in given else None,
        box=_box("box", given["box"]) if "box" in given else None,
        wrist_depth=_metres("wrist_depth", given["wrist_depth"], *WRIST_DEPTH_RANGE)
        if "wrist_depth" in given
        else None,
        contact_threshold=_metres(
            "contact_threshold", given.get("contact_threshold", Options.contact_threshold), *CONTACT_THRESHOLD_RANGE
        ),
        max_hands=_count("max_hands", given.get("max_hands", Options.max_hands), *MAX_HANDS_RANGE),
        hand_box=_box("hand_box", given["hand_box"]) if "hand_box" in given else None,
    )


def name_options(pairs: Iterable[tuple[str, _Value]], known: Sequence[str]) -> dict[str, _Value]:
    """Key each value by its option's proper name. An unknown or repeated option is an error."""
    named: dict[str, _Value] = {}
    for spelling, value in pairs:
        name = _plain(spelling)
        if name not in known:
            message = f"There is no option {_quote(spelling)}. {_suggest(name, known)}"
            raise InputError("unknown_option", message, spelling[:64])
        if name in named:
            raise InputError("repeated_option", f"`{name}` is given more than once. Give it once.", name)
        named[name] = value
    return named


def choose(name: str, value: object, choices: Sequence[_Word]) -> _Word:
    """The one of `choices` that `value` spells, in any letter case."""
    word = _plain(value)
    for choice in choices:
        if choice == word:
            return choice
    raise _invalid(name, value, f"one of {', '.join(choices)}")


@lru_cache
def object_spellings(*names: str) -> dict[str, str]:
    """Each of `names` under the plain words that select it: with and without its number."""
    return {re.sub(r"^\d+_", "", _plain(name)): name for name in names} | {_plain(name): name for name in names}


def match_object(value: object, names: Sequence[str]) -> str:
    """The one of `names` that `value` spells, with or without its number, in any letter case."""
    word, spellings = _plain(value), object_spellings(*names)
    if word in spellings:
        return spellings[word]
    close = [spellings[match] for match in difflib.get_close_matches(word[:64], spellings, n=1)]
    remedy = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(names)}."
    raise InputError("unknown_object", f"There is no object {_quote(value)}. {remedy}", "object")


def clip_box(box: Box, width: int, height: int, name: str = "box") -> Box:
    """The part of `box`, the value of the option `name`, that lies inside the image."""
    x0, y0, x1, y1 = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
    if x0 >= x1 or y0 >= y1:
        message = f"`{name}` {box} lies outside the {width}×{height} image. Give x0,y0,x1,y1 in the image's pixels."
        raise InputError("invalid_option", message, name)
    return x0, y0, x1, y1


def _intrinsics(value: object) -> Intrinsics:
    form = "four finite numbers fx,fy,cx,cy, or a 3×3 camera matrix without skew"
    match _numbers("intrinsics", value, form):
        case [fx, fy, cx, cy] | [fx, 0, cx, 0, fy, cy, 0, 0, 1]:
            if min(fx, fy) < 1 or max(fx, fy, abs(cx), abs(cy)) > MAX_COORDINATE:
                raise _invalid(
                    "intrinsics", value, "in pixels, with focal lengths of 1 or more and nothing over a million"
                )
            return fx, fy, cx, cy
    raise _invalid("intrinsics", value, form)


def _box(name: str, value: object) -> Box:
    form = "four finite numbers x0,y0,x1,y1 in pixels, with x0 < x1 and y0 < y1"
    match _numbers(name, value, form):
        case [x0, y0, x1, y1] if x0 < x1 and y0 < y1:
            return math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
    raise _invalid(name, value, form)


def _count(name: str, value: object, low: int, high: int) -> int:
    form = f"a whole number from {low} to {high}"
    match _numbers(name, value, form):
        case [number] if low <= number <= high and number.is_integer():
            return int(number)
    raise _invalid(name, value, form)


def _metres(name: str, value: object, low: float, high: float) -> float:
    form = f"a number of metres from {low:g} to {high:g}"
    match _numbers(name, value, form):
        case [number] if low <= number <= high:
            return number
    raise _invalid(name, value, form)


def _numbers(name: str, value: object, form: str) -> list[float]:
    """The finite numbers in a scalar, a nested sequence, or text such as "[1, 2; 3 4]"."""
    items = re.findall(r"[^\s,;()\[\]{}\"']+", value) if isinstance(value, str) else value
    try:
        numbers: list[float] = np.asarray(items, dtype=np.float64).ravel().tolist()
    except (TypeError, ValueError, OverflowError) as error:
        raise _invalid(name, value, form) from error
    if isinstance(value, bool) or not all(map(math.isfinite, numbers)):
        raise _invalid(name, value, form)
    return numbers


def _plain(value: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(value).strip(" \t\r\n\"'()[]").lower())


def _quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:79] + "…"


def _suggest(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word[:64], known, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"The options here are: {', '.join(known) or 'none'}."


def _invalid(name: str, value: object, form: str) -> InputError:
    return InputError("invalid_option", f"`{name}` must be {form}; got {_quote(value)}.", name)
