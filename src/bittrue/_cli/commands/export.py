"""bittrue export"""

from pathlib import Path

import typer

import bittrue
from bittrue._cli.flags import RunFile
from bittrue._cli.printing import GOAL_MISSED, Printer
from bittrue._reports.text import bytes_text


def export(printer: Printer, run_file: RunFile, *, output: Path, force: bool = False) -> None:
    """Write the quantized model of a saved run again, without calibrating."""
    result = bittrue.load(run_file)
    saved = result.summary
    result.export(output, force=force)
    size = output.stat().st_size
    printer.result({"output": str(output), "bytes": size}, f"Wrote {output} ({bytes_text(size)})")
    for warning in result.summary.warnings:
        if warning not in saved.warnings:
            printer.warn(warning)
    if result.summary.budget != saved.budget:  # this format misses it
        raise typer.Exit(GOAL_MISSED)
