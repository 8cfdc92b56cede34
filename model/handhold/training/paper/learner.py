"""Train the paper's network with Adam, in one process or several."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from handhold.bundle.hand_model import HandModel
from handhold.bundle.manifest import WEIGHTS_FILE
from handhold.bundle.templates import Template
from handhold.modeling.paper.config import FULL_WIDTH, LIXELS, PAPER, SIZE
from handhold.modeling.paper.network import PaperNetwork, load_paper_network, neighbour_tables
from handhold.synthetic.scenes.library import Library
from handhold.training.epochs.grasp_frames import GraspFrame, render_grasps
from handhold.training.epochs.meshes import Meshes
from handhold.training.epochs.plan import EpochPlan
from handhold.training.objective import FIGURES
from handhold.training.paper.batches import PaperBatch, make_batch
from handhold.training.paper.objective import PaperObjective, project

IMAGENET_MODEL = "timm/resnet50.a1_in1k"
RATE = 1e-4


def new_network(hand: HandModel, templates: list[Template], width: int) -> PaperNetwork:
    """At its full width, both encoders start from ImageNet's weights."""
    tables = neighbour_tables([hand.faces], 778), neighbour_tables([template.faces for template in templates], 1000)
    network = PaperNetwork(replace(PAPER, width=width), *tables)
    if width == FULL_WIDTH:
        state = load_file(hf_hub_download(IMAGENET_MODEL, "model.safetensors"))
        for encoder in (network.hand_encoder, network.object_encoder):
            encoder.load_state_dict({name: value for name, value in state.items() if not name.startswith("fc.")})
    return network


class PaperLearner:
    _batch: PaperBatch

    def __init__(
        self, plan: EpochPlan, hand: HandModel, templates: dict[str, Template], library: Library | None
    ) -> None:
        self._templates, self._library, self._augment = templates, library, not plan.overfit
        self._device, listed = torch.device(plan.device), list(templates.values())
        start = plan.start_from
        network = load_paper_network(start / WEIGHTS_FILE) if start else new_network(hand, listed, plan.width)
        self.objective = PaperObjective(network, Meshes(hand, listed)).to(self._device).train()
        self._averaged: nn.Module = self.objective
        if torch.distributed.is_initialized():
            self._averaged = DistributedDataParallel(self.objective, broadcast_buffers=False)
        self._adam = torch.optim.Adam(network.parameters(), fused=True)

    def learn(self, frames: list[GraspFrame], scenes: int, rate: float) -> dict[str, Tensor]:
        if self._library:
            frames = frames + render_grasps(self._library, scenes, self._templates)
        self._batch = make_batch(frames, self._augment, self._device)
        terms = self._averaged(self._batch)
        self._adam.zero_grad()
        torch.autograd.backward([value for name, value in terms.items() if not name.endswith(FIGURES)])
        self._adam.param_groups[0]["lr"] = RATE * rate
        self._adam.step()
        return {name: value.detach() for name, value in terms.items()}

    def weights(self) -> dict[str, Tensor]:
        return self.objective.state_dict()

    def state(self) -> dict[str, Tensor]:
        moments = self._adam.state_dict()["state"]
        return self.weights() | {f"adam.{i}.{name}": value for i in moments for name, value in moments[i].items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        moments: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for key in [key for key in state if key.startswith("adam.")]:
            _, index, name = key.split(".")
            moments[int(index)][name] = state.pop(key)
        self.objective.load_state_dict(state)
        self._adam.load_state_dict(self._adam.state_dict() | {"state": moments})

    @torch.no_grad()
    def preview(self, path: Path) -> None:
        """Two rows, the truth above the answer, with the hand's vertices in red and the object's in cyan."""
        batch, network = PaperBatch(*(tensor[:6] for tensor in self._batch)), self.objective.network.eval()
        found = network.decode(*network.encode(batch.image), batch.number)
        network.train()
        posed = self.objective.meshes.posed(batch.number, found.rotation, batch.points[:, 0] + found.translation)
        hand = (found.rough_hand + found.offsets)[..., :2] * (SIZE / LIXELS)
        rows = [batch.lixels[:, 21:, :2] * (SIZE / LIXELS), torch.cat([hand, project(posed, batch.matrix)], 1)]
        tiles = np.stack([(255 * batch.image).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()] * 2)
        for tile, places in zip(
            tiles.reshape(-1, SIZE, SIZE, 3), torch.cat(rows).round().int().cpu().numpy(), strict=True
        ):
            cv2.polylines(tile, list(places[778:, None]), True, (0, 255, 255))
            cv2.polylines(tile, list(places[:778, None]), True, (255, 0, 0))
        Image.fromarray(np.vstack([np.hstack(list(row)) for row in tiles])).save(path, quality=85)
