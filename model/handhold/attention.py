"""The dense mutual attention of any bundle, fetched through PyTorch and drawn on the meshes."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
from torch import Tensor

from handhold.arrays import Floats, Pixels
from handhold.backends import JoinedBackend
from handhold.backends.torch import TorchBackend
from handhold.errors import InputError
from handhold.formats import palette
from handhold.formats.heat import draw_around, heat_colours
from handhold.images import ImageSource
from handhold.modeling.layers.attention import CrossAttention
from handhold.predictor import Predictor
from handhold.results import Prediction


@dataclass(frozen=True)
class Attention:
    """Rows sum to 1. Indices are those of the prediction's vertices."""

    prediction: Prediction
    hand_to_object: Floats  # (778, 1000)
    object_to_hand: Floats  # (1000, 778)

    def draw(self, vertex: int, size: int = 384) -> Pixels:
        """Four RGB views side by side, with the hand's `vertex` ringed and the object red where it attends most."""
        if not 0 <= vertex < len(self.hand_to_object):
            raise InputError("invalid_option", f"`vertex` must be from 0 to 777; got {vertex}.", "vertex")
        colours = [np.tile(palette.HAND, (len(self.hand_to_object), 1)), heat_colours(self.hand_to_object[vertex])]
        return draw_around(self.prediction, np.vstack(colours), vertex, size)


class AttentionProbe(Predictor):
    """A predictor that also gives its attention. Use it from one thread."""

    def __init__(self, model: Path | str | None = None, device: str = "auto") -> None:
        super().__init__(model, "torch", device)
        backend = self._backend.main if isinstance(self._backend, JoinedBackend) else self._backend
        for graph in cast(TorchBackend, backend).graphs.values():
            graph.records = False  # a CUDA graph would not call the hooks
        parts = cast(TorchBackend, backend).networks.modules()
        self._layers = [part for part in parts if isinstance(part, CrossAttention)]

    def attend(self, image: ImageSource, **options: object) -> Attention:
        """Predict one image's main hand alone, with the options of `predict`, and keep its attention to its object."""
        weights = []

        def keep(layer: CrossAttention, inputs: tuple[Tensor, ...]) -> None:
            queries, keys = layer.queries_and_keys(*inputs)
            weights.append((queries @ keys.mT)[0].softmax(1).cpu().numpy())

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(keep))
            prediction = self.predict(image, **options | {"max_hands": 1})
        if not (prediction.hand and prediction.object and weights):
            raise InputError("no_grasp", "Attention needs a hand and an object. Name them with `hand` and `object`.")
        return Attention(prediction, *weights[-2:])
