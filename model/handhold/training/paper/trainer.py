"""Train the paper's network with Adam, in one process or several."""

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
from handhold.bundle.templates import Template
from handhold.modeling.paper.config import FULL_WIDTH, LIXELS, PAPER, SIZE
from handhold.modeling.paper.network import PaperNetwork, neighbour_tables
from handhold.synthetic.scenes.library import Library
from handhold.training.frames import Source, render_grasps
from handhold.training.loop import Step, Trainer, rank_and_processes
from handhold.training.losses import Terms
from handhold.training.optimizer import Adam
from handhold.training.paper.batches import PaperBatch, make_batch
from handhold.training.paper.losses import PaperLosses, project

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


class PaperTrainer(Trainer):
    """Under `torchrun`, each process takes its own part of a step's frames, and their gradients are averaged."""

    model: PaperLosses
    _batch: PaperBatch

    def __init__(
        self, model: PaperLosses, source: Source, library: Library | None, batch_size: int, augment: bool
    ) -> None:
        super().__init__(model.train(), {"": Adam(dict.fromkeys(model.parameters(), RATE))}, batch_size)
        self._source, self._library, self._augment = source, library, augment
        self._forward: nn.Module = model
        if torch.distributed.is_initialized():
            self._forward = DistributedDataParallel(model, broadcast_buffers=False)

    def losses(self, step: Step) -> Terms:
        rank, processes = rank_and_processes()
        frames, scenes = self._source.draw((step.number * processes + rank) * self.batch_size, self.batch_size)
        if self._library:
            frames = frames + render_grasps(self._library, scenes, self._source.templates)
        self._batch = make_batch(frames, self._augment, self.model.meshes.vertices.device)
        terms: Terms = self._forward(self._batch)
        return terms

    def stored(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """In full precision, as the authors' are."""
        return weights

    @torch.no_grad()
    def preview(self, path: Path) -> None:
        """Two rows, the truth above the answer, with the hand's vertices in red and the object's in cyan."""
        batch, network = PaperBatch(*(tensor[:6] for tensor in self._batch)), self.model.network.eval()
        found = network.decode(*network.encode(batch.image), batch.number)
        network.train()
        posed = self.model.meshes.posed(batch.number, found.rotation, batch.points[:, 0] + found.translation)
        hand = (found.rough_hand + found.offsets)[..., :2] * (SIZE / LIXELS)
        rows = [batch.lixels[:, 21:, :2] * (SIZE / LIXELS), torch.cat([hand, project(posed, batch.matrix)], 1)]
        tiles = np.stack([(255 * batch.image).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()] * 2)
        for tile, places in zip(
            tiles.reshape(-1, SIZE, SIZE, 3), torch.cat(rows).round().int().cpu().numpy(), strict=True
        ):
            cv2.polylines(tile, list(places[778:, None]), True, (0, 255, 255))
            cv2.polylines(tile, list(places[:778, None]), True, (255, 0, 0))
        Image.fromarray(np.vstack([np.hstack(list(row)) for row in tiles])).save(path, quality=85)
