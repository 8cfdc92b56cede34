"""The `handhold` command."""

import ctypes
import platform
import sys

import typer

from handhold.errors import HandholdError
from handhold_app.cli.bench import bench
from handhold_app.cli.build import build_hand, build_material, build_objects, import_checkpoint
from handhold_app.cli.evaluate import evaluate
from handhold_app.cli.export import export
from handhold_app.cli.predict.command import predict
from handhold_app.cli.quantize import quantize
from handhold_app.cli.serve import serve
from handhold_app.cli.study import study
from handhold_app.cli.train import add_object, label, train, train_detection

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(predict)
app.command("import")(import_checkpoint)
app.command()(train)
app.command()(label)
app.command()(train_detection)
app.command()(evaluate)
app.command()(export)
app.command()(quantize)
app.command()(add_object)
app.command()(bench)
app.command()(study)
app.command()(build_material)
app.command()(build_hand)
app.command()(build_objects)


@app.callback()
def handhold() -> None:
    """Hand mesh, object pose and contact from one RGB photograph."""


def _share_one_heap_under_a_limit() -> None:
    """glibc reserves 64 MB for each thread's heap, and `ulimit -v` counts them although they are nearly empty."""
    if platform.libc_ver()[0] == "glibc":
        import resource  # Windows lacks it.

        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
            arena_max = -8  # M_ARENA_MAX in malloc.h
            ctypes.CDLL(None).mallopt(arena_max, 1)


def main() -> None:
    _share_one_heap_under_a_limit()
    try:
        app()
    except HandholdError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:
        sys.exit(f"error: this command needs {error.name}. Install handhold with its `train` or `assets` extra.")
