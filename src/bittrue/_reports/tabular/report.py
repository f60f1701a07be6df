"""The `Report` that `stats` and `compare` return."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from bittrue._reports.tabular.tables import ReportTable, csv_text, escape_markdown, write_xlsx
from bittrue._reports.text import printable
from bittrue._support.extras import require
from bittrue._support.files.output import StrPath, check_output, replacing

TABLE_SUFFIXES = (".json", ".csv", ".md", ".xlsx")


class Report:
    """Tables and findings. Print it, index it by a table's key for the rows, or save it."""

    __module__ = "bittrue"

    def __init__(
        self,
        tables: Sequence[ReportTable],
        findings: Sequence[str],
        fields: Mapping[str, Any],
        page: Callable[[], str] | None = None,
        headline: Mapping[str, Any] | None = None,
    ) -> None:
        """`headline` has a comparison's verdict, which comes first."""
        self._headline = headline or {}
        self._inputs: Iterable[Path] = ()  # which `save` may not replace
        self._tables, self._findings, self._fields, self._page = tables, findings, fields, page

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __str__(self) -> str:
        parts = [table.text() for table in self._tables if table.rows]
        return "\n\n".join(
            [*map(printable, self._verdict_lines()), *parts, "\n".join(map(printable, self._findings))]
        ).strip()

    def to_dict(self) -> dict[str, Any]:
        tables = {table.key: table.rows for table in self._tables}
        return {**self._headline, **tables, **self._fields, "findings": list(self._findings)}

    def _verdict_lines(self) -> list[str]:
        text = "Verdict: {verdict} (verified by {verified_by}). {verdict_reason}"
        return [text.format_map(self._headline)] if self._headline else []

    def save(self, path: StrPath) -> None:
        """As .json, .csv, .md or .xlsx; a comparison also as .html."""
        path, tables = Path(path), [table for table in self._tables if table.rows] or self._tables
        check_report(path, self._inputs, pages=self._page is not None)
        with replacing(path) as draft:
            if (suffix := path.suffix.lower()) == ".xlsx":
                write_xlsx(tables, draft)
            elif suffix == ".md":
                parts = [
                    *(f"{escape_markdown(line)}\n" for line in self._verdict_lines()),
                    *(table.markdown() for table in tables),
                    *(f"- {escape_markdown(line)}" for line in self._findings),
                ]
                draft.write_bytes("\n".join(parts).encode() + b"\n")
            elif suffix == ".html" and self._page is not None:
                draft.write_bytes(self._page().encode())
            else:
                draft.write_bytes(
                    (csv_text(tables) if suffix == ".csv" else json.dumps(self.to_dict(), indent=2)).encode()
                )


def check_report(path: Path, protected: Iterable[Path] = (), *, pages: bool) -> None:
    check_output(path, TABLE_SUFFIXES + (".html",) * pages, protected)
    if path.suffix.lower() == ".xlsx":
        require("xlsxwriter", "xlsx", "Writing .xlsx files")
