"""What `label` and `train-detection` run. Each step keeps its result in the output folder, and is then skipped."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import torch

from handhold.bundle.manifest import DETECTION_FILE, WEIGHTS_FILE, Bundle, shipped_folder
from handhold.errors import InputError, ModelError
from handhold.export.compact import export, export_detection
from handhold.modeling.compact.network import DetectionNetwork, load_detection, load_network
from handhold.modeling.registry import model_spec
from handhold.modeling.teacher import Backbone
from handhold.synthetic.assets.pretrained import landmark_verifier, palm_trunk
from handhold.synthetic.scenes.library import Library
from handhold.training import checkpoint
from handhold.training.everyday.calibration import calibrate
from handhold.training.everyday.collages import Collages
from handhold.training.everyday.detector import train_detector, train_teacher
from handhold.training.everyday.labels import VARIETY, LabelledPicture, cache_renders, split
from handhold.training.everyday.names import train_names
from handhold.training.everyday.pseudo_labels import Labeller, cache_hand_free, save_sheet, unlabelled
from handhold.training.everyday.verifier import train_verifier
from handhold.training.optimizer import has_bfloat16

PICTURES, SHEETS = "pictures", "sheets"  # folders of a labelling's output
FIRST_PHOTOGRAPHS = 90  # of each source, for the teacher's second round
SECOND_SHARE = 0.6  # collages that the second round adds, for each of the first's
NAMES_SHARE = 0.12  # crops for the object's stage, for each of the verifier's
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
    detector_minutes: float
    verifier_minutes: float
    crops: int  # whose features the verifier learns from
    device: str


def label(plan: Labelling, output: Path) -> None:
    """The teacher learns from renders, then also from the hands on which it and MediaPipe agree, and labels all."""
    pictures, teacher, cpu = output / PICTURES, output / "teacher", torch.device("cpu")
    backbone = Backbone(plan.backbone, torch.bfloat16 if has_bfloat16(cpu) else torch.float32)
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


def train_detection(plan: DetectionPlan, base: Bundle, output: Path) -> str:
    """Write `base` with new detection stages as `output`/bundle, and return a report of its calibration."""
    training, held_out = split(plan.labels / PICTURES, plan.held_out)
    if not held_out:
        raise InputError("no_images", f"No folder in {plan.labels / PICTURES} has a name that --hold-out gives.")
    if not model_spec(base.manifest.name).extensible or base.added:
        raise ModelError("Give a compact model without added objects, and add them afterwards.")
    torch.manual_seed(0)
    collages, network = Collages(training), load_detection(base.detection.folder / DETECTION_FILE)
    if plan.mediapipe:
        network = DetectionNetwork()
        network.detector.trunk, network.verifier = palm_trunk(plan.mediapipe), landmark_verifier(plan.mediapipe)
    network.to(plan.device)
    _log.info("1/5 Training the detector")
    progress = train_detector(network.detector, collages, plan.detector_minutes, output / "detector.safetensors")
    _log.info("2/5 Training the verifier")
    train_verifier(network.verifier, network.detector, collages, plan.crops, plan.verifier_minutes, output / "verifier")
    _log.info("3/5 Teaching the object's stage everyday things")
    library = Library(plan.material, torch.device("cpu"), min(VARIETY, plan.crops), seed=1)
    stage, (state, before) = (
        load_network(base.folder / WEIGHTS_FILE).object,
        checkpoint.load(base.folder / WEIGHTS_FILE),
    )
    crops, minutes = round(NAMES_SHARE * plan.crops), NAMES_SHARE * plan.verifier_minutes
    train_names(stage, collages, library, crops, minutes, output / "names")
    state |= stage.names.state_dict(prefix="network.object.names.")
    checkpoint.save(output / WEIGHTS_FILE, state, before)
    _log.info("4/5 Writing the bundle")
    export(output, base.folder, output / "bundle")
    export_detection(network, progress, Bundle.open(output / "bundle"), output / "bundle")
    _log.info("5/5 Calibrating it on %d held-out photographs", len(held_out))
    return calibrate(Bundle.open(output / "bundle"), held_out, library, output / "calibration.png")
