"""Imports go one way: a module uses its own layer and those before it, and no modules import each other in a circle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Folders and modules of `handhold`, and with `app.` of `handhold_app`.
LAYERS = {
    "basics": "arrays errors lens markdown pickles results",
    "inputs": "options images depth_images cameras camera_files bundle",
    "geometry": "geometry mano timeline",
    "networks": "modeling",
    "runtimes": "backends",
    "pipeline": "pipeline",
    "what users import": "__init__ predictor formats client video attention",
    "data": "datasets synthetic published_symmetries",
    "writing and measuring models": "export evaluation",
    "training": "training",
    "the service's engine": "app.__init__ app.engine",
    "servers": "app.http app.ray_serve",
    "benchmarks": "app.bench",
    "commands": "app.cli app.__main__",
}
LEVELS = {part: level for level, parts in enumerate(LAYERS.values()) for part in parts.split()}
FILES = {
    ".".join(path.relative_to(ROOT / folder).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in ("model", "app")
    for path in (ROOT / folder).glob("handhold*/**/*.py")
}


def imported_by(module):
    """Our own modules that it imports anywhere, inside functions too."""
    names = set()
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            members = [f"{node.module}.{alias.name}" for alias in node.names]
            names |= {member if member in FILES else node.module for member in members}
    return names & FILES.keys() - {module}


IMPORTS = {module: imported_by(module) for module in FILES}


def part_of(module):
    package, part, *_ = [*module.split("."), "__init__"]
    return part if package == "handhold" else f"app.{part}"


def test_every_module_has_its_layer():
    assert {part_of(module) for module in FILES} - LEVELS.keys() == set()


def test_no_module_imports_from_a_later_layer():
    upward = [
        f"{module} imports {target}"
        for module, targets in IMPORTS.items()
        for target in targets
        if LEVELS[part_of(target)] > LEVELS[part_of(module)]
    ]
    assert upward == []


def test_no_imports_form_a_circle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == FILES.keys()
