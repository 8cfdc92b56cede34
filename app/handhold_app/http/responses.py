"""Answers in each format, and the contract's error body for whatever went wrong."""

from urllib.parse import quote

import orjson
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from handhold.errors import InputError
from handhold_app.engine.errors import STATUSES, ServiceError
from handhold_app.http.presentation import MEDIA_TYPES

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


def json_bytes(content: object) -> bytes:
    return orjson.dumps(content, option=orjson.OPT_SERIALIZE_NUMPY)


def json_response(content: object, status: int = 200) -> Response:
    return Response(json_bytes(content), status, media_type="application/json")


def negotiated_response(body: bytes, format: str, name: str) -> Response:
    """An answer in the format that the request chose. `name` is the file's, without a suffix, if it is saved."""
    headers = {"Vary": "Accept"}
    if format == "glb":  # Browsers cannot show it, and Swagger UI reads it as text unless it is an attachment.
        headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{quote(name, safe='')}.glb"
    return Response(body, media_type=MEDIA_TYPES[format], headers=headers)


def error_response(scope: Scope, error: InputError | ServiceError) -> Response:
    """The answer to `error`. Its code is left in `scope` for the log and the metrics."""
    scope["handhold.error"] = error.code
    status = STATUSES.get(error.code, 422)
    response = json_response({"error": {"code": error.code, "message": str(error), "field": error.field}}, status)
    response.headers.update(_HEADERS.get(status, {}))
    return response


async def on_refusal(request: Request, error: InputError | ServiceError) -> Response:
    return error_response(request.scope, error)


async def on_routing_error(request: Request, error: HTTPException) -> Response:
    if error.status_code == 405:
        refusal = ServiceError("method_not_allowed", "This route does not take that method. See the Allow header.")
    else:
        refusal = ServiceError("not_found", "There is nothing at this path. GET /docs lists the routes.")
    response = error_response(request.scope, refusal)
    response.headers.update(error.headers or {})
    return response
