"""A user's scan: its surface in metres, and the colour of each point on it."""

from dataclasses import dataclass
from pathlib import Path

import igl
import numpy as np
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.color import to_rgba, uv_to_color
from trimesh.visual.material import PBRMaterial

from handhold.arrays import Floats, Ints
from handhold.errors import InputError
from handhold.training.add_object.scan_files import open_scan_files

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "in": 0.0254}
SHORTEST, LONGEST = 0.03, 0.5  # metres, of an object's longest side
MAX_BARE_SHARE = 0.1  # of the surface may have no colours, as filled holes do
DARKEST_DEFAULT = 0.39  # sRGB; exporters give a mesh without colours a material from this grey up to white
DEFAULT_FACTORS = (0.4, 0.8)  # the greys that trimesh and Blender leave in a glTF material beside its real colours
WHITE = np.ones(3)


def _to_linear(srgb: Floats) -> Floats:
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def _to_srgb(linear: Floats) -> Floats:
    return np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear.clip(0) ** (1 / 2.4) - 0.055)


def _rgb(colours: object) -> Floats:
    """(..., 3) from 0 to 1, of colours in any of trimesh's forms."""
    return np.asarray(to_rgba(colours)[..., :3] / 255)


@dataclass(frozen=True)
class Paint:
    """The colours of one part of a scan. As in glTF, those that it has multiply, in linear RGB from 0 to 1."""

    material: Floats | None = None  # (3,)
    corners: Floats | None = None  # (F, 3, 3), from the colours of vertices or faces
    texture: Image.Image | None = None
    uv: Floats | None = None  # (F, 3, 2) with v up

    @property
    def plain(self) -> bool:
        """Whether the material's colour is all that it has."""
        return self.texture is None and self.corners is None

    @property
    def blank(self) -> bool:
        """Whether it is all one grey or white."""
        if self.texture is not None:
            return False
        colours = _to_srgb(self._factor * (1 if self.corners is None else self.corners))
        return bool(colours.min() >= DARKEST_DEFAULT and np.ptp(colours) < 1 / 255)

    @property
    def _factor(self) -> Floats:
        if self.material is None or any(
            np.allclose(self.material, grey) and not self.plain for grey in DEFAULT_FACTORS
        ):
            return WHITE
        return self.material

    def at(self, faces: Ints, weights: Floats) -> Floats:
        """sRGB (N, 3) from 0 to 1, at the barycentric `weights` (N, 3) of the part's `faces` (N,)."""
        linear = np.tile(self._factor, (len(faces), 1))
        if self.corners is not None:
            linear *= np.einsum("nk,nkc->nc", weights, self.corners[faces])
        if self.texture is not None and self.uv is not None:
            linear *= _to_linear(_rgb(uv_to_color(np.einsum("nk,nkc->nc", weights, self.uv[faces]), self.texture)))
        return _to_srgb(linear)


@dataclass(frozen=True)
class Scan:
    mesh: trimesh.Trimesh  # the faces of every part in turn
    paints: list[Paint]  # of each part
    ends: Ints  # (parts,) the number of the face after each part's last

    def colours_near(self, points: Floats) -> Floats:
        """sRGB (N, 3) from 0 to 255 of the surface's nearest points to `points` (N, 3)."""
        vertices, faces = np.asarray(self.mesh.vertices), np.asarray(self.mesh.faces)
        _, face, nearest = igl.point_mesh_squared_distance(points, vertices, faces)
        weights = np.nan_to_num(igl.barycentric_coordinates(nearest, *np.take(vertices, faces[face].T, 0)), nan=1 / 3)
        colours = np.empty((len(points), 3))
        for paint, start, end in zip(self.paints, [0, *self.ends[:-1]], self.ends, strict=True):
            if (rows := (start <= face) & (face < end)).any():
                colours[rows] = paint.at(face[rows] - start, weights[rows])
        return np.asarray(np.round(255 * colours.clip(0, 1)))


def _corner_colours(part: trimesh.Trimesh, faces: Ints, linear: bool) -> Floats | None:
    """Linear RGB (F, 3, 3). Where a part also has a material, each of trimesh's readers has its own place for them."""
    visual = part.visual
    if isinstance(visual, TextureVisuals):
        of_vertices = visual.vertex_attributes.data.get("color", part.vertex_attributes.get("color"))
        of_faces = part.face_attributes.get("color")
    else:
        assert visual is not None
        of_vertices = visual.vertex_colors if visual.kind == "vertex" else None
        of_faces = visual.face_colors if visual.kind == "face" else None
    if of_vertices is not None:
        return (_rgb(of_vertices) if linear else _to_linear(_rgb(of_vertices)))[faces]
    return None if of_faces is None else _to_linear(_rgb(of_faces))[:, None].repeat(3, 1)


def _paint(part: trimesh.Trimesh, faces: Ints, linear_vertex_colours: bool) -> Paint:
    """`faces` (F, 3) are the part's, with their corners in the order that the scan has them."""
    corners, visual = _corner_colours(part, faces, linear_vertex_colours), part.visual
    if not isinstance(visual, TextureVisuals):
        return Paint(corners=corners)
    material, uv = visual.material, None if visual.uv is None else np.asarray(visual.uv)[faces]
    if isinstance(material, PBRMaterial):
        if material.baseColorTexture is None and material.emissiveTexture is not None:  # a scan made to ignore light
            return Paint(texture=material.emissiveTexture, uv=uv)
        factor = None if material.baseColorFactor is None else _rgb(material.baseColorFactor)
        return Paint(factor, corners, material.baseColorTexture, uv)
    # In OBJ and PLY the most detailed source stands alone: exporters write an arbitrary grey beside it.
    if material.image is not None and material.image.format:  # trimesh's stand-in for no texture has no format
        return Paint(texture=material.image, uv=uv)
    if corners is None and material.image is None:
        return Paint(material=_to_linear(_rgb(material.diffuse)))
    return Paint(corners=corners)


def _check_size(path: Path, length: float, units: str) -> None:
    fitting = [unit for unit, metres in METRES.items() if SHORTEST <= length * metres <= LONGEST]
    if units not in fitting:
        remedy = " or ".join(f"--units {unit} if it is {100 * length * METRES[unit]:.1f} cm long" for unit in fitting)
        raise InputError(
            "bad_mesh",
            f"{path} is {length:.4g} {units} long, but a held object is {100 * SHORTEST:g} to {100 * LONGEST:g} cm. "
            + (f"Give {remedy}." if fitting else "Scale it to its real size."),
        )


def _check_colours(path: Path, paints: list[Paint], areas: Floats, faults: list[str]) -> None:
    """`areas` (parts,) are shares of the surface. `faults` matter if some part may have lost its colours to one."""
    if faults and any(paint.plain or paint.blank for paint in paints):
        raise InputError("bad_mesh", f"{path} has lost colours. {' '.join(dict.fromkeys(faults))}")
    for texture, uv in [(paint.texture, paint.uv) for paint in paints if paint.texture is not None]:
        if uv is None:
            raise InputError("bad_mesh", f"{path} has a texture but no UV coordinates. Export it with them.")
        try:
            texture.load()
        except OSError as error:  # Pillow decodes an image only now
            raise InputError("bad_mesh", f"A texture of {path} is damaged: {error}") from error
    all_blank = all(paint.blank for paint in paints)  # a grey material means something only beside other colours
    bare = areas[[paint.plain and (paint.material is None or all_blank) for paint in paints]].sum()
    if bare > MAX_BARE_SHARE:
        raise InputError(
            "bad_mesh",
            f"{path} has no colours on {bare:.0%} of its surface, and the object could not be recognised without them. "
            "Export it with a texture or vertex colours. A material of plain grey or white counts as none.",
        )


def read_scan(path: Path, units: str) -> Scan:
    """The coloured surface in a GLB, OBJ or PLY file, with its parts in their places, scaled from `units` to metres."""
    files, meshes, paints = open_scan_files(path), [], []
    for node in files.scene.graph.nodes_geometry:
        transform, name = files.scene.graph[node]
        part = files.scene.geometry[name]
        if isinstance(part, trimesh.Trimesh) and len(part.faces):
            faces = np.asarray(part.faces)[:, :: -1 if np.linalg.det(transform) < 0 else 1]  # a mirror turns them over
            meshes.append(trimesh.Trimesh(trimesh.transform_points(part.vertices, transform), faces, process=False))
            paints.append(_paint(part, faces, files.linear_vertex_colours))
    areas = np.array([mesh.area for mesh in meshes])
    if not 0 < areas.sum() < np.inf:
        raise InputError("bad_mesh", f"{path} holds no surface. Give a mesh of triangles, not a point cloud.")
    whole = trimesh.util.concatenate(meshes)
    assert isinstance(whole, trimesh.Trimesh)
    _check_size(path, float(whole.extents.max()), units)
    _check_colours(path, paints, areas / areas.sum(), files.faults)
    return Scan(whole.apply_scale(METRES[units]), paints, np.cumsum([len(mesh.faces) for mesh in meshes]))
