"""The commands that build what a model is made of: `build-material`, `build-hand`, `build-objects` and `import`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from handhold.bundle.manifest import OBJECTS_FILE, shipped_folder
from handhold.bundle.templates import load_templates
from handhold.errors import InputError

SUFFIXES = (".glb", ".obj", ".ply")


def build_material(
    scans: Annotated[Path, Option(exists=True, file_okay=False, help="A textured NAME.glb for each object.")],
    backgrounds: Annotated[
        list[Path], Option(exists=True, file_okay=False, help="Panoramas, or photographs without hands. Repeatable.")
    ],
    hand_photos: Annotated[Path, Option(exists=True, help="A zip of upright bare hands on plain backgrounds.")],
    mediapipe: Annotated[Path, Option(exists=True, help="The wheel of mediapipe 0.10.21.")],
    output: Annotated[Path, Option("--output", "-o", file_okay=False)] = Path("material"),
    meshes: Annotated[Path | None, Option(help="A folder with objects.npz. Default: the shipped one.")] = None,
    shapes: Annotated[
        Path | None, Option(exists=True, file_okay=False, help="GLB meshes of everyday things, in metres.")
    ] = None,
    grasps: Annotated[int, Option(min=1, help="Grasps to generate for each object.")] = 2600,
) -> None:
    """Generate grasps, label the hand photographs, and convert the pretrained encoders."""
    from handhold.synthetic.assets import material

    output.mkdir(parents=True, exist_ok=True)
    material.copy_backgrounds(backgrounds, output)
    material.build_starting_points(hand_photos, mediapipe, output)
    templates = load_templates((meshes or shipped_folder()) / OBJECTS_FILE)
    material.build_shapes(scans, templates, material.everyday_shapes(shapes) if shapes else [], grasps, output)


def build_hand(
    mesh: Annotated[Path, Argument(exists=True, help="A flat right hand in MANO's topology, in metres.")],
    regressor: Annotated[Path, Argument(exists=True, help="A 21×778 joint regressor, as an npy file.")],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="Gets rig.npz and hand.npz.")],
) -> None:
    """Build the hand from the Anny body model. The two references only say where vertices and joints belong."""
    import numpy as np

    from handhold.bundle.manifest import HAND_FILE
    from handhold.synthetic.assets import hand as builder
    from handhold.synthetic.scenes.rig import RIG_FILE

    rig, hand = builder.build_hand(mesh, regressor)
    output.mkdir(parents=True, exist_ok=True)
    rig.save(output / RIG_FILE.name)
    hand.save(output / HAND_FILE)
    distances = builder.joint_disagreement(rig, np.load(regressor))
    typer.echo(f"On {len(distances)} random hands, joints lie {1000 * distances.mean():.1f} mm from the reference's.")


def build_objects(
    scans: Annotated[Path, Argument(exists=True, file_okay=False, help="A folder of scans, in metres.")],
    output: Annotated[Path, Option("--output", "-o", dir_okay=False, help="The npz file to write.")],
) -> None:
    """Make a watertight 1000-vertex template of each GLB, OBJ or PLY scan, named after its file."""
    import trimesh

    from handhold.bundle.templates import save_templates
    from handhold.synthetic.assets.objects import deviation, make_template

    paths = sorted(path for path in scans.iterdir() if path.suffix.lower() in SUFFIXES)
    if not paths:
        raise InputError("no_scans", f"{scans} holds no GLB, OBJ or PLY file.")
    templates = {}
    typer.echo(f"{'Distance in mm, mean and largest':32} {'to the scan':>12} {'from the scan':>14}  symmetries")
    for path in paths:
        scan = trimesh.load_mesh(path)
        template = templates[path.stem] = make_template(path.stem, scan)
        there, back = (f"{1000 * d.mean():.2f} {1000 * d.max():.1f}" for d in deviation(template, scan))
        orders = ", ".join(str(symmetry["order"] or "round") for symmetry in template.symmetries)
        typer.echo(f"{path.stem:32} {there:>12} {back:>14}  {orders}")
    output.parent.mkdir(parents=True, exist_ok=True)
    save_templates(output, templates)


def import_checkpoint(
    checkpoint: Annotated[Path, Argument(exists=True, dir_okay=False, help="The authors' .pth.tar file.")],
    objects: Annotated[Path, Option(exists=True, file_okay=False, help="Their folder of object templates.")],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="The bundle's folder.")],
) -> None:
    """Turn a checkpoint of Wang, Mao and Li (2023) into a bundle for `serve --model`. Needs the train extra."""
    from handhold.export.paper import write_bundle
    from handhold.modeling.checkpoint import Progress
    from handhold.training.paper.released import read_checkpoint, read_templates

    templates = read_templates(objects)
    network, hand, leftovers = read_checkpoint(checkpoint, templates)
    difference = write_bundle(network, hand, templates, Progress(), output)
    typer.echo(f"Skipped {len(leftovers)} tensors that affect no output.")
    typer.echo(f"Wrote {output}, with {len(templates)} objects. ONNX Runtime is within {difference:.1g} of PyTorch.")
