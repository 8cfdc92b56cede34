"""The paper's network in eager PyTorch, and the part that times an `imported` bundle beside it on a CPU.

Run as a module, this is that network as a peer. Its argument, if any, is an imported bundle. For each path on its
standard input it prints the seconds that the network took.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import cv2
import torch

from handhold import Predictor
from handhold.arrays import Pixels
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE, Bundle, shipped_folder
from handhold.bundle.templates import load_templates
from handhold.errors import ModelError
from handhold.images import load_image
from handhold.modeling.paper.config import PAPER, SIZE
from handhold.modeling.paper.network import PaperNetwork, load_paper_network, neighbour_tables
from handhold.modeling.registry import model_spec
from handhold_app.bench.harness import Contestant, eager_peers, race, timed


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


def eager(network: PaperNetwork, device: str) -> Callable[[Pixels], None]:
    """The network alone, in float32, on one crop."""
    network.to(device)

    @torch.inference_mode()
    def run(crop: Pixels) -> None:
        inputs = {"image": torch.from_numpy(crop)[None], "number": torch.zeros(1, dtype=torch.long)}
        for output in network.serve({name: value.to(device) for name, value in inputs.items()}).values():
            output.cpu()

    return run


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


if __name__ == "__main__":
    network = network_of(Bundle.open(Path(sys.argv[1]))) if sys.argv[1:] else untrained_network()
    peer = timed(read_crop, eager(network, "cpu"))
    for line in sys.stdin:
        print(peer(Path(line.rstrip("\n"))), flush=True)
