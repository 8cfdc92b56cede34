"""`handhold predict`"""

from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from handhold.errors import HandholdError
from handhold.options import OPTIONS, parse_options
from handhold_app.cli.flags import option_flag, setting_flag, with_flags
from handhold_app.cli.predict.outputs import Format, plan_outputs
from handhold_app.engine.settings import MODEL_SETTINGS, Settings

_SOURCE, _KNOWN = "What predicts", "What you know, and what to report"  # headings in --help


@with_flags(
    *(option_flag(name, _KNOWN) for name in OPTIONS),
    *(setting_flag(name, _SOURCE) for name in MODEL_SETTINGS),
)
def predict(
    paths: Annotated[
        list[str],
        typer.Argument(help="Images, videos, and folders of them; or one of webcam, webcam:N, and a stream's URL."),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A folder, or one .jsonl, .npz, .glb, .rrd, .png or .mp4 file. Default: print."
        ),
    ] = None,
    formats: Annotated[
        list[Format] | None,
        typer.Option("--format", "-f", help="What to put in the folder; repeat it. Default: jsonl, glb and overlay."),
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace results that exist.")] = False,
    mesh: Annotated[bool, typer.Option(help="Put vertices and faces in the JSON.")] = True,
    track: Annotated[bool, typer.Option(help="In videos, follow each hand and smooth over time.")] = True,
    batch_size: Annotated[int, typer.Option(min=1, help="Images that run together.")] = 8,
    camera: Annotated[
        Path | None,
        typer.Option(help="An OpenCV or ROS calibration, for --intrinsics and --distortion.", rich_help_panel=_KNOWN),
    ] = None,
    depth: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            help="An aligned depth image, or a folder with one for each image, under its name.",
            rich_help_panel=_KNOWN,
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="A running server, instead of this process.", rich_help_panel=_SOURCE)
    ] = None,
    api_key: Annotated[
        str | None,
        typer.Option(
            help="That server's key. Prefer the variable.", envvar="HANDHOLD_API_KEY", rich_help_panel=_SOURCE
        ),
    ] = None,
    **flags: Any,
) -> None:
    """Predict images, folders, videos, and live cameras.

    A file that cannot be read in full is reported, and the exit status is then 1. The same command resumes a run that
    was interrupted.
    """
    defaults = {name: Settings.model_fields[name].default for name in MODEL_SETTINGS}
    chosen = {name: flags[name] or default for name, default in defaults.items()}
    if url and chosen != defaults:
        raise HandholdError(
            "With --url, the server chooses --model, --backend, --device, --precision and --mano. Leave them out."
        )

    from handhold import Predictor
    from handhold.camera_files import read_calibration
    from handhold.client import Client
    from handhold.video.live import is_live
    from handhold_app.cli.predict.inputs import DEPTH_NEEDS_IMAGES, find_inputs, with_depth
    from handhold_app.cli.predict.live import check_live, predict_live
    from handhold_app.cli.predict.run import Run

    if camera and (flags["intrinsics"] or flags["distortion"]):
        raise HandholdError("--camera gives --intrinsics and --distortion. Leave them out.")
    if calibration := read_calibration(camera) if camera else None:
        flags |= {"intrinsics": calibration.intrinsics, "distortion": calibration.distortion}
    if live := any(is_live(path) and not Path(path).is_file() and not Path(path).is_dir() for path in paths):
        check_live(paths, output, formats or [], overwrite)
        if depth:
            raise HandholdError(DEPTH_NEEDS_IMAGES)
    else:
        inputs = find_inputs(
            list(map(Path, paths)), output, lambda path, reason: typer.echo(f"Skipped {path}: {reason}.", err=True)
        )
        inputs = with_depth(inputs, depth) if depth else inputs
        plan = plan_outputs(inputs, output, formats or (), overwrite)
        if any(Format.rrd in files for files in plan.files.values()) and not find_spec("rerun"):
            raise HandholdError("The rrd format needs Rerun. Install handhold with its `rerun` extra.")
    with ExitStack() as stack:
        source: Client | Predictor
        source = stack.enter_context(Client(url, api_key)) if url else Predictor(**chosen)
        options = parse_options({name: flags[name] for name in OPTIONS}, list(source.objects))
        if live:
            return predict_live(source, paths[0], output, options, track, mesh, calibration)
        run = Run(
            source,
            plan,
            options,
            batch_size,
            track,
            mesh,
            (source.info, url, chosen["mano"], chosen["precision"]),
            calibration,
        )
        run.start()
    whole = sum(not outcome.problem for outcome in run.outcomes.values())
    in_part = sum(outcome.predicted for outcome in run.outcomes.values()) - whole
    if output or whole < len(inputs):
        done = f"Predicted {whole} of {len(inputs)} files" + f", and part of {in_part} more" * bool(in_part)
        typer.echo(f"{done}; the results are in {output}." if output else f"{done}.", err=True)
    raise typer.Exit(0 if whole == len(inputs) else 1)
