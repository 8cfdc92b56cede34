"""Reading GLB files, and checking them with the Khronos validator."""

import json
import shutil
import struct
import subprocess

import numpy as np
import pytest

from support import ROOT

SCRIPT = """
require("gltf-validator").validateBytes(new Uint8Array(require("fs").readFileSync(0)))
  .then((report) => console.log(JSON.stringify(report.issues.messages)))
"""

needs_validator = pytest.mark.skipif(
    not (shutil.which("node") and (ROOT / "node_modules/gltf-validator").is_dir()),
    reason="needs Node.js and `npm install`",
)


def complaints(glb):
    """The validator's errors and warnings."""
    output = subprocess.run(["node", "-e", SCRIPT], input=glb, cwd=ROOT, capture_output=True, check=True).stdout
    return [message for message in json.loads(output) if message["severity"] <= 1]


def document(glb):
    return json.loads(glb[20 : 20 + struct.unpack_from("<I", glb, 12)[0]])


def floats(glb, index):
    """The values (N, columns) of a float accessor."""
    gltf = document(glb)
    accessor = gltf["accessors"][index]
    view = gltf["bufferViews"][accessor["bufferView"]]
    start = 28 + struct.unpack_from("<I", glb, 12)[0] + view["byteOffset"]
    return np.frombuffer(glb[start : start + view["byteLength"]], "<f4").reshape(accessor["count"], -1)
