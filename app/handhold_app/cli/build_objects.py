"""`handhold build-objects`: make templates from a folder of scans."""

from pathlib import Path
from typing import Annotated

import typer

from handhold.errors import InputError

SUFFIXES = (".glb", ".obj", ".ply")


def build_objects(
    scans: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A folder of scans, in metres.")],
    output: Annotated[Path, typer.Option("--output", "-o", dir_okay=False, help="The npz file to write.")],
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
