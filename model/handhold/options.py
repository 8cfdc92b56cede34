"""The options of a prediction. HTTP, OpenAPI, Python and the command line all follow from the fields below.

To add an option, add a field to `Options`: its type, its `Kind`, a description, and its default.
"""

import difflib
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Annotated, Any, Literal, Protocol, TypeVar, get_args

import numpy as np

from handhold.errors import InputError
from handhold.lens import Distortion

Box = tuple[int, int, int, int]
Intrinsics = tuple[float, float, float, float]
HandChoice = Literal["right", "left", "auto"]
AnswerFormat = Literal["json", "glb", "png"]

OBJECT_WORDS = ("none", "auto", "known", "unknown")  # what `object` may be, besides the name of a template
MAX_HANDS_RANGE = (1, 8)  # Each hand costs a pass of the network, so this bounds a request's time.
MAX_COORDINATE = 1e6  # pixels; no camera comes near it
WRIST_DEPTH_RANGE = (0.01, 100.0)  # metres; most depths that are given in millimetres fall outside
CONTACT_THRESHOLD_RANGE = (0.0, 1.0)  # metres
DEPTH_SCALE_RANGE = (1e-6, 10.0)  # metres for each unit; 1000 is units for each metre, a common slip
MAX_QUOTED = 64  # characters of a user's word that are repeated in an error, or compared for a suggestion

_Value = TypeVar("_Value")


class Kind(Protocol):
    """A kind of value: how it is read, and how it is described."""

    def parse(self, name: str, value: object) -> object:
        """Read text or a Python value, or raise an `InputError` about the option `name`."""

    def schema(self) -> dict[str, object]:
        """The JSON Schema of the value in a query."""


@dataclass(frozen=True)
class Choice:
    words: tuple[str, ...]

    def parse(self, name: str, value: object) -> str:
        if (word := _plain(value)) in self.words:
            return word
        raise _invalid(name, value, f"one of {', '.join(self.words)}")

    def schema(self) -> dict[str, object]:
        return {"type": "string", "enum": self.words}


class Switch:
    def parse(self, name: str, value: object) -> bool:
        return Choice(("true", "false", "1", "0", "yes", "no")).parse(name, value) in ("true", "1", "yes")

    def schema(self) -> dict[str, object]:
        return {"type": "boolean"}


@dataclass(frozen=True)
class Count:
    low: int
    high: int

    def parse(self, name: str, value: object) -> int:
        match _numbers(value):
            case [number] if self.low <= number <= self.high and number.is_integer():
                return int(number)
        raise _invalid(name, value, f"a whole number from {self.low} to {self.high}")

    def schema(self) -> dict[str, object]:
        return {"type": "integer", "minimum": self.low, "maximum": self.high}


@dataclass(frozen=True)
class Metres:
    low: float
    high: float
    unit = "metres"

    def parse(self, name: str, value: object) -> float:
        match _numbers(value):
            case [number] if self.low <= number <= self.high:
                return number
        raise _invalid(name, value, f"a number of {self.unit} from {self.low:g} to {self.high:g}")

    def schema(self) -> dict[str, object]:
        return {"type": "number", "minimum": self.low, "maximum": self.high}


class Rate(Metres):
    unit = "frames a second"


@dataclass(frozen=True)
class _NumberList:
    example: str

    def schema(self) -> dict[str, object]:
        """Text and not an array, which generated clients would send as a repeated option."""
        return {"type": "string", "examples": [self.example]}


class PixelBox(_NumberList):
    """x0, y0, x1, y1 with the ends excluded. It is rounded outward to whole pixels, but not clipped to the image."""

    def parse(self, name: str, value: object) -> Box:
        match _numbers(value):
            case [x0, y0, x1, y1] if x0 < x1 and y0 < y1:
                return math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)
        raise _invalid(name, value, "four finite numbers x0,y0,x1,y1 in pixels, with x0 < x1 and y0 < y1")


class CameraMatrix(_NumberList):
    """fx, fy, cx, cy in pixels, given as such or as a 3×3 matrix."""

    def parse(self, name: str, value: object) -> Intrinsics:
        match _numbers(value):
            case [fx, fy, cx, cy] | [fx, 0, cx, 0, fy, cy, 0, 0, 1]:
                if min(fx, fy) < 1 or max(fx, fy, abs(cx), abs(cy)) > MAX_COORDINATE:
                    raise _invalid(name, value, "in pixels, with focal lengths of 1 or more and nothing over a million")
                return fx, fy, cx, cy
        raise _invalid(name, value, "four finite numbers fx,fy,cx,cy, or a 3×3 camera matrix without skew")


class LensCoefficients(_NumberList):
    """OpenCV's. Its longer lists are read if they only add zeros, as they do after a calibration of 8."""

    def parse(self, name: str, value: object) -> Distortion:
        numbers = _numbers(value)
        if len(numbers) in (4, 5, 8, 12, 14) and not any(numbers[8:]) and max(map(abs, numbers)) < MAX_COORDINATE:
            return tuple(numbers[:8])
        raise _invalid(name, value, "OpenCV's 4, 5 or 8 coefficients: k1,k2,p1,p2, then k3, then k4,k5,k6")


class ObjectName:
    """The valid names depend on the model, so `parse_options` matches them."""

    def parse(self, name: str, value: object) -> object:
        return value

    def schema(self) -> dict[str, object]:
        return {"type": "string"}


@dataclass(frozen=True)
class Options:
    """What is known about a picture, and what to report."""

    object: Annotated[
        str,
        ObjectName(),
        "What the main hand holds: an object's name, with or without its number; or none. auto gives a known object "
        "or else the estimated surface of a thing without a name; known gives only the first, unknown only the second.",
    ] = "auto"
    hand: Annotated[
        HandChoice,
        Choice(get_args(HandChoice)),
        "right or left makes such a hand the main one. If none is seen, the best hand is given that side.",
    ] = "auto"
    intrinsics: Annotated[
        Intrinsics | None,
        CameraMatrix("615,615,128,128"),
        "fx,fy,cx,cy in pixels of the image as sent. From EXIF, or guessed, if left out.",
    ] = None
    box: Annotated[Box | None, PixelBox("0,0,256,256"), "x0,y0,x1,y1, ends excluded: look only there."] = None
    wrist_depth: Annotated[float | None, Metres(*WRIST_DEPTH_RANGE), "The z of the main hand's wrist, in metres."] = (
        None
    )
    contact_threshold: Annotated[float, Metres(*CONTACT_THRESHOLD_RANGE), "How near counts as touching, in metres."] = (
        0.005
    )
    max_hands: Annotated[int, Count(*MAX_HANDS_RANGE), "The most hands to report, counting the main one."] = 4
    hand_box: Annotated[
        Box | None,
        PixelBox("40,60,160,200"),
        "x0,y0,x1,y1 around a hand, which becomes the main one. It crops nothing. In a video, in the first frame.",
    ] = None
    distortion: Annotated[
        Distortion | None,
        LensCoefficients("-0.1,0.02,0,0,0"),
        "The lens's 4, 5 or 8 coefficients, as OpenCV calibrates them. Needs intrinsics.",
    ] = None
    depth_scale: Annotated[
        float | None,
        Metres(*DEPTH_SCALE_RANGE),
        "Metres for each unit of the depth image. If left out, 0.001 for integers and 1 for floats.",
    ] = None


@dataclass(frozen=True)
class AnswerOptions:
    """The form of a server's answer. These change nothing in the prediction."""

    mesh: Annotated[bool, Switch(), "false leaves the meshes out of JSON."] = True
    format: Annotated[
        AnswerFormat | None, Choice(get_args(AnswerFormat)), "Without it, Accept decides; JSON by default."
    ] = None


@dataclass(frozen=True)
class Definition:
    kind: Kind
    description: str
    default: object


def _definitions(group: type) -> dict[str, Definition]:
    definitions = {}
    for field in fields(group):
        _, kind, description = get_args(field.type)
        definitions[field.name] = Definition(kind, description, field.default)
    return definitions


OPTIONS, ANSWER_OPTIONS = _definitions(Options), _definitions(AnswerOptions)


def parse_options(raw: Mapping[str, object], object_names: Sequence[str]) -> Options:
    """Check `raw`, whose values are Python values or text. A value of None leaves the default."""
    return _options(name_options(raw.items(), tuple(OPTIONS)), object_names)


def parse_query(pairs: Iterable[tuple[str, str]], object_names: Sequence[str]) -> tuple[Options, AnswerOptions]:
    """Check the names and values of a request's query and form."""
    given = name_options(pairs, (*OPTIONS, *ANSWER_OPTIONS))
    return _options(given, object_names), AnswerOptions(**_parse_each(given, ANSWER_OPTIONS))


def to_query(raw: Mapping[str, object]) -> dict[str, str]:
    """Python values as the text that `parse_query` reads. They are not checked."""
    return {name: ",".join(map(str, np.ravel([value]).tolist())) for name, value in raw.items() if value is not None}


def _options(given: Mapping[str, object], object_names: Sequence[str]) -> Options:
    values = _parse_each(given, OPTIONS)
    if "object" in values:
        values["object"] = match_object(values["object"], (*object_names, *OBJECT_WORDS))
    if "distortion" in values and "intrinsics" not in values:
        raise InputError("invalid_option", "`distortion` needs the `intrinsics` of the same calibration.", "distortion")
    return Options(**values)


def _parse_each(given: Mapping[str, object], definitions: Mapping[str, Definition]) -> dict[str, Any]:
    return {
        name: definition.kind.parse(name, given[name])
        for name, definition in definitions.items()
        if given.get(name) is not None
    }


def name_options(pairs: Iterable[tuple[str, _Value]], known: Sequence[str]) -> dict[str, _Value]:
    """Key each value by its option's proper name. An unknown or repeated option is an error."""
    named: dict[str, _Value] = {}
    for spelling, value in pairs:
        name = spelling if spelling in known else _plain(spelling)
        if name not in known:
            message = f"There is no option {_quote(spelling)}. {_suggest(name, known)}"
            raise InputError("unknown_option", message, spelling[:MAX_QUOTED])
        if name in named:
            raise InputError("repeated_option", f"`{name}` is given more than once. Give it once.", name)
        named[name] = value
    return named


@lru_cache
def object_spellings(*names: str) -> dict[str, str]:
    """Each of `names` under the plain words that select it: with and without its number."""
    return {re.sub(r"^\d+_", "", _plain(name)): name for name in names} | {_plain(name): name for name in names}


def match_object(value: object, names: Sequence[str]) -> str:
    """The one of `names` that `value` spells, with or without its number, in any letter case."""
    word, spellings = _plain(value), object_spellings(*names)
    if word in spellings:
        return spellings[word]
    close = [spellings[match] for match in difflib.get_close_matches(word[:MAX_QUOTED], spellings, n=1)]
    remedy = f"Did you mean {close[0]}?" if close else f"Use one of {', '.join(names)}."
    raise InputError("unknown_object", f"There is no object {_quote(value)}. {remedy}", "object")


def clip_box(box: Box, width: int, height: int, name: str = "box") -> Box:
    """The part of `box`, the value of the option `name`, that lies inside the image."""
    x0, y0, x1, y1 = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
    if x0 >= x1 or y0 >= y1:
        message = f"`{name}` {box} lies outside the {width}×{height} image. Give x0,y0,x1,y1 in the image's pixels."
        raise InputError("invalid_option", message, name)
    return x0, y0, x1, y1


def _numbers(value: object) -> list[float]:
    """The numbers in a scalar, a nested sequence, or text such as "[1, 2; 3 4]". Empty unless all are finite."""
    items = re.findall(r"[^\s,;()\[\]{}\"']+", value) if isinstance(value, str) else value
    try:
        numbers: list[float] = np.asarray(items, dtype=np.float64).ravel().tolist()
    except (TypeError, ValueError, OverflowError):
        return []
    return numbers if not isinstance(value, bool) and all(map(math.isfinite, numbers)) else []


def _plain(value: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(value).strip(" \t\r\n\"'()[]").lower())


def _quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:79] + "…"


def _suggest(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word[:MAX_QUOTED], known, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"The options here are: {', '.join(known) or 'none'}."


def _invalid(name: str, value: object, form: str) -> InputError:
    return InputError("invalid_option", f"`{name}` must be {form}; got {_quote(value)}.", name)
