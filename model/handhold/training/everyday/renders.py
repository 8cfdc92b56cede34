"""Cache rendered scenes as labelled pictures."""

from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from handhold.synthetic.scenes import parts
from handhold.synthetic.scenes.layout import BARE, GRASP, lay_out
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.render import Scenes, render
from handhold.training.crops import on_plane
from handhold.training.everyday import labels
from handhold.training.everyday.labels import HandLabel, LabelledPicture

SIZE, CHUNK = 256, 8  # pixels; scenes rendered at once
VARIETY = 1024
MIX = (0.68, 0.06, 0.2, 0.06)  # grasps, reaching hands, bare hands, things alone
LEAST_VISIBLE = 0.004  # share of a scene; a hand that shows less is doubtful


def labelled(scene: Scenes) -> LabelledPicture:
    """Of one scene, without the batch axis."""
    visible = bool(scene.kind <= BARE and scene.visible[0] > LEAST_VISIBLE)
    meanings = np.full(256, labels.BACKGROUND, np.uint8)
    meanings[parts.HAND], meanings[parts.ARM] = labels.FIRST_HAND if visible else labels.DOUBTFUL, labels.ARM
    meanings[parts.FIRST_THING] = labels.HELD if scene.kind == GRASP else labels.BACKGROUND
    joints = (on_plane(scene.joints) / scene.tan + 1) * scene.image.shape[-1] / 2 - 0.5
    hands = [HandLabel.of_joints(joints.cpu().numpy(), float(~scene.left))] if visible else []
    return LabelledPicture(scene.image.permute(1, 2, 0).cpu().numpy(), meanings[scene.labels[0].cpu().numpy()], hands)


def cache_renders(material: Path, count: int, folder: Path, device: torch.device) -> None:
    """Render whichever of the first `count` scenes `folder` lacks."""
    paths = [folder / labels.RENDERS / f"{number:06}.safetensors" for number in range(count)]
    if not (missing := [path for path in paths if not path.exists()]):
        return
    torch.manual_seed(paths.index(missing[0]))
    library = Library(material, device, min(VARIETY, 8 + count), paths.index(missing[0]))
    for start in tqdm(range(0, len(missing), CHUNK), "renders", mininterval=10):
        scenes = render(library, lay_out(library, CHUNK, MIX), SIZE)
        for row, path in enumerate(missing[start : start + CHUNK]):
            labelled(scenes[row]).save(path)
