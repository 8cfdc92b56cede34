"""Labelled images for training and evaluation, read in the layouts that they are published in. Imports no PyTorch."""

from collections.abc import Mapping
from pathlib import Path

from handhold.bundle.templates import Template
from handhold.datasets import dexycb, ho3d, photos
from handhold.datasets.frames import Dataset, Split
from handhold.errors import DataError
from handhold.mano import ManoModel


def open_dataset(root: Path, split: Split, mano: ManoModel | None, templates: Mapping[str, Template]) -> Dataset:
    """Whichever data set lies in `root`. Without `mano`, labels that are MANO's parameters give no vertices."""
    if (root / photos.LABELS_FILE).is_file():
        dataset = photos.open_photos(root, split)
    elif (root / "train.txt").is_file() or (root / "evaluation.txt").is_file():
        dataset = ho3d.open_ho3d(root, split, mano)
    elif (root / "calibration").is_dir() and any(root.glob(dexycb.SUBJECTS)):
        dataset = dexycb.open_dexycb(root, split, mano, templates)
    else:
        raise DataError(
            f"{root} is not a data set. Expected HO3D ({ho3d.LAYOUT}), DexYCB ({dexycb.LAYOUT}), "
            f"or a folder of images with a {photos.LABELS_FILE}."
        )
    if not len(dataset):
        raise DataError(f"{root} has no usable frames in its {split} split.")
    return dataset
