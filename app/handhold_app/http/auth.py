"""The optional bearer key."""

import hashlib
import hmac
from collections.abc import Awaitable, Callable

from starlette.requests import Request

from handhold_app.engine.errors import ServiceError


def key_check(key: str) -> Callable[[Request], Awaitable[None]]:
    """A FastAPI dependency that refuses requests without `key`, before their bodies are read."""
    # Digests are compared, so that the time taken does not tell the key's length either.
    expected = hashlib.sha256(key.strip().encode()).digest()

    async def check(request: Request) -> None:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        digest = hashlib.sha256(offered.encode("latin-1").strip()).digest()
        if not (hmac.compare_digest(digest, expected) and scheme.lower() == "bearer"):
            raise ServiceError("unauthorized", "The key is missing or wrong. Send `Authorization: Bearer KEY`.")

    return check
