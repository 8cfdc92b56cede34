"""A prediction drawn over its image: shaded meshes and skeletons, each hidden by whatever is nearer."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.sparse.csgraph import connected_components

from handhold.arrays import Floats, Ints, Pixels
from handhold.errors import InputError
from handhold.formats import palette
from handhold.geometry.raster import Raster, rasterise
from handhold.geometry.skeleton import PARENTS
from handhold.geometry.triangles import area_vectors, unit, vertex_normals
from handhold.images import row_bands, swap_red_and_blue
from handhold.results import Camera, Hand, HeldObject, Prediction

OPACITY = 0.75
LARGEST_LAYER = 640  # pixels a side; larger meshes are drawn at this size and enlarged
NEAR = 0.005  # metres; nothing nearer is drawn
FLESH = 0.035  # metres; a bone this far behind the hand's visible skin is hidden
LIGHT = unit(np.array([-0.3, -0.5, -1.0]))
BONE_PIECES = 12
SUBPIXEL_BITS = 4
MARGIN_PIXELS, MARGIN_SHARE = 5, 0.03  # around a mesh, added together: room for the fingertips' dots


@dataclass(frozen=True)
class _Mesh:
    """A lit hand or object, in the camera's frame."""

    triangles: Floats  # (F, 3, 3)
    colours: Floats  # (F, 3, 3), RGB from 0 to 255 at each corner
    joints: Floats | None = None  # (21, 3), of a hand


def to_png(prediction: Prediction, image: Pixels) -> bytes:
    """`draw_overlay` as a PNG file."""
    return cv2.imencode(".png", swap_red_and_blue(draw_overlay(prediction, image)))[1].tobytes()


def draw_overlay(prediction: Prediction, image: Pixels) -> Pixels:
    """A copy of the predicted (H, W, 3) RGB image with objects in blue, hands in grey and contact in red."""
    camera = prediction.camera
    if image.shape != (camera.height, camera.width, 3):
        message = f"The prediction is of a {camera.width}×{camera.height} RGB image, not one of shape {image.shape}."
        raise InputError("wrong_image", message, "image")
    result = image.copy()
    meshes = [_lit_hand(each.hand, each.touching) for each in prediction.interactions if each.hand]
    meshes = [mesh for mesh in (*meshes, *map(_lit_object, prediction.objects)) if len(mesh.triangles)]
    for group, box in _overlapping(meshes, camera):
        x0, y0, x1, y1 = box.tolist()
        if x0 < x1 and y0 < y1:
            _lay_over(result[y0:y1, x0:x1], _draw_layer(group, _view(camera, x0, y0, x1, y1)))
    return result


def _lay_over(region: Pixels, layer: Pixels) -> None:
    """Enlarge a premultiplied RGBA `layer` to the size of an RGB `region`, and blend it in, a band at a time."""
    height, width = region.shape[:2]
    step_y, step_x = layer.shape[0] / height, layer.shape[1] / width
    for rows in row_bands(height, width):
        to_layer = np.array([[step_x, 0, 0.5 * step_x - 0.5], [0, step_y, (rows.start + 0.5) * step_y - 0.5]])
        size, flags = (width, rows.stop - rows.start), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        band = cv2.warpAffine(layer, to_layer, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)
        clear = cv2.cvtColor(255 - band[..., 3], cv2.COLOR_GRAY2RGB)
        behind = cv2.multiply(region[rows], clear, scale=1 / 255)
        region[rows] = cv2.add(behind, cv2.cvtColor(band, cv2.COLOR_RGBA2RGB))


def _overlapping(meshes: list[_Mesh], camera: Camera) -> list[tuple[list[_Mesh], Ints]]:
    """The groups of meshes that may hide each other, each with its box (4,) of the image: x0, y0, x1, y1.

    A group gets a layer of its own, so that small hands far apart in a large picture stay sharp.
    """
    boxes = np.empty((len(meshes), 2, 2), int)
    for box, mesh in zip(boxes, meshes, strict=True):
        pixels = camera.project(mesh.triangles.reshape(-1, 3)).T.copy()
        margin = MARGIN_PIXELS + MARGIN_SHARE * np.ptp(pixels, axis=1).max()
        box[:] = np.clip([pixels.min(axis=1) - margin, pixels.max(axis=1) + margin], 0, (camera.width, camera.height))
    starts, ends = boxes[:, 0], boxes[:, 1]
    count, labels = connected_components((np.maximum(starts[:, None], starts) < np.minimum(ends[:, None], ends)).all(2))
    groups = (np.flatnonzero(labels == label) for label in range(count))
    return [([meshes[i] for i in group], np.r_[starts[group].min(0), ends[group].max(0)]) for group in groups]


def _draw_layer(meshes: list[_Mesh], view: Camera) -> Pixels:
    """Premultiplied RGBA (H, W, 4), which blurring and enlarging leave without a dark fringe."""
    triangles, colours = np.concatenate([m.triangles for m in meshes]), np.concatenate([m.colours for m in meshes])
    raster = rasterise(view.project(triangles), triangles[..., 2], colours, view.width, view.height)
    planes = [*(raster.values.transpose(2, 0, 1) * OPACITY), (raster.face >= 0) * np.float32(255 * OPACITY)]
    layer = np.asarray(cv2.GaussianBlur(cv2.merge([cv2.convertScaleAbs(p) for p in planes]), (3, 3), 0.5), np.uint8)
    first_face = 0
    for mesh in meshes:
        if mesh.joints is not None:
            _draw_skeleton(layer, mesh.joints, view, raster, range(first_face, first_face + len(mesh.triangles)))
        first_face += len(mesh.triangles)
    return layer


def _view(camera: Camera, x0: int, y0: int, x1: int, y1: int) -> Camera:
    """The camera of the layer that covers a box of the image."""
    shrink = min(1, LARGEST_LAYER / max(x1 - x0, y1 - y0))
    width, height = max(1, round((x1 - x0) * shrink)), max(1, round((y1 - y0) * shrink))
    sx, sy = width / (x1 - x0), height / (y1 - y0)
    fx, fy, cx, cy = camera.intrinsics
    intrinsics = fx * sx, fy * sy, (cx - x0 + 0.5) * sx - 0.5, (cy - y0 + 0.5) * sy - 0.5
    return replace(camera, width=width, height=height, intrinsics=intrinsics)


def _lit_hand(hand: Hand, touching: Floats) -> _Mesh:
    """Its back faces stay: they show through the open wrist."""
    colours = palette.OVERLAY_HAND + np.outer(touching, np.subtract(palette.CONTACT, palette.OVERLAY_HAND))
    return replace(_lit(hand.vertices, hand.faces, colours, hand.faces), joints=hand.joints)


def _lit_object(held: HeldObject) -> _Mesh:
    facing = np.einsum("ij,ij->i", area_vectors(held.vertices, held.faces), held.vertices[held.faces[:, 0]]) < 0
    return _lit(held.vertices, held.faces, np.array(palette.OBJECT, float), held.faces[facing])


def _lit(vertices: Floats, faces: Ints, colours: Floats, drawn: Ints) -> _Mesh:
    """Those `drawn` faces that lie before the camera. `colours` is (3,) for the whole, or (V, 3)."""
    brightness = 0.35 + 0.65 * np.maximum(vertex_normals(vertices, faces) @ LIGHT, 0)
    shown = drawn[(vertices[:, 2] > NEAR)[drawn].all(axis=1)]
    return _Mesh(np.take(vertices, shown, axis=0), np.take(colours * brightness[:, None], shown, axis=0))


def _draw_skeleton(layer: Pixels, joints: Floats, view: Camera, raster: Raster, own_faces: range) -> None:
    """Draw each bone in short pieces, leaving out those behind another mesh or behind another part of the hand."""
    steps = np.linspace(0, 1, BONE_PIECES + 1)[:, None]
    points = (joints[list(PARENTS)][1:, None] * (1 - steps) + joints[1:, None] * steps).reshape(5, 4, -1, 3)
    depth = points[..., 2]
    pixels = view.project(np.where(depth[..., None] > NEAR, points, 1)).clip(-1e5, 1e5)
    x, y = np.moveaxis(np.rint(pixels).clip(0, (view.width - 1, view.height - 1)).astype(int), -1, 0)
    under_own_skin = (own_faces.start <= raster.face[y, x]) & (raster.face[y, x] < own_faces.stop)
    seen = (depth > NEAR) & (depth < raster.depth[y, x] + FLESH * under_own_skin)
    thickness = round(np.clip(0.002 * view.intrinsics[0] / max(float(depth.mean()), NEAR), 1, 8))
    fixed = np.rint(pixels * 2**SUBPIXEL_BITS).astype(np.int32)
    for bones, visible, rgb in zip(fixed, seen, palette.FINGERS, strict=True):
        pieces = np.stack([bones[:, :-1], bones[:, 1:]], axis=2)[visible[:, :-1] & visible[:, 1:]]
        cv2.polylines(layer, list(pieces), False, (*rgb, 255), thickness, cv2.LINE_AA, SUBPIXEL_BITS)
        radius = (thickness + 1) << SUBPIXEL_BITS
        for joint in bones[:, -1][visible[:, -1]].tolist():
            cv2.circle(layer, joint, radius, (*rgb, 255), cv2.FILLED, cv2.LINE_AA, SUBPIXEL_BITS)
