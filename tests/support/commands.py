"""Run `handhold` in this process, and read a training run's log."""

import json

from typer.testing import CliRunner

from handhold_app.cli import app


def handhold(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def log_of(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
