"""Results go to standard output; progress and warnings to standard error."""

import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import typer

from bittrue._reports.text import printable
from bittrue._support.errors import BrokenResultError

GOAL_MISSED = 3  # the exit status of a command whose result missed what was asked


@dataclass(frozen=True)
class Printer:
    as_json: bool
    quiet: bool

    def result(self, fields: Mapping[str, Any], text: str) -> None:
        if self.as_json:
            print(json.dumps(fields, indent=2, allow_nan=False))
        elif not self.quiet:
            print(text, flush=True)

    def warn(self, message: str) -> None:
        complain("warning", message)


def exit_unless_good(verdict: str) -> None:
    """For --strict."""
    if verdict != "good":
        complain("error", f"The verdict is {verdict}, and --strict asks for good.")
        raise typer.Exit(GOAL_MISSED)


@contextmanager
def after_summary() -> Iterator[None]:
    """End on a result that was not written, without a second JSON object."""
    try:
        yield
    except BrokenResultError as error:
        complain("error", str(error))
        raise typer.Exit(GOAL_MISSED) from None


def complain(kind: str, message: str) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)
