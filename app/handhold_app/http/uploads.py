"""Request bodies, read into memory and never to disk, within limits of size and time."""

import asyncio
import math
import time
from contextlib import ExitStack
from typing import NamedTuple

from python_multipart.multipart import Field, File, FormParser, parse_options_header
from starlette.requests import Request

from handhold.errors import InputError, ServerError
from handhold.images import check_byte_count
from handhold_app.engine.service import Budget

MIN_BYTES_PER_SECOND = 8192  # On average, after the first `timeout` seconds: a trickle is no better than silence.
FORM_OVERHEAD = 2**16  # Bytes that a form may hold beside its files, which share the limit of one image.
MAX_PARTS = 32  # of a form: more than there are options
_BUDGET_STEP = 2**16  # bytes that are reserved at once, so that tiny chunks do not each cost a reservation

FILE_PARTS = ("image", "depth")


class Upload(NamedTuple):
    image: bytes
    depth: bytes | None
    options: list[tuple[str, str]]  # those of a form


async def read_upload(request: Request, timeout: float, budget: Budget, held: ExitStack) -> Upload:
    """The body's bytes count against `budget` until `held` is closed."""
    content_type = request.headers.get("content-type", "")
    is_form = content_type.lower().startswith("multipart/form-data")
    body = await _read_body(request, FORM_OVERHEAD if is_form else 0, timeout, budget, held)
    boundary = parse_options_header(content_type)[1].get(b"boundary") if is_form else None
    # The body may be the image itself, whatever the content type says.
    if boundary is None or not body[:16].lstrip().startswith(b"--"):
        return Upload(body, None, [])
    return await asyncio.to_thread(_split_form, body, boundary)


async def _read_body(request: Request, allowance: int, timeout: float, budget: Budget, held: ExitStack) -> bytes:
    check_byte_count(int(request.headers.get("content-length", 0)) - allowance)
    body, reserved, start = bytearray(), 0, time.monotonic()
    try:
        async with asyncio.timeout(timeout) as timer:
            async for chunk in request.stream():
                check_byte_count(len(body) + len(chunk) - allowance)
                body += chunk
                if len(body) > reserved:
                    budget.refuse_if_full()
                    amount = max(len(body) - reserved, _BUDGET_STEP)
                    held.enter_context(budget.hold(amount))
                    reserved += amount
                behind = max(0.0, time.monotonic() - start - len(body) / MIN_BYTES_PER_SECOND)
                timer.reschedule(asyncio.get_running_loop().time() + timeout - behind)
    except TimeoutError:
        message = f"The upload stalled after {len(body)} bytes. Send it again, without pauses of {timeout:g} s."
        raise ServerError("upload_timeout", message) from None
    return bytes(body)


def _split_form(body: bytes, boundary: bytes) -> Upload:
    parts: list[tuple[str, bytes]] = []
    ended: list[bool] = []

    def add(name: bytes | None, value: bytes | None) -> None:
        if len(parts) == MAX_PARTS:
            raise ValueError("too many parts")
        parts.append(((name or b"").decode(errors="replace"), value or b""))

    def on_field(field: Field) -> None:
        add(field.field_name, field.value)

    def on_file(file: File) -> None:
        file.file_object.seek(0)
        add(file.field_name, file.file_object.read())

    in_memory = {"MAX_MEMORY_FILE_SIZE": math.inf, "MAX_FIELD_SIZE": math.inf}
    try:
        parser = FormParser(
            "multipart/form-data", on_field, on_file, lambda: ended.append(True), boundary, config=in_memory
        )
        parser.write(body)
        if not ended:
            raise ValueError("no closing boundary")
    except ValueError as error:
        message = (
            f"The multipart form is malformed, cut off, or has over {MAX_PARTS} parts. Send the image as the body."
        )
        raise InputError("invalid_form", message) from error

    images, depths = ([value for name, value in parts if name.lower() == wanted] for wanted in FILE_PARTS)
    if len(images) != 1:
        raise InputError("invalid_form", f"The form has {len(images)} parts named `image`. Send exactly one.", "image")
    if len(depths) > 1:
        raise InputError("invalid_form", f"The form has {len(depths)} parts named `depth`. Send at most one.", "depth")
    options = [(name, value) for name, value in parts if name.lower() not in FILE_PARTS]
    if sum(len(value) for _, value in options) > FORM_OVERHEAD:
        raise InputError("invalid_form", "The form's options are too long. Only `image` and `depth` may hold files.")
    texts = [(name, value.decode(errors="replace")) for name, value in options]
    return Upload(images[0], depths[0] if depths else None, texts)
