"""Check the GPU path against the CPU's results, and time it beside eager PyTorch."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from handhold import Predictor
from handhold.backends import open_backend
from handhold.bundle.manifest import Bundle
from handhold.errors import ModelError
from handhold.export.deviation import deviation_table, distances
from handhold.modeling.registry import model_spec
from handhold_app.bench.paper import eager, network_of, read_crop, told_everything
from handhold_app.bench.timing import Contestant, race, timed

BATCH = 16
LIMITS = {"float32": 0.05, "float16": 2.0}  # millimetres, of the median deviation


def _entries(bundle: Bundle, precision: str, device: str, images: Sequence[Path]) -> dict[str, Contestant]:
    backend = open_backend(bundle, "onnx", device, precision)
    predictor, paper = Predictor(bundle.folder, backend), model_spec(bundle.manifest.name).needs_guide
    options, crops = told_everything(predictor) if paper else {}, [read_crop(path) for path in images]
    exact = Predictor(bundle.folder, "onnx", "cpu")
    # One by one and together: every batch size, with other images each time, as a stale buffer would not survive.
    expected = 2 * [exact.predict(crop, **options) for crop in crops]
    found = [predictor.predict(crop, **options) for crop in crops] + predictor.predict(list(crops), **options)
    joints = distances(expected, found).joints
    if not (len(joints) and np.median(joints) <= LIMITS[precision]):
        raise ModelError(f"The check failed.\n{deviation_table(expected, {f'{precision} on {device}': found})}")

    def each(batch: Contestant) -> Contestant:
        return lambda path: batch(path) / BATCH

    entries = {
        f"{precision}: a whole prediction": timed(read_crop, lambda crop: predictor.predict(crop, **options)),
        f"{precision}: each of {BATCH}": each(timed(read_crop, lambda c: predictor.predict([c] * BATCH, **options))),
    }
    if paper:

        def network(count: int) -> Contestant:
            number = np.zeros((), np.int64)
            return timed(read_crop, lambda crop: backend.run([("paper", {"image": crop, "number": number})] * count))

        entries[f"{precision}: the network alone"] = network(1)
        entries[f"{precision}: the network alone, each of {BATCH}"] = each(network(BATCH))
    return entries


def gpu(bundle: Bundle, images: Sequence[Path], device: str = "cuda") -> Iterator[str]:
    entries: dict[str, Contestant] = {}
    for precision in [precision for precision in bundle.precisions if precision in LIMITS]:
        entries |= _entries(bundle, precision, device, list(dict.fromkeys(images))[:20])
        yield f"{precision} on {device} gives the CPU's joints within {LIMITS[precision]} mm, at the median."
    if model_spec(bundle.manifest.name).needs_guide:
        entries = {"The network alone, eager PyTorch": eager(network_of(bundle), device)} | entries
    yield race(entries, images)
