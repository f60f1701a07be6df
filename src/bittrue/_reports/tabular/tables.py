"""Write a table as text, CSV, Markdown or XLSX, with names from a model escaped in each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue._reports.text import printable, table
from bittrue._support.extras import require


@dataclass(frozen=True)
class ReportColumn:
    key: str
    heading: str
    format: str = ""


@dataclass(frozen=True)
class ReportTable:
    key: str
    title: str
    columns: Sequence[ReportColumn]
    rows: list[dict[str, Any]]

    @property
    def headings(self) -> list[str]:
        return [column.heading for column in self.columns]

    def values(self) -> list[list[Any]]:
        return [[row.get(column.key) for column in self.columns] for row in self.rows]

    def cells(self) -> list[list[str]]:
        return [
            [
                "" if value is None else format(value, column.format)
                for value, column in zip(row, self.columns, strict=True)
            ]
            for row in self.values()
        ]

    def text(self) -> str:
        return f"{self.title}\n{table(self.headings, self.cells())}"

    def markdown(self) -> str:
        rows = [self.headings, ["---"] * len(self.columns), *([*map(escape_markdown, row)] for row in self.cells())]
        return f"## {self.title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def escape_markdown(text: str) -> str:
    return re.sub(r"[&<>\\`*_\[\]|~$@:!#]", lambda mark: f"&#{ord(mark[0])};", printable(text))


def csv_text(tables: Sequence[ReportTable]) -> str:
    """One header for all rows. With several tables, the first column says which a row is from."""

    def escaped(value: Any) -> Any:
        is_formula = isinstance(value, str) and printable(value).lstrip().startswith(("=", "+", "-", "@"))
        return f"'{printable(value)}" if is_formula else printable(value) if isinstance(value, str) else value

    keys, text = list(dict.fromkeys(column.key for one in tables for column in one.columns)), io.StringIO()
    writer, several = csv.writer(text), len(tables) > 1
    writer.writerow(["table"] * several + keys)
    writer.writerows(
        [one.key] * several + [escaped(row.get(key)) for key in keys] for one in tables for row in one.rows
    )
    return text.getvalue()


def write_xlsx(tables: Sequence[ReportTable], path: Path) -> None:
    options = {"strings_to_formulas": False, "strings_to_urls": False, "nan_inf_to_errors": True}
    with require("xlsxwriter", "xlsx", "Writing .xlsx files").Workbook(path, options) as book:
        for one in tables:
            sheet = book.add_worksheet(one.key)
            for number, row in enumerate([one.headings, *one.values()]):
                for at, value in enumerate(row):
                    # The plain `write` would still take {=...} for a formula.
                    (sheet.write_string if isinstance(value, str) else sheet.write)(number, at, value)
            sheet.freeze_panes(1, 1)
            sheet.autofit()
