"""Images in, predictions out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import overload

import numpy as np

from handhold.backends import Backend, TwoThreads, open_backend
from handhold.bundle.manifest import Bundle, model_folder, shipped_folder
from handhold.bundle.templates import Template
from handhold.cameras import choose_camera
from handhold.depth_images import DepthImage, load_depth, one_depth_each
from handhold.errors import InputError
from handhold.geometry.contact import measure_contact, surface_of, template_of
from handhold.geometry.hand_rig import HandParameters, served_rig
from handhold.geometry.skeleton import wrist_rotation
from handhold.images import ImageSource, Photo, load_photo
from handhold.mano import is_model_file, load_mano_faces
from handhold.modeling.registry import model_spec
from handhold.options import Box, Options, clip_box, parse_options
from handhold.pipeline.batching import Steps, run_together
from handhold.pipeline.compact import CompactEstimator
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Circle, Picture
from handhold.pipeline.depth_fit import DepthFit
from handhold.pipeline.estimates import Estimate, ExpectedHand, HandEstimate, Hints, ObjectEstimate, Search
from handhold.pipeline.mano_fit import ManoFit
from handhold.pipeline.paper import PaperEstimator
from handhold.results import Camera, Contact, Hand, HeldObject, Interaction, ModelInfo, Prediction

LIST_BATCH = 16  # images of a list that are decoded and run at once, which bounds the memory


@dataclass(frozen=True)
class Job:
    """A decoded image and checked options, ready to run."""

    image: Photo
    options: Options
    camera: Camera
    box: tuple[int, int, int, int]
    depth: DepthImage | None = None
    expected: tuple[ExpectedHand, ...] = ()  # `Tracker` sets these three; see `Hints`
    search: Search = Search.FULL
    tiles: tuple[Circle, ...] = ()


def _boxes_overlap(one: Box, other: Box) -> bool:
    return bool(np.all(np.maximum(one[:2], other[:2]) < np.minimum(one[2:], other[2:])))


def _hand_circle(hand_box: Box, crop: Box) -> Circle:
    """Around the joints of a hand that fills `hand_box`, in the pixels of `crop`."""
    corners = np.reshape(hand_box, (2, 2)) - crop[:2] - 0.5
    return Circle(corners.mean(0), float(np.ptp(corners, axis=0).max()) / 2)


class Predictor:
    """Runs a model bundle: the shipped one, unless `model` is "large" or names a folder.

    `mano` is a file with MANO's faces. If it is MANO's model file, hands get `mano` too.
    `precision` may be "int8" on a CPU or "float16" on a GPU, which are quicker and a little less exact.
    """

    def __init__(
        self,
        model: Path | str | None = None,
        backend: str | Backend = "auto",
        device: str = "auto",
        mano: Path | str | None = None,
        precision: str = "float32",
    ) -> None:
        bundle = Bundle.open(model_folder(model))
        self.info = ModelInfo(bundle.manifest.name, bundle.manifest.version)
        self.config = load_config(bundle)
        spec = model_spec(bundle.manifest.name)
        self._rig, self._raw_mesh = served_rig(), spec.raw_mesh
        self.objects, self._hand = bundle.templates, bundle.hand
        self._parts = self._hand.parts
        self._mano_faces = load_mano_faces(Path(mano)) if mano else None
        self._fit_mano = ManoFit(Path(mano)) if mano and is_model_file(Path(mano)) else None
        if self._mano_faces is None and spec.mano_topology:
            self._mano_faces = self._hand.faces
        self.hand_faces = self._hand.faces if self._mano_faces is None else self._mano_faces  # of a right hand
        self._backend = open_backend(bundle, backend, device, precision) if isinstance(backend, str) else backend
        self.backend, self.device, self.precision = self._backend.name, self._backend.device, self._backend.precision
        self._fit_depth = DepthFit(self._hand, self.config)
        self._threads = TwoThreads()
        self._estimator: CompactEstimator | PaperEstimator
        if spec.full_network:
            self._estimator = PaperEstimator(bundle, Bundle.open(shipped_folder()))
        else:
            self._estimator = CompactEstimator.from_bundle(bundle)

    def warm_up(self) -> None:
        """Run every stage once, so that the first real request does not pay for it."""
        for name in (next(iter(self.objects)), "unknown"):
            self.predict(np.full((256, 256, 3), 128, np.uint8), hand="right", object=name)

    def prepare(self, image: ImageSource, **options: object) -> Job:
        """Decode and check one request, or raise `InputError`. Safe to call from several threads."""
        depth = options.pop("depth", None)
        parsed = parse_options(options, list(self.objects))
        photo = load_photo(image, reduced=parsed.box is None)
        width, height = photo.size
        camera = choose_camera(photo, parsed.intrinsics, parsed.distortion)
        box = clip_box(parsed.box, width, height) if parsed.box else (0, 0, width, height)
        if parsed.hand_box:
            parsed = replace(parsed, hand_box=clip_box(parsed.hand_box, width, height, "hand_box"))
            if parsed.hand_box and not _boxes_overlap(parsed.hand_box, box):
                raise InputError(
                    "invalid_option", "`hand_box` lies outside `box`, where nothing is searched.", "hand_box"
                )
        if depth is not None and parsed.wrist_depth:
            raise InputError("invalid_option", "Give `depth` or `wrist_depth`, but not both.", "wrist_depth")
        measured = None if depth is None else load_depth(depth, parsed.depth_scale, photo.size)
        return Job(photo, parsed, camera, box, measured)

    def run(self, jobs: Sequence[Job]) -> list[Prediction]:
        """Predict a batch. On a CPU two jobs run at once, so that one's geometry overlaps the other's network."""
        if (lane := self._backend.lane) and len(jobs) > 1:
            return self._threads.map(lambda job: run_together(lane, [self._steps(job)])[0], jobs)
        return run_together(self._backend, [self._steps(job) for job in jobs])

    @overload
    def predict(self, image: ImageSource, **options: object) -> Prediction: ...
    @overload
    def predict(self, image: list[ImageSource], **options: object) -> list[Prediction]: ...
    def predict(self, image: ImageSource | list[ImageSource], **options: object) -> Prediction | list[Prediction]:
        """Predict a path, bytes, an RGB array or a PIL image, or a list of them, with the HTTP API's options.

        `depth` is a path, bytes or an array too. For a list of images it is a list, with None where one has none.
        """
        if not isinstance(image, list):
            return self.run([self.prepare(image, **options)])[0]
        pairs = list(zip(image, one_depth_each(options.pop("depth", None), len(image)), strict=True))
        batches = (pairs[start : start + LIST_BATCH] for start in range(0, len(pairs), LIST_BATCH))
        jobs = ([self.prepare(one, depth=depth, **options) for one, depth in batch] for batch in batches)
        return [result for batch in jobs for result in self.run(batch)]

    def contact(self, hand: Hand, held: HeldObject, threshold: float) -> Contact:
        return self._contact(hand, held, template_of(held, self.objects), threshold)

    def rigged(self, hand: Hand, camera: Camera, parameters: HandParameters | None = None) -> Hand:
        """`hand` with a mesh that its `pose` and `shape` give exactly; see `HandRig.rigged`."""
        bone_play = np.inf if self._raw_mesh else self.config.hand.bone_play
        parameters = parameters or self._rig.fit(hand.vertices, hand.joints[0], hand.side, bone_play)
        posed = self._rig.rigged(hand, camera, parameters)
        hand = replace(hand, pose=posed.pose, shape=posed.shape) if self._raw_mesh else posed
        return replace(hand, mano=self._fit_mano(hand.vertices, hand.side)) if self._fit_mano else hand

    def _contact(self, hand: Hand, held: HeldObject, template: Template, threshold: float) -> Contact:
        pose = (held.rotation, held.translation)
        return measure_contact(hand.vertices, hand.faces, self._parts, surface_of(template), *pose, threshold)

    def _steps(self, job: Job) -> Steps[Prediction]:
        options, (x0, y0, x1, y1), (fx, fy, cx, cy) = job.options, job.box, job.camera.intrinsics
        number = list(self.objects).index(options.object) if options.object in self.objects else None
        side = None if options.hand == "auto" else options.hand
        main_hand = _hand_circle(options.hand_box, job.box) if options.hand_box else None
        hints = Hints(
            side=side,
            object_number=number,
            no_object=options.object == "none",
            wrist_depth=options.wrist_depth,
            calibrated=not job.camera.assumed,
            boxed=options.box is not None,
            max_hands=options.max_hands,
            main_hand=main_hand,
            known_objects=options.object != "unknown",
            unnamed_objects=options.object != "known",
            expected=job.expected,
            search=job.search,
            tiles=job.tiles,
        )
        shown = job.image.full()[y0:y1, x0:x1] if options.box else job.image
        picture = Picture(shown, (fx, fy, cx - x0, cy - y0), job.camera.distortion)
        if options.box:
            picture.uncropped = Picture(job.image, job.camera.intrinsics, job.camera.distortion)
        estimates = yield from self._estimator.estimate(picture, hints)
        if job.depth:
            estimates = self._fit_depth(estimates, job.depth, job.camera)
        main, *others = (self._interaction(estimate, job) for estimate in estimates)
        return Prediction(self.info, job.camera, main.hand, main.object, main.contact, others)

    def _interaction(self, estimate: Estimate, job: Job) -> Interaction:
        hand = self._hand_result(estimate.hand, job.camera) if estimate.hand else None
        if hand and not job.expected:  # The tracker fits the rig itself, after smoothing.
            hand = self.rigged(hand, job.camera)
        held = self._object_result(estimate.object) if estimate.object else None
        if hand and held and estimate.object:
            contact = self._contact(hand, held, estimate.object.template, job.options.contact_threshold)
            return Interaction(hand, held, contact)
        return Interaction(hand, held, None)

    def _hand_result(self, hand: HandEstimate, camera: Camera) -> Hand:
        faces = self.hand_faces
        return Hand(
            side=hand.side,
            confidence=hand.confidence,
            joints=hand.joints,
            joints_2d=camera.project(hand.joints),
            joint_confidence=hand.joint_confidence,
            wrist_rotation=wrist_rotation(hand.joints, hand.side),
            vertices=hand.vertices,
            faces=(faces if hand.side == "right" else faces[:, ::-1]).copy(),
            topology="open" if self._mano_faces is None else "mano",
        )

    def _object_result(self, held: ObjectEstimate) -> HeldObject:
        template = held.template
        vertices = template.vertices @ held.rotation.T + held.translation
        return HeldObject(
            name=template.name or None,
            confidence=held.confidence,
            rotation=held.rotation,
            translation=held.translation,
            vertices=vertices,
            faces=template.faces.copy(),
            id=held.id,
            size=template.size,
        )
