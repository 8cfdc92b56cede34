"""The search and the pose fit for added objects, behind heads that cannot err.

Each point of the object is painted in a colour that spells its place, so a head only has to read the colours.
"""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import trimesh
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from handhold.bundle.manifest import Bundle, shipped_folder
from handhold.bundle.views import Views
from handhold.evaluation.metrics import mean_error
from handhold.geometry.raster import rasterise
from handhold.modeling.compact.config import TYPICAL_RADIUS
from handhold.pipeline.added import AddedFinder
from handhold.pipeline.batching import run_together
from handhold.pipeline.config import load_config
from handhold.pipeline.crops import Picture
from handhold.training.add_object.scan import Paint, Scan
from handhold.training.add_object.sprites import GAMMA, draw_all_around
from support.grasps import TEMPLATES

DRILL, CAMERA = TEMPLATES["035_power_drill"].centred(), (600, 600, 319.5, 239.5)
COLOURS = 0.6 + 0.4 * DRILL.vertices / DRILL.radius
CONFIG = load_config(Bundle.open(shipped_folder()))
CELLS = np.stack(np.meshgrid(*[np.arange(4, 128, 8)] * 2), 2).reshape(-1, 2)


@pytest.fixture(scope="module")
def views(tmp_path_factory):
    mesh, path = trimesh.Trimesh(DRILL.vertices, DRILL.faces, process=False), tmp_path_factory.mktemp("v") / "v.npz"
    scan = Scan(mesh, [Paint(corners=COLOURS[DRILL.faces] ** GAMMA)], np.array([len(DRILL.faces)]))
    draw_all_around(DRILL, scan, 320)[1].save(path)
    return Views.load(path)


def photograph(rotation, centre):
    points = DRILL.vertices @ rotation.T + centre
    pixels = Picture(np.zeros((480, 640, 3), np.uint8), CAMERA).project(points)
    raster = rasterise(pixels[DRILL.faces], points[DRILL.faces, 2], COLOURS[DRILL.faces], 640, 480)
    return Picture((255 * raster.values).round().astype(np.uint8), CAMERA)


def exact_heads(tile, views):
    inside = (tile.sum(2) > 0.8 * 255).astype(np.float32)
    points = (tile[4::8, 4::8].reshape(-1, 3) / 255 - 0.6) / 0.4
    shown, votes = cv2.erode(inside, np.ones((3, 3)))[4::8, 4::8].ravel() > 0, np.full((4, 256), -9.0)
    if shown.sum() > 5:
        affine = np.linalg.lstsq(np.c_[points, np.ones(256)][shown], CELLS[shown])[0]
        radius = np.linalg.norm(affine[:3]) / 2**0.5
        votes[0, shown], votes[3] = shown.sum() / 2, np.log(radius / TYPICAL_RADIUS)
        votes[1:3] = ((affine[3] - CELLS) / radius).T
    return {
        "present": np.array(9.0 if shown.any() else -9.0),
        "votes": votes.reshape(4, 16, 16),
        "patches": -((cdist(views.patch_centres, points) / 0.15) ** 2).reshape(-1, 16, 16),
        "masks": np.stack([16 * cv2.resize(inside, (64, 64)) - 8] * 2),
    }


def find(views, task, copies=1):
    """What `task` of a finder with `copies` of the object gives, and the graphs that it ran."""
    graphs = []

    def answer(graph, inputs):
        graphs.append(graph)
        return inputs if graph == "encode" else exact_heads(inputs["tile"], views)

    backend = SimpleNamespace(run=lambda requests: [answer(*request) for request in requests])
    finder = AddedFinder([DRILL] * copies, copies, [views] * copies, CONFIG)
    return run_together(backend, [task(finder)])[0], graphs


@pytest.mark.parametrize("centre", [(0, 0, 0.4), (0.2, -0.15, 0.8), (-0.5, 0.3, 1.3)])
def test_a_named_object_is_found_anywhere_and_at_any_size(views, centre):
    rotation = Rotation.random(random_state=round(10 * centre[2])).as_matrix()
    found, _ = find(views, lambda finder: finder.named(photograph(rotation, centre), 0, []))
    points = (DRILL.vertices @ found.outputs["rotation"].T + found.outputs["translation"]) @ found.view.rotation
    assert mean_error(points, DRILL.vertices @ rotation.T + centre) < 0.02 * centre[2]
    assert found.confidence > 0.9


def test_an_absent_object_is_answered_only_if_it_is_named(views):
    empty = Picture(np.zeros((480, 640, 3), np.uint8), CAMERA)
    assert find(views, lambda finder: finder.likeliest(empty, None, 0))[0] is None
    named, _ = find(views, lambda finder: finder.named(empty, 0, []))
    assert named.confidence < 0.01 and np.isfinite(named.outputs["translation"]).all()


def test_an_unnamed_object_must_beat_its_rival(views):
    picture = photograph(np.eye(3), (0, 0, 0.4))
    assert find(views, lambda finder: finder.likeliest(picture, None, 0.5))[0].number == 0
    assert find(views, lambda finder: finder.likeliest(picture, None, 1.0))[0] is None


def test_more_objects_cost_only_more_runs_of_the_search_head(views):
    picture = photograph(np.eye(3), (0, 0, 0.4))
    few, many = (find(views, lambda finder: finder.likeliest(picture, None, 0), copies)[1] for copies in (2, 10))
    assert len(many) - len(few) == sum(g.startswith("search") for g in many) - 2 == 8
