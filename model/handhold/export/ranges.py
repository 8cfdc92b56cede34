"""Measure the values that a graph's feature maps take, and choose the bytes that will stand for them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from handhold.arrays import Floats
from handhold.backends import Arrays
from handhold.export.trunk import Step

QUIETEST = 1 / 8  # of the typical channel's range: one that was silent in the examples may speak on other images
HEADROOM = 1.25  # over the largest value in the examples; clipping a value costs more than a coarser step


@dataclass(frozen=True)
class Coding:
    """Byte `q` of channel `c` stands for `(q - zero) * step * profile[c]`."""

    profile: Floats  # (C,) float16
    step: float
    zero: int
    usual: NDArray[np.uint8]  # (C,) the byte nearest each channel's mean


def measure(model: onnx.ModelProto, names: Sequence[str], examples: Iterable[Arrays], folder: Path) -> Arrays:
    """Each channel's low end, high end and mean (3, C), for the maps in `names`. `folder` holds the weights."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.helper.make_empty_tensor_value_info(name) for name in names)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = onnxruntime.InferenceSession(probe.SerializeToString(), options, providers=["CPUExecutionProvider"])
    axes = (0, 2, 3)
    seen = [[(m.min(axes), m.max(axes), m.mean(axes)) for m in session.run(None, inputs)] for inputs in examples]
    return {
        name: np.array([np.min(column, 0)[0].clip(max=0), np.max(column, 0)[1].clip(min=0), np.mean(column, 0)[2]])
        for name, column in zip(names, zip(*seen, strict=True), strict=True)
    }


def choose_codings(steps: Iterable[Step], ranges: Arrays) -> dict[str, Coding]:
    """Each channel gets a scale of its own, which the neighbouring weights absorb.

    Maps that are added have no weights between them, so they share one profile. A picked map keeps its coding.
    """
    groups, sources = {name: [name] for name in ranges}, {}
    ranges = {name: ends * [[HEADROOM], [HEADROOM], [1]] for name, ends in ranges.items()}
    for step in steps:
        if step.nodes[-1].op_type == "Clip":
            ranges[step.output] = ranges[step.output].clip(max=6)
        if step.unit is None:
            joined = list(dict.fromkeys(member for name in (*step.maps, step.output) for member in groups[name]))
            groups |= dict.fromkeys(joined, joined)
            if len(step.maps) == 1:
                sources[step.output] = step.maps[0]
    codings = {}
    for name, ends in ranges.items():
        sizes = np.mean([np.abs(ranges[member]).max(0) for member in groups[name]], axis=0)
        sizes = np.maximum(sizes, QUIETEST * sizes.mean() + 1e-12)
        profile = (sizes / sizes.max()).astype(np.float16)
        low, high = float((ends[0] / profile).min()), float((ends[1] / profile).max())
        step_size = max(high - low, 1e-12) / 255
        zero = round(-low / step_size)
        codings[name] = Coding(
            profile, step_size, zero, (ends[2] / profile / step_size + zero).round().astype(np.uint8)
        )
    return codings | {name: codings[source] for name, source in sources.items()}
