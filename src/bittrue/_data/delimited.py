"""The one reader of CSV, TSV and the like, as spreadsheets, NumPy and text corpora write them."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bittrue._support.errors import InputError, one_line
from bittrue._support.reading import read_text

SEPARATORS = "\t;|,"  # a comma comes last, since it is the likeliest to be part of a cell
INDEX_NAMES = ("", "unnamed: 0")  # of the column in which pandas and R number the rows
HEADER_LINES = 5  # in which a header is looked for
_CHECKED_LINES = 200  # below a header, to confirm its separator


@dataclass(frozen=True)
class DelimitedTable:
    rows: list[list[str]]  # all that are not empty, with any title and header; cells are stripped of spaces
    header: int | None  # the row that names a known column
    separator: str

    def records(self) -> list[dict[str, str]]:
        """The rows below the header, by the columns' names in lower case."""
        assert self.header is not None
        names = [_column_name(cell) for cell in self.rows[self.header]]
        return [dict(zip(names, row, strict=False)) for row in self.rows[self.header + 1 :]]


def read_delimited(path: Path, what: str, known_columns: Collection[str] = ()) -> DelimitedTable:
    """The header is the first line with one of `known_columns`, so a title may stand above it.

    The separator is the header's, or without a header the one that most lines have.
    """
    content = read_text(path, what)
    lines = content.split("\n")
    try:
        start, separator = _layout(lines, known_columns)
        first = next(filter(_is_filled, lines[start:]), "")
        # Tab-separated corpora leave the quotation marks in their sentences as they are.
        quotes_cells = '""' in content or (start is not None and first.startswith('"'))
        literal = separator == "\t" and ("\t" in first or path.suffix.lower() == ".tsv") and not quotes_cells
        body = _parse(lines[start:], separator, quoted=not literal, spaced=f"{separator} " in first)
        titles = [row for line in lines[: start or 0] for row in _parse([line], separator)]
        return DelimitedTable([*titles, *body], None if start is None else len(titles), separator)
    except csv.Error as error:
        raise InputError(f"Cannot read {path} as {what}: {one_line(error, 200)}. Correct that line.") from error


def _layout(lines: Sequence[str], known_columns: Collection[str]) -> tuple[int | None, str]:
    """The line of the header, if any, and the separator. A table of one column counts as tab-separated."""
    filled = islice((at for at, line in enumerate(lines) if _is_filled(line)), HEADER_LINES)
    headers = [
        (at, separator)
        for at in filled
        for separator in SEPARATORS
        if any(_column_name(cell) in known_columns for cell in lines[at].split(separator))
    ]
    for at, separator in headers:
        # A title can hold a column's name too, but the rows below it do not have its punctuation.
        later = [lines[below] for below, mark in headers if below > at and mark == separator]
        if later and f"{separator} " in lines[at] and f"{separator} " not in later[0]:
            continue
        rows = list(_parse(lines[at + 1 : at + 1 + _CHECKED_LINES], separator, quoted=separator != "\t"))
        if separator not in lines[at] or 2 * sum(len(row) > 1 for row in rows) >= len(rows):
            return at, separator
    votes = Counter(
        next((mark for mark in SEPARATORS if mark in line.strip()), "") for line in filter(_is_filled, lines)
    )
    usual = max(votes, key=votes.__getitem__, default="")
    # Above rows of one cell, a line is a header only if it has nothing but names of columns.
    whole = [(at, mark) for at, mark in headers if {*map(_column_name, lines[at].split(mark))} <= {*known_columns}]
    return next(
        (header for header in headers if usual == header[1] or (not usual and header in whole)), (None, usual or "\t")
    )


def _parse(lines: Sequence[str], separator: str, *, quoted: bool = True, spaced: bool = False) -> Iterator[list[str]]:
    reader = csv.reader(
        io.StringIO("\n".join(lines)),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
    )
    return ([cell.strip() for cell in row] for row in reader if any(_is_filled(cell.strip()) for cell in row))


def _is_filled(line: str) -> bool:
    return bool(line.strip(f'{SEPARATORS} "'))


def _column_name(cell: str) -> str:
    return cell.strip(' "').lower()
