"""Render labelled scenes."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample, normalize

from handhold.modeling.layers.rotations import about_axis
from handhold.synthetic.scenes import parts
from handhold.synthetic.scenes.chance import chance, log_uniform, uniform
from handhold.synthetic.scenes.layout import BARE, PHOTO, Layout
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.optics import photograph
from handhold.synthetic.scenes.raster import rasterize
from handhold.synthetic.scenes.shading import Surfaces, shade

SCENE_SIZE = 288


@dataclass(frozen=True)
class Scenes:
    """B square images and their truth, in metres in the camera's frame. The image spans ±`tan` at unit depth."""

    image: Tensor  # (B, 3, S, S) uint8
    labels: Tensor  # (B, 2, S, S) uint8: each pixel's part, as in `parts`, and its surface patch
    visible: Tensor  # (B, 2) the shares of the image that show the hand and the handled thing
    tan: Tensor  # (B,)
    kind: Tensor  # (B,) as in `layout`
    left: Tensor  # (B,)
    vertices: Tensor  # (B, 778, 3); meaningless in a photograph
    joints: Tensor  # (B, 21, 3); in a photograph only their directions are known
    shape: Tensor  # (B, THINGS)
    rotation: Tensor  # (B, THINGS, 3, 3)
    translation: Tensor  # (B, THINGS, 3)

    def tensors(self) -> list[Tensor]:
        return [getattr(self, field.name) for field in fields(self)]

    @staticmethod
    def join(parts: list["Scenes"]) -> "Scenes":
        return Scenes(*map(torch.cat, zip(*(part.tensors() for part in parts), strict=True)))

    def __getitem__(self, rows: Tensor | slice | int) -> "Scenes":
        return Scenes(*(tensor[rows] for tensor in self.tensors()))


def _draw(library: Library, meshes: list[parts.Part], tan: Tensor, size: int) -> tuple[Surfaces, Tensor]:
    """What each pixel sees, and its labels (B, 2, S, S)."""
    smooth, flat, faces, start = [], [], [], 0
    for mesh in meshes:
        count, vertices = mesh.vertices.shape[:2]
        smooth.append(
            torch.cat([mesh.vertices, mesh.normals, mesh.tint.expand(-1, vertices, -1), mesh.uv], 2).flatten(0, 1)
        )
        whole = [value[:, None] for value in (mesh.scene, mesh.texture, mesh.skin, mesh.gloss)]
        flat.append(
            torch.stack([v.float().expand(count, vertices) for v in (*whole, mesh.label, mesh.patch)], 2).flatten(0, 1)
        )
        faces.append(
            (mesh.faces + (start + vertices * torch.arange(count, device=tan.device))[:, None, None]).flatten(0, 1)
        )
        start += count * vertices
    varying, fixed = torch.cat(smooth), torch.cat(flat)
    scene, depth = fixed[:, 0].long(), varying[:, 2:3]
    screen = torch.cat([(varying[:, :2] / (depth * tan[scene, None]) + 1) * (size / 2) - 0.5, depth], 1)
    covered, corners, weights = rasterize(screen, torch.cat(faces), scene, len(tan), size)
    position, normal, tint, uv = (varying[corners] * weights[..., None]).sum(0).split(3, 1)
    nearest = fixed[corners.gather(0, weights.argmax(0, keepdim=True))[0]]
    albedo = tint * library.sample(nearest[:, 1].long(), uv)
    images = torch.zeros(15, len(tan) * size * size, device=tan.device)
    images[:, covered] = torch.cat([position, normalize(normal, dim=1), albedo, nearest], 1).T
    images = images.view(15, -1, size, size).transpose(0, 1)
    return Surfaces(images[:, :3], images[:, 3:6], images[:, 6:9], images[:, 11:12], images[:, 12:13]), images[
        :, 13:
    ].byte()


def _placed(
    images: Tensor, zoom: Tensor, angle: Tensor, shift: Tensor, size: int, outside: str
) -> tuple[Tensor, Tensor]:
    """Resample `images`, half of them mirrored. Also returns the maps (B, 2, 3) from our places to theirs."""
    linear = about_axis(2, angle)[:, :2, :2] * zoom[:, None, None]
    linear[:, 0] *= torch.randn_like(zoom).sign()[:, None]
    maps = torch.cat([linear, shift[..., None]], 2)
    grid = affine_grid(maps, [len(images), 1, size, size], align_corners=False)
    return grid_sample(images / 255, grid, padding_mode=outside, align_corners=False), maps


def _backgrounds(library: Library, count: int, size: int) -> Tensor:
    device = library.device
    tiles = library.textures[library.any_texture("clutter", count)].permute(0, 3, 1, 2)
    angle = torch.randn(count, device=device) * torch.where(chance(0.3, (count,), device), 2, 0.1)
    zoom, shift = log_uniform(0.4, 1.3, (count,), device), uniform(-0.5, 0.5, (count, 2), device)
    image = _placed(tiles, zoom, angle, shift, size, "reflection")[0] ** 2
    image = torch.where(chance(0.15, (count, 1, 1, 1), device), image.flip(1), image)
    return (
        image
        * log_uniform(0.17, 2.0, (count, 1, 1, 1), device)
        * (0.1 * torch.randn(count, 3, 1, 1, device=device)).exp()
    )


def _photos(library: Library, backgrounds: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Real hands over `backgrounds`: the images, the hands' masks, landmarks (B, 21, 2) from −1 to 1, and sides."""
    count, device = len(backgrounds), library.device
    pixels, marks, left = library.photos
    rows = torch.randint(len(pixels), (count,), device=device)
    zoom, angle = log_uniform(0.7, 1.3, (count,), device), uniform(-torch.pi, torch.pi, (count,), device)
    shift = uniform(-0.15, 0.15, (count, 2), device)
    photos, maps = _placed(pixels[rows], zoom, angle, shift, backgrounds.shape[-1], "border")
    landmarks = (marks[rows] - shift[:, None]) @ maps[..., :2] / zoom[:, None, None] ** 2
    mirrored = maps[:, 0, 0] * maps[:, 1, 1] < maps[:, 0, 1] * maps[:, 1, 0]
    inner = (2.5 * avg_pool2d(photos[:, 3:], 7, 1, 3, count_include_pad=False) - 1.5).clamp(0, 1)
    tint = (0.1 * torch.randn(count, 3, 1, 1, device=device)).exp() * log_uniform(0.4, 1.4, (count, 1, 1, 1), device)
    images = torch.lerp(backgrounds, photos[:, :3] ** 2 * tint, inner.maximum(chance(0.15, (count, 1, 1, 1), device)))
    return images, inner[:, 0] > 0.5, landmarks, left[rows] ^ mirrored


def _meshes(library: Library, layout: Layout) -> list[parts.Part]:
    return [
        parts.arms(library, layout),
        parts.sleeves(library, layout, bands=False),
        parts.sleeves(library, layout, bands=True),
        parts.things(library, layout),
    ]


@torch.no_grad()
def render_depth(library: Library, layout: Layout, size: int) -> Tensor:
    """The z (B, S, S) of what the next `render` of `layout` will show, and 0 where that is the background."""
    with torch.random.fork_rng():  # Sleeves are drawn by chance, and must be the same in both.
        return _draw(library, _meshes(library, layout), layout.tan, size)[0].position[:, 2]


@torch.no_grad()
def render(library: Library, layout: Layout, size: int = SCENE_SIZE) -> Scenes:
    count, device, rig = len(layout.kind), library.device, library.rig
    surfaces, labels = _draw(library, _meshes(library, layout), layout.tan, size)
    handled = library.shapes.vertices[layout.shape[:, 0]] @ layout.rotation[:, 0].mT + layout.translation[:, :1]
    far = 100.0  # puts an absent caster outside every shadow map
    casters = [layout.skin + far * (layout.kind > BARE)[:, None, None], handled + far * ~layout.present[:, :1, None]]
    lit = shade(surfaces, torch.cat(casters, 1), layout.centre)
    coverage = (labels[:, :1] > 0).float()
    exposure = log_uniform(0.33, 2.3, (count, 1, 1, 1), device)
    background = _backgrounds(library, count, size)

    vertices = layout.skin[:, rig.mesh_indices]
    joints, left = rig.regressor @ vertices, layout.left.clone()
    if len(rows := torch.nonzero(layout.kind == PHOTO)[:, 0]):
        background[rows], mask, landmarks, left[rows] = _photos(library, background[rows])
        labels[rows, 0] += (mask & (labels[rows, 0] == parts.NOTHING)) * parts.HAND
        joints[rows] = torch.cat([landmarks * layout.tan[rows, None, None], torch.ones_like(landmarks[..., :1])], 2) * 2
    image = (photograph(lit * exposure, coverage, background) * 255).round().byte()
    visible = torch.stack([(labels[:, 0] == part).float().mean((1, 2)) for part in (parts.HAND, parts.FIRST_THING)], 1)
    things = (layout.shape, layout.rotation, layout.translation)
    return Scenes(image, labels, visible, layout.tan, layout.kind, left, vertices, joints, *things)
