"""Make an object's template from a scan."""

import igl
import numpy as np
import trimesh

from handhold.arrays import Floats
from handhold.bundle.templates import Template
from handhold.errors import InputError
from handhold.synthetic.assets.simplify import simplify
from handhold.synthetic.assets.solid import close_surface
from handhold.synthetic.assets.symmetry import find_symmetries

VERTICES = 1000
MAX_DEGREE = 9


def make_template(name: str, scan: trimesh.Trimesh) -> Template:
    """A watertight mesh of 1000 vertices, each on at most 9 edges, in the scan's frame. The scan may have gaps."""
    if not scan.area > 0:
        raise InputError("bad_mesh", f"The scan of {name} has no surface; give a mesh of triangles.")
    mesh = simplify(close_surface(scan), VERTICES, MAX_DEGREE)
    return Template(name, mesh.vertices.astype(np.float32), mesh.faces.astype(np.int32), find_symmetries(mesh))


def deviation(template: Template, scan: trimesh.Trimesh, count: int = 20_000) -> tuple[Floats, Floats]:
    """Distances (count,) from random points on the template to the scan, and from the scan to the template."""

    def distances(source: trimesh.Trimesh, target: trimesh.Trimesh) -> Floats:
        points = trimesh.sample.sample_surface(source, count, seed=0)[0]
        squared = igl.point_mesh_squared_distance(points, np.asarray(target.vertices), np.asarray(target.faces))[0]
        return np.asarray(np.sqrt(squared))

    mesh = trimesh.Trimesh(template.vertices, template.faces, process=False)
    return distances(mesh, scan), distances(scan, mesh)
