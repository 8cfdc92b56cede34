"""Fit an added object's pose to what its surface head sees in a crop. There is no network here.

The patches choose among all rotations. The outline then gives the exact place and distance, as in region-based
tracking (Stoiber et al. 2022). Places run from −1 to 1 across the crop, and lengths are in the object's radii.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from scipy.spatial.transform import Rotation
from scipy.special import expit

from handhold.arrays import Floats, Ints, Pixels
from handhold.backends import Arrays
from handhold.bundle.views import Views
from handhold.geometry.vectors import lengths, softmax
from handhold.modeling.compact.added_config import CELL_STRIDE, CROP_MARGIN, MASK_SIZE, TILE_SIZE
from handhold.modeling.compact.config import PATCHES, TYPICAL_RADIUS
from handhold.pipeline.config import PoseFitConfig

_CELLS = TILE_SIZE // CELL_STRIDE
_CELL_LINE = (np.arange(_CELLS) + 0.5) * 2 / _CELLS - 1
_CELL_PLACES = np.stack(np.meshgrid(_CELL_LINE, _CELL_LINE), 2).reshape(-1, 2)
_TRIED_VIEWS, _TRIED_TURNS, _TRIED_POINTS = 160, 24, 32  # every rotation is within about 12° of one that is tried
_TURNS = Rotation.from_rotvec(np.outer(np.arange(_TRIED_TURNS) * 2 * np.pi / _TRIED_TURNS, [0, 0, 1])).as_matrix()
_STEPS = np.arange(-8, 9)  # along an outline's normal, at which the silhouette is read
_ROUGH_SPACINGS, _FINE_SPACINGS = (0.03, 0.03, 0.02), (0.02, 0.012, 0.012)  # of those readings, step by step
_COLOUR_LEVELS = 16  # of each channel in a histogram
_BLACK_LEVEL = 8.0  # added to each channel, as the hue of a dark pixel is noise
_TINY = 1e-6  # keeps ratios finite


@dataclass(frozen=True)
class Pose:
    """In the frame of the crop's camera."""

    rotation: Floats  # (3, 3)
    centre: Floats  # (3,) in radii


def _sample(image: Floats | Pixels, places: Floats) -> Floats:
    """The values (A, B, ...) of a square `image` at `places` (A, B, 2). Outside it they are 0."""
    pixels = ((places + 1) * (len(image) / 2) - 0.5).astype(np.float32)
    return np.asarray(cv2.remap(image, pixels, None, cv2.INTER_LINEAR))


def _cell_of(places: Floats) -> Ints:
    cells = ((places + 1) * (_CELLS / 2)).astype(np.int32).clip(0, _CELLS - 1)
    return np.asarray(cells[..., 1] * _CELLS + cells[..., 0])


def _in_cells(mask: Floats) -> Floats:
    return np.ravel(cv2.resize(mask, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA))


def _colour_logits(image: Pixels, shown: Floats, silhouette: Floats) -> Floats:
    """How much (H, W) each pixel's colour is the object's in this very picture, rather than its surroundings'."""
    bins = image.astype(np.int32) * _COLOUR_LEVELS // 256 @ _COLOUR_LEVELS ** np.arange(3)
    around = cv2.dilate(silhouette, np.ones((9, 9))) * (1 - silhouette) ** 4
    chances = []
    for weights in (shown**4, around):
        counts = np.bincount(bins.ravel(), cv2.resize(weights, image.shape[:2]).ravel(), _COLOUR_LEVELS**3)
        chances.append(counts / (counts.sum() + _TINY) + 1 / _COLOUR_LEVELS**3)
    return np.asarray(np.log(chances[0] / chances[1])[bins], np.float32)


class PoseFit:
    """For one crop, whose half field of view has the tangent `tan`. `maps` are the surface head's outputs."""

    def __init__(self, views: Views, image: Pixels, maps: Arrays, tan: float, config: PoseFitConfig) -> None:
        self._views, self._image, self._maps, self._tan, self._config = views, image, maps, tan, config
        self.present = float(maps["present"])
        self._silhouette, self._shown = expit(maps["masks"])
        self._cell_shown = _in_cells(self._shown)

    def best_pose(self, *earlier: Pose) -> Pose:
        """The best of its own guesses and of `earlier` poses. Each is refined roughly, and the best one fully."""
        guesses = [*earlier, *self.guesses(self._config.guesses - len(earlier))]
        rough = [self.refined(pose, _ROUGH_SPACINGS) for pose in guesses]
        return self.refined(max(rough, key=self._agreement), _FINE_SPACINGS)

    @property
    def promise(self) -> float:
        """How well the patches suit the best of all rotations: a quick foretaste of `evidence`'s "patches"."""
        return float(self._trials[1].max())

    def guesses(self, most: int) -> list[Pose]:
        """The best of all rotations, each unlike those before it."""
        views, (centre, supports), guesses = self._views, self._trials, []
        scores = (supports * views.areas[:_TRIED_VIEWS] ** self._config.area_power).ravel()
        rotations = (_TURNS[:, None] @ views.rotations[:_TRIED_VIEWS]).reshape(-1, 9)
        for _ in range(most):
            best = rotations[scores.argmax()]
            guesses.append(Pose(best.reshape(3, 3), centre))
            scores[rotations @ best > 1 + 2 * np.cos(self._config.distinct_turn)] = -np.inf
        return guesses

    def refined(self, pose: Pose, spacings: tuple[float, ...]) -> Pose:
        """One Gauss–Newton step for each of `spacings`, the distances between the readings across the outline."""
        for spacing in spacings:
            rows, misses = map(
                np.concatenate, zip(self._outline_rows(pose, spacing), self._patch_rows(pose), strict=True)
            )
            step = np.linalg.solve(rows.T @ rows + np.diag(self._damping), rows.T @ misses)
            centre = (pose.centre + np.append(step[3:5], 0)) * np.exp(step[5].clip(-1, 1))
            pose = Pose(Rotation.from_rotvec(step[:3]).as_matrix() @ pose.rotation, self._bounded(centre))
        return pose

    def evidence(self, pose: Pose) -> dict[str, float]:
        """How well the crop agrees with the object at `pose`."""
        views, view = self._views, self._view(pose)
        places = self._project(views.points[view] @ pose.rotation.T + pose.centre)
        inside, shown = (_sample(mask, places[None])[0] for mask in (self._silhouette, self._shown))
        support = self._support[_cell_of(places), views.patches[view]]
        area = views.areas[view] * (MASK_SIZE / 2 / pose.centre[2] / self._tan) ** 2
        common = min(area * inside.mean(), self._silhouette.sum())
        seen, own = _sample(self._image, places[None])[0] + _BLACK_LEVEL, 255 * views.colours[view] + _BLACK_LEVEL
        hues = lengths(seen / seen.sum(1, keepdims=True) - own / own.sum(1, keepdims=True))
        return {
            "present": self.present,
            "patches": float(support.mean()),
            "overlap": float(common / (area + self._silhouette.sum() - common)),
            "shown": float(shown.mean()),
            "hue_error": float(np.average(hues, weights=shown + _TINY)),
        }

    @cached_property
    def _patches(self) -> Floats:
        """The chances (cells, PATCHES) of what each cell shows."""
        return softmax(self._maps["patches"].reshape(PATCHES, -1)).T

    @cached_property
    def _support(self) -> Floats:
        """The log of how much likelier a cell is to show a patch than by chance; negative where the object is not."""
        odds = _in_cells(self._silhouette)[:, None] * PATCHES * self._patches
        return np.ascontiguousarray(np.log(odds + self._config.chance_floor))

    @cached_property
    def _trials(self) -> tuple[Floats, Floats]:
        """The centre (3,) that the cells vote for, and the mean support (turns, views) of each rotation there."""
        views, votes = self._views, self._maps["votes"].reshape(4, -1)
        weights = self._cell_shown**2 + _TINY
        size = TYPICAL_RADIUS * np.exp(np.average(votes[3], weights=weights)) / (TILE_SIZE / 2)
        middle = np.average(_CELL_PLACES + size * votes[1:3].T, 0, weights)
        points = views.points[:_TRIED_VIEWS, :_TRIED_POINTS] @ views.rotations[:_TRIED_VIEWS, :2].mT
        places = middle.astype(np.float32) + points.reshape(-1, 2) @ (size * _TURNS[:, :2, :2].mT).astype(np.float32)
        support = self._support.take(_cell_of(places) * PATCHES + views.patches[:_TRIED_VIEWS, :_TRIED_POINTS].ravel())
        centre = np.append(middle * self._tan, 1) / (size * self._tan)
        return centre, support.reshape(_TRIED_TURNS, -1, _TRIED_POINTS).mean(2)

    @cached_property
    def _outline_logits(self) -> Floats:
        """That each pixel of the crop lies within the silhouette. Colours say nothing where the object is hidden."""
        config, size = self._config, self._image.shape[:2]
        logits = cv2.resize(self._maps["masks"][0], size).clip(-config.max_mask_logit, config.max_mask_logit)
        hidden = cv2.resize(cv2.dilate(self._silhouette - self._shown, np.ones((3, 3))), size).clip(0, 1)
        colours = _colour_logits(self._image, self._shown, self._silhouette).clip(
            -config.max_colour_logit, config.max_colour_logit
        )
        return np.asarray(
            (1 - hidden) ** 2 * config.colour_weight * colours + (1 - config.hidden_doubt * hidden) * logits
        )

    def _agreement(self, pose: Pose) -> float:
        evidence = self.evidence(pose)
        return evidence["patches"] + self._config.overlap_weight * evidence["overlap"]

    @cached_property
    def _damping(self) -> Floats:
        config = self._config
        return np.power([config.turn_step] * 3 + [config.shift_step] * 3 + [config.patch_scale_error], -2.0)

    def _bounded(self, centre: Floats) -> Floats:
        """At a distance that suits the crop. The head has seen no other, and a fit to nothing would run away."""
        ratio, most = centre[2] * self._tan / CROP_MARGIN, self._config.max_size_ratio
        return np.asarray(centre * np.clip(ratio, 1 / most, most) / ratio)

    def _view(self, pose: Pose) -> int:
        return self._views.nearest(pose.centre @ pose.rotation)

    def _project(self, points: Floats) -> Floats:
        places: Floats = points[..., :2] / (points[..., 2:] * self._tan)
        return places

    def _motions(self, pose: Pose, arms: Floats, directions: Floats) -> Floats:
        """How far (N, 7) the points `arms` (N, 3) from the centre move along `directions` (N, 2) in the crop.

        The columns are for a turn (3), a shift across the view (2), a log of the distance, and one that stays 0.
        """
        points = arms + pose.centre
        along = np.column_stack([directions, -np.vecdot(directions, points[:, :2]) / points[:, 2]])
        along /= points[:, 2:] * self._tan
        return np.column_stack([np.cross(arms, along), along[:, :2], along @ pose.centre, np.zeros(len(arms))])

    def _outline_rows(self, pose: Pose, spacing: float) -> tuple[Floats, Floats]:
        """Weighted equations (K, 7) and (K,) that bring each point of the outline to the edge that is seen there."""
        config, view = self._config, self._view(pose)
        arms = self._views.outlines[view] @ pose.rotation.T
        normals = self._views.normals[view] @ pose.rotation[:2].T
        places = self._project(arms + pose.centre)[:, None] + spacing * _STEPS[:, None] * normals[:, None]
        # An edge just after a reading makes all readings up to it the object's.
        chances = softmax(config.edge_sharpness * _sample(self._outline_logits, places).cumsum(1).T[:-1])
        edges = spacing * (_STEPS[:-1] + 0.5)
        means = edges @ chances
        variances = edges**2 @ chances - means**2 + config.outline_error**2 + (spacing / 2) ** 2
        misses = means + config.mask_erosion
        deviations = np.where(misses > 0, config.outer_deviations, config.inner_deviations)
        weights = (variances + (misses / deviations) ** 2) ** -0.5
        return self._motions(pose, arms, normals) * weights[:, None], misses * weights

    def _patch_rows(self, pose: Pose) -> tuple[Floats, Floats]:
        """Equations that bring to each cell the mean of its likely patches, among those that already lie near it.

        Means lie inside a convex surface, so the seventh unknown lets them spread without bringing the object nearer.
        """
        config, cells = self._config, np.flatnonzero(self._cell_shown > 0.5)
        centres = self._views.patch_centres @ pose.rotation.T
        gaps = _CELL_PLACES[cells, None] - self._project(centres + pose.centre)
        shares = self._patches[cells] * np.exp(-np.vecdot(gaps, gaps) / (2 * config.patch_reach**2))
        totals = shares.sum(1, keepdims=True) + _TINY
        arms = shares @ centres / totals
        misses = _CELL_PLACES[cells] - self._project(arms + pose.centre)
        weights = (totals[:, 0] / (config.patch_error**2 + np.vecdot(misses, misses) / 2)).repeat(2) ** 0.5
        rows = self._motions(pose, arms.repeat(2, 0), np.tile(np.eye(2), (len(cells), 1)))
        rows[:, 6] = rows[:, 5]
        return rows * weights[:, None], misses.ravel() * weights
