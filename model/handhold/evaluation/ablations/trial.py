"""Run one version of a compact bundle on frames, and measure each result."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from handhold.backends import Arrays, JoinedBackend, Request, in_batches, open_backend
from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import HAND_FILE, OBJECTS_FILE, WEIGHTS_FILE, Bundle
from handhold.bundle.templates import load_templates
from handhold.datasets.frames import Frame
from handhold.errors import ModelError
from handhold.evaluation import metrics
from handhold.evaluation.scoring import CAPS, Scores
from handhold.geometry.contact import surface_of
from handhold.geometry.skeleton import PARENTS
from handhold.modeling.compact.grasp_stage import COMPACT_REFINER, GraspStage, Pair
from handhold.modeling.compact.network import set_meshes
from handhold.modeling.weights import read_weights
from handhold.options import Options
from handhold.pipeline.batching import run_together
from handhold.pipeline.compact import CompactEstimator, Finish
from handhold.pipeline.crops import Picture
from handhold.pipeline.estimates import Estimate, Hints


class _WithoutAttention:
    """Runs the refinement stage that `train --ablation` trained beside the real one."""

    name, device, precision, lane = "torch", "cpu", "float32", None

    def __init__(self, stage: GraspStage) -> None:
        self._stage = stage

    def run(self, requests: Sequence[Request]) -> list[Arrays]:
        return in_batches(self._refine, requests)

    @torch.inference_mode()
    def _refine(self, _: str, inputs: Arrays) -> Arrays:
        outputs = self._stage(Pair(**{name: torch.from_numpy(array) for name, array in inputs.items()}))
        return {name: tensor.numpy() for name, tensor in outputs._asdict().items()}


class Trial:
    def __init__(self, bundle: Bundle, finish: Finish = Finish.COLLISION_FREE, attention: bool = True) -> None:
        hand, self.templates = HandModel.load(bundle.folder / HAND_FILE), load_templates(bundle.folder / OBJECTS_FILE)
        self._names, templates = list(self.templates), list(self.templates.values())
        self._estimator = CompactEstimator.from_bundle(bundle, finish)
        self._backend = open_backend(bundle, "auto", "cpu")
        if not attention:
            state = read_weights(bundle.folder / WEIGHTS_FILE, "ablation.")
            if not state:
                raise ModelError(f"The model in {bundle.folder} was trained without --ablation.")
            templates = templates[: len(templates) - bundle.added]
            stage = GraspStage(len(templates), replace(COMPACT_REFINER, attention_channels=0)).eval()
            stage.load_state_dict(state, strict=False)
            set_meshes(stage, hand, templates)
            self._backend = JoinedBackend(_WithoutAttention(stage), ["grasp"], self._backend)

    def __call__(self, frames: Iterable[Frame], told: str = "") -> list[Scores]:
        """`told` is the option that is given its true value: "hand", "object" or "wrist_depth"."""
        scores = []
        for frame in frames:
            hints = Hints(
                side=frame.side if told == "hand" else None,
                object_number=self._names.index(frame.object) if told == "object" and frame.object else None,
                wrist_depth=float(frame.wrist[2]) if told == "wrist_depth" and frame.wrist is not None else None,
            )
            steps = self._estimator.estimate(Picture(frame.image, frame.intrinsics), hints)
            scores.append(self._measure(frame, run_together(self._backend, [steps])[0][0]))
        return scores

    def _measure(self, frame: Frame, estimate: Estimate) -> Scores:
        """Millimetres and shares. A missing answer counts as its metric's cap."""
        hand, held = estimate.hand, estimate.object
        assert frame.joints is not None
        scores = {"named": float((self._names[held.number] if held else None) == frame.object)}
        scores["joints"] = CAPS["joints_from_wrist"]
        if frame.object and frame.rotation is not None:
            scores |= {"object": CAPS["add_s_from_wrist"], "pose": CAPS["add_s"]}
        if not hand:
            return scores
        errors = 1000 * metrics.distances(hand.joints - hand.joints[0], frame.joints - frame.joints[0])
        bones = metrics.distances(hand.joints, hand.joints[list(PARENTS)])
        scores |= {"joints": min(scores["joints"], float(errors.mean())), "hand_confidence": hand.confidence}
        for joint in range(1, 21):
            scores |= {f"joint_{joint}": errors[joint], f"confidence_{joint}": hand.joint_confidence[joint]}
            scores[f"bone_{joint}"] = bones[joint]
        if held:
            surface = surface_of(self.templates[self._names[held.number]])
            distance = surface.query((hand.vertices - held.translation) @ held.rotation)[0].min()
            scores |= {"penetration": 1000 * max(0, -distance), "contact": float(distance <= Options.contact_threshold)}
            scores["object_confidence"] = held.confidence
        if held and scores["named"] and frame.rotation is not None and frame.translation is not None:
            model = self.templates[self._names[held.number]].vertices
            ours, truth = model @ held.rotation.T + held.translation, model @ frame.rotation.T + frame.translation
            scores["pose"] = min(scores["pose"], 1000 * metrics.add_s(ours, truth))
            from_wrist = metrics.add_s(ours - hand.joints[0], truth - frame.joints[0])
            scores["object"] = min(scores["object"], 1000 * from_wrist)
        return scores


def column(scores: list[Scores], key: str) -> np.typing.NDArray[np.float64]:
    return np.array([row[key] for row in scores if key in row], float)
