"""Imports only go down the floors that pyproject.toml lists and the architecture page shows."""

import ast
import re
import tomllib
from pathlib import Path

import bittrue

ROOT, SOURCE = Path(__file__).parents[2], Path(bittrue.__file__).parent
LAYERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
FLOORS = {package: depth for depth, layer in enumerate(LAYERS) for package in layer.split(" | ")}


def imported_packages(code):
    for node in ast.walk(ast.parse(code)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        names += [f"{node.module}.{alias.name}" for alias in node.names] if isinstance(node, ast.ImportFrom) else []
        yield from (name.split(".")[1] for name in names if name.startswith("bittrue."))


def test_imports_only_go_down():
    files = [file for file in SOURCE.rglob("*.py") if file != SOURCE / "__init__.py"]
    edges = {
        (file.relative_to(SOURCE).parts[0].removesuffix(".py"), imported)
        for file in files
        for imported in imported_packages(file.read_text(encoding="utf-8"))
    }
    assert ("_steps", "_fitting") in edges
    assert not {(own, other) for own, other in edges if own != other and FLOORS[other] <= FLOORS[own]}


def test_the_architecture_page_has_the_floors_in_order():
    page = (ROOT / "docs/contributing/architecture.md").read_text(encoding="utf-8")
    shown = re.findall(r"`(\w+)", "".join(re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)))
    assert shown == [package for package in FLOORS if package != "__main__"]
