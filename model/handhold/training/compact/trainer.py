"""Train all stages of the compact network together: pretrained encoders, learning rates, the step and previews."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import interpolate

from handhold.geometry.skeleton import PARENTS
from handhold.modeling.compact.network import CompactNetwork
from handhold.modeling.layers.mobile import ConvNorm, MobileEncoder
from handhold.synthetic.scenes.raster import on_plane
from handhold.training.compact.batches import Batch
from handhold.training.compact.losses import CompactLosses
from handhold.training.loop import Step, Trainer
from handhold.training.losses import Terms, backward
from handhold.training.optimizer import Muon

# The hand's encoder has seen real skin, which the scenes could only make it forget.
ENCODER_RATES = {"hand": 0.3, "locator": 0.5, "object": 0.6}
_TABLES = re.compile(r"(lixels\.outputs\.\d|identity|position|\.flesh|candidates|mask\.1|cells\.2)(\.weight)?$")
EAGER_STEPS = 3  # before a CUDA graph is recorded: cuDNN must have chosen its kernels
SIDE, COLUMNS = 224, 8  # of a preview: pixels of a tile, and tiles in a row


@torch.no_grad()
def rebase(encoder: MobileEncoder, images: Tensor) -> None:
    """Keep the encoder's function, but give its filters unit length and its norms the statistics of `images`.

    Published weights with folded norms are scaled arbitrarily, and could not share a learning rate.
    """
    statistics: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    units = [m for part in (encoder.stages[1:], encoder.top) for m in part.modules() if isinstance(m, ConvNorm)]
    hooks = [
        unit.conv.register_forward_hook(
            lambda conv, _, output: statistics.update({conv: torch.var_mean(output, (0, 2, 3))})
        )
        for unit in units
    ]
    encoder.eval()(images)
    for unit, hook in zip(units, hooks, strict=True):
        hook.remove()
        (variance, mean), norm = statistics[unit.conv], unit.norm
        assert norm.running_mean is not None and norm.running_var is not None
        size = unit.conv.weight.flatten(1).norm(dim=1).clamp(min=1e-6)
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias.data += gain * (mean - norm.running_mean)
        unit.conv.weight.data /= size[:, None, None, None]
        norm.running_mean[:], norm.running_var[:] = mean / size, variance / size**2
        norm.weight[:] = gain * size * (norm.running_var + norm.eps).sqrt()


def load_pretrained(network: CompactNetwork, material: Path, batch: Batch) -> None:
    for encoder, source, images in [
        (network.locator.encoder, "imagenet", batch.locator.image),
        (network.hand.encoder, "hand", batch.hand.image),
        (network.object.encoder, "imagenet", batch.object.image),
    ]:
        encoder.load_state_dict(load_file(material / f"{source}_encoder.safetensors"))
        rebase(encoder, images)


def set_training(model: CompactLosses) -> None:
    """Train all but each encoder's first stage: it holds most of the work, and what it knows of real pixels."""
    model.train()
    for module in model.modules():
        if isinstance(module, MobileEncoder):
            module.stages[0].eval().requires_grad_(False)


def optimizer_prefix(stage: str) -> str:
    return f"optimizer.{stage}."


def make_optimizer(name: str, stage: nn.Module, shares: Mapping[str, float] | None = None) -> Muon:
    """`shares` gives some of the stage's parts, by name, their own share of the learning rate."""
    of_parts = {"encoder": ENCODER_RATES.get(name, 1), **(shares or {})}
    named = {key: parameter for key, parameter in stage.named_parameters() if parameter.requires_grad}
    rates = {parameter: of_parts.get(key.split(".")[0], 1) for key, parameter in named.items()}
    return Muon(rates, {parameter for key, parameter in named.items() if _TABLES.search(key)})


class CompactTrainer(Trainer):
    """`batches` gives the batch of a step's number.

    The stages' kernels are many and small. So on a GPU each stage runs on its own stream, where they overlap, and the
    whole step is recorded once as a CUDA graph.
    """

    model: CompactLosses
    _batch: Batch

    def __init__(self, model: CompactLosses, batches: Callable[[int], Batch], batch_size: int) -> None:
        set_training(model)
        optimizers = {optimizer_prefix(name): make_optimizer(name, stage) for name, stage in model.stages().items()}
        super().__init__(model, optimizers, batch_size)
        self._batches, self._runtime = batches, torch.get_device_module(model.faces.device)
        self._streams = {name: self._runtime.Stream() for name in model.stages()}
        self._taken = 0
        self._recording: tuple[torch.cuda.CUDAGraph, Batch, list[str], Tensor] | None = None

    def _forward(self, batch: Batch) -> dict[str, Terms]:
        """Each stage's terms, queued on its stream."""
        model, streams, on, terms = self.model, self._streams, self._runtime.stream, {}
        for stream in streams.values():
            stream.wait_stream(self._runtime.current_stream())
        with on(streams["locator"]):
            terms["locator"] = model.locator(batch.locator)
        with on(streams["hand"]):
            terms["hand"], hand = model.hand(batch.hand)
        with on(streams["object"]):
            terms["object"], held = model.object(batch.object)
        for name in [name for name in streams if name not in terms]:
            streams[name].wait_stream(streams["hand"])
            streams[name].wait_stream(streams["object"])
            with on(streams[name]):
                terms[name] = model.grasp(name, batch.hand, batch.object, hand, held, len(batch.hand.tan) // 4)
        return terms

    def _learn_on_streams(self, batch: Batch) -> tuple[list[str], Tensor]:
        """The terms' names, and their values as one tensor."""
        self.model.zero_grad()
        terms = self._forward(batch)
        for name, stream in self._streams.items():
            with self._runtime.stream(stream):
                backward(terms[name])
                self.optimizers[optimizer_prefix(name)].step()
        for stream in self._streams.values():
            self._runtime.current_stream().wait_stream(stream)
        joined = {name: value.detach() for stage in terms.values() for name, value in stage.items()}
        return list(joined), torch.stack(list(joined.values()))

    def _replay(self, batch: Batch) -> tuple[list[str], Tensor]:
        if self._recording is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._recording = (graph, batch, *self._learn_on_streams(batch))
        graph, inputs, names, values = self._recording
        for fixed, new in zip(inputs, batch, strict=True):
            for buffer, value in zip(fixed, new, strict=True):
                buffer.copy_(value)
        graph.replay()
        return names, values.clone()

    def learn(self, step: Step) -> Terms:
        self._batch, self._taken = self._batches(step.number), self._taken + 1
        for name, rate in self.rates(step).items():
            self.optimizers[name].rate.fill_(rate)
        recorded = self.model.faces.is_cuda and self._taken > EAGER_STEPS
        names, values = self._replay(self._batch) if recorded else self._learn_on_streams(self._batch)
        return dict(zip(names, values, strict=True))

    def preview(self, path: Path) -> None:
        save_preview(self.model.network.eval(), self._batch, path)
        set_training(self.model)


@torch.no_grad()
def save_preview(network: CompactNetwork, batch: Batch, path: Path) -> None:
    """Three rows: the located hand (red) and object (blue); true (green) and rough (red) joints; the rough object."""
    whole, hand, held = (part.image[:COLUMNS] for part in batch)
    hand_tan, object_tan = batch.hand.tan[:COLUMNS], batch.object.tan[:COLUMNS]
    found = network.locator(whole)
    joints = network.hand(hand, hand_tan)[0].joints
    rough = network.object(held, object_tan, held.new_zeros(len(held), len(network.grasp.templates)))
    points = network.grasp.templates[rough.number, ::3] @ rough.rotation.mT + rough.translation[:, None]

    marks = torch.cat(
        [found.hand_cells[:, :1], torch.full_like(found.handled_cells, -9), found.handled_cells], 1
    ).sigmoid()
    rows = [(whole + interpolate(marks, scale_factor=8)) / 2, hand, held]
    tiles = torch.stack([interpolate(row, SIDE).clamp(0, 1) * 255 for row in rows]).byte().permute(0, 1, 3, 4, 2)
    images = np.ascontiguousarray(tiles.cpu().numpy())

    def pixels(places: Tensor, tan: Tensor) -> np.typing.NDArray[np.int32]:
        return np.asarray(
            ((on_plane(places) / tan[:, None, None] + 1) * SIDE / 2).clamp(-SIDE, 2 * SIDE).cpu(), np.int32
        )

    for skeletons, colour in [(batch.hand.points[:COLUMNS, :21], (0, 255, 0)), (joints, (255, 0, 0))]:
        for image, skeleton in zip(images[1], pixels(skeletons, hand_tan), strict=True):
            cv2.polylines(image, list(np.stack([skeleton, skeleton[list(PARENTS)]], 1)), False, colour)
    for image, dots in zip(images[2], pixels(points, object_tan), strict=True):
        cv2.polylines(image, list(dots[:, None]), True, (0, 255, 255), 2)
    Image.fromarray(np.vstack([np.hstack(list(row)) for row in images])).save(path, quality=85)
