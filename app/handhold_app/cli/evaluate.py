"""`handhold evaluate`: measure a bundle on labelled images, or on a video."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def evaluate(
    data: Annotated[Path, typer.Argument(exists=True, help="HO3D, DexYCB, folders with a labels.jsonl, or a video.")],
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="For the JSON and the sheet.")] = Path(
        "runs/evaluation"
    ),
    model: Annotated[Path | None, typer.Option(help="`large`, or a bundle's folder. Default: `compact`.")] = None,
    split: Annotated[Literal["train", "val", "test"], typer.Option(help="Of HO3D or DexYCB.")] = "test",
    given: Annotated[
        Literal["nothing", "names", "all"] | None,
        typer.Option(help="What the model is told. By default all on HO3D and DexYCB, as in the paper; else nothing."),
    ] = None,
    unnamed: Annotated[
        bool, typer.Option("--unnamed", help="Send object=unknown, to score estimated surfaces.")
    ] = False,
    sequences: Annotated[
        bool, typer.Option("--sequences", help="Take NAME_NUMBER.jpg for frames of videos, and compare tracking.")
    ] = False,
    robustness: Annotated[
        bool,
        typer.Option("--robustness", help="Measure a pixel's shift, a cut-off hand, true options, and confidence."),
    ] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Take only so many of each set's frames, evenly spread.")
    ] = None,
    mano: Annotated[Path | None, typer.Option(help="MANO_RIGHT.pkl, for the data sets' mesh labels.")] = None,
    scans: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Measure objects on NAME.glb, not on templates.")
    ] = None,
    backend: Annotated[Literal["auto", "onnx", "torch"], typer.Option(help="What runs the network.")] = "auto",
    device: Annotated[Literal["auto", "cpu", "cuda"], typer.Option(help="Where it runs.")] = "auto",
) -> None:
    """Print hand, object and contact metrics beside the published ones, and write them as JSON.

    For a video, print how steady the answers are with and without tracking.
    """
    from handhold import Predictor
    from handhold.datasets import open_dataset
    from handhold.datasets.photos import LABELS_FILE
    from handhold.evaluation import benchmark
    from handhold.evaluation.report import format_report, side_by_side
    from handhold.evaluation.robustness import robustness_report
    from handhold.evaluation.scoring import Scorer, load_scans
    from handhold.evaluation.tracking import evaluate_sequences, evaluate_video
    from handhold.mano import ManoModel
    from handhold.video import Video

    predictor, hand = Predictor(model, backend, device), ManoModel.load(mano) if mano else None
    options = {"object": "unknown"} if unnamed else {}
    if data.is_file():
        typer.echo(evaluate_video(predictor, Video(data), **options))
        return
    summaries = {}
    scorer = Scorer(predictor.objects, load_scans(scans) if scans else None)
    inner = [] if (data / LABELS_FILE).is_file() else sorted(path.parent for path in data.glob(f"*/{LABELS_FILE}"))
    for root in inner or [data]:
        dataset, folder = open_dataset(root, split, hand, predictor.objects), output / root.relative_to(data)
        dataset = dataset.at_most(limit or len(dataset))
        frames = (read() for read in dataset.readers)
        if robustness:
            typer.echo(f"# {root}\n\n{robustness_report(predictor, scorer, frames, **options)}\n")
            continue
        if sequences:
            typer.echo(f"# {root}\n\n{evaluate_sequences(predictor, frames, scorer, **options)}\n")
            continue
        told = given or ("nothing" if dataset.kind == "photos" else "all")
        report = benchmark.evaluate(predictor, dataset, told, scorer, folder, **options)
        summaries[root.name] = report.all
        typer.echo(f"# {root}\n\n{format_report(report)}\n\nWrote {folder}\n")
    if inner and summaries:
        typer.echo(f"# {data}\n\n{side_by_side(summaries)}")
