"""The cases by name. Each module has `CASES`: functions that take a scratch folder and return a `Case`."""

import itertools
import math
import statistics
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from benchmarks.pages import Row, markdown
from benchmarks.verdicts.case import measure

_MODULES = sorted(one.name for one in iter_modules([str(Path(__file__).parent)]) if one.name.endswith("_cases"))
CASES = {name: make for one in _MODULES for name, make in import_module(f"{__package__}.{one}").CASES.items()}


def beside_labels(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    return measure(CASES[name](folder), folder)


def totals(rows: list[Row]) -> str:
    """The counts that the verdict is held to. 0.1 dB counts as 1%."""

    def points(cell: str) -> float:
        return 10 * float(cell.removesuffix(" dB")) if cell.endswith("dB") else float(cell.removesuffix("%"))

    def line(title: str, some: list[Row]) -> Row:
        bad = [row["Verdict"] for row in some if points(row["Lost"]) > 3]
        fine = [row["Verdict"] for row in some if points(row["Lost"]) < 0.5]
        estimated = [(points(row["Told"]), points(row["Lost"])) for row in some if row["Interval"]]
        errors = [[abs(told - lost) for told, lost in estimated if lost < most] for most in (10, math.inf)]
        return {
            "Runs": f"{title}: {len(some)}",
            "Lose over 3%, and `good`": f"{bad.count('good')} of {len(bad)}",
            "Lose under 0.5%, and `good`": f"{fine.count('good')} of {len(fine)}",
            "Mean error of the estimate, in points": f"{statistics.mean(errors[1]):.2f}",
            "The same, where under 10% is lost": f"{statistics.mean(errors[0]):.2f}",
        }

    models = itertools.accumulate((row["Model"] for row in rows), lambda last, model: model or last)
    others = [row for row, model in zip(rows, models, strict=True) if not model.endswith("(fitted)")]
    return markdown([line("all", rows), line("not fitted", others)])
