"""requirements.lock against pyproject.toml. If a test here fails, run scripts/lock."""

import subprocess
import sys
import tomllib
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
LINES = [line for line in (ROOT / "requirements.lock").read_text().splitlines() if not line.startswith("#")]


def outside_requirements(*lists):
    """Without the extras' references to each other."""
    return [each for each in map(Requirement, chain(*lists)) if each.name != "handhold"]


def pin(line):
    return Requirement(line.partition("#")[0])


DIRECT = outside_requirements(PROJECT["dependencies"], *EXTRAS.values())


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_the_lock_satisfies_every_requirement(python):
    environment = {"python_version": python, "python_full_version": f"{python}.0"}
    pins = [each for each in map(pin, LINES) if not each.marker or each.marker.evaluate(environment)]
    for requirement in DIRECT:
        versions = [str(each.specifier)[2:] for each in pins if each.name == canonicalize_name(requirement.name)]
        assert len(versions) == 1 and versions[0] in requirement.specifier, f"{requirement}: run scripts/lock"


def test_the_lock_was_made_from_these_dependencies():
    locked = {pin(line).name for line in LINES if "pyproject.toml" in line}
    assert locked == {canonicalize_name(each.name) for each in DIRECT}, "run scripts/lock"


def test_the_lock_holds_exact_versions_and_names_no_registry():
    for each in map(pin, LINES):  # An option such as --index-url does not parse.
        assert each.url is None and [clause.operator for clause in each.specifier] == ["=="]


def test_every_dependency_of_users_has_a_lower_bound_that_lowest_installs():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/lower_bounds.py"], text=True).split()
    lowest = dict(line.split("==") for line in printed)
    for_users = (extra for name, extra in EXTRAS.items() if name != "dev")
    for requirement in outside_requirements(PROJECT["dependencies"], *for_users):
        bounds = {clause.operator: clause.version for clause in requirement.specifier}
        assert "==" in bounds or lowest[requirement.name] == bounds[">="]
