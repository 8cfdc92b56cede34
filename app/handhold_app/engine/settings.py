"""What an operator can set. `handhold serve`'s flags, the HANDHOLD_* variables and Ray's arguments follow from it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from handhold.errors import HandholdError

if TYPE_CHECKING:
    from handhold import Predictor

MAX_BUFFERED_BYTES = 512 * 2**20  # of all request bodies together: sixteen of the largest
MAX_DECODED_PIXELS = 100_000_000  # Decoding pauses while this many wait for the model; they take 300 MB.
MODEL_SETTINGS = ("model", "backend", "device", "precision", "mano")  # the arguments of `Predictor`


class Settings(BaseSettings):
    """A value that is given wins over its variable. An empty variable counts as unset, as Compose passes those."""

    model_config = SettingsConfigDict(env_prefix="HANDHOLD_", env_ignore_empty=True, allow_inf_nan=False, frozen=True)

    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    port: int = Field(default=8000, ge=0, le=65535, description="0 picks a free one.")

    model: Path | None = Field(default=None, description="`large`, or a bundle's folder, instead of `compact`.")
    backend: Literal["auto", "onnx", "torch"] = Field(default="auto", description="What runs the network.")
    device: Literal["auto", "cpu", "cuda"] = Field(default="auto", description="cuda refuses to start without it.")
    precision: Literal["float32", "float16", "int8"] = Field(
        default="float32", description="int8 is quicker on a CPU, float16 on a GPU."
    )
    mano: Path | None = Field(
        default=None,
        description="MANO_RIGHT.pkl, for its faces and `hand.mano`; or a mesh in its topology, for the faces.",
    )

    # Larger batches gain little, and each request waits for all of its batch.
    max_batch: int = Field(default=16, gt=0, description="The most requests that run together.")
    max_queue: int = Field(default=64, gt=0, description="Requests admitted and not yet answered; more get 429.")
    timeout: float = Field(
        default=30.0, gt=0, description="Seconds from the end of the upload to the answer; then 504."
    )
    upload_timeout: float = Field(default=10.0, gt=0, description="Seconds that a sender may stall; then 408.")
    max_streams: int = Field(default=8, ge=0, description="Connections to WS /track that may be open at once.")
    stream_timeout: float = Field(default=60.0, gt=0, description="Seconds that a stream may idle; then it is closed.")
    decoders: int = Field(default=2, gt=0, description="Threads that decode images.")
    workers: int | None = Field(
        default=None, ge=0, description="Processes for the work outside the network. Default: 0, but more on a GPU."
    )

    api_key: str | None = Field(default=None, repr=False, description="Require this bearer key. Prefer the variable.")
    cors_origins: Annotated[tuple[str, ...], NoDecode] = Field(
        default=(), description="Origins whose pages may call, with commas."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="info logs each request."
    )

    @field_validator("api_key")
    @classmethod
    def _refuse_blank_key(cls, key: str | None) -> str | None:
        if key is not None and not key.strip():
            raise ValueError("the key is empty; give a key, or leave the setting out")
        return key

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _split_origins(cls, origins: object) -> object:
        """Browsers send an origin without the final slash that people write."""
        if isinstance(origins, str):
            return [origin.rstrip("/") for origin in origins.replace(",", " ").split()]
        return origins

    def load_predictor(self) -> "Predictor":
        from handhold import Predictor  # slow to import, and `--help` does not need it

        return Predictor(**self.model_dump(include=set(MODEL_SETTINGS)))


def read_settings(**given: Any) -> Settings:
    """`given`, then the environment, then the defaults. An error never repeats a value, which may be the key."""
    try:
        return Settings(**given)
    except ValidationError as error:
        faults = (f"{fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ')}." for fault in error.errors())
        raise HandholdError(f"A setting is wrong. {' '.join(faults)}") from None
