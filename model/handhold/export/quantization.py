"""Give a bundle int8 graphs for CPUs and float16 graphs for GPUs, and measure how far each moves the results."""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import onnx

from handhold.arrays import Pixels
from handhold.backends import Arrays, Request, WatchedBackend, open_backend
from handhold.bundle.manifest import INT8_CHECK_FILE, Bundle, graph_name, staged_bundle
from handhold.errors import InputError, ModelError
from handhold.export.deviation import deviation_table
from handhold.export.float16 import to_float16
from handhold.export.int8 import overflow_check, to_int8
from handhold.predictor import Predictor

HEADS = {"locate": 7}  # steps at its finest scale, where rounding would move every crop
SLOWER_IN_INT8 = ("detect",)  # its many scalings of channels cost more in bytes than its convolutions save
LEAST_IMAGES = 10
HELD_BACK = 5  # one image in this many is kept for measuring


def _examples(requests: Iterable[Request]) -> dict[str, list[Arrays]]:
    """The inputs of each graph that reads an image, as batches of one."""
    examples = defaultdict(list)
    for graph, inputs in requests:
        if "image" in inputs:
            examples[graph].append({name: array[None] for name, array in inputs.items()})
    return examples


def quantize_bundle(bundle: Bundle, images: Sequence[Pixels], output: Path) -> str:
    """Write the bundle into `output`, and return a Markdown table of the deviations from float32."""
    if bundle.base is not bundle:
        raise ModelError("The large model cannot be quantized. Its compact stages take --precision already.")
    if len(images) < LEAST_IMAGES:
        raise InputError("no_images", f"Give at least {LEAST_IMAGES} images of grasps, and better 200.")
    asked: list[Request] = []
    recorder = WatchedBackend(open_backend(bundle, "onnx", "cpu"), lambda requests, _: asked.extend(requests))
    exact, held_back = Predictor(bundle.folder, recorder), list(images[::HELD_BACK])
    seen = exact.predict([image for number, image in enumerate(images) if number % HELD_BACK])
    examples = _examples(request for request in asked if graph_name(request[0]) in bundle.manifest.files)
    if not any(result.hand for result in seen):
        raise InputError("no_images", "No hand was found in these images. Give images of grasps.")
    expected = exact.predict(list(held_back))
    with staged_bundle(output, bundle.manifest.name, bundle.manifest.samples) as folder:
        for name in bundle.manifest.files:
            shutil.copyfile(bundle.folder / name, folder / name)
        (folder / INT8_CHECK_FILE).write_bytes(overflow_check().SerializeToString())
        for graph, inputs in examples.items():
            model = onnx.load(bundle.graph_file(graph), load_external_data=False)
            converted = {"float16": to_float16(model)}
            if graph not in SLOWER_IN_INT8:
                converted["int8"] = to_int8(model, inputs, folder, HEADS.get(graph, 0))
            for precision, written in converted.items():
                (folder / graph_name(graph, precision)).write_bytes(written.SerializeToString())
    runs, notes = {}, []
    for precision, device in [("int8", "cpu"), ("float16", "auto")]:
        try:
            reduced = Predictor(output, "onnx", device, precision=precision)
            runs[f"{precision} on {reduced.device}"] = reduced.predict(list(held_back))
        except ModelError as error:
            notes.append(f"{precision} was not measured. {error}")
    return "\n\n".join([deviation_table(expected, runs), *notes])
