"""`handhold build-material`: prepare what training scenes are made of."""

from pathlib import Path
from typing import Annotated

from typer import Option

from handhold.bundle.manifest import OBJECTS_FILE, shipped_folder
from handhold.bundle.templates import load_templates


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
