"""Give a bundle int8 graphs for CPUs and float16 graphs for GPUs, and measure how far each moves the results."""

import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx

from handhold.arrays import Pixels
from handhold.backends import open_backend
from handhold.backends.protocol import Arrays, Backend
from handhold.bundle import INT8_CHECK_FILE, Bundle, graph_name
from handhold.errors import InputError
from handhold.lowering.float16 import to_float16
from handhold.lowering.int8 import overflow_check, to_int8
from handhold.predictor import Predictor
from handhold.results import Prediction
from handhold.staging import staged_bundle

LEAST_IMAGES = 10
HELD_BACK = 5  # one image in this many is kept for measuring


class _Recorder:
    def __init__(self, backend: Backend) -> None:
        self.name, self.device, self.precision = backend.name, backend.device, backend.precision
        self.inputs: dict[str, list[Arrays]] = defaultdict(list)
        self._backend = backend

    def run(self, graph: str, inputs: Arrays) -> Arrays:
        self.inputs[graph].append(inputs)
        return self._backend.run(graph, inputs)


def _deviation(exact: Sequence[Prediction], lower: Sequence[Prediction]) -> str:
    """The median and 95th percentile of each result's mean distance, over those that name the same things."""
    joints, objects, changed = [], [], 0
    for a, b in zip(exact, lower, strict=True):
        if (a.hand and a.hand.side, a.object and a.object.name) != (b.hand and b.hand.side, b.object and b.object.name):
            changed += 1
            continue
        if a.hand and b.hand:
            joints.append(a.hand.joints - b.hand.joints)
        if a.object and b.object:
            objects.append(a.object.vertices - b.object.vertices)
    cells = [
        "{:.2f}, {:.2f}".format(*np.percentile(1000 * np.linalg.norm(m, axis=2).mean(1), [50, 95])) if m else "–"
        for m in (joints, objects)
    ]
    return f"{len(exact)} | {' | '.join(cells)} | {changed}"


def lower_bundle(bundle: Bundle, images: Sequence[Pixels], output: Path) -> str:
    """Write the bundle into `output`, and return a Markdown table of the deviations from float32."""
    if len(images) < LEAST_IMAGES:
        raise InputError("no_images", f"Give at least {LEAST_IMAGES} images of grasps, and better 200.")
    recorder = _Recorder(open_backend(bundle, "onnx", "cpu", "float32"))
    exact, held_back = Predictor(bundle.folder, recorder), list(images[::HELD_BACK])
    exact.predict([image for number, image in enumerate(images) if number % HELD_BACK])
    examples = {graph: inputs[:] for graph, inputs in recorder.inputs.items() if "image" in inputs[0]}
    if not examples.keys() & {"hand", "paper"}:
        raise InputError("no_images", "No hand was found in these images. Give images of grasps.")
    expected = exact.predict(list(held_back))
    with staged_bundle(output, bundle.manifest.name, bundle.manifest.samples) as folder:
        for name in bundle.manifest.files:
            shutil.copyfile(bundle.folder / name, folder / name)
        (folder / INT8_CHECK_FILE).write_bytes(overflow_check().SerializeToString())
        for graph, inputs in examples.items():
            model = onnx.load(bundle.graph_file(graph), load_external_data=False)
            for precision, lowered in [("int8", to_int8(model, inputs, folder)), ("float16", to_float16(model))]:
                (folder / graph_name(graph, precision)).write_bytes(lowered.SerializeToString())
    rows = ["| Against float32 | n | Joints, mm: median, p95 | Object, mm: median, p95 | Other side or object |"]
    rows.append("|---|---|---|---|---|")
    for precision, device in [("auto", "cpu"), ("float16", "auto")]:
        lower = Predictor(output, "onnx", device, precision=precision)
        rows.append(f"| {lower.precision} on {lower.device} | {_deviation(expected, lower.predict(list(held_back)))} |")
    return "\n".join(rows)
