"""One request at a time, through each interface, beside MediaPipe and the paper's network."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from PIL import Image

from handhold import Predictor
from handhold.backends import WatchedBackend, open_backend
from handhold.bundle.manifest import Bundle
from handhold.errors import ModelError
from handhold.formats import to_json
from handhold.images import load_image
from handhold_app.bench.harness import TURN, Contestant, eager_peers, handhold_server, mediapipe_peer, race, timed


def _outside_the_network(bundle: Bundle) -> Contestant:
    rounds: list[float] = []
    backend = WatchedBackend(open_backend(bundle, "auto", "cpu"), lambda _, seconds: rounds.append(seconds))
    predictor = Predictor(bundle.folder, backend)
    whole = timed(Path.read_bytes, lambda body: to_json(predictor.predict(body)))

    def run(path: Path) -> float:
        rounds.clear()
        return whole(path) - sum(rounds)

    return run


@cache
def _enlarged(path: Path, megapixels: int) -> bytes:
    file, side = io.BytesIO(), round(1000 * megapixels**0.5)
    Image.fromarray(load_image(path)).resize((side, side)).save(file, "JPEG", quality=90)
    return file.getvalue()


def latency(bundle: Bundle, images: Sequence[Path], paper: bool, mediapipe: Path | None) -> Iterator[str]:
    with ExitStack() as stack:
        served = stack.enter_context(handhold_server(bundle.folder))
        entries = {f"HTTP, {k.upper()}": timed(Path.read_bytes, served.post(k)) for k in ("json", "glb", "png")}
        entries["HTTP, JSON, `object=none`"] = timed(Path.read_bytes, served.post("json", object="none"))
        try:
            entries["HTTP, JSON, int8"] = timed(
                Path.read_bytes, stack.enter_context(handhold_server(bundle.folder, "int8")).post("json")
            )
        except ModelError:
            yield "This bundle or this CPU has no int8."
        entries["Python"] = timed(Path.read_bytes, Predictor(bundle.folder, device="cpu").predict)
        entries["Outside the network: decode, crops, fit, contact, JSON"] = _outside_the_network(bundle)
        if mediapipe:
            entries["MediaPipe Hands, in process, hand only"] = stack.enter_context(mediapipe_peer(mediapipe))
        if paper:
            entries |= eager_peers(stack)
        yield race(entries, images)
        yield f"The server was ready in {served.start_seconds:.1f} s and held at most {served.peak_megabytes():.0f} MB."
        sizes = {
            "HTTP, JSON, as given": entries["HTTP, JSON"],
            "Enlarged to 3 megapixels": timed(lambda path: _enlarged(path, 3), served.post("json")),
            "Enlarged to 12 megapixels": timed(lambda path: _enlarged(path, 12), served.post("json")),
            "Decoding that JPEG alone, in full": timed(lambda path: _enlarged(path, 12), load_image),
        }
        yield race(sizes, images[:: len(images) // (4 * TURN) + 1])
