"""Move estimates onto a depth image: a hand's distance, size and tilt, its fingers, and its object's distance."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from handhold.arrays import Floats, Ints
from handhold.bundle.hand_model import HandModel
from handhold.depth_images import DepthImage
from handhold.geometry.raster import rasterise
from handhold.geometry.skeleton import BONE_JOINTS, MOVES_WITH
from handhold.geometry.triangles import area_vectors, unit, vertex_normals
from handhold.geometry.vectors import cross_matrices, mean_point, normal_matrix, solve_positive
from handhold.pipeline.collision import CollisionSolver
from handhold.pipeline.config import PipelineConfig
from handhold.pipeline.crops import box_around
from handhold.pipeline.estimates import Estimate, ObjectEstimate
from handhold.results import Camera

_Mesh = tuple[Floats, Ints]  # vertices in the camera's frame, and faces wound outward
_Measure = Callable[[Floats], Floats]  # from points (N, 3) to the depth image's z (N,) at their pixels, or NaN
_NEAREST = 0.005  # metres; keeps a stray vertex before the camera
_CANDIDATE_STEP = 4  # only every fourth sample's own factor stands for the vote


class DepthFit:
    """Each mesh is compared with the depth image only where the estimate says that it is in view.

    That estimate is a few pixels off, and may lack the object, so some samples are of other surfaces. The distance
    is therefore found by a vote, and all that follows gives no weight to samples that are far from the mesh.
    """

    def __init__(self, hand: HandModel, config: PipelineConfig) -> None:
        self._config, self._faces, self._regressor = config.depth, hand.faces, hand.regressor.astype(float)
        turn_sizes = np.r_[config.depth.hand_turn, np.full(15, config.depth.bone_turn)]
        self._turn_reaches = hand.weights @ MOVES_WITH * turn_sizes  # (778, 16) how far a vertex may turn with a bone
        measured = replace(config.collision, object_along_sight=config.depth.object_error)
        self._resolve_collision = CollisionSolver(hand, measured)
        # With this logit a hand is only kept from sinking in: the depth image has said whether it touches.
        self._undecided_touch = (config.collision.apart_logit + config.collision.touching_logit) / 2

    def __call__(self, estimates: list[Estimate], depth: DepthImage, camera: Camera) -> list[Estimate]:
        """What the depth image does not show moves with its partner in the grasp, or else stays as it is."""

        def measure(points: Floats) -> Floats:
            return depth.at(camera.project(np.c_[points[:, :2], np.maximum(points[:, 2], _NEAREST)]))

        fitted: list[Estimate] = []
        for estimate in estimates:
            earlier = (one.object for one in fitted if one.object and estimate.object)
            shared = next((held for held in earlier if estimate.object and held.id == estimate.object.id), None)
            fitted.append(self._fit(estimate, measure, shared) if estimate.hand or estimate.object else estimate)
        return fitted

    def _fit(self, estimate: Estimate, measure: _Measure, shared: ObjectEstimate | None) -> Estimate:
        """`shared` is the object as another hand's fit has placed it, and stays."""
        hand, held = estimate.hand, estimate.object
        meshes: list[_Mesh] = []
        if hand:
            meshes.append((hand.vertices, self._faces if hand.side == "right" else self._faces[:, ::-1]))
        if held:
            meshes.append((held.template.vertices @ held.rotation.T + held.translation, held.template.faces))
        in_view = self._in_view(meshes)
        factors = [self._distance_factor(mesh[0][rows], measure) for mesh, rows in zip(meshes, in_view, strict=True)]
        factor = factors[0] or factors[-1]
        if hand is None or factor is None:
            return Estimate(hand, shared or (held and held.farther(factor or 1.0)))

        scaled = vertices = factor * hand.vertices
        if factors[0]:
            vertices = self._registered((scaled, meshes[0][1]), in_view[0], measure)
        if held:
            vertices, held = self._resolve_collision(
                vertices, shared or held.farther(factors[-1] or factor), self._undecided_touch
            )
            if shared:
                vertices, held = vertices + shared.translation - held.translation, shared
        joints = factor * hand.joints + self._regressor @ (vertices - scaled)
        return Estimate(replace(hand, vertices=vertices, joints=joints), held)

    def _in_view(self, meshes: list[_Mesh]) -> list[Ints]:
        """The rows of each mesh's vertices that face the camera and that none of the meshes hides."""
        config, size = self._config, self._config.raster_size
        starts = np.cumsum([0, *(len(vertices) for vertices, _ in meshes)])
        points = np.vstack([vertices for vertices, _ in meshes])
        faces = np.vstack([faces + start for (_, faces), start in zip(meshes, starts[:-1], strict=True)])
        z = np.maximum(points[:, 2], _NEAREST)
        places = points[:, :2] / z[:, None]
        low, high = box_around(places)
        places = (places - low) / (high - low).max() * (size - 1)
        front = faces[np.vecdot(area_vectors(points, faces), points[faces[:, 0]]) < 0]  # the rest lie behind these
        nearest = rasterise(places[front], z[front], np.empty((len(front), 3, 0)), size, size).depth
        columns, rows = np.rint(places).astype(int).T
        is_facing = -np.vecdot(vertex_normals(points, faces), unit(points)) > config.min_facing
        is_in_view = is_facing & (z < nearest[rows, columns] + config.hidden_behind)
        return [np.flatnonzero(own) for own in np.split(is_in_view, starts[1:-1])]

    def _distance_factor(self, points: Floats, measure: _Measure) -> float | None:
        """The factor on the distance of `points` (N, 3) that most of their samples agree with; None if too few do.

        A sample in front of the mesh may be of something that hides it. One behind it speaks against the factor,
        since the mesh would have hidden that. This tells a hand from an unreported object that covers much of it.
        """
        config, measured = self._config, measure(points)
        z = np.maximum(points[np.isfinite(measured), 2], _NEAREST)
        ratios = measured[np.isfinite(measured)] / z
        candidates = np.sort(ratios[abs(np.log(ratios)) < np.log(config.max_factor)])[::_CANDIDATE_STEP]
        if not len(candidates):
            return None
        gaps = (ratios / candidates[:, None] - 1) * z / config.agreement
        support = np.exp(-(gaps**2) / 2)
        votes = (support - config.see_through_cost * (1 - support) * (gaps > 0)).mean(1)
        best = support[np.argmax(votes - config.factor_cost * np.log(candidates) ** 2)]
        if best.sum() < max(config.min_samples, config.min_support * len(ratios)):
            return None
        return float(np.average(ratios, weights=best))

    def _registered(self, hand: _Mesh, rows: Ints, measure: _Measure) -> Floats:
        """The vertices (778, 3) after point-to-plane ICP over the hand's distance, place and turn, and its bones'.

        The picture has already fixed the joints across the view, so they mostly move along it.
        """
        config, vertices = self._config, hand[0]
        joints, sight = self._regressor @ vertices, unit(mean_point(vertices))
        pivots = joints[list(BONE_JOINTS)]
        pivots[0] = mean_point(pivots)
        # The 52 unknowns count standard deviations: of the distance, of the place, and of each bone's turn.
        levers = (vertices[:, None] - pivots) * self._turn_reaches[..., None]  # (778, 16, 3)

        def slopes_of(points: Floats, own_levers: Floats, directions: Floats) -> Floats:
            """How far (N, 52) each of `points` moves along its direction, for each unknown."""
            by_turn = (own_levers @ cross_matrices(directions)).reshape(len(points), 48)
            by_distance = config.factor_error * np.vecdot(points, directions)
            return np.column_stack([by_distance, config.shift * directions, by_turn])

        def moved(points: Floats, own_levers: Floats, state: Floats) -> Floats:
            by_turn = own_levers.reshape(-1, 48) @ cross_matrices(-state[4:].reshape(16, 3)).reshape(48, 3)
            return np.asarray(points * (1 + config.factor_error * state[0]) + config.shift * state[1:4] + by_turn)

        joint_levers = (self._regressor @ levers.swapaxes(0, 1)).swapaxes(0, 1)  # bone by bone: see `normal_matrix`
        ways_across = np.tile(np.eye(3) - np.outer(sight, sight), (len(joints), 1))
        across = slopes_of(joints.repeat(3, 0), joint_levers.repeat(3, 0), ways_across)
        prior = np.eye(across.shape[1]) + across.T @ across / config.across_error**2

        state: Floats = np.zeros(len(prior))
        seen, normals = (vertices[rows], levers[rows]), vertex_normals(*hand)[rows]
        slopes = slopes_of(*seen, normals)
        for reach in np.geomspace(config.first_reach, config.last_reach, config.rounds):
            points = moved(*seen, state)
            gaps = np.nan_to_num(measure(points)) - points[:, 2]  # a hole is at 0, and so far out of reach
            weights = np.exp(-((gaps / reach) ** 2) / 2) / config.sample_error**2
            wanted = np.vecdot(normals, points) * gaps / points[:, 2] + slopes @ state
            state = solve_positive(
                prior + normal_matrix(slopes * np.sqrt(weights)[:, None]), (weights * wanted) @ slopes
            )
        return moved(vertices, levers, state)
