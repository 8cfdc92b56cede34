"""`handhold bench` runs and reports every interface. What it measures is not judged here."""

import re
import sys

import pytest
from typer.testing import CliRunner

from handhold_app.application import WEB
from handhold_app.cli import app


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_every_row_has_its_sample_size_and_a_time():
    result = CliRunner().invoke(app, ["bench", str(WEB / "example.jpg"), "--count", "2", "--paper"])
    rows = re.findall(r"^\| (.+?) \| 2 \| ([\d.]+) \|", result.stdout, re.MULTILINE)
    assert [name.split(",")[0] for name, _ in rows[:5]] == ["HTTP"] * 3 + ["Python", "The paper's network"]
    assert len(rows) == 7 and all(float(median) > 0 for _, median in rows)
    assert re.search(r"held at most \d+ MB", result.stdout)
