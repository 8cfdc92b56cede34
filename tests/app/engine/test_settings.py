"""The settings, as `handhold serve`'s flags, the variables and the manual give them."""

import os
import re

import pytest
from typer.testing import CliRunner

from handhold.errors import HandholdError
from handhold_app.cli import app
from handhold_app.engine.settings import Settings
from support.example import ROOT

CHANGED = {
    "host": "::1",
    "port": "1234",
    "model": "bundle",
    "backend": "torch",
    "device": "cpu",
    "precision": "int8",
    "mano": "hand.pkl",
    "max_batch": "3",
    "max_queue": "5",
    "max_streams": "3",
    "stream_timeout": "20",
    "timeout": "1.5",
    "upload_timeout": "2.5",
    "decoders": "7",
    "workers": "0",
    "api_key": "secret",
    "cors_origins": "https://a.example/, https://b.example",
    "log_level": "debug",
}


@pytest.fixture
def serve(monkeypatch, fake):
    """Runs `handhold serve` up to the point of listening, and returns the settings of its service."""
    services = []
    for name in [name for name in os.environ if name.startswith("HANDHOLD_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(Settings, "load_predictor", lambda _: fake)
    monkeypatch.setattr("handhold_app.http.server.run", services.append)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.setattr("logging.captureWarnings", lambda _: None)

    def serve(*flags, **variables):
        environment = {f"HANDHOLD_{name.upper()}": value for name, value in variables.items()}
        assert CliRunner().invoke(app, ["serve", *flags], env=environment, catch_exceptions=False).exit_code == 0
        return services.pop().settings

    return serve


def test_each_setting_is_a_flag_and_a_variable(serve):
    by_flags = serve(*(f"--{name.replace('_', '-')}={value}" for name, value in CHANGED.items()))
    assert by_flags == serve(**CHANGED)
    assert all(getattr(by_flags, name) != field.default for name, field in Settings.model_fields.items())
    assert by_flags.cors_origins == ("https://a.example", "https://b.example")
    assert by_flags.api_key == "secret" and "secret" not in repr(by_flags)


def test_a_flag_wins_over_its_variable_and_an_empty_variable_is_unset(serve):
    settings = serve("--port", "0", port="9000", max_queue="", api_key="")
    assert (settings.port, settings.max_queue, settings.api_key) == (0, 64, None)


def test_the_defaults_are_the_documented_ones(serve):
    settings, manual = serve(), (ROOT / "docs/deployment.md").read_text()
    assert (settings.host, settings.port, settings.api_key, settings.cors_origins) == ("127.0.0.1", 8000, None, ())
    numbers = re.findall(r"^\| `--([a-z-]+)` \| (\d+) \|", manual, re.MULTILINE)
    assert numbers and all(getattr(settings, flag.replace("-", "_")) == int(number) for flag, number in numbers)


@pytest.mark.parametrize(
    ("name", "value"), [("api_key", " "), ("max_queue", "0"), ("timeout", "nan"), ("timeout", "inf"), ("port", "65536")]
)
def test_a_senseless_setting_is_refused_by_name(serve, name, value):
    with pytest.raises(HandholdError, match=name):
        serve(**{name: value})
