"""Errors whose messages are meant for users."""


class HandholdError(Exception):
    """The base of every error that handhold raises on purpose."""

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle without calling the constructor, whose arguments a subclass need not keep in `args`."""
        return type(self).__new__, (type(self),), {"args": self.args, **vars(self)}


class InputError(HandholdError, ValueError):
    """An image or option that cannot be used. `code` is a stable snake_case word, `field` the option at fault."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field


class ModelError(HandholdError):
    """A bundle, backend or device that cannot be used."""


class ServerError(HandholdError):
    """A server that cannot be reached, or that refuses for a reason other than the input. `code` says which."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class DataError(HandholdError):
    """A data set that cannot be read, or that lacks the labels that are needed."""
