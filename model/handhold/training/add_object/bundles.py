"""From a scan and a bundle to a bundle that knows one more object."""

import logging
import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE, Bundle, added_weights, staged_bundle
from handhold.bundle.templates import Template, load_templates, save_templates
from handhold.errors import InputError, ModelError
from handhold.export.onnx_graphs import write_graphs
from handhold.modeling.compact.graphs import OBJECT_GRAPHS, example_inputs
from handhold.modeling.compact.network import CompactNetwork, load_added, load_network
from handhold.modeling.registry import model_spec
from handhold.options import object_spellings
from handhold.synthetic.assets.material import copy_backgrounds
from handhold.synthetic.assets.objects import make_template
from handhold.synthetic.scenes.library import Library
from handhold.training import checkpoint
from handhold.training.add_object.fine_tuning import fine_tuned_copy
from handhold.training.add_object.material import write_material
from handhold.training.add_object.report import report
from handhold.training.add_object.scan import read_scan
from handhold.training.checkpoint import Progress

REPORT_FILE = "report.md"
VARIETY = 512

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Addition:
    scan: Path
    name: str
    units: str
    minutes: float  # of training
    grasps: int = 1200
    held_out: int = 100
    backgrounds: Path | None = None
    device: str = "cpu"


def _check(addition: Addition, base: Bundle, known: list[str], output: Path) -> None:
    if not model_spec(base.manifest.name).extensible:
        raise ModelError("Objects can be added to the compact model only, not to the paper's.")
    if not re.fullmatch(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*", addition.name):
        message = f"{addition.name!r} cannot name an object. Give a --name of letters and digits, joined by _ or -."
        raise InputError("invalid_option", message, "name")
    if object_spellings(addition.name).keys() & object_spellings(*known, "none", "auto").keys():
        raise InputError("invalid_option", f"The name {addition.name} is taken. Give another --name.", "name")
    if output.exists() and any(output.iterdir()):
        raise InputError("invalid_option", f"{output} is not empty. Give a new folder.", "output")
    output.mkdir(parents=True, exist_ok=True)  # fail now, not after the training


def _write(base: Bundle, network: CompactNetwork, samples: int, templates: list[Template], output: Path) -> None:
    number = base.added + 1
    with staged_bundle(output, base.manifest.name, base.manifest.samples) as folder:
        for name in base.manifest.files:
            shutil.copyfile(base.folder / name, folder / name)
        save_templates(folder / OBJECTS_FILE, templates)
        weights = folder / added_weights(number)
        state = network.object.state_dict(prefix="network.object.") | network.grasp.state_dict(prefix="network.grasp.")
        checkpoint.save(weights, checkpoint.halved(state), Progress(samples=samples))
        write_graphs(load_added(weights), OBJECT_GRAPHS, partial(example_inputs, network), weights, number)


def add_object(addition: Addition, base: Bundle, output: Path) -> str:
    """Write the new bundle and its report into `output`, and return the report. Each step is logged."""
    known = load_templates(base.folder / OBJECTS_FILE)
    _log.info("1/6 Reading %s", addition.scan)
    scan = read_scan(addition.scan, addition.units)
    _check(addition, base, list(known), output)
    _log.info("2/6 Making a template of its %d triangles", len(scan.mesh.faces))
    template = make_template(addition.name, scan.mesh)
    scan.mesh.apply_translation(-template.centre)
    torch.manual_seed(0)
    with TemporaryDirectory() as temporary:
        material, centred = Path(temporary), template.centred()
        _log.info("3/6 Generating %d grasps", addition.grasps)
        write_material(centred, scan, list(known.values()), addition.grasps, addition.held_out, material)
        if addition.backgrounds:
            copy_backgrounds([addition.backgrounds], material)
        _log.info("4/6 Training for %g minutes on the %s", addition.minutes, addition.device.upper())
        library = Library(material, torch.device(addition.device), VARIETY)
        start, hand = load_network(base.folder / WEIGHTS_FILE), HandModel.load(base.folder / HAND_FILE)
        network, samples = fine_tuned_copy(start, hand, centred, library, addition.minutes, material / "run")
        _log.info("5/6 Writing the bundle to %s", output)
        _write(base, network, samples, [*known.values(), template], output)
        _log.info("6/6 Measuring it on %d new grasps", addition.held_out)
        text = report(Bundle.open(output), template, material)
    (output / REPORT_FILE).write_text(text, encoding="utf-8")
    return text
