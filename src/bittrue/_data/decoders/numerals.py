"""Parse numbers as spreadsheets write them: decimal commas, thousands separators, and words for missing values."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

from bittrue._support.errors import InputError

MISSING = frozenset(("", "na", "n/a", "#n/a", "null", "none", "?"))  # in lower case
_WORDS = {"true": 1.0, "false": 0.0} | dict.fromkeys(MISSING, math.nan)
_NUMERAL = re.compile(r"[-+\u2212]?[\d.,' \u00a0\u202f]*\d[.,]?(e[-+]?\d+)?|[-+]?(nan|inf)|true|false", re.IGNORECASE)
_GROUPED = {mark: re.compile(rf"\D?[1-9]\d{{0,2}}(\{mark}\d{{3}})+(?!\d)[^{mark}]*") for mark in ".,"}
_SPACING = str.maketrans("\u2212", "-", "' \u00a0\u202f")  # a typographic minus, and what separates thousands


def is_numeral(cell: str) -> bool:
    return bool(_NUMERAL.fullmatch(cell))


def decimal_mark(cells: Iterable[str], path: Path) -> str:
    """The file's decimal mark, from the first number that has a mark where it cannot separate thousands."""
    doubtful = None
    for cell in filter(is_numeral, cells):
        for mark in ".,":
            if mark in cell and not _GROUPED[mark].fullmatch(cell):
                return mark
        doubtful = doubtful or (cell if "," in cell else None)
    if doubtful:
        raise InputError(
            f"{path} has numbers such as {doubtful}, whose comma could be a decimal one or separate thousands. "
            "Save it with decimal points, and without separators of thousands."
        )
    return "."


def to_number(cell: str, decimal: str) -> float | None:
    """The cell's value. NaN if it is missing, and None if it is no number with this decimal mark."""
    text, grouping = cell.translate(_SPACING).lower(), ".,".replace(decimal, "")
    if grouping in text and not _GROUPED[grouping].fullmatch(text):
        return None
    try:
        return _WORDS[text] if text in _WORDS else float(text.replace(grouping, "").replace(decimal, "."))
    except ValueError:
        return None
