"""Everything that scenes are made of, held on the device that renders them."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from handhold.arrays import Pixels
from handhold.errors import ModelError
from handhold.synthetic.scenes.grasps import Grasper, Grasps
from handhold.synthetic.scenes.rig import FINGERS, RIG_FILE, Rig
from handhold.synthetic.scenes.shapes import Shapes
from handhold.synthetic.scenes.skin import sheet_uv, skin_sheet
from handhold.synthetic.scenes.textures import SIZE, cleaned, cloth, clutter, reprint

ONE_COLOUR = {"024_bowl", "025_mug"}  # their scans hold reflections, and the mug's is black inside
PRINTS = 12  # textures of each known object


def _read(path: Path) -> Pixels:
    return np.array(Image.open(path).convert("RGB"))


def _print(rng: np.random.Generator, name: str, scan: Pixels, number: int) -> Pixels:
    if name in ONE_COLOUR and number >= PRINTS // 3:
        return cleaned(rng, scan)
    return scan if number < 8 else reprint(rng, scan)


class Library:
    """`variety` is the number of background textures; skins and cloths are an eighth as many."""

    def __init__(self, material: Path, device: torch.device, variety: int, seed: int = 0) -> None:
        if not (material / "grasps.npz").is_file():
            raise ModelError(f"{material} holds no training material. Make it with `handhold build-material`.")
        self.device = device
        self.names: list[str] = json.loads((material / "objects.json").read_text())
        self.rig = Rig.load(RIG_FILE, device)
        self.shapes = Shapes.load(material / "shapes.npz", device)
        self.grasps = Grasps.load(material / "grasps.npz", device)
        self.gestures = Grasper(self.rig).gestures(24 * variety)
        self._cut_skin()
        self._paint(material, variety, seed)
        self._material = material

    @cached_property
    def photos(self) -> tuple[Tensor, Tensor, Tensor]:
        """Real hands: RGB and coverage (N, 4, S, S) uint8, landmarks (N, 21, 2), and which are left ones (N,)."""
        with np.load(self._material / "photos.npz") as labels:
            coverage, landmarks, left = (
                torch.from_numpy(labels[name]).to(self.device) for name in ("coverage", "landmarks", "left")
            )
        side = coverage.shape[-1]
        sheet = torch.from_numpy(_read(self._material / "photos.jpg")).to(self.device).view(-1, side, 8, side, 3)
        colours = sheet.permute(2, 0, 4, 1, 3).flatten(0, 1)[: len(coverage)]
        return torch.cat([colours, coverage[:, None]], 1), landmarks, left

    def _cut_skin(self) -> None:
        """Split the arm's vertices along the seam between the two halves of the skin sheet."""
        rig, count = self.rig, len(self.rig.vertices)
        back = rig.normals[rig.faces, 2].sum(1, keepdim=True) > 0
        used, self.skin_faces = torch.unique(rig.faces + count * back, return_inverse=True)
        self.skin_sources = used % count
        rest = rig.vertices.cpu().numpy()
        self.skin_uv = (
            torch.tensor(np.vstack([sheet_uv(rest, False), sheet_uv(rest, True)])).float().to(self.device)[used]
        )
        self.sleeve_sources, self.sleeve_faces = torch.unique(
            rig.faces[(rig.vertices[rig.faces, 1] < 0).all(1)], return_inverse=True
        )

    def _paint(self, material: Path, variety: int, seed: int) -> None:
        scans = [_read(material / "textures" / f"{name}.jpg") for name in self.names]
        panoramas = [_read(path) for path in sorted((material / "backgrounds").glob("*.jpg"))]
        pivots, axes = self.rig.pivots[FINGERS].cpu().numpy(), self.rig.axes[FINGERS].cpu().numpy()
        painters: dict[str, tuple[int, Callable[[np.random.Generator, int], Pixels]]] = {
            "print": (
                len(scans) * PRINTS,
                lambda rng, i: _print(rng, self.names[i // PRINTS], scans[i // PRINTS], i % PRINTS),
            ),
            "skin": (variety // 8, lambda rng, _: skin_sheet(rng, pivots, axes)),
            "cloth": (variety // 8, lambda rng, _: cloth(rng)),
            "clutter": (variety, lambda rng, _: clutter(rng, panoramas)),
        }
        jobs: list[tuple[Callable[[np.random.Generator, int], Pixels], int]] = []
        self._ranges = {}
        for kind, (count, painter) in painters.items():
            self._ranges[kind] = (len(jobs), len(jobs) + count)
            jobs += [(painter, index) for index in range(count)]
        self.textures = torch.empty(len(jobs), SIZE, SIZE, 3, dtype=torch.uint8, device=self.device)
        with ThreadPoolExecutor(8) as pool:
            painted = pool.map(lambda job, rng: job[0](rng, job[1]), jobs, np.random.default_rng(seed).spawn(len(jobs)))
            for index, texture in enumerate(painted):
                self.textures[index] = torch.from_numpy(texture)

    def any_texture(self, kind: str, count: int) -> Tensor:
        """Random indices (count,) of "print", "skin", "cloth" or "clutter" textures."""
        return torch.randint(*self._ranges[kind], (count,), device=self.device)

    def texture_for(self, shape: Tensor) -> Tensor:
        """A texture for each shape (N,): one of its prints if it is known, otherwise anything, even a known one's."""
        fabric, anything = self.any_texture("cloth", len(shape)), self.any_texture("clutter", len(shape))
        other = torch.where(torch.rand(len(shape), device=self.device) < 0.5, fabric, anything)
        other = torch.where(
            torch.rand(len(shape), device=self.device) < 0.15, self.any_texture("print", len(shape)), other
        )
        return torch.where(shape < len(self.names), shape * PRINTS + torch.randint_like(shape, PRINTS), other)

    def sample(self, texture: Tensor, uv: Tensor) -> Tensor:
        """Linear RGB (N, 3) of textures (N,) at `uv` (N, 2), interpolated."""
        place = (uv * SIZE - 0.5).clamp(0, SIZE - 1.01)
        cell, (across, down) = place.long(), place.frac().split(1, 1)
        first = (texture * SIZE + cell[:, 1]) * SIZE + cell[:, 0]
        a, b, c, d = (self.textures.view(-1, 3)[first + step].float() for step in (0, 1, SIZE, SIZE + 1))
        return (torch.lerp(torch.lerp(a, b, across), torch.lerp(c, d, across), down) / 255) ** 2
