"""A model that does nothing, to time a server alone. `python -m handhold_app.bench.no_op PORT` serves it."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.bundle.templates import Template
from handhold.geometry.hand_rig import served_rig
from handhold.images import Photo
from handhold.options import Options
from handhold.pipeline.config import load_config
from handhold.predictor import Job
from handhold.results import Camera, Hand, ModelInfo, Prediction
from handhold_app.bench.harness import HOST
from handhold_app.engine.logs import configure_logging
from handhold_app.engine.service import Service
from handhold_app.engine.settings import Settings
from handhold_app.http.server import run

_JOB = Job(Photo(np.zeros((1, 1, 3), np.uint8)), Options(), Camera(1, 1, (1, 1, 0, 0), True), (0, 0, 1, 1))


class NoOp:
    info, backend, device, precision = ModelInfo("no-op", "0"), "none", "cpu", "float32"
    objects: Mapping[str, Template] = {}
    hand_faces, config = served_rig().faces, load_config(Bundle.open(shipped_folder()))

    def warm_up(self) -> None:
        pass

    def prepare(self, image: object, **options: Any) -> Job:
        return _JOB

    def rigged(self, hand: Hand, camera: Camera) -> Hand:
        return hand

    def run(self, jobs: Sequence[Job]) -> list[Prediction]:
        return [Prediction(self.info, job.camera, None, None, None) for job in jobs]


if __name__ == "__main__":
    configure_logging("info")
    run(Service(NoOp(), Settings(host=HOST, port=int(sys.argv[1]))))
