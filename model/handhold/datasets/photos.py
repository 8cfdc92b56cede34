"""A folder of images with a labels.jsonl: one JSON object a line, in the conventions of the HTTP API."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from handhold.datasets.frames import Dataset, Frame, Split, read_image, reading

LABELS_FILE = "labels.jsonl"
_SHAPES = {"rotation": (3, 3), "translation": (3,), "joints": (21, 3), "vertices": (778, 3)}


def _labels(line: str) -> dict[str, Any]:
    """The arguments of a `Frame`, but for its image."""
    label = json.loads(line)
    fx, fy, cx, cy = map(float, label["intrinsics"])
    if label.get("side") not in ("right", "left", None):
        raise ValueError("side must be right, left or null")
    arrays = {key: np.array(label[key], float).reshape(shape) for key, shape in _SHAPES.items() if label.get(key)}
    if "joints" in arrays and label.get("quality") != "estimated":  # an estimate's distance is not to be trusted
        arrays["wrist"] = arrays["joints"][0]
    named = {"name": str(label["image"]), "side": label.get("side"), "object": label.get("object")}
    return named | arrays | {"intrinsics": (fx, fy, cx, cy)}


def _read_frame(root: Path, labels: dict[str, Any]) -> Frame:
    return Frame(image=read_image(root / labels["name"]), **labels)


def open_photos(root: Path, split: Split) -> Dataset:
    """Every split is the whole folder."""
    readers = []
    for number, line in enumerate((root / LABELS_FILE).read_text().splitlines(), 1):
        if line.strip():
            with reading(root / LABELS_FILE, f"labels with `image` and `intrinsics`, at line {number}"):
                readers.append(partial(_read_frame, root, _labels(line)))
    return Dataset("photos", split, readers)


def write_photos(root: Path, frames: Sequence[Frame]) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with (root / LABELS_FILE).open("w") as file:
        for number, frame in enumerate(frames):
            Image.fromarray(frame.image).save(root / f"{number:04}.png")
            label = {"image": f"{number:04}.png", "intrinsics": frame.intrinsics, "side": frame.side}
            arrays = {key: value.tolist() for key in _SHAPES if (value := getattr(frame, key)) is not None}
            file.write(json.dumps(label | {"object": frame.object} | arrays) + "\n")
