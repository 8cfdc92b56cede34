"""`handhold quantize`: add lower precisions to a bundle."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from handhold.bundle.manifest import Bundle
from handhold.images import load_image

RENDERS = 400


def quantize(
    model: Annotated[Path, Argument(exists=True, file_okay=False, help="A bundle.")],
    output: Annotated[Path, Option("--output", "-o", file_okay=False, help="The new bundle's folder.")],
    images: Annotated[list[Path] | None, Argument(exists=True, dir_okay=False, help="Typical crops.")] = None,
    material: Annotated[Path | None, Option(help=f"Also render {RENDERS} scenes from this training material.")] = None,
) -> None:
    """Write int8 graphs for CPUs and float16 graphs for GPUs, and measure how far they move the results."""
    from handhold.evaluation.ablations.renders import render_images
    from handhold.export.quantization import quantize_bundle

    pixels = [*map(load_image, images or ()), *(render_images(material, RENDERS) if material else ())]
    typer.echo(quantize_bundle(Bundle.open(model), pixels, output))
