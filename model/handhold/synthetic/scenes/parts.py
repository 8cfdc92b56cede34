"""Turn a layout into coloured, textured meshes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from handhold.synthetic.scenes.chance import chance, log_uniform, uniform
from handhold.synthetic.scenes.layout import BARE, THINGS, Layout
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.skin import SHEET_GREY, skin_colours, skin_tones

NOTHING, HAND, ARM, FIRST_THING = range(4)  # pixel labels; thing i has FIRST_THING + i


@dataclass(frozen=True)
class Part:
    """One mesh in each of N scenes, in the camera's frame."""

    scene: Tensor  # (N,)
    vertices: Tensor  # (N, V, 3)
    normals: Tensor  # (N, V, 3)
    faces: Tensor  # (N, F, 3)
    uv: Tensor  # (N, V, 2)
    tint: Tensor  # (N, V or 1, 3), multiplies the texture
    texture: Tensor  # (N,)
    gloss: Tensor  # (N,)
    skin: Tensor  # (N,)
    label: Tensor  # (N or 1, V or 1)
    patch: Tensor  # (N or 1, V or 1)


def _wound(faces: Tensor, left: Tensor) -> Tensor:
    return torch.where(left[:, None, None], faces.flip(1), faces)


def arms(library: Library, layout: Layout) -> Part:
    scene, sources, device = torch.nonzero(layout.kind <= BARE)[:, 0], library.skin_sources, library.device
    count = len(scene)
    waves = library.rig.vertices[sources] @ (170 * torch.randn(count, 3, 9, device=device))
    bumps = (waves + uniform(0, 7, (count, 1, 9), device)).sin().unflatten(2, (3, 3)).sum(3) / 1.5
    dapple = (uniform(0, 0.35, (count, 1, 1), device) * (waves[..., :3] / 3 + 1).sin().sum(2, keepdim=True)).exp()
    label = torch.where(library.rig.vertices[sources, 1] > -0.012, HAND, ARM)[None]
    return Part(
        scene,
        layout.skin[scene][:, sources],
        layout.skin_normals[scene][:, sources] + uniform(0, 0.13, (count, 1, 1), device) * bumps,
        _wound(library.skin_faces, layout.left[scene]),
        library.skin_uv.expand(count, -1, -1),
        skin_colours(library.rig, count)[:, sources] * log_uniform(0.5, 1.2, (count, 1, 1), device) * dapple,
        library.any_texture("skin", count),
        uniform(0, 0.4, (count,), device),
        torch.ones(count, device=device),
        label,
        torch.zeros_like(label),
    )


def sleeves(library: Library, layout: Layout, bands: bool) -> Part:
    """Cloth from a cuff upwards, or with `bands` a watch strap: the arm, swollen there and sunk elsewhere."""
    device, sources = library.device, library.sleeve_sources
    scene = torch.nonzero((layout.kind <= BARE) & chance(0.15 if bands else 0.6, layout.kind.shape, device))[:, 0]
    count, rest = len(scene), library.rig.vertices[sources]
    start = -log_uniform(0.012, 0.05 if bands else 0.33, (count, 1), device)
    length = uniform(0.008, 0.03, (count, 1), device) if bands else 1
    waves = torch.randn(count, 3, 4, device=device) * rest.new_tensor([45, 110, 45])[:, None]
    folds = (rest @ waves).sin().mean(2)
    loose = uniform(0.002, 0.004 if bands else 0.016, (count, 1), device)
    swell = torch.where((rest[:, 1] < start) & (rest[:, 1] > start - length), loose * (1.1 + 0.8 * folds), -0.004)
    normals = layout.skin_normals[scene][:, sources]
    label = torch.full((1, 1), ARM, device=device)
    return Part(
        scene,
        layout.skin[scene][:, sources] + swell[..., None] * normals,
        normals + 0.3 * (rest @ waves).cos()[..., :3],
        _wound(library.sleeve_faces, layout.left[scene]),
        torch.stack([0.8 + 2 * (rest[:, 0] + rest[:, 2]), -2 * rest[:, 1]], 1).expand(count, -1, -1),
        torch.ones(count, 1, 3, device=device),
        library.any_texture("cloth", count),
        uniform(0, 1 if bands else 0.05, (count,), device),
        torch.zeros(count, device=device),
        label,
        torch.zeros_like(label),
    )


def things(library: Library, layout: Layout) -> Part:
    scene, slot = torch.nonzero(layout.present).T
    shape, rotation, shapes, device = (
        layout.shape[scene, slot],
        layout.rotation[scene, slot],
        library.shapes,
        library.device,
    )
    count = len(scene)
    body = slot == THINGS - 1
    head = body & chance(0.3, (count,), device)
    texture = torch.where(body, library.any_texture("cloth", count), library.texture_for(shape))
    tint = (0.2 * torch.randn(count, 1, 1, device=device) + 0.09 * torch.randn(count, 1, 3, device=device) + 0.1).exp()
    return Part(
        scene,
        layout.scale[scene, slot, None, None] * shapes.vertices[shape] @ rotation.mT
        + layout.translation[scene, slot, None],
        shapes.normals[shape] @ rotation.mT,
        shapes.faces[shape],
        shapes.uv[shape] * torch.where(head[:, None, None], tint.new_tensor([1, 0.2]), 1),
        torch.where(head[:, None, None], skin_tones(count, device) / (SHEET_GREY / 255) ** 2, tint),
        torch.where(head, library.any_texture("skin", count), texture),
        uniform(0, 1, (count,), device) * ~body,
        head.float(),
        FIRST_THING + slot[:, None],
        shapes.patches[shape],
    )
