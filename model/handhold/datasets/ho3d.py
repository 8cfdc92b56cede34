"""HO3D v2 and v3 (Hampali et al. 2020), whose labels are in OpenGL's axes and MANO's joint order."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import orjson
from scipy.spatial.transform import Rotation

from handhold.arrays import Floats
from handhold.datasets.frames import Dataset, Frame, Split, read_image, reading
from handhold.errors import DataError
from handhold.geometry.skeleton import FROM_MANO_ORDER
from handhold.mano import ManoModel
from handhold.pickles import load_arrays

LAYOUT = "train.txt or evaluation.txt, beside train/ or evaluation/ with SEQUENCE/rgb/ and SEQUENCE/meta/"
FLIP = np.array([1.0, -1.0, -1.0])  # between OpenGL's axes and OpenCV's
_MANO_KEYS = ("handPose", "handBeta", "handTrans")
_KEYS = ("camMat", "objName", "objRot", "objTrans", "handJoints3D", "handBoundingBox", *_MANO_KEYS)


def _read_frame(image: Path, mano: ManoModel | None, joints: Floats | None, vertices: Floats | None) -> Frame:
    """`joints` and `vertices` are an evaluation frame's separate labels, in HO3D's conventions."""
    sequence = image.parents[1]
    path = sequence / "meta" / f"{image.stem}.pkl"
    with reading(path, "HO3D's labels"), path.open("rb") as file:
        labels = {key: value for key, value in load_arrays(file, _KEYS).items() if value is not None}
        if "objRot" not in labels or "handJoints3D" not in labels:
            raise DataError(f"{path} has no labels. Remove {sequence.name}/{image.stem} from the list of frames.")
        (fx, _, cx), (_, fy, cy), _ = labels["camMat"].tolist()
        given = labels["handJoints3D"].reshape(-1, 3)  # only the wrist in the evaluation split
        joints = given if len(given) == 21 else joints
        if mano and "handPose" in labels:
            vertices = mano.mesh(*(labels[key].ravel() for key in _MANO_KEYS))
        return Frame(
            f"{sequence.name}/{image.stem}",
            read_image(image),
            (fx, fy, cx, cy),
            "right",
            labels["objName"],
            FLIP[:, None] * Rotation.from_rotvec(labels["objRot"].ravel().astype(float)).as_matrix(),
            FLIP * labels["objTrans"].ravel(),
            FLIP * given[0],
            None if joints is None else FLIP * joints[FROM_MANO_ORDER],
            None if vertices is None else FLIP * vertices,
            np.reshape(labels["handBoundingBox"], (2, 2)) if "handBoundingBox" in labels else None,
        )


def _separate_labels(path: Path, frames: int, points: int) -> Sequence[Floats | None]:
    if not path.is_file():
        return [None] * frames
    with reading(path, f"{points} points for each of the {frames} listed frames"):
        return list(np.array(orjson.loads(path.read_bytes())).reshape(frames, points, 3))


def open_ho3d(root: Path, split: Split, mano: ManoModel | None) -> Dataset:
    """In the order of the split's list, which is the challenge's. v2's images are PNG files and v3's JPEG."""
    if split == "val":
        raise DataError("HO3D has no val split. Use train or test.")
    part = "train" if split == "train" else "evaluation"
    with reading(root / f"{part}.txt", "HO3D's list of frames, one SEQUENCE/NUMBER a line"):
        names = (line.split("/") for line in (root / f"{part}.txt").read_text().split())
        stems = [root / part / sequence / "rgb" / number for sequence, number in names]
        suffix = ".png" if stems[0].with_suffix(".png").is_file() else ".jpg"
    if not stems[0].with_suffix(suffix).is_file():
        raise DataError(f"Neither {stems[0]}.png nor .jpg exists. HO3D has {LAYOUT}.")
    joints = _separate_labels(root / f"{part}_xyz.json", len(stems), 21)
    vertices = _separate_labels(root / f"{part}_verts.json", len(stems), 778)
    readers = [
        partial(_read_frame, stem.with_suffix(suffix), mano, *labels)
        for stem, *labels in zip(stems, joints, vertices, strict=True)
    ]
    return Dataset("ho3d_v2" if suffix == ".png" else "ho3d_v3", split, readers)


def write_submission(path: Path, joints: Floats, vertices: Floats) -> None:
    """The challenge's zip file, from joints (N, 21, 3) and vertices (N, 778, 3) in our conventions."""
    arrays = [(FLIP * points).round(5) for points in (joints[:, np.argsort(FROM_MANO_ORDER)], vertices)]
    with ZipFile(path, "w", ZIP_DEFLATED) as archive:
        archive.writestr(
            "pred.json", orjson.dumps(list(map(np.ascontiguousarray, arrays)), option=orjson.OPT_SERIALIZE_NUMPY)
        )
