"""The command line on a folder and on a video, from start to exit; rendering; and a training step."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from handhold.bundle.manifest import Bundle
from handhold.markdown import markdown
from handhold.video import Video

SCENES, BATCH, STEPS = 64, 16, 4


def _row(name: str, count: int, work: Callable[[], object]) -> tuple[object, ...]:
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return name, count, f"{seconds:.1f}", f"{count / seconds:.1f}"


def _predict_rows(bundle: Bundle, source: Path, kind: str, count: int, folder: Path) -> Iterator[tuple[object, ...]]:
    for name, output in [("JSON Lines", f"{kind}.jsonl"), ("JSON Lines, GLB and overlay", kind)]:
        arguments = ["-m", "handhold_app", "predict", source, "-o", folder / output, "--model", bundle.folder]
        command = [sys.executable, *map(str, arguments), "--device", "cpu"]
        run = partial(subprocess.run, command, check=True, capture_output=True)
        yield _row(f"`predict` on a {kind}, to {name}", count, run)


def _training_rows(material: Path, meshes: Path) -> Iterator[tuple[object, ...]]:
    import numpy as np
    import torch

    from handhold.modeling.compact.network import CompactNetwork
    from handhold.synthetic.scenes.layout import lay_out
    from handhold.synthetic.scenes.library import Library
    from handhold.synthetic.scenes.render import render
    from handhold.training.compact.batches import draw_batch
    from handhold.training.compact.losses import with_losses
    from handhold.training.compact.trainer import CompactTrainer
    from handhold.training.loop import Step
    from handhold.training.runs import load_meshes

    library = Library(material, torch.device("cpu"), 64)
    yield _row("Rendering scenes", SCENES, lambda: [render(library, lay_out(library, 4)) for _ in range(SCENES // 4)])
    hand, templates = load_meshes(meshes, library.names)
    model = with_losses(CompactNetwork(len(templates)), hand, list(templates.values()), library)
    batch = draw_batch(render(library, lay_out(library, BATCH)), library, BATCH)
    learn = partial(CompactTrainer(model, lambda _: batch, BATCH).learn, Step(0, 0.0, 0.0, np.random.default_rng(0)))
    learn()
    yield _row(f"Training all stages, in steps of {BATCH}", STEPS * BATCH, lambda: [learn() for _ in range(STEPS)])


def offline(bundle: Bundle, images: Sequence[Path], video: Path | None, material: Path | None) -> Iterator[str]:
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "in").mkdir()
        for number, path in enumerate(images):
            shutil.copyfile(path, folder / "in" / f"{number}{path.suffix}")
        rows = list(_predict_rows(bundle, folder / "in", "folder", len(images), folder))
        if video:
            rows += _predict_rows(bundle, video, "video", sum(1 for _ in Video(video)), folder)
    if material:
        rows += _training_rows(material, bundle.folder)
    yield markdown(["What", "Images", "Seconds", "Images a second"], rows)
