"""Every error code of the service, and the one map from codes to HTTP statuses."""

from handhold.errors import HandholdError

STATUSES = {
    "unauthorized": 401,
    "not_found": 404,
    "method_not_allowed": 405,
    "upload_timeout": 408,
    "too_many_bytes": 413,
    "too_many_pixels": 413,
    "unsupported_image": 415,
    "empty_image": 422,
    "damaged_image": 422,
    "invalid_form": 422,
    "invalid_option": 422,
    "unknown_option": 422,
    "repeated_option": 422,
    "unknown_object": 422,
    "queue_full": 429,
    "abandoned": 499,  # Seen in logs and metrics only: the client has gone.
    "internal_error": 500,
    "warming_up": 503,
    "draining": 503,
    "unhealthy": 503,
    "deadline_exceeded": 504,
}

# The codes of requests that were given up for reasons other than their content.
DROPS = ("queue_full", "deadline_exceeded", "abandoned", "upload_timeout", "warming_up", "draining", "unhealthy")


class ServiceError(HandholdError):
    """A refusal by the service. Like `InputError`, it has a stable `code` and the `field` at fault."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field


def abandoned() -> ServiceError:
    return ServiceError("abandoned", "The client closed the connection before the answer.")


def queue_full() -> ServiceError:
    return ServiceError("queue_full", "The queue is full. Try again after the time in Retry-After.")
