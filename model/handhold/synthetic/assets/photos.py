"""Cut out photographs of bare hands on plain backgrounds, and label them with MediaPipe's landmark network."""

import io
import math
import zipfile
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import affine_grid, grid_sample

from handhold.arrays import Floats, Pixels
from handhold.geometry.skeleton import PARENTS
from handhold.modeling.compact.verifier import HandVerifier

SIZE = 100


def _label(teacher: HandVerifier, photo: Pixels) -> tuple[Floats, bool] | None:
    """Landmarks (21, 2) from −1 to 1 and whether the hand is left; None unless the mirror image agrees."""
    image = torch.tensor(photo).permute(2, 0, 1).expand(2, -1, -1, -1) / 255
    centre, half = torch.zeros(2), 1.0
    for _ in range(2):
        linear = -half * torch.stack([torch.eye(2), torch.diag(torch.tensor([-1.0, 1]))])
        grid = affine_grid(
            torch.cat([linear, centre.expand(2, 2)[..., None]], 2), [2, 3, 224, 224], align_corners=False
        )
        landmarks, presence, right = teacher.landmarks(
            grid_sample(image, grid, padding_mode="border", align_corners=False)
        )
        both = landmarks @ linear + centre
        low, high = both.mean(0).aminmax(dim=0)
        centre, half = (low + high) / 2, 0.85 * float((high - low).max())
    if (
        presence.min() < 0.8
        or (right[0] - right[1]).abs() < 0.6
        or (both[0] - both[1]).norm(dim=1).mean() > 0.06 * half
    ):
        return None
    return both.mean(0).numpy(), bool(right[0] < 0.5)


def _coverage(photo: Pixels, landmarks: Floats) -> Pixels:
    """255 on the hand and arm, by GrabCut from the skeleton and from how colourful each pixel is."""
    colourful = cv2.cvtColor(photo, cv2.COLOR_RGB2LAB)[..., 1:].astype(np.float32).sum(2) - 256
    bones = np.zeros((SIZE, SIZE), np.uint8)
    pixels = ((landmarks + 1) * SIZE / 2).astype(np.int32)
    cv2.polylines(bones, list(np.stack([pixels, pixels[list(PARENTS)]], 1)), False, (1,))
    threshold = (np.median(colourful[bones > 0]) + np.median(colourful)) / 2
    marks = np.where(colourful > threshold, cv2.GC_PR_FGD, cv2.GC_PR_BGD).astype(np.uint8)
    distance = cv2.distanceTransform(1 - bones, cv2.DIST_L2, 3)
    marks[(distance > 10) & (np.arange(SIZE)[:, None] < pixels[0, 1] - 4)] = cv2.GC_BGD
    marks[(bones > 0) & (colourful > threshold)] = cv2.GC_FGD
    cv2.grabCut(photo, marks, (0, 0, SIZE, SIZE), np.zeros((1, 65)), np.zeros((1, 65)), 1, cv2.GC_INIT_WITH_MASK)
    return (marks & 1) * np.uint8(255)


def save_photos(photos: Pixels, coverage: Pixels, landmarks: Floats, left: NDArray[np.bool_], output: Path) -> None:
    """Write the photographs as one sheet of eight columns, and their labels."""
    columns = np.resize(photos, (8, math.ceil(len(photos) / 8) * SIZE, SIZE, 3))
    Image.fromarray(np.hstack(list(columns))).save(output / "photos.jpg", quality=93)
    np.savez_compressed(output / "photos.npz", coverage=coverage, landmarks=landmarks, left=left)


def label_photos(archive: Path, teacher: HandVerifier, output: Path) -> int:
    """Write the usable photographs of a zip file to the folder `output`, and return their number."""
    rows = []
    with zipfile.ZipFile(archive) as files:
        for name in files.namelist():
            photo = np.array(Image.open(io.BytesIO(files.read(name))).convert("RGB").resize((SIZE, SIZE)))
            if label := _label(teacher, photo):
                rows.append((photo, _coverage(photo, label[0]), *label))
    photos, coverage, landmarks, left = map(np.array, zip(*rows, strict=True))
    save_photos(photos, coverage, landmarks, left, output)
    return len(rows)
