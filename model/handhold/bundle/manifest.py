"""A model bundle: a folder of weights, graphs and meshes, with a manifest that holds their checksums."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from handhold.bundle.hand_model import HandModel
from handhold.bundle.templates import Template, load_templates
from handhold.bundle.views import Views
from handhold.errors import ModelError

FORMAT = 2  # format 1 lacks only what is optional: packed weights, and the detection stages
INT8_CHECK_FILE = "int8.check"
PRECISIONS = ("float32", "float16", "int8")
BATCH = "batch"  # the name of the first axis of every graph's inputs
MANIFEST_FILE, WEIGHTS_FILE, HAND_FILE, OBJECTS_FILE = "manifest.json", "weights.safetensors", "hand.npz", "objects.npz"
DETECTION_FILE, CONFIG_FILE = "detection.safetensors", "config.json"
DETECTION_GRAPHS = ("detect", "verify", "shape", "surface")
BACKBONE_GRAPH = "backbone"  # its weights lie in no bundle: see `backbone`


def shipped_folder() -> Path:
    """The bundle that comes with the package: inside it in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "weights" if (package / "weights").is_dir() else package.parents[1] / "weights"


def model_folder(model: Path | str | None) -> Path:
    """The bundle that a user means: a folder, or else a shipped model's name, `compact` or `large`."""
    shipped = {"compact": shipped_folder(), "large": shipped_folder() / "large"}
    if model and (Path(model) / MANIFEST_FILE).is_file():
        return Path(model)
    return shipped.get(str(model), Path(model)) if model else shipped_folder()


def meshes_folder(run: Path) -> Path:
    """Where the hand and the objects of a run or bundle are: with it, or else with the shipped bundle."""
    return run if (run / HAND_FILE).is_file() else shipped_folder()


def graph_name(graph: str, precision: str = "float32") -> str:
    return f"{graph}.onnx" if precision == "float32" else f"{graph}.{precision}.onnx"


def added_weights(number: int) -> str:
    """The file that holds the networks of a bundle's added object. They count from 1."""
    return f"weights_{number}.safetensors"


def added_views(number: int) -> str:
    return f"views_{number}.npz"


def added_graph(graph: str, number: int) -> str:
    """The name of that object's own `graph`. Number 0 stands for all the objects that were trained together."""
    return f"{graph}_{number}" if number else graph


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Manifest:
    format: int
    name: str  # its model's, in `modeling.registry`
    version: str
    samples: int  # that it was trained on
    files: dict[str, str]  # SHA-256 by file name


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @cached_property
    def base(self) -> "Bundle":
        """Whose meshes and compact stages are used. A bundle of heads on a backbone adds those to the shipped one."""
        return Bundle.open(shipped_folder()) if graph_name(BACKBONE_GRAPH) in self.manifest.files else self

    @cached_property
    def detection(self) -> "Bundle":
        """Whose `DETECTION_GRAPHS` and calibration are used: this bundle's if it has them, else the shipped one's."""
        return self if DETECTION_FILE in self.manifest.files else Bundle.open(shipped_folder())

    @property
    def graphs(self) -> list[str]:
        """All that it runs. A bundle with a hand's stage needs the detection graphs, wherever they lie."""
        own = [name.split(".")[0] for name in self.manifest.files if name.endswith(".onnx")]
        own += self.base.graphs if self.base is not self else []
        return list(dict.fromkeys([*own, *(DETECTION_GRAPHS if "hand" in own else ())]))

    @property
    def precisions(self) -> list[str]:
        files = self.base.manifest.files
        return [p for p in PRECISIONS if any(graph_name(graph, p) in files for graph in self.graphs)]

    def graph_file(self, graph: str, precision: str = "float32") -> Path:
        """A graph that was not written in `precision` runs in float32."""
        other, name = self.detection if graph in DETECTION_GRAPHS else self.base, graph_name(graph, precision)
        holder = self if graph_name(graph) in self.manifest.files else other
        return holder.folder / (name if name in holder.manifest.files else graph_name(graph))

    @cached_property
    def hand(self) -> HandModel:
        return HandModel.load(self.base.folder / HAND_FILE)

    @cached_property
    def templates(self) -> dict[str, Template]:
        """Its objects by name, in the order in which its networks number them."""
        return load_templates(self.base.folder / OBJECTS_FILE)

    @property
    def added(self) -> int:
        """How many objects, the last in `OBJECTS_FILE`, have networks of their own."""
        return next(number for number in count() if added_weights(number + 1) not in self.manifest.files)

    @cached_property
    def views(self) -> list[Views]:
        """Of the last added objects. Any before them, which release 0.1 added, have a whole object stage instead."""
        names = map(added_views, range(1, self.added + 1))
        return [Views.load(self.folder / name) for name in names if name in self.manifest.files]

    @staticmethod
    def seal(folder: Path, name: str, samples: int, files: list[str]) -> "Bundle":
        """Write the manifest of `files` in `folder`. The version is a hash of all their checksums."""
        checksums = {file: checksum(folder / file) for file in files}
        version = hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:12]
        manifest = Manifest(FORMAT, name, version, samples, checksums)
        (folder / MANIFEST_FILE).write_text(json.dumps(asdict(manifest), indent=2) + "\n")
        return Bundle(folder, manifest)

    @staticmethod
    def open(folder: Path) -> "Bundle":
        """Read the manifest and check every file against it."""
        remedy = "Reinstall handhold, or give a folder that `handhold export` wrote."
        try:
            fields = json.loads((folder / MANIFEST_FILE).read_bytes())
            if fields["format"] > FORMAT:
                raise ModelError(
                    f"The model in {folder} has format {fields['format']}, newer than {FORMAT}. Upgrade handhold."
                )
            manifest = Manifest(**fields)
            damaged = [name for name, expected in manifest.files.items() if checksum(folder / name) != expected]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"Cannot read the model in {folder}: {error}. {remedy}") from error
        if damaged:
            raise ModelError(
                f"The model in {folder} is damaged: the checksum of {', '.join(damaged)} is wrong. {remedy}"
            )
        return Bundle(folder, manifest)


@contextmanager
def staged_bundle(output: Path, name: str, samples: int) -> Iterator[Path]:
    """Gives an empty folder. What it then holds is sealed and copied to `output`; a failure leaves nothing."""
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        yield folder
        Bundle.seal(folder, name, samples, sorted(path.name for path in folder.iterdir()))
        output.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            shutil.copyfile(path, output / path.name)
