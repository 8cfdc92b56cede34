"""Scans as scanners and Blender save them give their colours, or a message with the true cause."""

import json
import struct

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from handhold import InputError
from handhold.bundle.templates import Template
from handhold.synthetic.scenes.textures import SIZE
from handhold.training.add_object.material import painted
from handhold.training.add_object.scan import read_scan
from support.bricks import BLUE, ORIGIN, RED, brick, saved

SHAPE = brick(None)
HIGH = SHAPE.triangles_center[:, 2] > ORIGIN[2]
LINEAR_RED, LINEAR_BLUE = (0.716, 0.007, 0.007), (0.007, 0.007, 0.716)


def assert_ends(path, low=RED, high=BLUE):
    colours = read_scan(path, "m").colours_near(ORIGIN + np.array([[0.003, 0.002, -0.05], [0.003, 0.002, 0.05]]))
    np.testing.assert_allclose(colours, [low, high], atol=3)


def obj(folder, low, high, vertex_colours=False):
    """The brick with UV coordinates, and with these lines in the materials of its two ends."""
    colours = np.where(SHAPE.vertices[:, 2:] < ORIGIN[2], RED, BLUE) / 255
    rows = np.c_[SHAPE.vertices, colours] if vertex_colours else SHAPE.vertices
    lines = ["mtllib my scan.mtl", *("v " + " ".join(map(str, row)) for row in rows), "vt 0.5 0.5"]
    for name, faces in [("low", SHAPE.faces[~HIGH]), ("high", SHAPE.faces[HIGH])]:
        lines += [f"usemtl {name}", *("f {}/1 {}/1 {}/1".format(*face + 1) for face in faces)]
    (folder / "my scan.obj").write_text("\n".join(lines))
    (folder / "my scan.mtl").write_text(f"newmtl low\n{low}\nnewmtl high\n{high}\n")
    (folder / "textures").mkdir()
    Image.new("RGB", (2, 2), RED).save(folder / "red one.png")
    Image.new("RGB", (4, 4), BLUE).save(folder / "textures/blue.png")
    (folder / "broken.png").write_bytes(b"not an image")
    return folder / "my scan.obj"


def glb(folder, mesh, edit):
    """`edit` changes the file's JSON and its buffer in place."""
    data = mesh.export(file_type="glb")
    (length,) = struct.unpack_from("<I", data, 12)
    document, buffer = json.loads(data[20 : 20 + length]), bytearray(data[28 + length :])
    edit(document, buffer)
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(buffer), b"BIN") + buffer
    (folder / "scan.glb").write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)
    return folder / "scan.glb"


def pbr(document):
    return document["materials"][0]["pbrMetallicRoughness"]


@pytest.mark.parametrize(
    ("kind", "suffix"),
    [("texture", "glb"), ("texture", "obj"), ("vertex", "glb"), ("vertex", "obj"), ("vertex", "ply"), ("face", "ply")],
)
def test_every_kind_of_colour_is_read_in_metres(tmp_path, kind, suffix):
    scan = read_scan(saved(brick(kind, 1000), tmp_path / f"brick.{suffix}"), "mm")
    np.testing.assert_allclose(scan.mesh.bounds, SHAPE.bounds, atol=1e-6)
    heights = SHAPE.triangles_center[:, 2:] - ORIGIN[2]
    misses = scan.colours_near(SHAPE.triangles_center) - np.where(heights < 0, RED, BLUE)
    assert np.abs(misses[np.abs(heights[:, 0]) > 0.02]).max() < 2


def test_moved_and_mirrored_parts_are_painted_onto_the_template(tmp_path):
    scene = trimesh.Scene()
    for height, colour, mirror in [(-0.025, LINEAR_RED, 1), (0.025, LINEAR_BLUE, -1)]:
        part = trimesh.creation.box([0.04, 0.06, 0.05])
        part.visual = TextureVisuals(material=PBRMaterial(baseColorFactor=colour))
        move = trimesh.transformations.translation_matrix(ORIGIN + np.array([0, 0, height]))
        scene.add_geometry(part, transform=move @ np.diag([mirror, 1, 1, 1]))
    scan = read_scan(saved(scene, tmp_path / "parts.glb"), "m")
    assert scan.mesh.volume == pytest.approx(SHAPE.volume, rel=1e-4)
    mesh, uv, texture = painted(Template("brick", SHAPE.vertices, SHAPE.faces), scan)
    columns, rows = (uv[mesh.faces].mean(1) * SIZE).astype(int).T
    np.testing.assert_allclose(np.array(texture)[rows, columns], np.where(HIGH[:, None], BLUE, RED), atol=3)


@pytest.mark.parametrize(
    ("low", "high"),
    [
        ("Kd 0.8 0.8 0.8\nmap_Kd red one.png", "Kd 0 0 0\nmap_Kd textures/blue.png"),
        (r"map_Kd C:\scans\red one.png", r"map_Kd D:\old\Textures\BLUE.PNG"),
        ('map_Kd "/home/someone/red one.png"', "map_Kd -bm 0.5 -s 1 1 1 -clamp on textures\\blue.png"),
        ("Kd .863 .078 .078", "Kd .078 .078 .863"),
        ("Kd .863 .078 .078", "map_Kd textures/blue.png"),
    ],
    ids=["two textures", "paths from Windows", "quotes and options", "flat colours", "one of each"],
)
def test_an_objs_materials(tmp_path, low, high):
    assert_ends(obj(tmp_path, low, high))


def test_an_objs_vertex_colours_outrank_a_grey_or_missing_material(tmp_path):
    path = obj(tmp_path, "Kd 0.8 0.8 0.8", "Kd 0.8 0.8 0.8", vertex_colours=True)
    assert_ends(path)
    path.with_suffix(".mtl").unlink()
    assert_ends(path)


@pytest.mark.parametrize(
    ("low", "high", "cause"),
    [
        ("map_Kd red one.png", "Kd 0.8 0.8 0.8\nmap_Kd gone.png", "gone.png, which is missing"),
        ("map_Kd red one.png", "map_Kd broken.png", "broken.png cannot be read"),
        ("map_Kd -s 2 2 1 red one.png", "Kd 0 0 1", "scaled or moved"),
        ("Kd 0.8 0.8 0.8", "Kd 0.8 0.8 0.8", "no colours on 100%"),
    ],
)
def test_an_obj_that_has_lost_colours_is_refused_with_the_cause(tmp_path, low, high, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(obj(tmp_path, low, high), "m")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("my scan.mtl", "gone.mtl"), "gone.mtl, which is missing"),
        (("usemtl high", "usemtl undefined"), "no colours on 50%"),
        (("/1", ""), "no UV coordinates"),
    ],
)
def test_an_obj_that_does_not_fit_its_materials_is_refused_with_the_cause(tmp_path, edit, cause):
    path = obj(tmp_path, "map_Kd red one.png", "map_Kd textures/blue.png")
    path.write_text(path.read_text().replace(*edit))
    with pytest.raises(InputError, match=cause):
        read_scan(path, "m")


@pytest.mark.parametrize("material", [False, True])
@pytest.mark.parametrize(
    ("kind", "code", "colours"),
    [
        ("u1", 5121, [RED, BLUE]),
        ("<u2", 5123, 65535 * np.array([LINEAR_RED, LINEAR_BLUE])),
        ("<f4", 5126, [LINEAR_RED, LINEAR_BLUE]),
    ],
    ids=["a scanner's bytes", "linear shorts", "linear floats"],
)
def test_a_glbs_vertex_colours(tmp_path, kind, code, colours, material):
    def edit(document, buffer):
        values = np.where(SHAPE.vertices[:, 2:] < ORIGIN[2], *colours)
        data = np.c_[values, values.max(1)].astype(kind).tobytes()
        primitive = document["meshes"][0]["primitives"][0]
        accessor = document["accessors"][primitive["attributes"]["COLOR_0"]]
        accessor.update(componentType=code, bufferView=len(document["bufferViews"]))
        document["bufferViews"].append({"buffer": 0, "byteOffset": len(buffer), "byteLength": len(data)})
        buffer += data
        if material:
            primitive["material"], document["materials"] = 0, [{"pbrMetallicRoughness": {"metallicFactor": 0}}]

    assert_ends(glb(tmp_path, brick("vertex"), edit))


def test_a_glbs_factor_multiplies_its_texture_in_linear_light(tmp_path):
    path = glb(tmp_path, brick(), lambda document, _: pbr(document).update(baseColorFactor=[0.5, 1, 1, 1]))
    assert_ends(path, (161, 20, 20), (11, 20, 220))


def test_a_glb_that_glows_with_its_texture(tmp_path):
    def edit(document, _):
        document["materials"][0]["emissiveTexture"] = pbr(document).pop("baseColorTexture")
        pbr(document)["baseColorFactor"] = [0, 0, 0, 1]

    assert_ends(glb(tmp_path, brick(), edit))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda d, _: d.update(extensionsRequired=["KHR_draco_mesh_compression"]), "draco.*without compression"),
        (lambda d, _: pbr(d)["baseColorTexture"].update(texCoord=1), "second UV map"),
        (lambda d, _: pbr(d)["baseColorTexture"].update(extensions={"KHR_texture_transform": {}}), "moves its texture"),
        (lambda d, _: d.update(images=[{"uri": "gone.png"}]), "gone.png, which is missing"),
        (lambda d, _: d["images"][0].update(bufferView=0), "texture inside it is damaged"),
        (lambda d, _: pbr(d).pop("baseColorTexture"), "no colours"),
    ],
)
def test_a_glb_that_cannot_be_read_rightly_is_refused_with_the_cause(tmp_path, edit, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(glb(tmp_path, brick(), edit), "m")


def test_a_ply_names_its_texture_in_a_comment(tmp_path):
    mesh = brick()
    path = saved(mesh, tmp_path / "brick.ply")
    data, comment = path.read_bytes(), b"comment TextureFile skin.png\n"
    path.write_bytes(data.replace(b"element vertex", comment + b"element vertex"))
    with pytest.raises(InputError, match=r"skin\.png, which is missing"):
        read_scan(path, "m")
    mesh.visual.material.image.save(tmp_path / "skin.png")
    assert_ends(path)
    path.write_bytes(data.replace(b"element vertex", 2 * comment + b"element vertex"))
    with pytest.raises(InputError, match="several textures"):
        read_scan(path, "m")


def test_what_is_not_a_coloured_surface_is_refused(tmp_path):
    (tmp_path / "cut.glb").write_bytes(b"glTF")
    cloud = saved(trimesh.PointCloud(SHAPE.vertices), tmp_path / "cloud.ply")
    plain = saved(SHAPE, tmp_path / "plain.ply")
    for path, message in [(tmp_path / "cut.glb", "Cannot read"), (cloud, "point cloud"), (plain, "no colours")]:
        with pytest.raises(InputError, match=message):
            read_scan(path, "m")
