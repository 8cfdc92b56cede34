"""The compact network's stages as serving sees them: named arrays in, named arrays out, batch first."""

from collections.abc import Callable

import torch
from torch import Tensor

from handhold.modeling.compact.config import HAND_SIZE, LOCATOR_SIZE, OBJECT_SIZE
from handhold.modeling.compact.grasp_stage import Pair
from handhold.modeling.compact.network import CompactNetwork, ObjectNetwork
from handhold.modeling.layers.rotations import evenly_spread

Named = dict[str, Tensor]


def _image(pixels: Tensor) -> Tensor:
    """From uint8 (B, H, W, 3)."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def _locate(network: CompactNetwork, inputs: Named) -> Named:
    return dict(network.locator(_image(inputs["image"]))._asdict())


def _hand(network: CompactNetwork, inputs: Named) -> Named:
    return dict(network.hand(_image(inputs["image"]), inputs["tan"])[0]._asdict())


def _object(network: ObjectNetwork, inputs: Named) -> Named:
    return dict(network.object(_image(inputs["image"]), inputs["tan"], inputs["prior"])._asdict())


def _grasp(network: ObjectNetwork, inputs: Named) -> Named:
    return dict(network.grasp(Pair(**inputs))._asdict())


OBJECT_GRAPHS: dict[str, Callable[[ObjectNetwork, Named], Named]] = {"object": _object, "grasp": _grasp}
GRAPHS: dict[str, Callable[[CompactNetwork, Named], Named]] = {"locate": _locate, "hand": _hand, **OBJECT_GRAPHS}


@torch.no_grad()
def example_inputs(network: CompactNetwork, batch: int) -> dict[str, Named]:
    """Seeded inputs for each graph."""
    generator = torch.Generator().manual_seed(batch)

    def image(size: int) -> Tensor:
        coarse = torch.rand(batch, 3, 12, 12, generator=generator)
        return (
            (torch.nn.functional.interpolate(coarse, size, mode="bilinear") * 255)
            .byte()
            .permute(0, 2, 3, 1)
            .contiguous()
        )

    tan = torch.linspace(0.1, 0.3, batch)
    prior = 30 * torch.randn(batch, len(network.grasp.templates), generator=generator)
    hand, held = (
        {"image": image(HAND_SIZE), "tan": tan},
        {"image": image(OBJECT_SIZE), "tan": tan.clone(), "prior": prior},
    )
    stages = {"hand": _hand(network, hand) | hand, "object": _object(network, held) | held}
    stages["object"]["to_hand"] = evenly_spread(batch)
    pair = {name: stages[name.split("_")[0]][name.split("_", 1)[1]].contiguous() for name in Pair._fields}
    return {"locate": {"image": image(LOCATOR_SIZE)}, "hand": hand, "object": held, "grasp": pair}
