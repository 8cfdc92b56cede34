"""`handhold import`: make a bundle of the paper's released weights."""

from pathlib import Path
from typing import Annotated

import typer


def import_checkpoint(
    checkpoint: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="The authors' .pth.tar file.")],
    objects: Annotated[Path, typer.Option(exists=True, file_okay=False, help="Their folder of object templates.")],
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="The bundle's folder.")],
) -> None:
    """Turn a checkpoint of Wang, Mao and Li (2023) into a bundle for `serve --model`. Needs the train extra."""
    from handhold.training.checkpoint import Progress
    from handhold.training.paper.export import write_bundle
    from handhold.training.paper.released import read_checkpoint, read_templates

    templates = read_templates(objects)
    network, hand, leftovers = read_checkpoint(checkpoint, templates)
    difference = write_bundle(network, hand, templates, Progress(), output)
    typer.echo(f"Skipped {len(leftovers)} tensors that affect no output.")
    typer.echo(f"Wrote {output}, with {len(templates)} objects. ONNX Runtime is within {difference:.1g} of PyTorch.")
