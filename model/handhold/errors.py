"""Errors whose messages are meant for users."""


class HandholdError(Exception):
    """The base of every error that handhold raises on purpose."""

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without calling the constructor, whose arguments a subclass need not keep in `args`."""
        return type(self).__new__, (type(self),), {"args": self.args, **vars(self)}


class RequestError(HandholdError):
    """Why one request failed. `code` is a stable snake_case word, and `field` the option at fault."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field

    def to_dict(self) -> dict[str, str | None]:
        """The `error` of an HTTP answer, or of a line that `handhold predict` writes."""
        return {"code": self.code, "message": str(self), "field": self.field}


class InputError(RequestError, ValueError):
    """An image or option that cannot be used."""


class ServerError(RequestError):
    """A server that cannot be reached, or that refuses for a reason other than the input."""


class ModelError(HandholdError):
    """A bundle, backend or device that cannot be used."""


class DataError(HandholdError):
    """A data set that cannot be read, or that lacks the labels that are needed."""
