"""bittrue targets"""

from dataclasses import replace

import bittrue
from bittrue._cli.printing import Printer
from bittrue._reports.text import table


def targets(printer: Printer) -> None:
    """List the runtimes that --target accepts. With --json, list their integer operators too."""
    found = bittrue.targets()
    rows = [(target["name"], " ".join(target["suffixes"]), target["description"]) for target in found]
    lines = "\n".join(row[0] for row in rows) if printer.quiet else table(("Target", "Writes", "For"), rows)
    replace(printer, quiet=False).result({"targets": found}, lines)
