"""DexYCB (Chao et al. 2021): the s0 split, with the paper's choice of frames."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from scipy.spatial.distance import cdist
from tqdm import tqdm

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.datasets.frames import Dataset, Frame, Split, read_image, reading
from handhold.errors import DataError
from handhold.mano import ManoModel
from handhold.results import Camera

LAYOUT = "calibration/, beside DATE-subject-NN/ with SEQUENCE/meta.yml and SEQUENCE/CAMERA/"
SUBJECTS = "*-subject-[0-9][0-9]"
WIDTH, HEIGHT = 640, 480
NEAR = 0.01  # metres from some joint to some vertex of the object
TIP_VERTICES = (745, 317, 444, 556, 673)  # manopth's, for a right hand. Ours are HO3D's, up to 5 mm away
CLASSES = (  # from class 1 on
    "002_master_chef_can",
    "003_cracker_box",
    "004_sugar_box",
    "005_tomato_soup_can",
    "006_mustard_bottle",
    "007_tuna_fish_can",
    "008_pudding_box",
    "009_gelatin_box",
    "010_potted_meat_can",
    "011_banana",
    "019_pitcher_base",
    "021_bleach_cleanser",
    "024_bowl",
    "025_mug",
    "035_power_drill",
    "036_wood_block",
    "037_scissors",
    "040_large_marker",
    "051_large_clamp",
    "052_extra_large_clamp",
    "061_foam_brick",
)


@dataclass(frozen=True)
class _Recording:
    """One sequence as one camera saw it."""

    folder: Path
    camera: Camera
    template: Template
    grasped: int  # the object's place among those on the table
    shape: Floats  # (10,) MANO's

    def keeps(self, path: Path) -> bool:
        with reading(path, "DexYCB's labels"), np.load(path) as labels:
            joints, pose = labels["joint_3d"][0], labels["pose_y"][self.grasped]
        vertices = self.template.vertices @ pose[:, :3].T + pose[:, 3]
        points = np.vstack([joints, vertices])
        if points[:, 2].min() <= 0:  # a frame without a hand has −1 for its joints
            return False
        places = self.camera.project(points)
        return bool(places.min() >= 0 and (places <= (WIDTH, HEIGHT)).all() and cdist(joints, vertices).min() <= NEAR)

    def frame(self, number: str, mano: ManoModel | None) -> Frame:
        path = self.folder / f"labels_{number}.npz"
        with reading(path, "DexYCB's labels"), np.load(path) as labels:
            joints, pose, hand = labels["joint_3d"][0], labels["pose_y"][self.grasped], labels["pose_m"][0]
        return Frame(
            "/".join([*self.folder.parts[-3:], number]),
            read_image(self.folder / f"color_{number}.jpg"),
            self.camera.intrinsics,
            "right",
            self.template.name,
            pose[:, :3],
            pose[:, 3],
            joints[0],
            joints,
            mano.mesh(mano.from_components(hand[:48]), self.shape, hand[48:]) if mano else None,
            tip_vertices=TIP_VERTICES,
        )


def _read_yaml(path: Path) -> Any:
    """Every value as text. This loader ignores the files' Python tags, and so builds no objects."""
    return yaml.load(path.read_bytes(), yaml.BaseLoader)


def _read_camera(path: Path) -> Camera:
    with reading(path, "a camera's calibration"):
        fx, fy, cx, cy = map(float, map(_read_yaml(path)["color"].get, ("fx", "fy", "ppx", "ppy")))
    return Camera(WIDTH, HEIGHT, (fx, fy, cx, cy), assumed=False)


def _sequences(root: Path, split: Split) -> Iterator[Path]:
    """s0 holds out every fifth sequence of each subject: the first two subjects' for val, the others' for test."""
    for subject in sorted(root.glob(SUBJECTS)):
        held_out = "val" if int(subject.name[-2:]) <= 2 else "test"
        for index, sequence in enumerate(sorted(path for path in subject.iterdir() if path.is_dir())):
            if split == (held_out if index % 5 == 4 else "train"):
                yield sequence


def _recordings(root: Path, split: Split, templates: Mapping[str, Template]) -> Iterator[_Recording]:
    read_camera = cache(_read_camera)
    for sequence in _sequences(root, split):
        with reading(sequence / "meta.yml", "a sequence's description"):
            meta = _read_yaml(sequence / "meta.yml")
            if meta["mano_sides"][0] != "right":
                continue
            grasped = int(meta["ycb_grasp_ind"])
            name = CLASSES[int(meta["ycb_ids"][grasped]) - 1]
            calibration = root / "calibration" / f"mano_{meta['mano_calib'][0]}" / "mano.yml"
        if name not in templates:
            raise DataError(f"{sequence} shows {name}, which the model does not know.")
        with reading(calibration, "a hand's shape"):
            shape = np.array(_read_yaml(calibration)["betas"], float)
        for folder in sorted(path for path in sequence.glob("[0-9]*") if path.is_dir()):
            camera = read_camera(root / "calibration" / "intrinsics" / f"{folder.name}_{WIDTH}x{HEIGHT}.yml")
            yield _Recording(folder, camera, templates[name], grasped, shape)


def open_dexycb(root: Path, split: Split, mano: ManoModel | None, templates: Mapping[str, Template]) -> Dataset:
    """Right hands, with every joint and object vertex in view and some joint within 1 cm of the object."""
    readers = [
        partial(recording.frame, path.stem.removeprefix("labels_"), mano)
        for recording in tqdm(list(_recordings(root, split, templates)), "Choosing frames", delay=2)
        for path in sorted(recording.folder.glob("labels_*.npz"))
        if recording.keeps(path)
    ]
    return Dataset("dexycb", split, readers)
