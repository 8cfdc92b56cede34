"""Run one version of a compact bundle on frames, score each result, and put the scores in a table."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import SupportsFloat

import numpy as np
import torch

from handhold.arrays import Floats
from handhold.backends import Arrays, Backend, JoinedBackend, Request, open_backend
from handhold.bundle.manifest import WEIGHTS_FILE, Bundle
from handhold.datasets.frames import Frame
from handhold.errors import ModelError
from handhold.evaluation.protocol import predict_frames
from handhold.evaluation.scoring import Scorer, Scores, column, details
from handhold.markdown import markdown
from handhold.modeling.compact.grasp_stage import COMPACT_REFINER, GraspStage, Pair
from handhold.modeling.compact.network import set_meshes
from handhold.modeling.weights import read_weights
from handhold.pipeline.compact import CompactEstimator, Finish
from handhold.predictor import Predictor

_COLUMNS: dict[
    str, tuple[str, Callable[[Floats], SupportsFloat], int]
] = {  # the metric, how a row sums it up, and its digits
    "Joints": ("joints_from_wrist", np.mean, 1),
    "Object": ("add_s_from_wrist", np.mean, 1),
    "Pose": ("add_s", np.mean, 1),
    "Named": ("object_named", np.mean, 2),
    "Penetration": ("max_penetration", np.median, 1),
    "Contact": ("in_contact", np.mean, 2),
}


class _WithoutAttention:
    """Runs the refinement stage that `train --ablation` trained beside the real one."""

    name, device, precision, lane = "torch", "cpu", "float32", None

    def __init__(self, bundle: Bundle) -> None:
        state = read_weights(bundle.folder / WEIGHTS_FILE, "ablation.")
        if not state:
            raise ModelError(f"The model in {bundle.folder} was trained without --ablation.")
        templates = list(bundle.templates.values())[: len(bundle.templates) - bundle.added]
        self._stage = GraspStage(len(templates), replace(COMPACT_REFINER, attention_channels=0)).eval()
        self._stage.load_state_dict(state, strict=False)
        set_meshes(self._stage, bundle.hand, templates)

    @torch.inference_mode()
    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        pairs = (Pair(**{name: torch.from_numpy(array[None]) for name, array in one.items()}) for _, one in requests)
        return [{name: tensor.numpy()[0] for name, tensor in self._stage(pair)._asdict().items()} for pair in pairs]


class Trial(Predictor):
    """A predictor that stops at `finish`, perhaps without mutual attention. Call it with frames to get their scores."""

    def __init__(self, bundle: Bundle, finish: Finish = Finish.COLLISION_FREE, attention: bool = True) -> None:
        backend: Backend = open_backend(bundle, "auto", "cpu")
        if not attention:
            backend = JoinedBackend(_WithoutAttention(bundle), ["grasp"], backend)
        super().__init__(bundle.folder, backend)
        self._estimator = CompactEstimator.from_bundle(bundle, finish)
        self._scorer = Scorer(self.objects)

    def __call__(self, frames: Iterable[Frame], **options: object) -> list[Scores]:
        """`options` are those of `predict`."""
        answers = ((frame, predict_frames(self, [frame], "nothing", **options)[0]) for frame in frames)
        return [self._scorer.headline(*answer) | details(*answer) for answer in answers]


def table(title: str, rows: Mapping[str, list[Scores]]) -> str:
    def cells(scores: list[Scores]) -> Iterable[str]:
        for metric, average, digits in _COLUMNS.values():
            values = column(scores, metric)
            yield f"{float(average(values)):.{digits}f}" if len(values) else "–"

    return markdown([title, "n", *_COLUMNS], [[name, len(scores), *cells(scores)] for name, scores in rows.items()])
