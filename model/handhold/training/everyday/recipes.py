"""What `label` and `train-detection` run. Each step keeps its result in the output folder, and is then skipped."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import torch
from safetensors.torch import load_file

from handhold.bundle.manifest import DETECTION_FILE, WEIGHTS_FILE, Bundle, shipped_folder
from handhold.errors import InputError, ModelError
from handhold.export.compact import export, export_detection
from handhold.modeling import checkpoint
from handhold.modeling.compact.network import DetectionNetwork, load_detection, load_network
from handhold.modeling.registry import model_spec
from handhold.modeling.teacher import Backbone
from handhold.pipeline.config import load_config
from handhold.synthetic.assets.pretrained import landmark_verifier, palm_trunk
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.shapes import Shapes
from handhold.training.everyday.calibration import calibrate
from handhold.training.everyday.collages import Collages, Pool
from handhold.training.everyday.detector import train_detector, train_teacher
from handhold.training.everyday.held_labels import label_held, list_hands, train_held_teacher
from handhold.training.everyday.joints import train_joint_head
from handhold.training.everyday.labels import VARIETY, LabelledPicture, cache_renders, split
from handhold.training.everyday.names import train_names
from handhold.training.everyday.pseudo_labels import Labeller, cache_hand_free, save_sheet, unlabelled
from handhold.training.everyday.shapes import ShapeExamples, choose_held_chance, train_shape_stage, train_surface_stage
from handhold.training.everyday.verifier import train_verifier
from handhold.training.loop import Schedule
from handhold.training.optimizer import has_bfloat16

PICTURES, SHEETS = "pictures", "sheets"  # folders of a labelling's output
FIRST_PHOTOGRAPHS = 90  # of each source, for the teacher's second round
SECOND_SHARE = 0.6  # collages that the second round adds, for each of the first's
NAMES_SHARE = 0.12  # crops for the object's stage, for each of the verifier's
JOINT_SHARE, TEACHER_SHARE, SURFACE_SHARE = 0.56, 0.04, 0.09  # the same for the other stages that cache features
TEACHER_TIME, SURFACE_TIME = 0.04, 0.2  # their minutes, for each of the shape stage's
SHEET_PICTURES = 48

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Labelling:
    photos: Sequence[Path]
    hand_free: Sequence[Path]
    held_out: Sequence[str]  # names of folders that are labelled, but that the teacher does not learn from
    material: Path
    backbone: str
    renders: int
    collages: int  # for the teacher's first round
    minutes: float  # of each round


@dataclass(frozen=True)
class DetectionPlan:
    labels: Path
    held_out: Sequence[str]
    material: Path
    mediapipe: Path | None  # its wheel, to start from its networks and not from those of the base
    holding: Sequence[str]  # names of folders in which every hand holds something
    empty: Sequence[str]  # and in which none does
    backbone: str
    detector_minutes: float  # each stage that gets no minutes stays the base's
    verifier_minutes: float
    joint_minutes: float
    shape_minutes: float
    crops: int  # whose features the verifier learns from
    device: str


def _backbone(name: str) -> Backbone:
    return Backbone(name, torch.bfloat16 if has_bfloat16(torch.device("cpu")) else torch.float32)


def label(plan: Labelling, output: Path) -> None:
    """The teacher learns from renders, then also from the hands on which it and MediaPipe agree, and labels all."""
    pictures, teacher, cpu = output / PICTURES, output / "teacher", torch.device("cpu")
    backbone = _backbone(plan.backbone)
    landmarks = load_detection(shipped_folder() / DETECTION_FILE).verifier
    _log.info("1/5 Rendering scenes, and reading the photographs without hands")
    cache_renders(plan.material, plan.renders, pictures, cpu)
    cache_hand_free(plan.hand_free, pictures)
    photographed = {folder.resolve().name for folder in plan.photos}
    given = [p for p in split(pictures, plan.held_out)[0] if p.relative_to(pictures).parts[0] not in photographed]
    _log.info("2/5 Training the teacher on renders")
    head = train_teacher(backbone, Collages(given), plan.collages, plan.minutes, teacher / "first.safetensors")
    _log.info("3/5 Labelling the hands that MediaPipe finds too, and training the teacher again")
    labeller = Labeller(backbone, head, landmarks, cautious=True)
    if not (teacher / "second.safetensors").exists():
        for pixels, path in unlabelled(plan.photos, teacher / PICTURES, FIRST_PHOTOGRAPHS):
            labeller(pixels).save(path)
    collages, count = Collages(given + split(teacher / PICTURES, plan.held_out)[0]), plan.collages * (1 + SECOND_SHARE)
    head = train_teacher(backbone, collages, round(count), plan.minutes, teacher / "second.safetensors")
    _log.info("4/5 Labelling every photograph")
    labeller = Labeller(backbone, head, landmarks, cautious=False)
    for pixels, path in unlabelled(plan.photos, pictures):
        labeller(pixels).save(path)
    _log.info("5/5 Drawing sheets of the labels in %s", output / SHEETS)
    (output / SHEETS).mkdir(exist_ok=True)
    for source, group in groupby(split(pictures, ())[0], lambda path: path.parent.relative_to(pictures)):
        paths = list(group)
        shown = [LabelledPicture.load(path) for path in paths[:: 1 + (len(paths) - 1) // SHEET_PICTURES]]
        save_sheet(shown, output / SHEETS / f"{'_'.join(source.parts)}.jpg")


def _train_shapes(
    plan: DetectionPlan, base: Bundle, network: DetectionNetwork, backgrounds: Pool, folder: Path
) -> float:
    """Label what hands hold, train the two stages for things without a name, and return their threshold."""
    root, known, labels = plan.labels / PICTURES, len(base.templates), folder / "labels"
    training, held_out = (
        list_hands(root, paths, plan.holding, plan.empty, known) for paths in split(root, plan.held_out)
    )
    if not all((labels / hand.key).exists() for hand in (*training, *held_out)):
        backbone, crops = _backbone(plan.backbone), math.ceil(TEACHER_SHARE * plan.crops)
        minutes = TEACHER_TIME * plan.shape_minutes
        teacher = train_held_teacher(backbone, training, backgrounds, crops, minutes, folder / "teacher")
        label_held([*training, *held_out], load_network(base.folder / WEIGHTS_FILE), backbone, teacher, labels)
    shapes = Shapes.load(plan.material / "shapes.npz", torch.device("cpu"))
    examples = ShapeExamples(training, labels, shapes, backgrounds)
    train_shape_stage(network.shape, examples, Schedule(minutes=plan.shape_minutes), folder / "stage.safetensors")
    crops, schedule = math.ceil(SURFACE_SHARE * plan.crops), Schedule(minutes=SURFACE_TIME * plan.shape_minutes)
    train_surface_stage(network.surface, network.shape, base.hand, examples, crops, schedule, folder / "surface")
    return choose_held_chance(network.shape, ShapeExamples(held_out, labels, shapes, backgrounds))


def _fresh_network(mediapipe: Path, material: Path) -> DetectionNetwork:
    """With the published trunks, and untrained heads."""
    network = DetectionNetwork()
    network.detector.trunk, network.verifier = palm_trunk(mediapipe), landmark_verifier(mediapipe)
    network.shape.load_state_dict(load_file(material / "imagenet_encoder.safetensors"), strict=False)
    return network


def train_detection(plan: DetectionPlan, base: Bundle, output: Path) -> str:
    """Write `base` with new detection stages as `output`/bundle, and return a report of its calibration."""
    training, held_out = split(plan.labels / PICTURES, plan.held_out)
    if not held_out:
        raise InputError("no_images", f"No folder in {plan.labels / PICTURES} has a name that --hold-out gives.")
    folders = {name for path in (*training, *held_out) for name in path.relative_to(plan.labels / PICTURES).parts}
    if unknown := {*plan.holding, *plan.empty} - folders:
        raise InputError("no_images", f"{plan.labels / PICTURES} has no folder named {', '.join(sorted(unknown))}.")
    if not model_spec(base.manifest.name).extensible or base.added:
        raise ModelError("Give a compact model without added objects, and add them afterwards.")
    if plan.mediapipe and not all(
        [plan.detector_minutes, plan.verifier_minutes, plan.joint_minutes, plan.shape_minutes]
    ):
        raise InputError("invalid_option", "--mediapipe starts every stage afresh, so each needs some minutes.")
    torch.manual_seed(0)
    stored = base.detection.folder / DETECTION_FILE
    network = _fresh_network(plan.mediapipe, plan.material) if plan.mediapipe else load_detection(stored)
    network.to(plan.device)
    collages, config, progress = Collages(training), load_config(base), checkpoint.load(stored)[1]
    library = Library(plan.material, torch.device("cpu"), min(VARIETY, plan.crops), seed=1)
    state, before = checkpoint.load(base.folder / WEIGHTS_FILE)
    if plan.detector_minutes:
        _log.info("1/6 Training the detector")
        progress = train_detector(network.detector, collages, plan.detector_minutes, output / "detector.safetensors")
    if plan.verifier_minutes:
        _log.info("2/6 Training the verifier, and teaching the object's stage everyday things")
        train_verifier(
            network.verifier, network.detector, collages, plan.crops, plan.verifier_minutes, output / "verifier"
        )
        stage = load_network(base.folder / WEIGHTS_FILE).object
        crops, minutes = round(NAMES_SHARE * plan.crops), NAMES_SHARE * plan.verifier_minutes
        train_names(stage, collages, library, crops, minutes, output / "names")
        state |= stage.names.state_dict(prefix="network.object.names.")
    backgrounds = collages.pools["hand-free"]
    if plan.joint_minutes:
        _log.info("3/6 Training the joint head")
        crops, schedule = math.ceil(JOINT_SHARE * plan.crops), Schedule(minutes=plan.joint_minutes)
        train_joint_head(network.verifier, training, backgrounds, crops, schedule, output / "joints")
    if plan.shape_minutes:
        _log.info("4/6 Training the stages for things without a name")
        held_chance = _train_shapes(plan, base, network, backgrounds, output / "shapes")
        config = replace(config, shape=replace(config.shape, held_chance=held_chance))
    _log.info("5/6 Writing the bundle")
    checkpoint.save(output / WEIGHTS_FILE, state, before)
    export(output, base.folder, output / "bundle")
    export_detection(network, progress, config, Bundle.open(output / "bundle"), output / "bundle")
    _log.info("6/6 Calibrating it on %d held-out photographs", len(held_out))
    return calibrate(Bundle.open(output / "bundle"), held_out, library, output / "calibration.png")
