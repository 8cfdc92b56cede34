"""Who may use the model: the holder of the key, and among web pages only our own and those that are listed."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers

from handhold.errors import ServerError


def bearer(headers: Headers) -> bytes:
    """The key in `Authorization`; empty if there is none."""
    scheme, _, offered = headers.get("authorization", "").partition(" ")
    return offered.encode("latin-1") if scheme.lower() == "bearer" else b""


def check_key(key: str, offered: bytes) -> None:
    # Digests are compared, so that the time taken does not tell the key's length either.
    if not hmac.compare_digest(*(hashlib.sha256(text.strip()).digest() for text in (key.encode(), offered))):
        raise ServerError("unauthorized", "The key is missing or wrong. Send `Authorization: Bearer KEY`.")


def check_origin(headers: Headers, allowed: Sequence[str]) -> None:
    """Browsers apply CORS to no WebSocket, so any page could open one. A program sends no `Origin`."""
    origin = headers.get("origin")
    if origin is None or origin in allowed or "*" in allowed:
        return
    if origin.partition("://")[2].lower() != headers.get("host", "").lower():
        raise ServerError("foreign_origin", "A page of another origin may not connect. List it in --cors-origins.")
