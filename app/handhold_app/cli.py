"""The `handhold` command."""

import sys

import typer

from handhold.errors import HandholdError
from handhold_app.commands.build_objects import build_objects
from handhold_app.commands.predict import predict
from handhold_app.commands.serve import serve

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(predict)
app.command()(build_objects)


@app.callback()
def handhold() -> None:
    """Hand mesh, object pose and contact from one RGB photograph."""


def main() -> None:
    try:
        app()
    except HandholdError as error:
        sys.exit(f"error: {error}")
