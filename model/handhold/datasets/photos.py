"""A folder of images with a labels.jsonl: one JSON object a line, in the conventions of the HTTP API."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from handhold.cameras import choose_camera
from handhold.datasets.frames import BoxedHand, BoxLabels, Dataset, Frame, Split, read_image, reading
from handhold.images import load_photo
from handhold.results import Side

LABELS_FILE = "labels.jsonl"
_SHAPES = {"rotation": (3, 3), "translation": (3,), "joints": (21, 3), "vertices": (778, 3), "box": (4,)}


def _side(label: dict[str, Any]) -> Side | None:
    side: Side | None = label.get("side")
    if side not in ("right", "left", None):
        raise ValueError("side must be right, left or null")
    return side


def _boxed_hand(label: dict[str, Any]) -> BoxedHand:
    joints = None
    if "joints_2d" in label:
        joints = np.array(label["joints_2d"], float).reshape(21, 2)
        joints[np.logical_not(label.get("visible", [True] * 21))] = np.nan
    box = np.array(label["box"], float).reshape(4)
    held_box = np.array(label["held_box"], float).reshape(4) if label.get("held_box") else None
    return BoxedHand(box, _side(label), label.get("holding"), held_box, joints, bool(label.get("hard")))


def _labels(line: str) -> dict[str, Any]:
    """The arguments of a `Frame`, but for its image."""
    label = json.loads(line)
    if "hands" in label:
        hands = [_boxed_hand(hand) for hand in label["hands"]]
        boxes = BoxLabels(hands, label.get("complete", True), "ycb" in label.get("tags", []))
        return {"name": str(label["image"]), "boxes": boxes}
    if isinstance(scan := label.get("object"), dict):  # named after its mesh's file, as `add-object` does by default
        label |= scan | {"object": Path(scan["mesh"]).stem}
    fx, fy, cx, cy = map(float, label["intrinsics"])
    arrays = {key: np.array(label[key], float).reshape(shape) for key, shape in _SHAPES.items() if label.get(key)}
    if "joints" in arrays and label.get("quality") != "estimated":  # an estimate's distance is not to be trusted
        arrays["wrist"] = arrays["joints"][0]
    named = {"name": str(label["image"]), "side": _side(label), "object": label.get("object")}
    return named | arrays | {"intrinsics": (fx, fy, cx, cy), "touching": label.get("touching")}


def _read_frame(root: Path, labels: dict[str, Any]) -> Frame:
    path = root / labels["name"]
    image = read_image(path)
    if "boxes" in labels:
        return Frame(
            image=image, intrinsics=choose_camera(load_photo(path, reduced=True), None).intrinsics, file=path, **labels
        )
    return Frame(image=image, file=path, **labels)


def open_photos(root: Path, split: Split) -> Dataset:
    """Every split is the whole folder."""
    readers = []
    for number, line in enumerate((root / LABELS_FILE).read_text().splitlines(), 1):
        if line.strip():
            with reading(root / LABELS_FILE, f"labels with `image`, and `hands` or `intrinsics`, at line {number}"):
                readers.append(partial(_read_frame, root, _labels(line)))
    return Dataset("photos", split, readers)


def write_photos(root: Path, frames: Sequence[Frame]) -> None:
    root.mkdir(parents=True, exist_ok=True)
    with (root / LABELS_FILE).open("w") as file:
        for number, frame in enumerate(frames):
            Image.fromarray(frame.image).save(root / f"{number:04}.png")
            label = {"image": f"{number:04}.png", "intrinsics": frame.intrinsics, "side": frame.side}
            arrays = {key: value.tolist() for key in _SHAPES if (value := getattr(frame, key)) is not None}
            file.write(json.dumps(label | {"object": frame.object, "touching": frame.touching} | arrays) + "\n")
