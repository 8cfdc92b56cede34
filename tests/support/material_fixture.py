"""A tiny folder of training material that needs no download: the shipped templates, painted with noise."""

import json

import numpy as np
import pytest

from handhold.bundle.manifest import OBJECTS_FILE, shipped_folder
from handhold.bundle.templates import Template, load_templates


@pytest.fixture(scope="session")
def material(tmp_path_factory):
    import torch
    import trimesh
    from PIL import Image
    from safetensors.torch import save_file

    from handhold.modeling.layers.mobile import MobileEncoder
    from handhold.synthetic.assets.material import generate_grasps, made_up_shape, save_shapes
    from handhold.synthetic.assets.photos import save_photos
    from handhold.synthetic.scenes.grasps import Grasper, Grasps
    from handhold.synthetic.scenes.rig import RIG_FILE, Rig
    from handhold.synthetic.scenes.textures import SIZE

    folder, rng = tmp_path_factory.mktemp("material"), np.random.default_rng(0)
    torch.manual_seed(0)
    templates = load_templates(shipped_folder() / OBJECTS_FILE)
    for kind, names in [("textures", templates), ("backgrounds", ["room"])]:
        (folder / kind).mkdir()
        for name in names:
            Image.fromarray(rng.integers(0, 255, (6, 6, 3), np.uint8)).resize((SIZE, SIZE)).save(
                folder / kind / f"{name}.jpg"
            )
    meshes = [trimesh.Trimesh(t.vertices, t.faces) for t in templates.values()] + [
        made_up_shape(rng),
        made_up_shape(rng),
    ]
    save_shapes(meshes, [0.5 + 3 * mesh.vertices[:, :2] for mesh in meshes], folder)
    (folder / "objects.json").write_text(json.dumps(list(templates)))
    grasper, solids = (
        Grasper(Rig.load(RIG_FILE)),
        [*templates.values(), *(Template("", m.vertices, m.faces) for m in meshes[-2:])],
    )
    Grasps.join([generate_grasps(grasper, n, solids[n], 12) for n in (4, 13, 21, 22)]).save(folder / "grasps.npz")
    photos = rng.integers(0, 255, (3, 100, 100, 3), np.uint8)
    save_photos(
        photos, photos[..., 0] | 255, rng.uniform(-0.5, 0.5, (3, 21, 2)).astype(np.float32), np.zeros(3, bool), folder
    )
    for name, encoder in [("hand", MobileEncoder(24, 64)), ("imagenet", MobileEncoder(32, 96))]:
        for module in encoder.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = 1
        encoder(torch.rand(2, 3, 96, 96))
        save_file(encoder.state_dict(), folder / f"{name}_encoder.safetensors")
    return folder
