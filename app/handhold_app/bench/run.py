"""The benchmark's rounds and its table."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from handhold import Predictor
from handhold.images import load_image
from handhold_app.bench import contestants
from handhold_app.bench.contestants import Contestant, timed, twelve_megapixels

TURN = 10  # images in each contestant's turn; they alternate so that a slow spell of the machine hits all alike


def _table(entries: Mapping[str, Contestant], images: Sequence[Path]) -> str:
    """Ratios are to the first entry's median."""
    times: dict[str, list[float]] = {name: [] for name in entries}
    for start in range(0, len(images), TURN):
        for name, contestant in entries.items():
            contestant(images[start])  # warms the caches
            times[name] += [1000 * contestant(path) for path in images[start : start + TURN]]
    first = np.median(next(iter(times.values())))
    rows = [
        f"| {name} | {len(ms)} | {np.median(ms):.1f} | {np.percentile(ms, 99):.1f} | {np.median(ms) / first:.2f} |"
        for name, ms in times.items()
    ]
    return "\n".join(["| What | n | Median, ms | p99, ms | Ratio |", "|---|---|---|---|---|", *rows])


def bench(model: Path, images: Sequence[Path], paper: bool, mediapipe: Path | None) -> Iterator[str]:
    with ExitStack() as stack:
        served, predictor = stack.enter_context(contestants.server(model)), Predictor(model, device="cpu")
        entries = {
            f"HTTP, {kind.upper()}": timed(Path.read_bytes, served.post(kind)) for kind in ("json", "glb", "png")
        }
        entries["Python"] = timed(Path.read_bytes, predictor.predict)
        if mediapipe:
            entries["MediaPipe Hands, in process, hand only"] = stack.enter_context(contestants.mediapipe(mediapipe))
        if paper:
            entries["The paper's network, eager PyTorch"] = contestants.paper_in_eager_pytorch(predictor)
        yield _table(entries, images)
        yield f"The server was ready in {served.start_seconds:.1f} s and held at most {served.peak_megabytes():.0f} MB."
        large = {
            "HTTP, JSON, enlarged to 12 megapixels": timed(twelve_megapixels, served.post("json")),
            "Decoding that JPEG alone": timed(twelve_megapixels, load_image),
        }
        yield _table(large, images[: 2 * TURN])
