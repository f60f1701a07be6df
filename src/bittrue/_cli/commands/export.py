"""bittrue export"""

import typer

import bittrue
from bittrue._cli.options import FORCE, QuantizedFile, RunFile, taking
from bittrue._cli.printing import GOAL_MISSED, Printer
from bittrue._reports.text import bytes_text


@taking(FORCE)
def export(printer: Printer, run_file: RunFile, output: QuantizedFile, **options: bool) -> None:
    """Write the quantized model of a saved run again, without calibrating."""
    result = bittrue.load(run_file)
    saved = result.summary
    result.export(output, **options)
    size = output.stat().st_size
    printer.result({"output": str(output), "bytes": size}, f"Wrote {output} ({bytes_text(size)})")
    for warning in result.summary.warnings:
        if warning not in saved.warnings:
            printer.warn(warning)
    if result.summary.budget != saved.budget:  # this format misses it
        raise typer.Exit(GOAL_MISSED)
