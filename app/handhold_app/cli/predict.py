"""`handhold predict`"""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from handhold.errors import HandholdError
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
    track: Annotated[bool, typer.Option(help="In videos, follow each hand and smooth over time.")] = True,
    batch_size: Annotated[int, typer.Option(min=1, help="Images that run together.")] = 8,
    contact_threshold: Annotated[float, typer.Option(help="How near counts as touching, in metres.")] = 0.005,
    max_hands: Annotated[int, typer.Option(help="The most hands in one image or frame, from 1 to 8.")] = 4,
    held: Annotated[str, _hint("The main hand's object: a name, none or auto.", "--object")] = "auto",
    hand: Annotated[str, _hint("The main hand's side: right, left or auto.")] = "auto",
    intrinsics: Annotated[str | None, _hint("fx,fy,cx,cy in pixels.")] = None,
    box: Annotated[str | None, _hint("x0,y0,x1,y1: look only there.")] = None,
    hand_box: Annotated[str | None, _hint("x0,y0,x1,y1 around the main hand; in a video, in its first frame.")] = None,
    wrist_depth: Annotated[float | None, _hint("The main wrist's z, in metres.")] = None,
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
    """Predict images, folders and videos.

    A file that cannot be read in full is reported, and the exit status is then 1. The same command resumes a run that
    was interrupted.
    """
    if url and (model or mano or backend != "auto" or device != "auto" or precision != "float32"):
        raise HandholdError(
            "With --url, the server chooses --model, --backend, --device, --precision and --mano. Leave them out."
        )

    from handhold import Predictor
    from handhold.client import Client
    from handhold.options import parse_options
    from handhold_app.offline.inputs import find_inputs
    from handhold_app.offline.run import Run

    inputs = find_inputs(paths, output, lambda path, reason: typer.echo(f"Skipped {path}: {reason}.", err=True))
    plan = plan_outputs(inputs, output, formats or (), overwrite)
    given = {
        "object": held,
        "hand": hand,
        "intrinsics": intrinsics,
        "box": box,
        "hand_box": hand_box,
        "max_hands": max_hands,
        "wrist_depth": wrist_depth,
        "contact_threshold": contact_threshold,
    }
    with ExitStack() as stack:
        source: Client | Predictor
        source = (
            stack.enter_context(Client(url, api_key)) if url else Predictor(model, backend, device, mano, precision)
        )
        options = parse_options(given, list(source.objects))
        run = Run(source, plan, options, batch_size, track, mesh, (source.info, url, mano, precision))
        run.start()
    whole = sum(not outcome.problem for outcome in run.outcomes.values())
    in_part = sum(outcome.predicted for outcome in run.outcomes.values()) - whole
    if output or whole < len(inputs):
        done = f"Predicted {whole} of {len(inputs)} files" + f", and part of {in_part} more" * bool(in_part)
        typer.echo(f"{done}; the results are in {output}." if output else f"{done}.", err=True)
    raise typer.Exit(0 if whole == len(inputs) else 1)
