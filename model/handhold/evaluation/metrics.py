"""The benchmarks' metrics for one frame. Points are (N, 3), and every length is in metres."""

from itertools import product

import numpy as np
from scipy.spatial import KDTree

from handhold.arrays import Floats
from handhold.geometry.contact import Surface

AUC_THRESHOLDS = np.linspace(0, 0.05, 100)  # the HO3D challenge's
GRID, GRID_MARGIN = 32, 1.2  # of the authors' penetration depth


def distances(points: Floats, truth: Floats) -> Floats:
    return np.asarray(np.linalg.norm(points - truth, axis=-1))


def mean_error(points: Floats, truth: Floats) -> float:
    return float(distances(points, truth).mean())


def auc(points: Floats, truth: Floats) -> float:
    """The area, from 0 to 1, under the share of points that lie within each threshold up to 50 mm."""
    shares = (distances(points, truth) <= AUC_THRESHOLDS[:, None]).mean(1)
    return float(np.trapezoid(shares, AUC_THRESHOLDS) / AUC_THRESHOLDS[-1])


def f_scores(points: Floats, truth: Floats, thresholds: tuple[float, ...]) -> list[float]:
    """For each threshold, the harmonic mean of the shares of either set that lie nearer than it to the other."""
    there, back = KDTree(truth).query(points)[0], KDTree(points).query(truth)[0]
    shares = [((there < threshold).mean(), (back < threshold).mean()) for threshold in thresholds]
    return [float(2 * a * b / (a + b)) if a else 0.0 for a, b in shares]


def add_s(points: Floats, truth: Floats) -> float:
    """The mean distance from each true point to the nearest of `points`."""
    return float(KDTree(points).query(truth)[0].mean())


def chamfer(points: Floats, truth: Floats) -> float:
    """The mean of `add_s` both ways, so that neither too small nor too large a surface is forgiven."""
    return (add_s(points, truth) + add_s(truth, points)) / 2


def iou(one: Floats, other: Floats) -> float:
    """Intersection over union of two boxes x0, y0, x1, y1."""
    common = np.prod((np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])).clip(0))
    return float(common and common / (np.prod(one[2:] - one[:2]) + np.prod(other[2:] - other[:2]) - common))


def jitter(joints: Floats) -> Floats:
    """The mean length (T − 2,) of the second difference of joints (T, 21, 3), which is zero for a steady motion."""
    return np.asarray(np.linalg.norm(np.diff(joints, 2, axis=0), axis=-1).mean(1))


def mssd(points: Floats, symmetric_truths: Floats) -> float:
    """The worst point's error, against the best of the true pose's symmetric versions (K, N, 3)."""
    return float(distances(points, symmetric_truths).max(1).min())


def grid_penetration(hand: Floats, posed: Floats, surface: Surface, rotation: Floats, translation: Floats) -> float:
    """The authors' PD: the mean depth of all the hand's vertices inside the object, zero outside, read from a grid.

    The grid has 32³ nodes on a camera-aligned cube 1.2 times as wide as the object's `posed` vertices. Reading between
    its nodes also gives a little depth to a vertex just outside.
    """
    step = GRID_MARGIN * np.ptp(posed, axis=0).max() / (GRID - 1)
    origin = (posed.min(0) + posed.max(0)) / 2 - step * (GRID - 1) / 2
    places = (hand - origin) / step
    nodes = np.floor(places)[:, None] + np.array(list(product((0, 1), repeat=3)))
    weights = (1 - np.abs(places[:, None] - nodes)).prod(2)
    distinct, which = np.unique(nodes.reshape(-1, 3).clip(0, GRID - 1), axis=0, return_inverse=True)
    depths = np.maximum(-surface.query((origin + step * distinct - translation) @ rotation)[0], 0)
    return float((weights * depths[which].reshape(-1, 8)).sum(1).mean())
