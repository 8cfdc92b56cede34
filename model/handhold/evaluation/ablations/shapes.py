"""The surfaces of things without a name, on renders of meshes that the shape stage never saw."""

import numpy as np
import torch
import trimesh

from handhold.arrays import Floats
from handhold.evaluation import metrics
from handhold.evaluation.ablations.renders import render_frames
from handhold.evaluation.scoring import CAPS, sample_surface
from handhold.geometry.skeleton import TIP_JOINTS
from handhold.markdown import markdown
from handhold.predictor import Predictor
from handhold.synthetic.scenes.layout import GRASP
from handhold.synthetic.scenes.library import Library
from handhold.synthetic.scenes.shapes import is_for_testing

BALL_RADIUS = 0.04  # metres; a ball between the fingertips is the guess to beat


def _error(mesh: trimesh.Trimesh | None, truth: Floats) -> float:
    cap = CAPS["surface_from_wrist"]
    return cap if mesh is None else min(cap, 1000 * metrics.chamfer(sample_surface(mesh), truth))


def unnamed_surfaces(predictor: Predictor, library: Library, count: int) -> str:
    """A table of `surface_from_wrist` for up to `count` grasps."""
    known, shapes, errors = len(library.names), library.shapes, []
    unseen = [
        row
        for row, shape in enumerate(library.grasps.shape.tolist())
        if known <= shape and is_for_testing(shape, known)
    ]
    for row in torch.tensor(unseen)[torch.randperm(len(unseen))[:count]].tolist():
        grasp = library.grasps[row : row + 1]
        mesh = trimesh.Trimesh(
            shapes.vertices[grasp.shape[0]].numpy(), shapes.faces[grasp.shape[0]].numpy(), process=False
        )
        for frame in render_frames(library, grasp, GRASP):
            assert frame.rotation is not None and frame.translation is not None and frame.wrist is not None
            prediction = predictor.predict(frame.image, intrinsics=frame.intrinsics, object="unknown")
            hand, held, ball = prediction.hand, prediction.object, None
            truth = sample_surface(mesh) @ frame.rotation.T + frame.translation
            if hand:
                truth += hand.joints[0] - frame.wrist
                ball = trimesh.creation.icosphere(radius=BALL_RADIUS)
                ball.apply_translation(hand.joints[list(TIP_JOINTS)].mean(0))
            errors.append((held is not None, _error(held.to_trimesh() if held else None, truth), _error(ball, truth)))
    found, surface, guess = np.reshape(errors, (-1, 3)).T
    rows = [
        [name, int(kept.sum()), f"{surface[kept].mean():.1f}", f"{guess[kept].mean():.1f}"]
        for name, kept in {"all": found >= 0, "with a thing reported": found > 0}.items()
        if kept.any()
    ]
    return markdown(["Unseen meshes", "n", "Surface", "A ball"], rows)
