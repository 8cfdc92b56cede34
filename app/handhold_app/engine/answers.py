"""From a prediction to the bytes of an answer."""

from handhold import formats
from handhold.images import Photo
from handhold.options import AnswerOptions
from handhold.results import Prediction


def encode(prediction: Prediction, image: Photo, answer: AnswerOptions) -> bytes:
    if answer.format == "glb":
        return formats.to_glb(prediction)
    if answer.format == "png":
        return formats.to_png(prediction, image.full())
    return formats.to_json(prediction, mesh=answer.mesh)
