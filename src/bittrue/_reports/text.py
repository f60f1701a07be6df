"""Plain-text layout."""

import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

_WIDTH = 100


def printable(text: str) -> str:
    """Escape control characters, since names come from the user's model and go to a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def labelled_lines(rows: Iterable[tuple[str, str]]) -> Iterator[str]:
    previous = None
    for label, text in rows:
        start = f"  {label if label != previous or label == 'Warning' else '':<10}"
        yield textwrap.fill(
            printable(text),
            _WIDTH,
            initial_indent=start,
            subsequent_indent=" " * (len(start) + 2),
            break_long_words=False,
            break_on_hyphens=False,
        )
        previous = label


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def bytes_text(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size * 0.9995:
            return f"{count / size:.3g} {unit}"
    return f"{count} B"


def ratio_text(ratio: float, better: str, worse: str) -> str:
    return f"{ratio:.2f}x {better}" if ratio >= 1 else f"{1 / ratio:.2f}x {worse}"


def options_text(options: Mapping[str, Any]) -> str:
    def shown(key: str, value: Any) -> str:
        parts = value if isinstance(value, list) else [value]
        return ("x" if key in ("size", "crop") else ",").join(
            part if isinstance(part, str) else f"{part:g}" for part in parts
        )

    return " ".join(f"--{key.replace('_', '-')} {shown(key, value)}" for key, value in options.items())


def stage_label(name: str) -> str:
    """A stage as it is printed. JSON and recipes have its key."""
    return "mixed precision" if name == "care" else name
