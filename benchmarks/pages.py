"""Read and replace the Markdown tables that stand between `<!-- NAME -->` and `<!-- end -->` in a page."""

from pathlib import Path

from benchmarks.subjects import ROOT

Row = dict[str, str]
_END = "<!-- end -->"


def markdown(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def page_of(section: str) -> Path | None:
    """None for a table that is only printed."""
    pages = [ROOT / "README.md", *(ROOT / "docs/benchmarks").glob("*.md")]
    return next((page for page in pages if f"<!-- {section} -->\n" in page.read_text(encoding="utf-8")), None)


def read_table(page: str, section: str) -> tuple[list[Row], str]:
    """The rows, and the line under them."""
    table, _, caption = page.partition(f"<!-- {section} -->\n")[2].partition(_END)[0].partition("\n\n")
    columns, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(columns, cells, strict=True)) for cells in lines], caption.strip()


def with_table(page: str, section: str, table: str) -> str:
    before, marker, rest = page.partition(f"<!-- {section} -->\n")
    return before + marker + table + rest[rest.index(_END) :]


def write_table(section: str, table: str) -> None:
    page = page_of(section)
    page.write_text(with_table(page.read_text(encoding="utf-8"), section, table), encoding="utf-8")
