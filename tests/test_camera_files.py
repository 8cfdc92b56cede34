import json

import cv2
import numpy as np
import pytest

from handhold import InputError
from handhold.camera_files import CameraCalibration, read_calibration

MATRIX = np.array([[600, 0, 320.5], [0, 610, 240], [0, 0, 1]])
EXPECTED = CameraCalibration((600, 610, 320.5, 240), (-0.25, 0.125, 1e-05, 0, 0), (640, 480))
ROS_FILE = """image_width: 640
image_height: 480
camera_name: narrow_stereo
camera_matrix:
  rows: 3
  cols: 3
  data: [600.     ,   0.     , 320.5    ,
           0.     , 610.     , 240.     ,
           0.     ,   0.     ,   1.     ]
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: [-0.25, 0.125, 1e-05, 0, 0.000000]
projection_matrix:
  rows: 3
  cols: 4
  data: [550, 0, 321, 0, 0, 580, 239, 0, 0, 0, 1, 0]
"""
ROS_1_MESSAGE = """header:
  seq: 7
  frame_id: "camera"
height: 480
width: 640
distortion_model: "plumb_bob"
D: [-0.25, 0.125, 1e-05, 0.0, 0.0]
K: [600.0, 0.0, 320.5, 0.0, 610.0, 240.0, 0.0, 0.0, 1.0]
roi:
  height: 0
  width: 0
---
"""
ROS_2_MESSAGE = "height: 480\nwidth: 640\nd:\n{}k:\n{}---\n".format(
    *("".join(f"- {value}\n" for value in values) for values in (EXPECTED.distortion, MATRIX.ravel()))
)
OPENCV_4_FILE = "%YAML:1.0\n---\n" + ROS_FILE.replace(":\n  rows", ": !!opencv-matrix\n  dt: d\n  rows")
PLAIN_JSON = json.dumps({"mtx": MATRIX.tolist(), "dist": [EXPECTED.distortion], "image_size": [640, 480]})
NESTED_JSON = json.dumps(
    {"K": MATRIX.tolist(), "distortion": EXPECTED.distortion, "image_size": {"width": 640, "height": 480}}
)


@pytest.mark.parametrize("suffix", ["yml", "xml", "json", "yml?base64"])
@pytest.mark.parametrize("program", ["calibration", "interactive-calibration"])
def test_opencvs_own_files_are_read(tmp_path, suffix, program):
    storage = cv2.FileStorage(path := str(tmp_path / f"camera.{suffix}"), cv2.FILE_STORAGE_WRITE)
    storage.write("calibration_time", "Mon 04 Jan 12:00:00")
    storage.writeComment("flags: +fix_aspectRatio")
    if program == "calibration":
        entries = {"image_width": 640, "image_height": 480, "camera_matrix": MATRIX}
        entries["distortion_coefficients"] = np.array(EXPECTED.distortion)[:, None]
    else:
        entries = {"cameraMatrix": MATRIX, "dist_coeffs": np.array([EXPECTED.distortion])}
        storage.startWriteStruct("cameraResolution", cv2.FILE_NODE_SEQ | cv2.FILE_NODE_FLOW)
        storage.write("", 640)
        storage.write("", 480)
        storage.endWriteStruct()
    for key, value in entries.items():
        storage.write(key, value)
    storage.release()
    assert read_calibration(path.removesuffix("?base64")) == EXPECTED


@pytest.mark.parametrize(
    "text", [ROS_FILE, ROS_1_MESSAGE, ROS_2_MESSAGE, OPENCV_4_FILE, PLAIN_JSON, NESTED_JSON], ids=len
)
def test_other_files_are_read_even_as_windows_saves_them(tmp_path, text):
    (tmp_path / "camera").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_calibration(tmp_path / "camera") == EXPECTED


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ROS_FILE.replace("plumb_bob", "equidistant"), "lens model is equidistant"),
        (OPENCV_4_FILE + "fisheye_model: 1\n", "lens model is fisheye"),
        (ROS_1_MESSAGE.replace("600.0", "0.0"), "focal lengths of 1 or more"),
        (ROS_FILE.replace("0.125, 1e-05, ", ""), "4, 5 or 8"),
        (ROS_FILE.replace("distortion_coefficients", "distortion_params"), "name that is not known"),
        (ROS_FILE.replace("640", "inf"), "infinity"),
        ("", "no camera_matrix"),
        ("a: [1", "expected"),
        ("<opencv_storage><a>", "not XML or JSON"),
    ],
    ids=lambda value: value[-20:],
)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "camera.yaml").write_text(text)
    with pytest.raises(InputError, match=f"(?s)camera.yaml.*{cause}"):
        read_calibration(tmp_path / "camera.yaml")
