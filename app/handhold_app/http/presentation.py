"""The form of an answer: which one was asked for, and its bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from handhold import formats
from handhold.images import Photo
from handhold.options import choose
from handhold.results import Prediction

MEDIA_TYPES = {"json": "application/json", "glb": "model/gltf-binary", "png": "image/png"}
PRESENTATION_OPTIONS = ("mesh", "format")
_TRUTH = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}


@dataclass(frozen=True)
class Presentation:
    format: str = "json"
    mesh: bool = True

    def encode(self, prediction: Prediction, image: Photo) -> bytes:
        if self.format == "glb":
            return formats.to_glb(prediction)
        if self.format == "png":
            return formats.to_png(prediction, image.full())
        return formats.to_json(prediction, mesh=self.mesh)


def parse_presentation(options: Mapping[str, str], accept: str) -> Presentation:
    mesh = _TRUTH[choose("mesh", options["mesh"], tuple(_TRUTH))] if "mesh" in options else True
    return Presentation(choose_format(options.get("format"), accept, tuple(MEDIA_TYPES)), mesh)


def choose_format(named: str | None, accept: str, offered: Sequence[str]) -> str:
    """The format that was named, else the one that `accept` rates highest, else the first that is offered."""
    if named is not None:
        return choose("format", named, offered)
    ratings = _ratings(accept)

    def rank(name: str) -> tuple[float, int]:
        media_type = MEDIA_TYPES[name]
        for vagueness, pattern in enumerate((media_type, media_type.partition("/")[0] + "/*", "*/*")):
            if pattern in ratings:
                return ratings[pattern], -vagueness if ratings[pattern] else 0
        return 0, 0

    return max(offered, key=rank)


def _ratings(accept: str) -> dict[str, float]:
    ratings = {}
    for item in accept.lower().replace(" ", "").split(","):
        pattern, *parameters = item.split(";")
        try:
            ratings[pattern] = next((float(text[2:]) for text in parameters if text.startswith("q=")), 1.0)
        except ValueError:
            continue
    return ratings
