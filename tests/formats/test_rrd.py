from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from handhold.images import load_image
from support.grasps import CAMERA, grasp, unnamed

rerun = pytest.importorskip("rerun", reason="needs the `rerun` extra")

from handhold.formats.rrd import write_rrd  # noqa: E402

GREY = np.full((CAMERA.height, CAMERA.width, 3), 99, np.uint8)


def read(path):
    """For each entity and component, its value in each frame that sets it."""
    found = defaultdict(dict)
    for chunk in rerun.chunk.RrdReader(path).stream():
        for row in chunk.to_record_batch().to_pylist():
            for component, value in row.items():
                if value is not None and "frame" in row:
                    found[chunk.entity_path, component][row["frame"]] = value
    return found


def test_a_recording_has_the_camera_images_meshes_and_contact(tmp_path):
    known = grasp()
    ball, rod = unnamed(known, (0.03, 0.03, 0.03)), unnamed(known, (0.08, 0.01, 0.01))
    frames = [known, known, ball, rod, replace(known, hand=None, object=None, contact=None)]
    write_rrd(tmp_path / "clip.rrd", frames, [GREY] * 5, times=np.arange(5) / 4)
    found = read(tmp_path / "clip.rrd")

    assert found["/world/camera", "time"][2].total_seconds() == 0.5
    matrix = np.reshape(found["/world/camera", "Pinhole:image_from_camera"][0], (3, 3)).T
    assert np.allclose(matrix, [[400, 0, 150.5], [0, 410, 125.5], [0, 0, 1]])
    assert np.array_equal(load_image(bytes(found["/world/camera/image", "EncodedImage:blob"][4][0])), GREY)
    assert np.allclose(found["/world/hand_1/mesh", "Mesh3D:vertex_positions"][1], known.hand.vertices)
    touched = known.hand.vertices[known.contact.hand_vertex_indices]
    assert np.allclose(found["/world/hand_1/contact", "Points3D:positions"][0], touched)
    assert found["/contact_area/hand_1", "Scalars:scalars"][0] == [known.contact.area]

    meshes = found["/world/object_1/mesh", "Mesh3D:vertex_positions"]
    assert sorted(meshes) == [0, 2, 3]
    for frame, vertices in meshes.items():
        rotation = np.reshape(found["/world/object_1", "Transform3D:mat3x3"][frame], (3, 3)).T
        posed = vertices @ rotation.T + found["/world/object_1", "Transform3D:translation"][frame]
        assert np.allclose(posed, frames[frame].object.vertices, atol=1e-6)
    cleared = {entity: list(frames) for (entity, component), frames in found.items() if component.startswith("Clear")}
    assert cleared["/world/hand_1/mesh"] == cleared["/world/object_1/mesh"] == [4]


def test_images_are_any_that_predict_takes_and_as_many_as_the_predictions(tmp_path):
    write_rrd(tmp_path / "one.rrd", [grasp()], [GREY[..., 0]])
    blob = read(tmp_path / "one.rrd")["/world/camera/image", "EncodedImage:blob"][0][0]
    assert np.array_equal(load_image(bytes(blob)), GREY)
    for images, times in [([GREY], None), ([GREY] * 2, [0])]:
        with pytest.raises(ValueError, match="shorter"):
            write_rrd(tmp_path / "two.rrd", [grasp()] * 2, images, times)
