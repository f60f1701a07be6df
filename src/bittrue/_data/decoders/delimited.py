"""Read CSV, TSV and similar files, and detect their separator and header. The `csv` module parses the rows."""

import csv
import inspect
import re
import statistics
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from bittrue._data.decoders.numerals import MISSING, is_numeral
from bittrue._support.errors import InputError, counted, listing, one_line
from bittrue._support.files.reading import read_lines

_SEPARATORS = "\t;|,"  # a comma comes last, since it is the likeliest to be part of a cell
_ID_NAME = re.compile(r"id|idx|index|row|unnamed: 0(\.\d+)*")  # the last is an index that pandas has read again
_HEAD_ROWS, _HEAD_CELLS = 200, 100_000  # at most, from which the layout is told
_HEADER_ROWS = 5  # among which a column's name makes a header


@dataclass(frozen=True)
class DelimitedFile:
    path: Path
    what: str  # for messages
    separator: str
    quoted: bool
    head: list[list[str]]  # the first rows, with any title and header
    width: int  # of most of those
    header: int | None
    is_known: bool  # whether the header names a column that was asked for

    @property
    def names(self) -> list[str]:
        """The column names, in lower case. R writes no header cell for its column of row names."""
        if self.header is None:
            return []
        names = [cell.removeprefix("#").strip().lower() for cell in self.head[self.header]]
        below = self.head[self.header + 1 :]
        has_row_names = all(len(row) == len(names) + 1 and row[-1] and not {*row[0]} & {*". "} for row in below)
        return ["", *names] if below and has_row_names else names

    def rows(self, start: int = 0, widths: Collection[int] = ()) -> Iterator[list[str]]:
        """The non-empty rows, with cells stripped of spaces. If `widths` are given, each row must have one of them."""
        most, rows = max(widths, default=None), _parse(self.path, self.what, self.separator, self.quoted)
        try:
            for number, row in enumerate(islice(rows, start, None), start=1):
                if most and (len(row[:most]) not in widths or any(row[most:])):
                    raise InputError(
                        f"Sample {number} of {self.path} has {counted(len(row), 'cell')}, and the table {most}: "
                        f"{listing(row, 4)}. Correct that row, and quote any cell that holds a {self.separator!r}."
                    )
                yield row
        except csv.Error as error:
            raise InputError(
                f"Cannot read {self.path} as {self.what}: {one_line(error, 200)}. Check its quotation marks."
            ) from error


def open_delimited(path: Path, what: str, known: Collection[str], marks: str = _SEPARATORS) -> DelimitedFile:
    """Choose the separator among `marks` that gives a `known` column name, and the most rows of equal length."""
    file = max(
        (_open(path, what, known, mark, quoted=True) for mark in marks),
        key=lambda one: (one.is_known, one.width > 1, [*map(len, one.head)].count(one.width) / (len(one.head) or 1)),
    )
    return _open(path, what, known, "\t", quoted=False) if file.separator == "\t" and _is_literal(file) else file


def is_id(name: str) -> bool:
    return bool(_ID_NAME.fullmatch(name))


def _open(path: Path, what: str, known: Collection[str], separator: str, *, quoted: bool) -> DelimitedFile:
    head: list[list[str]] = []
    with suppress(csv.Error):  # told when the rows are read, if this is the separator
        rows = _parse(path, what, separator, quoted)
        head.extend(islice(rows, _HEADER_ROWS * 2))
        head.extend(islice(rows, min(_HEAD_ROWS, _HEAD_CELLS // max(map(len, head), default=1))))
    width = statistics.mode([*map(len, reversed(head))] or [1])
    numerals = [sum(map(is_numeral, row)) * (len(row) >= width) for row in head]
    first = next((at for at, count in enumerate(numerals) if 2 * count > max(numerals)), -1)  # row of numbers
    # A header has a known name, or words above numbers. So can a title, but it is narrower or has prose.
    ranks, lines = {}, filter(_is_filled, read_lines(path, what))
    for at, (row, line) in enumerate(zip(head[: max(_HEADER_ROWS, first + 1)], lines, strict=False)):
        words = [cell.lower() for cell in row if not is_numeral(cell) and cell.lower() not in MISSING]
        count = sum(word in known or is_id(word) for word in words) * (at <= first or not numerals[at])
        is_wide = len(row) >= width - 1
        is_above = at < first and is_wide and 2 * len(words) >= sum(map(bool, head[-1]))
        if (count or is_above or (at <= first and _numbers_columns(head[at:]))) and (len(row) > 1) == (width > 1):
            ranks[at] = (is_wide, count, f"{separator} " not in line, len(words))
    header = max(ranks, key=ranks.__getitem__, default=None)
    is_known = header is not None and ranks[header][1] > 0
    return DelimitedFile(path, what, separator, quoted, head, width, header, is_known)


def _numbers_columns(rows: Sequence[Sequence[str]]) -> bool:
    """Whether the first row is the header 0, 1, 2 and so on that pandas gives to the columns of an array."""
    cells = [cell for cell in rows[0] if cell not in ("", "y")]
    has_fractions = not all(cell.isdecimal() for row in rows[1:] for cell in row if cell)
    is_unlikely = len(cells) > 3 or not rows[0][0] or has_fractions
    return len(rows) > 1 and is_unlikely and cells == [*map(str, range(len(cells)))]


def _is_literal(file: DelimitedFile) -> bool:
    """Whether a TSV's quotation marks are plain text, as in many corpora. As quoting they would break rows."""
    try:
        rows = csv.reader(read_lines(file.path, file.what), delimiter="\t", strict=True)
        joined = (lines for row in rows if len(lines := "\t".join(row).split("\n")) > 1)
        return file.width > 1 and {line.count("\t") for lines in joined for line in lines} == {file.width - 1}
    except csv.Error:
        return True


def _parse(path: Path, what: str, separator: str, quoted: bool) -> Iterator[list[str]]:
    lines = (line if line.strip() else "\n" for line in read_lines(path, what))
    for row in csv.reader(lines, delimiter=separator, quotechar='"' if quoted else None, skipinitialspace=True):
        if inspect.getgeneratorstate(lines) == inspect.GEN_CLOSED:  # the parser has read past the last line
            raise csv.Error(f"the cell that starts with {row[-1][:30]!r} never ends")
        if row == [""] or any(map(_is_filled, row)):  # the first is an empty text, in quotes
            yield [cell.strip() for cell in row]


def _is_filled(text: str) -> bool:
    return bool(text.strip(f"{_SEPARATORS} \n"))
