"""Hand mesh, object pose and contact from one RGB photograph."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from handhold.errors import HandholdError, InputError, ModelError

if TYPE_CHECKING:
    from handhold.predictor import Predictor
    from handhold.results import Prediction

__all__ = ["HandholdError", "InputError", "ModelError", "Prediction", "Predictor"]


def __getattr__(name: str) -> Any:
    """Import the predictor on first use, so that training runs where serving's dependencies are missing."""
    if name in __all__:
        return getattr(import_module("handhold.predictor"), name)
    raise AttributeError(f"module 'handhold' has no attribute {name!r}")
