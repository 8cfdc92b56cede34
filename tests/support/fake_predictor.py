"""A predictor whose batches a test can watch, block and break. Run as a script, it serves on the given port."""

import sys
import threading
import time
import zlib
from dataclasses import dataclass, replace

import numpy as np
import trimesh

from handhold.bundle.templates import Template
from handhold.cameras import choose_camera
from handhold.depth_images import read_samples
from handhold.geometry.hand_rig import served_rig
from handhold.images import Photo, load_photo
from handhold.options import Options, clip_box, parse_options
from handhold.pipeline.config import Calibration, Logistic, PipelineConfig
from handhold.results import Camera, Contact, Hand, HeldObject, Interaction, ModelInfo, Prediction

POISON_DEPTH = 13.0  # A job with this `wrist_depth` makes its batch fail.


@dataclass
class Job:
    image: Photo
    options: Options
    expected: tuple = ()
    search: object = None
    tiles: tuple = ()

    @property
    def box(self):
        return clip_box(self.options.box, *self.image.size) if self.options.box else (0, 0, *self.image.size)

    @property
    def camera(self):
        given = self.options.intrinsics
        return Camera(*self.image.size, given, False, "given") if given else choose_camera(self.image, None)


def fingerprint(pixels):
    """What the fake reports as the hand's confidence, so that an answer can be matched to its pixels."""
    return zlib.crc32(np.ascontiguousarray(pixels)) % 10_000 / 10_000


class FakePredictor:
    info = ModelInfo("fake", "1")
    backend = "numpy"
    device = "cpu"
    precision = "float32"
    config = PipelineConfig(Calibration(*[Logistic({}, 0, 0.5)] * 2))
    hand_faces = (np.arange(1538)[:, None] + np.arange(3)) % 778

    def __init__(self, seconds=0.0):
        box = trimesh.creation.box((0.1, 0.2, 0.05))
        vertices, faces = np.array(box.vertices, np.float32), np.array(box.faces, np.int32)
        self.objects = {name: Template(name, vertices, faces) for name in ("006_mustard_bottle", "025_mug")}
        self.seconds = seconds
        self.hands = 1  # How many it sees. They are alike, and hold one object.
        self.gate = threading.Event()  # `warm_up` and `run` wait until it is set.
        self.gate.set()
        self.error = None  # Raised by every `run`.
        self.decoded = 0
        self.batches = []  # The widths of each batch's images.

    def warm_up(self):
        self.gate.wait()

    def prepare(self, image, depth=None, **options):
        job = Job(load_photo(image, reduced=False), parse_options(options, tuple(self.objects)))
        for name in ("box", "hand_box"):
            if box := getattr(job.options, name):
                clip_box(box, *job.image.size, name)
        if depth:  # All that it takes from a depth image is its first sample, in millimetres.
            job.options = replace(job.options, wrist_depth=read_samples(depth).flat[0] / 1000)
        self.decoded += 1
        return job

    def rigged(self, hand, camera):
        return served_rig().rigged(hand, camera)

    def run(self, jobs):
        self.batches.append([job.image.size[0] for job in jobs])
        self.gate.wait()
        time.sleep(self.seconds * len(jobs))
        if self.error:
            raise self.error
        if any(job.options.wrist_depth == POISON_DEPTH for job in jobs):
            raise RuntimeError("poisoned")
        return [self._answer(job) for job in jobs]

    def _answer(self, job):
        options, camera = job.options, job.camera
        rng = np.random.default_rng(0)
        centre = np.array([0, 0, options.wrist_depth or 0.5])
        vertices = rng.uniform(-0.005, 0.005, (778, 3)) + centre
        faces = self.hand_faces
        side = "left" if options.hand == "left" else "right"
        joints = vertices[:21]
        hand = Hand(
            side,
            fingerprint(job.image.pixels),
            joints,
            camera.project(joints),
            np.ones(21),
            np.eye(3),
            vertices,
            faces,
            "open",
            pose=np.zeros((16, 3)),
            shape=np.ones(16),
        )
        template = self.objects.get(options.object, self.objects["025_mug"])
        held = HeldObject(template.name, 0.9, np.eye(3), centre, template.vertices + centre, template.faces)
        touching = {"thumb": 3, "index": 0, "middle": 0, "ring": 0, "little": 0, "palm": 0}
        contact = Contact(True, options.contact_threshold, 0.0, 0.002, 0.0001, 0.002, np.arange(3), touching)
        parts = (hand, None, None) if options.object == "none" else (hand, held, contact)
        return Prediction(self.info, camera, *parts, [Interaction(*parts)] * (min(self.hands, options.max_hands) - 1))


if __name__ == "__main__":
    from handhold_app.engine.logs import configure_logging
    from handhold_app.engine.service import Service
    from handhold_app.engine.settings import Settings
    from handhold_app.http.server import run

    configure_logging("info")
    run(Service(FakePredictor(float(sys.argv[2])), Settings(host="127.0.0.1", port=sys.argv[1])))
