"""An added object as it looks from all around, so that fitting its pose needs no renderer.

This is the sparse viewpoint model of Stoiber et al. 2022. Points are in the template's frame, measured from its
`centre` in units of its `radius`.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from handhold.arrays import Floats, Ints


@dataclass(frozen=True)
class Views:
    """N views. The first few views, and the first few `points` of each, are already evenly spread."""

    rotations: Floats  # (N, 3, 3) from the template's frame to a camera's that looks at its centre
    areas: Floats  # (N,) of the silhouettes, in square radii
    outlines: Floats  # (N, K, 3) points on their edges
    normals: Floats  # (N, K, 3) unit vectors there, which point out of the silhouette
    points: Floats  # (N, M, 3) on the surface that shows
    patches: Ints  # (N, M) that they belong to
    colours: Floats  # (N, M, 3) theirs, in sRGB from 0 to 1
    patch_centres: Floats  # (PATCHES, 3)

    def nearest(self, direction: Floats) -> int:
        """The view whose camera looks most nearly along `direction` (3,)."""
        return int((self.rotations[:, 2] @ direction).argmax())

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {name: array.astype(np.float16) for name, array in asdict(self).items()}
        arrays.update(rotations=self.rotations, patches=self.patches)
        np.savez_compressed(path, **arrays)

    @staticmethod
    def load(path: Path) -> "Views":
        with np.load(path) as file:
            return Views(**{name: file[name].astype(int if name == "patches" else np.float32) for name in file})
