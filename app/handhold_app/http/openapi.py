"""Each route's OpenAPI description, as keyword arguments for FastAPI's decorators."""

from collections.abc import Sequence
from typing import Any

from fastapi import Response

from handhold.options import CONTACT_THRESHOLD_RANGE, HANDS, MAX_HANDS_RANGE, WRIST_DEPTH_RANGE, Options
from handhold_app.engine.errors import STATUSES
from handhold_app.http import schemas
from handhold_app.http.presentation import MEDIA_TYPES

Json = dict[str, Any]

BEARER = {"bearer": {"type": "http", "scheme": "bearer", "description": "Needed if the server was given a key."}}
_OPTIONAL_KEY: Json = {"security": [{"bearer": []}, {}]}
_BINARY = {"type": "string", "format": "binary"}


def predict(object_names: Sequence[str]) -> Json:
    options: dict[str, Json] = {
        "object": {
            "type": "string",
            "default": Options.object,
            "examples": ["auto", "none", *object_names],
            "description": "What the main hand holds: a name from `GET /objects`, with or without its number; "
            "`none`; or `auto`.",
        },
        "hand": {
            "type": "string",
            "enum": HANDS,
            "default": Options.hand,
            "description": "Makes a hand of this side the main one. If none is seen, the best hand is given this side.",
        },
        "hand_box": _numbers("40,60,160,200", "`x0,y0,x1,y1` around a hand, which becomes the main one. No crop."),
        "max_hands": _between(*MAX_HANDS_RANGE, "integer")
        | {"default": Options.max_hands, "description": "The most hands to report, counting the main one."},
        "intrinsics": _numbers(
            "615,615,128,128", "`fx,fy,cx,cy` in pixels of the image as sent. From EXIF, or guessed, if left out."
        ),
        "box": _numbers("0,0,256,256", "`x0,y0,x1,y1`, ends excluded: the crop. Found if left out."),
        "wrist_depth": _between(*WRIST_DEPTH_RANGE) | {"description": "The z of the main hand's wrist, in metres."},
        "contact_threshold": _between(*CONTACT_THRESHOLD_RANGE)
        | {"default": Options.contact_threshold, "description": "How near counts as touching, in metres."},
        "mesh": {"type": "boolean", "default": True, "description": "`false` leaves the meshes out of JSON."},
        "format": _format(tuple(MEDIA_TYPES)),
    }
    form = {"type": "object", "required": ["image"], "properties": {"image": _BINARY}}
    body = {
        "required": True,
        "description": "The image itself, or a form with the file in `image`. A form may hold the options too.",
        "content": {"application/octet-stream": {"schema": _BINARY}, "multipart/form-data": {"schema": form}},
    }
    errors = (401, 408, 413, 415, 422, 429, 500, 503, 504)
    extra = _OPTIONAL_KEY | {"parameters": _query(options), "requestBody": body}
    return _operation("predict", schemas.Prediction, errors, ("glb", "png"), extra)


def list_objects() -> Json:
    return _operation("list_objects", schemas.ObjectList, (401, 422), extra=_OPTIONAL_KEY)


def get_object() -> Json:
    extra = _OPTIONAL_KEY | {"parameters": _query({"format": _format(("json", "glb"))})}
    return _operation("get_object", schemas.ObjectTemplate, (401, 404, 422), ("glb",), extra)


def health() -> Json:
    return _operation("health", schemas.Health, (503,))


def ready() -> Json:
    return _operation("ready", schemas.Readiness, (503,))


def metrics() -> Json:
    text = {"content": {"text/plain": {"schema": {"type": "string"}}}}
    return {"operation_id": "metrics", "response_class": Response, "responses": {200: text}}


def _operation(
    name: str, model: type[schemas.Schema], errors: Sequence[int], files: Sequence[str] = (), extra: Json | None = None
) -> Json:
    responses: dict[int, Json] = {
        200: {"model": model, "content": {MEDIA_TYPES[f]: {"schema": _BINARY} for f in files}}
    }
    for status in errors:
        codes = ", ".join(f"`{code}`" for code in STATUSES if STATUSES[code] == status)
        responses[status] = {"model": schemas.ErrorBody, "description": codes}
    if 429 in responses:
        responses[429]["headers"] = {"Retry-After": {"description": "Seconds.", "schema": {"type": "integer"}}}
    return {"operation_id": name, "responses": responses, "openapi_extra": extra}


def _query(options: dict[str, Json]) -> list[Json]:
    return [
        {"name": name, "in": "query", "description": schema["description"], "schema": schema}
        for name, schema in options.items()
    ]


def _numbers(example: str, description: str) -> Json:
    """Text and not an array, which generated clients would send as a repeated option."""
    return {"type": "string", "examples": [example], "description": description}


def _between(low: float, high: float, kind: str = "number") -> Json:
    return {"type": kind, "minimum": low, "maximum": high}


def _format(offered: Sequence[str]) -> Json:
    return {"type": "string", "enum": offered, "description": "Without it, `Accept` decides; JSON by default."}
