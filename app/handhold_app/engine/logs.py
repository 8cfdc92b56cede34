"""Logs as one JSON object a line, on standard error."""

import logging
import warnings
from datetime import UTC, datetime

import orjson


class JsonFormatter(logging.Formatter):
    """Adds the dictionary given as `extra={"fields": ...}` to the line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(line).decode()


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # About uploads; each new text would be remembered for ever.
    # These two quote what they parse, which is the user's upload.
    for name in ("PIL", "python_multipart"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def show_steps() -> None:
    """For a long command: print each step of training as a plain line."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    logging.getLogger("handhold.training").setLevel(logging.INFO)
