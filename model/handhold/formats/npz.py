"""Predictions as plain arrays in an npz file, with NaN where a part is absent."""

import io
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import ArrayLike, NDArray

from handhold.arrays import Ints
from handhold.results import UNNAMED, Interaction, Prediction
from handhold.timeline import Slots, Timed, frame_times, hand_id

# The shape of each number field. A key in the file is the part's name and the field's, as in `hand_joints`.
SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "hand": {
        "confidence": (),
        "joints": (21, 3),
        "joints_2d": (21, 2),
        "joint_confidence": (21,),
        "wrist_rotation": (3, 3),
        "vertices": (778, 3),
        "pose": (16, 3),
        "shape": (16,),
    },
    "object": {"confidence": (), "rotation": (3, 3), "translation": (3,), "size": (3,), "vertices": (1000, 3)},
    "contact": {"min_distance": (), "max_penetration": (), "mean_penetration": (), "area": ()},
}
MANO_SHAPES = {"global_orient": (3,), "hand_pose": (45,), "betas": (10,), "transl": (3,)}  # as in `hand_mano_betas`
IN_MEMORY = 2**20  # bytes of each key; the rest waits in a temporary file

_Arrays = dict[str, NDArray[Any]]
_ABSENT = Interaction(None, None, None)


def to_npz(predictions: Prediction | Sequence[Prediction], *, times: ArrayLike | None = None) -> bytes:
    """The file of `write_npz`."""
    file = io.BytesIO()
    write_npz(file, predictions, times=times)
    return file.getvalue()


def write_npz(
    file: Path | IO[bytes],
    predictions: Prediction | Sequence[Prediction],
    *,
    times: ArrayLike | None = None,
    numbers: Ints | None = None,
) -> None:
    """One prediction's arrays, or a sequence's, stacked along a first axis. No key needs pickle.

    Each key of the main hand has a twin, as in `others_hand_joints`, with a further axis for the other hands.
    `times` (T,), or the predictions' own, and `numbers` (T,) become `time` and `frame`. Frames are read one by one.
    """
    frames = [predictions] if isinstance(predictions, Prediction) else predictions
    first_axis = () if isinstance(predictions, Prediction) else (len(frames),)
    whole: _Arrays = {} if numbers is None else {"frame": numbers}
    if times is not None or isinstance(frames, Timed):
        whole["time"] = frame_times(len(frames), None, times, frames)
    columns, longest_name, with_mano = 0, 1, False
    for frame in frames:
        columns = max(columns, len(frame.others))
        if frame.camera.distortion:
            whole["camera_distortion"] = np.array(frame.camera.distortion, np.float32)
        with_mano |= any(hand.mano for hand in frame.hands)
        whole |= {f"faces_{hand.side}": hand.faces for hand in frame.hands}
        for held in (part.object for part in frame.interactions if part.object):
            name = held.name or UNNAMED
            whole[f"faces_{name}"], longest_name = held.faces, max(longest_name, len(name))

    with ExitStack() as stack:
        stacked: dict[str, IO[bytes]] = {}
        scratch = str(file.parent) if isinstance(file, Path) else None
        for row in _rows(frames, columns, f"U{longest_name}", with_mano):
            for key, values in row.items():
                if key not in stacked:
                    stacked[key] = stack.enter_context(SpooledTemporaryFile(IN_MEMORY, dir=scratch))
                    header = {"descr": values.dtype.str, "fortran_order": False, "shape": first_axis + values.shape}
                    np.lib.format.write_array_header_1_0(stacked[key], header)
                stacked[key].write(values.tobytes())
        for key, values in whole.items():
            stacked[key] = io.BytesIO()
            np.save(stacked[key], values)
        with ZipFile(file, "w") as archive:
            for key, array in stacked.items():
                with array, archive.open(f"{key}.npy", "w", force_zip64=True) as entry:
                    array.seek(0)
                    shutil.copyfileobj(array, entry)


def _rows(frames: Sequence[Prediction], columns: int, name_type: str, with_mano: bool) -> Iterator[_Arrays]:
    """Each frame's arrays. A further hand keeps its column for as long as it is one."""
    slots, absent = Slots(), _arrays(_ABSENT, 0, name_type, with_mano)
    for frame in frames:
        main, *others = (_arrays(part, place, name_type, with_mano) for place, part in enumerate(frame.interactions))
        taken = slots.assign([(int(other["hand_id"]), None) for other in others])
        row = {"camera_intrinsics": np.array(frame.camera.intrinsics, np.float32)} | main
        for key, blank in absent.items():
            row[f"others_{key}"] = values = np.repeat(blank[None], columns, axis=0)
            for column, other in zip(taken, others, strict=True):
                values[column] = other[key]
        yield row


def _arrays(interaction: Interaction, place: int, name_type: str, with_mano: bool) -> _Arrays:
    hand, held = interaction.hand, interaction.object
    arrays: _Arrays = {
        f"{part}_{field}": _numbers(getattr(interaction, part), field, shape)
        for part, fields in SHAPES.items()
        for field, shape in fields.items()
    }
    if with_mano:
        mano = hand.mano if hand else None
        arrays |= {f"hand_mano_{field}": _numbers(mano, field, shape) for field, shape in MANO_SHAPES.items()}
    return arrays | {
        "hand_id": np.array(hand_id(hand, place) if hand else 0, np.int32),
        "hand_side": np.array(hand.side if hand else "", "U5"),
        "object_id": np.array(held.id if held else 0, np.int32),
        "object_name": np.array((held.name or UNNAMED) if held else "", name_type),
        "contact_touching": interaction.touching > 0 if hand else np.zeros(778, bool),
    }


def _numbers(part: object, field: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """NaN if the part is absent, or if a server left the field out."""
    values = getattr(part, field, np.nan)
    return np.full(shape, values if np.size(values) else np.nan, np.float32)
