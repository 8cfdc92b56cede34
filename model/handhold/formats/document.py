"""A prediction as the JSON document that the service returns."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import orjson

from handhold.results import Camera, Contact, Hand, HeldObject, Interaction, ManoParameters, ModelInfo, Prediction
from handhold.timeline import Event, TrackedHand, TrackedPrediction

DECIMALS = 6  # of arrays: a micrometre
SCALAR_DECIMALS = 9  # areas and mean depths are small numbers
MESH_FIELDS = {"vertices": np.float64, "faces": np.int64}
OPTIONAL_FIELDS = ("mano", "distortion")  # left out, not null, where there is none


def to_json(prediction: Prediction, mesh: bool = True) -> bytes:
    """UTF-8 JSON on one line. Without `mesh`, every mesh's vertices and faces are left out."""

    def sections(whole: Prediction | Interaction) -> dict[str, object]:
        return {name: section(part) for name, part in vars(whole).items()}

    def section(part: object) -> object:
        if isinstance(part, list):
            return [sections(item) if isinstance(item, Interaction) else section(item) for item in part]
        return part and {name: _tidy(name, value) for name, value in vars(part).items() if is_shown(name, value)}

    def is_shown(name: str, value: object) -> bool:
        return (mesh or name not in MESH_FIELDS) and (name not in OPTIONAL_FIELDS or value is not None)

    return orjson.dumps(sections(prediction), option=orjson.OPT_SERIALIZE_NUMPY)


def to_dict(prediction: Prediction, mesh: bool = True) -> dict[str, Any]:
    """The document of `to_json`, as plain dictionaries, lists and numbers."""
    document: dict[str, Any] = orjson.loads(to_json(prediction, mesh))
    return document


def from_dict(document: Mapping[str, Any]) -> Prediction:
    """The inverse of `to_dict`. Meshes that were left out become (0, 3) arrays; unknown keys are ignored.

    The answer of a server that reports one hand, without `others`, `object.id` and `camera.source`, is read too.
    """
    model, camera = document["model"], document["camera"]
    source = camera.get("source", "guess" if camera["assumed"] else "given")
    size, distortion = (camera["width"], camera["height"]), tuple(camera.get("distortion", ())) or None
    prediction = Prediction(
        ModelInfo(model["name"], model["version"]),
        Camera(*size, tuple(camera["intrinsics"]), camera["assumed"], source, distortion),
        **vars(_interaction(document)),
        others=[_interaction(other) for other in document.get("others", ())],
    )
    if "events" in document:
        return TrackedPrediction(**vars(prediction), events=[Event(**event) for event in document["events"]])
    return prediction


def _interaction(parts: Mapping[str, Any]) -> Interaction:
    kind = TrackedHand if "id" in (parts["hand"] or ()) else Hand
    return Interaction(
        parts["hand"] and kind(**_fields(kind, parts["hand"])),
        parts["object"] and HeldObject(**_fields(HeldObject, parts["object"])),
        parts["contact"] and Contact(**_fields(Contact, parts["contact"])),
    )


def _tidy(name: str, value: object) -> object:
    if isinstance(value, np.ndarray):
        if name == "faces":
            return _faces_json(value.astype(np.int32).tobytes())
        if value.dtype.kind == "f":
            return np.ascontiguousarray(value, np.float64).round(DECIMALS)
        return np.ascontiguousarray(value)
    if isinstance(value, ManoParameters):
        return {name: _tidy(name, values) for name, values in vars(value).items()}
    return round(float(value), SCALAR_DECIMALS) if isinstance(value, (float, np.floating)) else value


@lru_cache(maxsize=64)
def _faces_json(faces: bytes) -> orjson.Fragment:
    """Faces are two thirds of an answer's numbers, and the same in answer after answer."""
    rows = np.frombuffer(faces, np.int32).reshape(-1, 3)
    return orjson.Fragment(orjson.dumps(rows, option=orjson.OPT_SERIALIZE_NUMPY))


def _fields(kind: type[Hand | HeldObject | Contact], part: Mapping[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name in kind.__dataclass_fields__:
        if name in MESH_FIELDS:
            fields[name] = np.array(part.get(name, ()), MESH_FIELDS[name]).reshape(-1, 3)
        elif isinstance(part.get(name), list):
            fields[name] = np.array(part[name], np.int64 if name == "hand_vertex_indices" else np.float64)
        elif name == "mano" and name in part:
            fields[name] = ManoParameters(**{key: np.array(values, np.float64) for key, values in part[name].items()})
        elif name in part:
            fields[name] = part[name]
    return fields
