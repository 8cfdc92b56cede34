"""A small writer of binary glTF 2.0. Unlike trimesh's, it can write skins, morph targets and animations."""

import struct
from typing import Any

import numpy as np
import orjson
from numpy.typing import ArrayLike, NDArray

from handhold.arrays import Floats, Ints
from handhold.geometry.triangles import vertex_normals

COMPONENT_TYPES = {"uint8": 5121, "uint32": 5125, "float32": 5126}
ELEMENT_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}
VERTEX_BUFFER, INDEX_BUFFER = 34962, 34963


def linear(srgb: ArrayLike) -> Floats:
    """glTF's linear colours, from 0 to 1, for 8-bit sRGB."""
    values: Floats = np.asarray(srgb, np.float64) / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


class Gltf:
    """One scene. `document` is the glTF JSON."""

    def __init__(self) -> None:
        self.document: dict[str, Any] = {"asset": {"version": "2.0", "generator": "handhold"}}
        self._binary = bytearray()

    def add(self, kind: str, **entry: object) -> int:
        """Append to one of the document's lists, such as "nodes", and return the entry's index."""
        entries = self.document.setdefault(kind, [])
        entries.append(entry)
        return len(entries) - 1

    def add_array(self, values: NDArray[Any], target: int | None = None) -> int:
        """Store (N,), (N, 2 to 4) or (N, 16) values and return their accessor's index. Bytes come in fours."""
        stored = "<f4" if values.dtype.kind == "f" else "u1" if values.dtype == np.uint8 else "<u4"
        values = np.ascontiguousarray(values, stored)
        columns = np.ascontiguousarray(values.reshape(len(values), -1).T)
        place = {"buffer": 0, "byteOffset": len(self._binary), "byteLength": values.nbytes}
        self._binary += values.tobytes()
        return self.add(
            "accessors",
            bufferView=self.add("bufferViews", **place, **({"target": target} if target else {})),
            componentType=COMPONENT_TYPES[values.dtype.name],
            count=len(values),
            type=ELEMENT_TYPES[len(columns)],
            min=columns.min(axis=1).tolist(),
            max=columns.max(axis=1).tolist(),
        )

    def add_attributes(self, **attributes: NDArray[Any]) -> dict[str, int]:
        return {name: self.add_array(values, VERTEX_BUFFER) for name, values in attributes.items()}

    def add_mesh(self, name: str, vertices: Floats, faces: Ints, colour: Floats) -> int:
        """Add a smooth-shaded mesh. `colour` is linear: (3,) for the whole, or (V, 3)."""
        attributes = self.add_attributes(POSITION=vertices, NORMAL=vertex_normals(vertices, faces))
        finish: dict[str, object] = {"metallicFactor": 0, "roughnessFactor": 0.7}
        if colour.ndim == 2:
            attributes |= self.add_attributes(COLOR_0=colour)
        else:
            finish["baseColorFactor"] = [*colour.tolist(), 1]
        primitive = {
            "attributes": attributes,
            "indices": self.add_array(faces.ravel(), INDEX_BUFFER),
            "material": self.add("materials", name=name, pbrMetallicRoughness=finish, doubleSided=True),
        }
        return self.add("meshes", name=name, primitives=[primitive])

    def to_bytes(self, extras: dict[str, Any]) -> bytes:
        """The GLB file. `extras` goes on both the root and the scene, since readers keep one or the other."""
        nodes = self.document["nodes"]
        children = {child for node in nodes for child in node.get("children", ())}
        scene = {"nodes": [index for index in range(len(nodes)) if index not in children], "extras": extras}
        document = self.document | {"scene": 0, "scenes": [scene], "extras": extras}
        binary = b""
        if self._binary:
            document["buffers"] = [{"byteLength": len(self._binary)}]
            binary = struct.pack("<I4s", len(self._binary), b"BIN\0") + self._binary
        text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
        text += b" " * (-len(text) % 4)
        return struct.pack("<4sIII4s", b"glTF", 2, 20 + len(text) + len(binary), len(text), b"JSON") + text + binary
