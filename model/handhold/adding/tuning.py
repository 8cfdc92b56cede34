"""Fine-tune copies of the object and grasp stages for one object. The stages of the other objects never change."""

import time
from copy import deepcopy

import torch
from torch import Tensor, nn
from tqdm import tqdm

from handhold.hand_model import HandModel
from handhold.network.compact import GEOMETRY, CompactNetwork, set_meshes
from handhold.network.mobile import ConvNorm
from handhold.scenes.layout import GRASP, REACH, THING
from handhold.scenes.library import Library
from handhold.templates import Template
from handhold.training.batches import LEAST_VISIBLE, hand_batch, object_batch
from handhold.training.objective import FIGURES, Objective, Terms
from handhold.training.pool import ScenePool
from handhold.training.start import make_optimizer

MIX = tuple({GRASP: 0.82, REACH: 0.12, THING: 0.06}.get(kind, 0.0) for kind in range(THING + 1))
BATCH, PAIRED, FRESH, KEPT = 32, 8, 4, 1536  # crops in a step, those that go on to the grasp stage; new, all scenes
OBJECT_RATE, GRASP_RATE = 0.6, 0.25
GRASP_FROM = 0.6  # the share of the time after which the object's features are steady enough to learn from
FROZEN_STAGES = 3  # of the encoder's four. They keep what they know of real pixels.


class _Frozen(nn.Module):
    """A stage that does not learn: norms folded, and run on so few crops at once that they stay in the cache."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage = deepcopy(stage)
        for unit in [module for module in self.stage.modules() if isinstance(module, ConvNorm)]:
            unit.conv = nn.utils.fuse_conv_bn_eval(unit.conv, unit.norm)
            unit.add_module("norm", nn.Identity())
        self.requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([self.stage(part) for part in features.split(4)])


def _copy_for(base: CompactNetwork, hand: HandModel, template: Template, library: Library) -> CompactNetwork:
    network = CompactNetwork(1)
    state = {name: value for name, value in base.state_dict().items() if not name.endswith(GEOMETRY)}
    state["object.identity.weight"] = state["object.identity.weight"].mean(1, keepdim=True)
    ours = network.state_dict()
    network.load_state_dict({k: value for k, value in state.items() if value.shape == ours[k].shape}, strict=False)
    set_meshes(network.grasp, hand, [template])
    network.object.patch_centres[:] = library.shapes.patch_centres[:1]
    network.eval().requires_grad_(False)
    for stage in (network.object, network.grasp):
        stage.train().requires_grad_(True)
    network.object.encoder.eval()
    for module in network.object.modules():
        if isinstance(module, nn.Conv2d) and module.kernel_size == (5, 5):
            module.requires_grad_(False)  # on a CPU, their gradients would take a third of a step
    return network


def _terms(objective: Objective, pool: ScenePool, with_grasp: bool) -> Terms:
    scenes = pool.scenes
    hand, thing = (scenes.visible > LEAST_VISIBLE).T
    both = torch.multinomial((hand & thing & (scenes.shape[:, 0] == 0)) + 1e-9, PAIRED, replacement=True)
    rows = torch.cat([both, torch.multinomial(thing + 1e-9, BATCH - PAIRED, replacement=True)])
    things = object_batch(scenes[rows], pool.library)
    terms, held = objective.object(things)
    if with_grasp:
        hands = hand_batch(scenes[both], wrong_from=PAIRED)
        terms |= objective.grasp("refined", hands, things, objective.hand(hands)[1], held, PAIRED)
    return terms


def tune(
    base: CompactNetwork, hand: HandModel, template: Template, library: Library, seconds: float
) -> tuple[CompactNetwork, int]:
    """A network for `template` alone, which is centred and the one object of `library`, and the crops that it saw."""
    network = _copy_for(base, hand, template, library)
    encoder = network.object.encoder
    whole = encoder.stages
    encoder.stages = nn.ModuleList([*map(_Frozen, whole[:FROZEN_STAGES]), *whole[FROZEN_STAGES:]])
    objective = Objective(network, torch.tensor(hand.faces).long(), ablation=False)
    objective.to(library.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    rates: dict[str, Tensor] = {name: torch.zeros((), device=library.device) for name in ("object", "refined")}
    optimizers = {name: make_optimizer(name, objective.stages()[name], rate) for name, rate in rates.items()}
    pool, steps, done, began = ScenePool(library, FRESH, KEPT // FRESH, MIX), 0, 0.0, time.monotonic()
    with tqdm(total=100, desc="training", bar_format="{l_bar}{bar}| {elapsed}<{remaining}", mininterval=2) as bar:
        while done < 1:
            pool.renew()
            with_grasp, steps = done >= GRASP_FROM, steps + 1
            objective.zero_grad()
            terms = _terms(objective, pool, with_grasp)
            torch.autograd.backward([value for name, value in terms.items() if not name.endswith(FIGURES)])
            rates["object"].fill_(OBJECT_RATE * min(1, steps / 60, 0.01 + (1 - done) / 0.7))
            rates["refined"].fill_(GRASP_RATE * (1 - done) / (1 - GRASP_FROM))
            optimizers["object"].step()
            if with_grasp:
                optimizers["refined"].step()
            done = min(1, (time.monotonic() - began) / seconds)
            bar.update(100 * done - bar.n)
    encoder.stages = whole
    return network.cpu().eval(), steps * BATCH
