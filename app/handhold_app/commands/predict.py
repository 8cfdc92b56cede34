"""`handhold predict`"""

from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from handhold.errors import HandholdError
from handhold_app.offline.inputs import find_inputs
from handhold_app.offline.outputs import Format, plan_outputs


def _hint(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="What you know")


def _source(text: str, envvar: str | None = None) -> Any:
    return typer.Option(help=text, envvar=envvar, rich_help_panel="What predicts")


def predict(
    paths: Annotated[list[Path], typer.Argument(help="Images, videos, and folders of them.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder, or one .jsonl, .npz, .glb, .png or .mp4 file. Default: print."),
    ] = None,
    formats: Annotated[
        list[Format] | None,
        typer.Option("--format", "-f", help="What to put in the folder; repeat it. Default: jsonl, glb and overlay."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace results that exist.")] = False,
    mesh: Annotated[bool, typer.Option(help="Put vertices and faces in the JSON.")] = True,
    track: Annotated[bool, typer.Option(help="In videos, follow the hand and smooth over time.")] = True,
    batch_size: Annotated[int, typer.Option(min=1, help="Images that run together.")] = 8,
    contact_threshold: Annotated[float, typer.Option(help="How near counts as touching, in metres.")] = 0.005,
    held: Annotated[str, _hint("The object's name, none or auto.", "--object")] = "auto",
    hand: Annotated[str, _hint("right, left or auto.")] = "auto",
    intrinsics: Annotated[str | None, _hint("fx,fy,cx,cy in pixels.")] = None,
    box: Annotated[str | None, _hint("x0,y0,x1,y1: look only there.")] = None,
    wrist_depth: Annotated[float | None, _hint("The wrist's z, in metres.")] = None,
    url: Annotated[str | None, _source("A running server, instead of this process.")] = None,
    api_key: Annotated[str | None, _source("That server's key. Prefer the variable.", "HANDHOLD_API_KEY")] = None,
    model: Annotated[Path | None, _source("A bundle's folder, instead of the shipped one.")] = None,
    backend: Annotated[Literal["auto", "onnx", "torch"], _source("What runs the network.")] = "auto",
    device: Annotated[Literal["auto", "cpu", "cuda"], _source("Where it runs.")] = "auto",
    precision: Annotated[
        Literal["float32", "float16", "int8"], _source("int8 is quicker on a CPU, float16 on a GPU.")
    ] = "float32",
    mano: Annotated[Path | None, _source("MANO_RIGHT.pkl, or a mesh in its topology, for its faces.")] = None,
) -> None:
    """Predict images, folders and videos. A file that cannot be read is reported, and the exit status is then 1."""
    if url and (model or mano or backend != "auto" or device != "auto" or precision != "float32"):
        raise HandholdError(
            "With --url, the server chooses --model, --backend, --device, --precision and --mano. Leave them out."
        )
    plan = plan_outputs(find_inputs(paths, output), output, formats or (), overwrite)

    from handhold.client import Client
    from handhold.options import parse_options
    from handhold.video import Model
    from handhold_app.offline.run import Run

    given = {
        "object": held,
        "hand": hand,
        "intrinsics": intrinsics,
        "box": box,
        "wrist_depth": wrist_depth,
        "contact_threshold": contact_threshold,
    }
    with ExitStack() as stack:
        source: Model
        if url:
            source = stack.enter_context(Client(url, api_key))
        else:
            from handhold import Predictor

            source = Predictor(model, backend, device, mano, precision)
        run = Run(source, plan, asdict(parse_options(given, list(source.objects))), batch_size, track, mesh)
        run.start()
    if output or run.failures:
        done = f"Predicted {len(plan.files) - run.failures} of {len(plan.files)} files"
        typer.echo(f"{done}; the results are in {output}." if output else f"{done}.", err=True)
    raise typer.Exit(1 if run.failures else 0)
