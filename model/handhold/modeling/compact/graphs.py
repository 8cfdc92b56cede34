"""The compact network's stages as serving sees them: named arrays in, named arrays out, batch first."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from handhold.bundle.manifest import DETECTION_FILE, WEIGHTS_FILE, Bundle, added_graph, added_weights
from handhold.geometry.star_shapes import VERTICES
from handhold.modeling.compact.added_config import TILE_SIZE
from handhold.modeling.compact.added_heads import TileFeatures, encode
from handhold.modeling.compact.config import (
    DETECTOR_SIZE,
    HAND_SIZE,
    LOCATOR_SIZE,
    OBJECT_SIZE,
    SHAPE_SIZE,
    VERIFIER_SIZE,
)
from handhold.modeling.compact.grasp_stage import Pair
from handhold.modeling.compact.network import (
    AddedNetwork,
    CompactNetwork,
    DetectionNetwork,
    ObjectNetwork,
    load_added,
    load_detection,
    load_network,
    load_own_stages,
)
from handhold.modeling.compact.shape_stage import Grip, ShapeStage
from handhold.modeling.layers.rotations import evenly_spread

Named = dict[str, Tensor]


def as_image(pixels: Tensor) -> Tensor:
    """From uint8 (B, H, W, 3)."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def _detect(network: DetectionNetwork, inputs: Named) -> Named:
    return {"maps": network.detector(as_image(inputs["image"]))}


def _verify(network: DetectionNetwork, inputs: Named) -> Named:
    verdict, joints = network.verifier(as_image(inputs["image"]))
    return {**verdict._asdict(), **joints._asdict()}


def _shape(network: DetectionNetwork, inputs: Named) -> Named:
    return dict(network.shape(as_image(inputs["image"]), inputs["joints"])._asdict())


def _refine_surface(network: DetectionNetwork, inputs: Named) -> Named:
    return dict(zip(("refined_hand", "refined_surface"), network.surface(Grip(**inputs)), strict=True))


def _locate(network: CompactNetwork, inputs: Named) -> Named:
    return dict(network.locator(as_image(inputs["image"]))._asdict())


def _hand(network: CompactNetwork, inputs: Named) -> Named:
    return dict(network.hand(as_image(inputs["image"]), inputs["tan"])[0]._asdict())


def _object(network: ObjectNetwork, inputs: Named) -> Named:
    return dict(network.object(as_image(inputs["image"]), inputs["tan"], inputs["prior"])._asdict())


def _grasp(network: ObjectNetwork, inputs: Named) -> Named:
    return dict(network.grasp(Pair(**inputs))._asdict())


def _encode(network: CompactNetwork, inputs: Named) -> Named:
    return dict(encode(network.object.encoder, as_image(inputs["tile"]))._asdict())


def _search(network: AddedNetwork, inputs: Named) -> Named:
    return {"votes": network.heads.search(TileFeatures(**inputs))}


def _surface(network: AddedNetwork, inputs: Named) -> Named:
    return dict(network.heads.surface(TileFeatures(**inputs))._asdict())


def _added_grasp(network: AddedNetwork, inputs: Named) -> Named:
    return dict(network.grasp(Pair(**inputs))._asdict())


ENCODER_GRAPHS: dict[str, Callable[[CompactNetwork, Named], Named]] = {"encode": _encode}  # for all added objects
ADDED_GRAPHS: dict[str, Callable[[AddedNetwork, Named], Named]] = {
    "search": _search,
    "surface": _surface,
    "grasp": _added_grasp,
}
DETECTION_GRAPHS: dict[str, Callable[[DetectionNetwork, Named], Named]] = {
    "detect": _detect,
    "verify": _verify,
    "shape": _shape,
    "surface": _refine_surface,
}
OBJECT_GRAPHS: dict[str, Callable[[ObjectNetwork, Named], Named]] = {"object": _object, "grasp": _grasp}
GRAPHS: dict[str, Callable[[CompactNetwork, Named], Named]] = {"locate": _locate, "hand": _hand, **OBJECT_GRAPHS}


def load_graphs(bundle: Bundle) -> tuple[list[nn.Module], dict[str, Callable[[Named], Named]]]:
    """The bundle's networks, and the function that stands for each of its graphs."""
    compact = load_network(bundle.folder / WEIGHTS_FILE)
    detection = load_detection(bundle.detection.folder / DETECTION_FILE)
    networks: list[nn.Module] = [compact, detection]
    graphs: dict[str, Callable[[Named], Named]] = {name: partial(run, compact) for name, run in GRAPHS.items()}
    graphs |= {name: partial(run, detection) for name, run in DETECTION_GRAPHS.items()}
    graphs |= {name: partial(run, compact) for name, run in ENCODER_GRAPHS.items()}
    own_stages = bundle.added - len(bundle.views)
    for number in range(1, own_stages + 1):
        networks.append(stages := load_own_stages(bundle.folder / added_weights(number)))
        graphs |= {added_graph(name, number): partial(run, stages) for name, run in OBJECT_GRAPHS.items()}
    for number in range(own_stages + 1, bundle.added + 1):
        networks.append(added := load_added(bundle.folder / added_weights(number)))
        graphs |= {added_graph(name, number): partial(run, added) for name, run in ADDED_GRAPHS.items()}
    return networks, graphs


def example_image(size: int, batch: int, generator: torch.Generator) -> Tensor:
    coarse = torch.rand(batch, 3, 12, 12, generator=generator)
    return (interpolate(coarse, size, mode="bilinear") * 255).byte().permute(0, 2, 3, 1).contiguous()


def example_crops(batch: int) -> dict[str, Named]:
    """Seeded inputs for each of `DETECTION_GRAPHS`."""
    generator = torch.Generator().manual_seed(batch)
    image = partial(example_image, batch=batch, generator=generator)

    def noise(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator)

    ahead, cells = torch.tensor([0, 0, 0.5]), SHAPE_SIZE // 8
    hand, surface, centre = (ahead + 0.03 * noise(*shape, 3) for shape in [(778,), (VERTICES,), ()])
    grip = Grip(
        hand,
        surface,
        centre,
        torch.linspace(0.2, 0.4, batch),
        noise(ShapeStage.WIDTH, cells, cells),
        noise(ShapeStage.SUMMARY),
    )
    return {
        "detect": {"image": image(DETECTOR_SIZE)},
        "verify": {"image": image(VERIFIER_SIZE)},
        "shape": {"image": image(SHAPE_SIZE), "joints": 0.2 * noise(21, 3)},
        "surface": grip._asdict(),
    }


@torch.no_grad()
def example_inputs(network: CompactNetwork, batch: int) -> dict[str, Named]:
    """Seeded inputs for each of `GRAPHS`."""
    generator = torch.Generator().manual_seed(batch)
    image = partial(example_image, batch=batch, generator=generator)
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


@torch.no_grad()
def example_added_inputs(network: CompactNetwork, batch: int) -> dict[str, Named]:
    """Seeded inputs for each of `ENCODER_GRAPHS` and `ADDED_GRAPHS`."""
    tile = {"tile": example_image(TILE_SIZE, batch, torch.Generator().manual_seed(batch))}
    features = {name: value.contiguous() for name, value in _encode(network, tile).items()}
    pair = example_inputs(network, batch)["grasp"] | {"object_number": torch.zeros(batch, dtype=torch.long)}
    return {"encode": tile, "search": features, "surface": features, "grasp": pair}
