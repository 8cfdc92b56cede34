"""From a scan and a bundle to a bundle that knows one more object."""

import hashlib
import json
import logging
import re
import shutil
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from handhold.bundle.manifest import (
    OBJECTS_FILE,
    WEIGHTS_FILE,
    Bundle,
    added_views,
    added_weights,
    staged_bundle,
)
from handhold.bundle.templates import Template, save_templates
from handhold.bundle.views import Views
from handhold.errors import InputError, ModelError
from handhold.export.onnx_graphs import write_graphs
from handhold.images import load_image
from handhold.modeling import checkpoint
from handhold.modeling.checkpoint import Progress
from handhold.modeling.compact.added_heads import AddedHeads
from handhold.modeling.compact.graphs import ADDED_GRAPHS, ENCODER_GRAPHS, example_added_inputs
from handhold.modeling.compact.network import GEOMETRY, AddedNetwork, load_added, load_network, set_meshes
from handhold.modeling.registry import model_spec
from handhold.options import object_spellings
from handhold.synthetic.assets.material import copy_backgrounds
from handhold.synthetic.assets.objects import make_template
from handhold.training.add_object.collages import Collager
from handhold.training.add_object.heads import train_heads
from handhold.training.add_object.material import write_material
from handhold.training.add_object.report import report
from handhold.training.add_object.scan import read_scan
from handhold.training.add_object.sprites import draw_all_around
from handhold.training.loop import Schedule

REPORT_FILE = "report.md"
WORK_FOLDER, RECIPE_FILE = "unfinished", "recipe.json"  # in the output folder, until the run is over
STEPS, CROPS = 1500, 16_384  # of training, and to train on, unless the user gives a time
CROPS_A_MINUTE, MOST_CROPS = 3000, 32_768  # if the user does; with its tiles, a crop takes 90 kB of disk
WARM_UP_STEPS, SAVE_SECONDS = 30, 20

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Addition:
    scan: Path
    name: str
    units: str
    minutes: float | None = None  # of training, in place of `STEPS`
    views: int = 640  # of the object, about 8° apart
    variety: int = 192  # sprites of other things
    held_out: int = 40  # grasps in the report
    backgrounds: Path | None = None
    device: str = "cpu"

    @property
    def crops(self) -> int:
        return min(MOST_CROPS, round(CROPS_A_MINUTE * self.minutes)) if self.minutes else CROPS

    @property
    def schedule(self) -> Schedule:
        timed = partial(Schedule, warm_up_steps=WARM_UP_STEPS, save_seconds=SAVE_SECONDS)
        return timed(minutes=self.minutes) if self.minutes else timed(steps=STEPS)


def _check_name(name: str, base: Bundle) -> None:
    if not model_spec(base.manifest.name).extensible:
        raise ModelError("Objects can be added to the compact model only, not to the paper's.")
    if not re.fullmatch(r"[A-Za-z0-9]+([_-][A-Za-z0-9]+)*", name):
        message = f"{name!r} cannot name an object. Give a --name of letters and digits, joined by _ or -."
        raise InputError("invalid_option", message, "name")
    if object_spellings(name).keys() & object_spellings(*base.templates, "none", "auto", "known", "unknown").keys():
        raise InputError("invalid_option", f"The name {name} is taken. Give another --name.", "name")


def _recipe(addition: Addition, base: Bundle) -> str:
    """All that a run's kept features and weights depend on."""
    scan = hashlib.sha256(addition.scan.read_bytes()).hexdigest()
    return json.dumps(asdict(addition) | {"scan": scan, "device": None, "model": base.manifest.version}, default=str)


def _check_output(output: Path, recipe: str) -> None:
    """It must be new, empty, or left by an interrupted run of the same `recipe`."""
    earlier = output / WORK_FOLDER / RECIPE_FILE
    if earlier.is_file() and earlier.read_text() != recipe:
        message = f"{output} holds an unfinished run with another scan or other options. Repeat those, or delete it."
        raise InputError("invalid_option", message, "output")
    if not earlier.is_file() and output.exists() and any(output.iterdir()):
        raise InputError("invalid_option", f"{output} is not empty. Give a new folder.", "output")
    output.mkdir(parents=True, exist_ok=True)  # fail now, not after the training


def write_bundle(base: Bundle, template: Template, views: Views, heads: AddedHeads, samples: int, output: Path) -> None:
    """`base` with one more object. `samples` are those that its `heads` have seen."""
    number, compact, added = base.added + 1, load_network(base.folder / WEIGHTS_FILE), AddedNetwork()
    added.heads = heads
    learnt = {name: value for name, value in compact.grasp.state_dict().items() if not name.endswith(GEOMETRY)}
    added.grasp.load_state_dict(learnt, strict=False)
    set_meshes(added.grasp, base.hand, [template.centred()])
    examples = cache(partial(example_added_inputs, compact))
    with staged_bundle(output, base.manifest.name, base.manifest.samples) as folder:
        for name in base.manifest.files:
            shutil.copyfile(base.folder / name, folder / name)
        save_templates(folder / OBJECTS_FILE, [*base.templates.values(), template])
        views.save(folder / added_views(number))
        weights = folder / added_weights(number)
        checkpoint.save(weights, checkpoint.halved(added.state_dict(prefix="network.")), Progress(samples=samples))
        write_graphs(load_added(weights), ADDED_GRAPHS, examples, weights, number)
        write_graphs(compact, ENCODER_GRAPHS, examples, folder / WEIGHTS_FILE)


def add_object(addition: Addition, base: Bundle, output: Path) -> str:
    """Write the new bundle and its report into `output`, and return the report. Each step is logged.

    The same call resumes an interrupted run.
    """
    _log.info("1/6 Reading %s", addition.scan)
    scan, recipe, work = read_scan(addition.scan, addition.units), _recipe(addition, base), output / WORK_FOLDER
    _check_name(addition.name, base)
    _check_output(output, recipe)
    _log.info("2/6 Making a template of its %d triangles", len(scan.mesh.faces))
    template = make_template(addition.name, scan.mesh)
    scan.mesh.apply_translation(-template.centre)
    torch.manual_seed(0)
    with TemporaryDirectory() as temporary:
        material = Path(temporary)
        _log.info("3/6 Drawing it from %d sides, and generating %d grasps", addition.views, addition.held_out)
        write_material(template.centred(), scan, addition.held_out, material)
        copy_backgrounds([addition.backgrounds] if addition.backgrounds else [], material)
        rooms = [load_image(path) for path in sorted((material / "backgrounds").iterdir())]
        sprites, views = draw_all_around(template.centred(), scan, addition.views)
        collager = Collager(sprites, template.radius, list(base.templates.values()), rooms, addition.variety)
        _log.info("4/6 %s on the %s", "Resuming" if work.exists() else "Training", addition.device.upper())
        work.mkdir(exist_ok=True)
        (work / RECIPE_FILE).write_text(recipe)
        encoder = load_network(base.folder / WEIGHTS_FILE).object.encoder.to(addition.device)
        heads, samples = train_heads(encoder, collager, views.patch_centres, addition.crops, addition.schedule, work)
        _log.info("5/6 Writing the bundle to %s", output)
        write_bundle(base, template, views, heads, samples, output)
        _log.info("6/6 Measuring it on the grasps")
        text = report(Bundle.open(output), template, material, addition.held_out)
    (output / REPORT_FILE).write_text(text, encoding="utf-8")
    shutil.rmtree(work)
    return text
