"""What a model is told about each frame, besides its image and intrinsics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from handhold.datasets.boxes import given_box
from handhold.datasets.frames import Frame
from handhold.predictor import Predictor
from handhold.results import Prediction, Side

Given = Literal["nothing", "names", "all"]
TOLD: dict[Given, str] = {
    "nothing": "only the intrinsics, where they are known",
    "names": "the intrinsics, the side and the object",
    "all": "the intrinsics, the side, the object, the crop and the wrist",
}


def _options(predictor: Predictor, frame: Frame, given: Given) -> dict[str, object]:
    if frame.boxes:
        return {}
    options: dict[str, object] = {"intrinsics": frame.intrinsics, "distortion": frame.distortion, "depth": frame.depth}
    template = predictor.objects.get(frame.object or "")
    if given != "nothing":
        options |= {"hand": frame.side, "object": template.name if template else "none"}
    if given == "all":
        options |= {"box": given_box(frame, template), "wrist_depth": None if frame.wrist is None else frame.wrist[2]}
    return options


def _from_true_wrist(predictor: Predictor, frame: Frame, prediction: Prediction) -> Prediction:
    """A request gives only the wrist's depth. The paper also gives its x and y, and places the object from there."""
    hand, held = prediction.hand, prediction.object
    if frame.wrist is None or not (hand and held and prediction.contact):
        return prediction
    shift = frame.wrist - hand.joints[0] * frame.wrist[2] / hand.joints[0, 2]
    held = replace(held, translation=held.translation + shift, vertices=held.vertices + shift)
    return replace(prediction, object=held, contact=predictor.contact(hand, held, prediction.contact.threshold))


def mirrored(frame: Frame) -> Frame:
    """The frame flipped left to right, with only the labels of side and object."""
    fx, fy, cx, cy = frame.intrinsics
    intrinsics = (fx, fy, frame.image.shape[1] - 1 - cx, cy)
    side: Side = "left" if frame.side == "right" else "right"
    return Frame(frame.name, frame.image[:, ::-1].copy(), intrinsics, side, frame.object)


def predict_frames(predictor: Predictor, frames: Sequence[Frame], given: Given, **options: object) -> list[Prediction]:
    """`options` are those of `Predictor.predict`, and overrule what is `given`. Box labels give nothing away."""
    jobs = [predictor.prepare(each.file or each.image, **_options(predictor, each, given) | options) for each in frames]
    predictions = predictor.run(jobs)
    if given != "all":
        return predictions
    return [_from_true_wrist(predictor, *pair) for pair in zip(frames, predictions, strict=True)]
