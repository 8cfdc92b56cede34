"""Read a camera's calibration as OpenCV and ROS write it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import yaml

from handhold.errors import InputError
from handhold.lens import Distortion
from handhold.options import Intrinsics, parse_options

# Keys in lower case and without underscores. OpenCV's programs and tutorials, ROS's files and its messages all differ.
MATRIX_KEYS = ("cameramatrix", "k", "mtx")
DISTORTION_KEYS = (
    "distortioncoefficients",
    "distortioncoeffs",
    "distcoeffs",
    "distcoeff",
    "distcoefs",
    "d",
    "dist",
    "distortion",
)
SIZE_KEYS = ("cameraresolution", "imagesize")
OPENCV_MODELS = ("plumb_bob", "rational_polynomial", "")  # ROS's names for the lens model that is supported
MAX_BYTES = 2**24  # a calibration that keeps all its chessboard corners has a few megabytes


@dataclass(frozen=True)
class CameraCalibration:
    """Pass `intrinsics` and `distortion` to `predict`. They hold only for images of `size`."""

    intrinsics: Intrinsics
    distortion: Distortion | None
    size: tuple[int, int] | None  # width and height, if the file says

    def check_size(self, width: int, height: int) -> None:
        """Raise `InputError` if the calibration is for images of another size."""
        if self.size and self.size != (width, height):
            raise InputError(
                "invalid_option",
                f"The calibration is for {self.size[0]}×{self.size[1]} images, but this one is {width}×{height}. "
                "Record at the calibrated size, calibrate at this one, or give `intrinsics` that you have scaled.",
                "camera",
            )


def read_calibration(path: str | os.PathLike[str]) -> CameraCalibration:
    """From OpenCV's YAML, XML or JSON, from ROS's camera_info file, or from a printed CameraInfo message."""
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            entries = _entries(file.read(MAX_BYTES).lstrip())
        return _calibration({key.replace("_", "").lower(): value for key, value in entries.items()})
    except OSError as error:
        raise InputError("unreadable_file", f"Cannot read {path}: {error.strerror}.", "camera") from error
    except (InputError, ValueError, TypeError, OverflowError, yaml.YAMLError) as error:
        raise InputError("invalid_option", f"Cannot use {path} as a camera's calibration: {error}", "camera") from error


def _entries(text: str) -> Mapping[str, Any]:
    # OpenCV's JSON has comments and numbers such as `1.`, and its YAML may have base64, which only it reads.
    if text.startswith(("<", "{")) or "!!binary" in text:
        try:
            storage = cv2.FileStorage(text, cv2.FILE_STORAGE_READ | cv2.FILE_STORAGE_MEMORY)
        except (cv2.error, SystemError) as error:
            raise ValueError("it is not XML or JSON that OpenCV can read.") from error
        document = _plain(storage.root())
    else:  # OpenCV's first line is not YAML. This loader ignores tags, and a printed topic has many documents.
        document = next(yaml.load_all(re.sub(r"^%YAML.*", "", text, flags=re.M), yaml.BaseLoader), None)
    return document if isinstance(document, dict) else {}


def _plain(node: cv2.FileNode) -> Any:
    if node.isMap():
        return {key: _plain(node.getNode(key)) for key in node.keys()}  # noqa: SIM118 (it is no dictionary)
    if node.isSeq():
        return [_plain(node.at(index)) for index in range(node.size())]
    return node.string() if node.isString() else None if node.isNone() else node.real()


def _calibration(entries: Mapping[str, Any]) -> CameraCalibration:
    model = entries.get("distortionmodel") or ""
    if float(entries.get("fisheyemodel") or 0):
        model = "fisheye"
    if model not in OPENCV_MODELS:
        raise ValueError(f"its lens model is {model}. Calibrate with plumb_bob or rational_polynomial instead.")
    if not (matrix := _values(entries, MATRIX_KEYS)):
        raise ValueError("it has no camera_matrix, cameraMatrix or K.")
    if entries.keys().isdisjoint(DISTORTION_KEYS) and any(re.match("dist(ortion(?!model)|co)", key) for key in entries):
        raise ValueError("its distortion has a name that is not known. Call it distortion_coefficients.")
    options = parse_options({"intrinsics": matrix, "distortion": _values(entries, DISTORTION_KEYS) or None}, ())
    assert options.intrinsics
    width, height = (int(float(side or 0)) for side in _size(entries))
    return CameraCalibration(options.intrinsics, options.distortion, (width, height) if width and height else None)


def _size(entries: Mapping[str, Any]) -> Any:
    """The width and the height: as one list or matrix, or as two entries, here or under the size's own key."""
    size = next((entries[key] for key in SIZE_KEYS if key in entries), None)
    holder = size if isinstance(size, dict) else entries
    return _values(entries, SIZE_KEYS) or [holder.get(f"image{side}", holder.get(side)) for side in ("width", "height")]


def _values(entries: Mapping[str, Any], keys: Sequence[str]) -> Any:
    """Under the first of `keys` that is there: a list, or the list in a matrix's `data`."""
    value = next((entries[key] for key in keys if key in entries), None)
    return value.get("data") if isinstance(value, dict) else value
