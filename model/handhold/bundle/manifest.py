"""A model bundle: a folder of weights, graphs and meshes, with a manifest that holds their checksums."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from handhold.errors import ModelError

FORMAT = 1
INT8_CHECK_FILE = "int8.check"
PRECISIONS = ("float32", "float16", "int8")
BATCH = "batch"  # the name of the first axis of every graph's inputs
MANIFEST_FILE, WEIGHTS_FILE, HAND_FILE, OBJECTS_FILE = "manifest.json", "weights.safetensors", "hand.npz", "objects.npz"


def shipped_folder() -> Path:
    """The bundle that comes with the package: inside it in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "weights" if (package / "weights").is_dir() else package.parents[1] / "weights"


def meshes_folder(run: Path) -> Path:
    """Where the hand and the objects of a run or bundle are: with it, or else with the shipped bundle."""
    return run if (run / HAND_FILE).is_file() else shipped_folder()


def graph_name(graph: str, precision: str = "float32") -> str:
    return f"{graph}.onnx" if precision == "float32" else f"{graph}.{precision}.onnx"


def added_weights(number: int) -> str:
    """The file that holds the stages of a bundle's added object. They count from 1."""
    return f"weights_{number}.safetensors"


def added_graph(graph: str, number: int) -> str:
    """The name of that object's own `graph`. Number 0 stands for all the objects that were trained together."""
    return f"{graph}_{number}" if number else graph


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Manifest:
    format: int
    name: str  # the network's configuration
    version: str
    samples: int  # that it was trained on
    files: dict[str, str]  # SHA-256 by file name


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @property
    def graphs(self) -> list[str]:
        return list(dict.fromkeys(name.split(".")[0] for name in self.manifest.files if name.endswith(".onnx")))

    @property
    def precisions(self) -> list[str]:
        return [p for p in PRECISIONS if any(graph_name(graph, p) in self.manifest.files for graph in self.graphs)]

    def graph_file(self, graph: str, precision: str = "float32") -> Path:
        """A graph that was not written in `precision` runs in float32."""
        name = graph_name(graph, precision)
        return self.folder / (name if name in self.manifest.files else graph_name(graph))

    @property
    def added(self) -> int:
        """How many objects, the last in `OBJECTS_FILE`, have stages of their own."""
        return sum(name.endswith(".safetensors") for name in self.manifest.files) - 1

    @staticmethod
    def seal(folder: Path, name: str, samples: int, files: list[str]) -> "Bundle":
        """Write the manifest of `files` in `folder`. The version comes from the start of the weights' checksums."""
        checksums = {file: _checksum(folder / file) for file in files}
        version = sum(int(value[:12], 16) for file, value in checksums.items() if file.endswith(".safetensors"))
        manifest = Manifest(FORMAT, name, f"{version % 16**12:012x}", samples, checksums)
        (folder / MANIFEST_FILE).write_text(json.dumps(asdict(manifest), indent=2) + "\n")
        return Bundle(folder, manifest)

    @staticmethod
    def open(folder: Path) -> "Bundle":
        """Read the manifest and check every file against it."""
        remedy = "Reinstall handhold, or give a folder that `handhold export` wrote."
        try:
            fields = json.loads((folder / MANIFEST_FILE).read_bytes())
            if fields["format"] != FORMAT:
                raise ModelError(
                    f"The model in {folder} has format {fields['format']}, not {FORMAT}. Upgrade handhold."
                )
            manifest = Manifest(**fields)
            damaged = [name for name, checksum in manifest.files.items() if _checksum(folder / name) != checksum]
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"Cannot read the model in {folder}: {error}. {remedy}") from error
        if damaged:
            raise ModelError(
                f"The model in {folder} is damaged: the checksum of {', '.join(damaged)} is wrong. {remedy}"
            )
        return Bundle(folder, manifest)
