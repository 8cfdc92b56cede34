"""What `label` and `train-detection` run. Each step keeps its result in the output folder, and is then skipped."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import load_file

from handhold.bundle.backbone import backbone_file
from handhold.bundle.manifest import DETECTION_FILE, WEIGHTS_FILE, Bundle, model_folder
from handhold.errors import InputError, ModelError
from handhold.export.compact import export, export_detection
from handhold.export.large import export_large
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.config import SHAPE_SIZE
from handhold.modeling.compact.network import CompactNetwork, DetectionNetwork, load_detection, load_network
from handhold.modeling.large.backbone import load_backbone
from handhold.modeling.large.graphs import load_large
from handhold.modeling.large.heads import LargeNetwork
from handhold.modeling.layers.mobile import MobileEncoder
from handhold.modeling.registry import LARGE, model_spec
from handhold.pipeline.config import load_config
from handhold.synthetic.assets.pretrained import landmark_verifier, palm_trunk
from handhold.synthetic.scenes.library import Library
from handhold.training.compact.losses import with_losses
from handhold.training.everyday import hands, shapes
from handhold.training.everyday.calibration import calibrate
from handhold.training.everyday.collages import Collages
from handhold.training.everyday.detector import mistakes_of, train_detector, train_large_detector
from handhold.training.everyday.examples import Photographs
from handhold.training.everyday.joints import train_joint_head
from handhold.training.everyday.labels import RENDERS, LabelledPicture, cache_renders, split
from handhold.training.everyday.names import train_names
from handhold.training.everyday.photo_scenes import PhotoScenes, hand_free_scenes, hand_scenes
from handhold.training.everyday.pseudo_labels import Labeller, cache_hand_free, save_sheet, unlabelled
from handhold.training.everyday.verifier import train_verifier
from handhold.training.features import frozen_backbone
from handhold.training.loop import Schedule

PICTURES, SHEETS = "pictures", "sheets"  # folders of a labelling's output
SHEET_PICTURES = 48
HAND_RATE = 0.6  # of the learning rate that trains the hand stage from the start
NAMES_SHARE, JOINT_SHARE, SURFACE_SHARE = 0.12, 0.56, 0.09  # crops that those cache, for each of the verifier's
SURFACE_TIME = 0.2  # its minutes, for each of the shape stage's

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DetectionPlan:
    labels: Path
    held_out: Sequence[str]
    material: Path
    mediapipe: Path | None  # its wheel, to start from its networks and not from those of the base
    holding: Sequence[str]  # names of folders in which every hand holds something
    empty: Sequence[str]  # and in which none does
    detector_minutes: float  # each stage that gets no minutes stays the base's
    verifier_minutes: float
    joint_minutes: float
    hand_minutes: float
    shape_minutes: float
    crops: int  # whose features the verifier learns from
    variety: int
    device: str


def label(photos: Sequence[Path], hand_free: Sequence[Path], material: Path, renders: int, output: Path) -> None:
    pictures, device = output / PICTURES, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    _log.info("1/3 Rendering scenes, and reading the photographs without hands")
    cache_renders(material, renders, pictures, device)
    cache_hand_free(hand_free, pictures)
    _log.info("2/3 Labelling the photographs with the large model")
    labeller = Labeller(Bundle.open(model_folder(LARGE.name)))
    for pixels, path in unlabelled(photos, pictures):
        labeller(pixels).save(path)
    _log.info("3/3 Drawing sheets of the labels in %s", output / SHEETS)
    (output / SHEETS).mkdir(exist_ok=True)
    for source, group in groupby(split(pictures, ())[0], lambda path: path.parent.relative_to(pictures)):
        paths = list(group)
        shown = [LabelledPicture.load(path) for path in paths[:: 1 + (len(paths) - 1) // SHEET_PICTURES]]
        save_sheet(shown, output / SHEETS / f"{'_'.join(source.parts)}.jpg")


class _Run:
    """The pictures and the scenes of one `train-detection`, whose folder is `output`."""

    def __init__(self, plan: DetectionPlan, base: Bundle, output: Path) -> None:
        self.plan, self.base, self.output, self.device = plan, base, output, torch.device(plan.device)
        self._root = root = plan.labels / PICTURES
        self.training, self.held_out = split(root, plan.held_out)
        if not self.held_out:
            raise InputError("no_images", f"No folder in {root} has a name that --hold-out gives.")
        folders = {name for path in (*self.training, *self.held_out) for name in path.relative_to(root).parts}
        if unknown := {*plan.holding, *plan.empty} - folders:
            raise InputError("no_images", f"{root} has no folder named {', '.join(sorted(unknown))}.")
        torch.manual_seed(0)
        output.mkdir(parents=True, exist_ok=True)
        self.collages, self.library = Collages(self.training), Library(plan.material, self.device, plan.variety, 1)

    def hands(self, paths: Sequence[Path]) -> PhotoScenes:
        real = [path for path in paths if path.parent.name != RENDERS]
        return hand_scenes(self._root, real, self.plan.holding, self.plan.empty, self.device)

    def hand_free(self, network: DetectionNetwork) -> PhotoScenes:
        real = [path for path in self.training if path.parent.name != RENDERS]
        return hand_free_scenes(real, mistakes_of(network.detector.to(self.device)), self.device)

    def calibrated(self) -> str:
        _log.info("Calibrating the bundle on %d held-out photographs", len(self.held_out))
        bundle = Bundle.open(self.output / "bundle")
        return calibrate(bundle, self.held_out, self.library, self.output / "calibration.png")


def _train_large(run: _Run) -> None:
    plan, output, backbone = run.plan, run.output, frozen_backbone(load_backbone(backbone_file()), run.device)
    stored = run.base.folder / WEIGHTS_FILE
    network = (LargeNetwork() if plan.mediapipe else load_large(stored)).to(run.device)
    samples = 0 if plan.mediapipe else run.base.manifest.samples
    if plan.detector_minutes:
        _log.info("1/4 Training the detector's head")
        path = output / "detector.safetensors"
        train_large_detector(network.detector, backbone, run.collages, plan.detector_minutes, path)
    if plan.hand_minutes or plan.shape_minutes:
        detection = load_detection(run.base.detection.folder / DETECTION_FILE)
        photos = Photographs(run.hands(run.training), run.hand_free(detection))
    if plan.hand_minutes:
        _log.info("2/4 Training the hand's head")
        schedule, path = Schedule(minutes=plan.hand_minutes, warm_up_steps=150), output / "hand.safetensors"
        done = hands.train_large_hand(network.hand, backbone, run.base.hand, run.library, photos, schedule, path)
        samples += done.samples
    if plan.shape_minutes:
        _log.info("3/4 Training the shape's head")
        schedule, path = Schedule(minutes=plan.shape_minutes), output / "shape.safetensors"
        shapes.train_large_shape(network.shape, backbone, run.library, photos, schedule, path)
    _log.info("4/4 Writing the bundle")
    export_large(network.cpu(), Progress(samples=samples), load_config(run.base), output / "bundle")


def _train_pose_stages(run: _Run, photos: Photographs | None) -> None:
    """Write the run's weights: the base's, with a new hand stage and check of names if they get any minutes."""
    plan, base, output = run.plan, run.base, run.output
    state, progress = checkpoint.load(base.folder / WEIGHTS_FILE)
    if photos and plan.hand_minutes:
        _log.info("4/6 Training the hand stage and its refinement")
        templates, ablation = list(base.templates.values()), any(name.startswith("ablation.") for name in state)
        model = with_losses(CompactNetwork(len(templates)), base.hand, templates, run.library, ablation)
        model.load_state_dict(state, strict=False)  # which may lack the corrector, and the ablation's meshes
        published = MobileEncoder(24, 64).to(run.device)
        published.load_state_dict(load_file(plan.material / "hand_encoder.safetensors"))
        schedule, path = Schedule(minutes=plan.hand_minutes, rate=HAND_RATE), output / "hand.safetensors"
        hands.train_hand_stage(model, published, run.library, photos, schedule, path)
        state = checkpoint.halved(model.state_dict())
    if plan.verifier_minutes:
        stage = load_network(base.folder / WEIGHTS_FILE).object.to(run.device)
        crops = math.ceil(NAMES_SHARE * plan.crops)
        train_names(stage, run.collages, run.library, crops, NAMES_SHARE * plan.verifier_minutes, output / "names")
        state |= stage.names.state_dict(prefix="network.object.names.")
    checkpoint.save(output / WEIGHTS_FILE, state, progress)


def _train_shapes(run: _Run, network: DetectionNetwork, photos: Photographs) -> float:
    """Train the two stages for things without a name, and return their threshold."""
    plan, output, batches = run.plan, run.output, shapes.ShapeBatches(run.library, photos, SHAPE_SIZE)
    shapes.train_shape_stage(network.shape, batches, Schedule(minutes=plan.shape_minutes), output / "shape.safetensors")
    schedule, hand = Schedule(minutes=SURFACE_TIME * plan.shape_minutes), run.base.hand
    crops = math.ceil(SURFACE_SHARE * plan.crops)
    shapes.train_surface_stage(network.surface, network.shape, hand, batches, crops, schedule, output / "surface")
    held_out = run.hands(run.held_out)
    return shapes.choose_held_chance(network.shape, batches, held_out.scenes, held_out.held)


def _train_compact(run: _Run) -> None:
    plan, base, output = run.plan, run.base, run.output
    stored, config, photos = base.detection.folder / DETECTION_FILE, load_config(base), None
    network, progress = load_detection(stored), checkpoint.load(stored)[1]
    if plan.mediapipe:
        network = DetectionNetwork()
        network.detector.trunk, network.verifier = palm_trunk(plan.mediapipe), landmark_verifier(plan.mediapipe)
        network.shape.load_state_dict(load_file(plan.material / "imagenet_encoder.safetensors"), strict=False)
    network.to(run.device)
    if plan.detector_minutes:
        _log.info("1/6 Training the detector")
        progress = train_detector(
            network.detector, run.collages, plan.detector_minutes, output / "detector.safetensors"
        )
    if plan.verifier_minutes:
        _log.info("2/6 Training the verifier")
        folder = output / "verifier"
        train_verifier(network.verifier, network.detector, run.collages, plan.crops, plan.verifier_minutes, folder)
    if plan.joint_minutes or plan.hand_minutes or plan.shape_minutes:
        photos = Photographs(run.hands(run.training), run.hand_free(network))
    if photos and plan.joint_minutes:
        _log.info("3/6 Training the joint head")
        crops, schedule = math.ceil(JOINT_SHARE * plan.crops), Schedule(minutes=plan.joint_minutes)
        train_joint_head(network.verifier, run.library, photos, crops, schedule, output / "joints")
    _train_pose_stages(run, photos)
    if photos and plan.shape_minutes:
        _log.info("5/6 Training the stages for things without a name")
        config = replace(config, shape=replace(config.shape, held_chance=_train_shapes(run, network, photos)))
    _log.info("6/6 Writing the bundle")
    export(output, base.folder, output / "bundle")
    export_detection(network.cpu(), progress, config, Bundle.open(output / "bundle"), output / "bundle")


def train_detection(plan: DetectionPlan, base: Bundle, output: Path) -> str:
    """Write `base`, trained on, as `output`/bundle, and return a report of its calibration."""
    spec = model_spec(base.manifest.name)
    if spec.full_network or base.added:
        raise ModelError("Give the large model, or a compact one without added objects. Add them afterwards.")
    of_hands = [plan.hand_minutes] if spec.on_backbone else [plan.verifier_minutes, plan.joint_minutes]
    if plan.mediapipe and not all([plan.detector_minutes, plan.shape_minutes, *of_hands]):
        raise InputError("invalid_option", "--mediapipe starts the stages afresh, so each needs some minutes.")
    run = _Run(plan, base, output)
    (_train_large if spec.on_backbone else _train_compact)(run)
    return run.calibrated()
