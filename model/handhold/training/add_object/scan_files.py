"""Open a scan's files with trimesh, and notice what trimesh would drop in silence."""

import io
import json
import re
import struct
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import trimesh
from PIL import Image
from trimesh.resolvers import FilePathResolver

from handhold.errors import InputError

# A glTF file that requires any other extension, such as a compression, would be read as zeros or out of place.
READABLE_EXTENSIONS = ("KHR_materials_", "KHR_lights_", "EXT_texture_webp")
_UNSIGNED_BYTE = 5121  # glTF's component type
_GLB_HEADER = struct.Struct("<12xI4x")  # holds the length of the JSON that follows
_MTL_OPTION = re.compile(r"-(\w+)((?:\s+(?:on|off|-?[\d.]+)(?=\s))+)\s+")
_MTL_IDENTITY = {"s": 1.0, "o": 0.0}  # the scale and the offset that leave a texture in place
_BAKE = "Bake the mapping into the mesh's first UV map, and export it again."


@dataclass(frozen=True)
class ScanFiles:
    scene: trimesh.Scene
    faults: list[str]  # a sentence for each material or image that could not be used
    linear_vertex_colours: bool  # as glTF prescribes and Blender writes them; in 8 bits, scanners write sRGB


class _Companions(FilePathResolver):
    """Finds the materials and images that a scan names, also by a path from another machine."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self._folder = path.parent
        self.faults: list[str] = []

    def get(self, name: str) -> bytes:
        try:
            return self._read(name.strip())
        except InputError as error:
            self.faults.append(str(error))
            raise

    def _read(self, name: str) -> bytes:
        while option := _MTL_OPTION.match(name):
            name = name[option.end() :]
            if option[1] in _MTL_IDENTITY and any(float(n) != _MTL_IDENTITY[option[1]] for n in option[2].split()):
                raise InputError("bad_mesh", f"Its texture {name} is scaled or moved by the material. {_BAKE}")
        path = self._find(name)
        data = path.read_bytes()
        if path.suffix.lower() not in (".mtl", ".bin"):
            try:
                Image.open(io.BytesIO(data)).verify()
            except Exception as error:  # Pillow's readers share no error type
                raise InputError("bad_mesh", f"Its texture {path} cannot be read: {error}") from error
        return data

    def _find(self, name: str) -> Path:
        """At the path as written, or else at the longest end of it that is beside the scan, in any letter case."""
        written = PurePosixPath(name.strip('"').replace("\\", "/"))
        if (self._folder / written).is_file():
            return self._folder / written
        parts = PurePosixPath(unquote(str(written)).lstrip("/")).parts
        for start in range(len(parts)):
            found = [self._folder]
            for part in parts[start:]:
                entries = (entry for folder in found if folder.is_dir() for entry in folder.iterdir())
                found = [entry for entry in entries if entry.name.casefold() == part.casefold()]
            if found and found[0].is_file():
                return found[0]
        raise InputError("bad_mesh", f"It names {name}, which is missing. Put {written.name} beside it.")


def _gltf_document(path: Path) -> dict[str, Any]:
    """Empty for a file of another format."""
    if path.suffix.lower() not in (".glb", ".gltf"):
        return {}
    with path.open("rb") as file:
        length = _GLB_HEADER.unpack(file.read(_GLB_HEADER.size))[0] if path.suffix.lower() == ".glb" else -1
        return dict(json.loads(file.read(length)))


def _gltf_textures(document: dict[str, Any]) -> list[dict[str, Any]]:
    """The base colour's texture reference of each primitive that has one."""
    materials = [document["materials"][p["material"]] for p in _gltf_primitives(document) if "material" in p]
    return [texture for m in materials if (texture := m.get("pbrMetallicRoughness", {}).get("baseColorTexture"))]


def _gltf_primitives(document: dict[str, Any]) -> list[dict[str, Any]]:
    return [primitive for mesh in document.get("meshes", []) for primitive in mesh["primitives"]]


def _ply_textures(path: Path) -> int:
    """How many images a PLY file's header names."""
    if path.suffix.lower() != ".ply":
        return 0
    with path.open("rb") as file:
        return file.read(2**16).partition(b"end_header")[0].lower().count(b"texturefile")


def _check_readable(path: Path, document: dict[str, Any]) -> None:
    if any(t.get("texCoord") or "KHR_texture_transform" in t.get("extensions", {}) for t in _gltf_textures(document)):
        raise InputError("bad_mesh", f"{path} moves its texture, or places it by a second UV map. {_BAKE}")
    if others := [name for name in document.get("extensionsRequired", []) if not name.startswith(READABLE_EXTENSIONS)]:
        message = f"{path} needs {', '.join(others)}, which cannot be read. Export it again without compression."
        raise InputError("bad_mesh", message)
    if _ply_textures(path) > 1:
        raise InputError("bad_mesh", f"{path} has several textures, which cannot be read from PLY. Export OBJ or GLB.")


def open_scan_files(path: Path) -> ScanFiles:
    """The scene in a GLB, OBJ or PLY file, with each part's own material and vertices."""
    try:
        document, companions = _gltf_document(path), _Companions(path)
        _check_readable(path, document)
        scene = trimesh.load_scene(path, resolver=companions, process=False)
    except InputError:
        raise
    except Exception as error:  # trimesh's readers share no error type
        raise InputError("bad_mesh", f"Cannot read {path} as a GLB, OBJ or PLY mesh: {error}") from error
    materials = [getattr(part.visual, "material", None) for part in scene.geometry.values()]
    decoded = sum(getattr(material, "baseColorTexture", None) is not None for material in materials)
    faults = companions.faults
    if decoded < len(_gltf_textures(document)) and not faults:
        faults = ["A texture inside it is damaged, too large, or neither PNG, JPEG nor WebP."]
    colours = [p["attributes"]["COLOR_0"] for p in _gltf_primitives(document) if "COLOR_0" in p["attributes"]]
    return ScanFiles(scene, faults, any(document["accessors"][c]["componentType"] != _UNSIGNED_BYTE for c in colours))
