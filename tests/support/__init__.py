"""What several tests share: places, stand-ins and builders of inputs."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"  # data that is not part of the project; a test that needs it skips without it
