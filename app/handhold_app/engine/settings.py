"""What an operator can set, apart from the model."""

from dataclasses import dataclass, field

from handhold.errors import HandholdError


@dataclass(frozen=True)
class Settings:
    max_batch: int = 16  # Larger batches gain little, and each request waits for all of its batch.
    max_queue: int = 64  # requests that are admitted and not yet answered
    timeout: float = 30.0  # seconds from the end of the upload to the answer
    upload_timeout: float = 10.0  # seconds that a sender may stay silent
    decoders: int = 2  # threads
    api_key: str | None = field(default=None, repr=False)
    cors_origins: tuple[str, ...] = ()
    max_buffered_bytes: int = 512 * 2**20  # of all request bodies together
    max_decoded_pixels: int = 100_000_000  # decoding pauses while this many wait for the model

    def __post_init__(self) -> None:
        for name in ("max_batch", "max_queue", "timeout", "upload_timeout", "decoders"):
            if not 0 < getattr(self, name) < float("inf"):
                raise HandholdError(f"{name.replace('_', '-')} must be above zero and finite.")
        if self.api_key is not None and not self.api_key.strip():
            raise HandholdError("The API key is empty. Give a key, or leave the option out.")


def split_origins(text: str) -> tuple[str, ...]:
    """The origins in a list with commas or spaces. Browsers send them without the final slash that people write."""
    return tuple(origin.rstrip("/") for origin in text.replace(",", " ").split())
