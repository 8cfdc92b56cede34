"""The parts that time a bundle beside the paper's network in eager PyTorch: `imported` on a CPU, and `gpu`.

Run as a module, this is that network as a peer. Its argument, if any, is an imported bundle. For each path on its
standard input it prints the seconds that the network took.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import torch

from handhold import Predictor
from handhold.arrays import Pixels
from handhold.backends import open_backend
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE, Bundle, shipped_folder
from handhold.bundle.templates import load_templates
from handhold.errors import ModelError
from handhold.export.deviation import deviation_table, distances
from handhold.images import load_image
from handhold.modeling.paper.config import PAPER, SIZE
from handhold.modeling.paper.network import PaperNetwork, load_paper_network, neighbour_tables
from handhold.modeling.registry import model_spec
from handhold_app.bench.harness import Contestant, eager_peers, race, timed

BATCH = 16  # the server's largest by default
LIMITS = {"float32": 0.05, "float16": 2.0}  # millimetres that the median joint may lie from the CPU's: rounding alone
CHECKED_IMAGES = 20  # more than a batch, so that a second, smaller batch follows


def read_crop(path: Path) -> Pixels:
    crop: Pixels = cv2.resize(load_image(path), (SIZE, SIZE)).astype("uint8")
    return crop


def untrained_network() -> PaperNetwork:
    """Random weights change no timing."""
    hand = HandModel.load(shipped_folder() / HAND_FILE)
    held = next(iter(load_templates(shipped_folder() / OBJECTS_FILE).values()))
    return PaperNetwork(PAPER, neighbour_tables([hand.faces], 778), neighbour_tables([held.faces], 1000)).eval()


def _check_is_paper(bundle: Bundle) -> None:
    if not model_spec(bundle.manifest.name).full_network:
        raise ModelError(f"{bundle.folder} is not the paper's model. Give a folder that `handhold import` wrote.")


def network_of(bundle: Bundle) -> PaperNetwork:
    _check_is_paper(bundle)
    return load_paper_network(bundle.folder / WEIGHTS_FILE)


def eager(network: PaperNetwork, device: str) -> Contestant:
    """The network alone, in float32, on one crop."""
    network.to(device)

    @torch.inference_mode()
    def run(crop: Pixels) -> None:
        inputs = {"image": torch.from_numpy(crop)[None], "number": torch.zeros(1, dtype=torch.long)}
        for output in network.serve({name: value.to(device) for name, value in inputs.items()}).values():
            output.cpu()

    return timed(read_crop, run)


def told_everything(predictor: Predictor) -> dict[str, object]:
    """The options that give a prediction what the authors' code is given."""
    return {"hand": "right", "object": next(iter(predictor.objects)), "wrist_depth": 0.5, "box": (0, 0, SIZE, SIZE)}


def _whole_prediction(predictor: Predictor) -> Contestant:
    return timed(read_crop, lambda crop: predictor.predict(crop, **told_everything(predictor)))


def imported(bundle: Bundle, images: Sequence[Path]) -> Iterator[str]:
    _check_is_paper(bundle)
    with ExitStack() as stack:
        entries = eager_peers(stack, bundle.folder)
        for precision in [precision for precision in bundle.precisions if precision != "float16"]:
            predictor = Predictor(bundle.folder, "onnx", "cpu", precision=precision)
            entries[f"A whole prediction, {precision}"] = _whole_prediction(predictor)
        yield race(entries, images)


def _checked_entries(bundle: Bundle, precision: str, device: str, images: Sequence[Path]) -> dict[str, Contestant]:
    backend = open_backend(bundle, "onnx", device, precision)
    predictor, paper = Predictor(bundle.folder, backend), model_spec(bundle.manifest.name).full_network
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
    """Check each precision against the CPU's results, then time it."""
    entries: dict[str, Contestant] = {}
    for precision in [precision for precision in bundle.precisions if precision in LIMITS]:
        entries |= _checked_entries(bundle, precision, device, list(dict.fromkeys(images))[:CHECKED_IMAGES])
        yield f"{precision} on {device} gives the CPU's joints within {LIMITS[precision]} mm, at the median."
    if model_spec(bundle.manifest.name).full_network:
        entries = {"The network alone, eager PyTorch": eager(network_of(bundle), device)} | entries
    yield race(entries, images)


if __name__ == "__main__":
    peer = eager(network_of(Bundle.open(Path(sys.argv[1]))) if sys.argv[1:] else untrained_network(), "cpu")
    for line in sys.stdin:
        print(peer(Path(line.rstrip("\n"))), flush=True)
