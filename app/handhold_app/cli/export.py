"""`handhold export`: make a model bundle of a training run."""

from pathlib import Path
from typing import Annotated

import typer

from handhold.bundle.manifest import meshes_folder


def export(
    run: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="A folder that `handhold train` wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="The bundle's folder.")],
    meshes: Annotated[Path | None, typer.Option(help="The folder of meshes that the run was given, if any.")] = None,
) -> None:
    """Write ONNX graphs, weights and checksums, once ONNX Runtime agrees with PyTorch."""
    from handhold.export.compact import export as write_bundle

    difference = write_bundle(run, meshes or meshes_folder(run), output)
    typer.echo(f"Wrote {output}. ONNX Runtime differs from PyTorch by at most {difference:.1g} of an output's size.")
