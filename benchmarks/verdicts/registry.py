"""The cases by name. Each module has `CASES`: functions that take a scratch folder and return a `Case`."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from benchmarks.pages import Row
from benchmarks.verdicts.case import measure

_MODULES = sorted(one.name for one in iter_modules([str(Path(__file__).parent)]) if one.name.endswith("_cases"))
CASES = {name: make for one in _MODULES for name, make in import_module(f"{__package__}.{one}").CASES.items()}


def beside_labels(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    return measure(CASES[name](folder), folder)
