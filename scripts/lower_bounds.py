"""Print every lower bound in pyproject.toml as a pin, for `scripts/test --lowest`.

The pins are exact, so a bound that cannot be installed together with the others is an error and not quietly raised.
"""

import re
import tomllib
from itertools import chain
from pathlib import Path

NAME_AND_BOUND = re.compile(r"([\w.-]+)(?:\[.*\])?>=([\d.]+)")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
for requirement in chain(project["dependencies"], *project["optional-dependencies"].values()):
    if bounded := NAME_AND_BOUND.match(requirement):
        print(*bounded.groups(), sep="==")
