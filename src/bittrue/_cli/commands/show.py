"""bittrue show"""

from dataclasses import replace

import bittrue
from bittrue._cli.flags import RunFile
from bittrue._cli.printing import Printer


def show(printer: Printer, run_file: RunFile) -> None:
    """Print each tensor's type, scale and zero point from a saved run, then its summary."""
    from bittrue._reports.tabular.formats import formats_table, layers_table

    result = bittrue.load(run_file)
    rows, layers = result.formats(), result._layers()
    formats = layers_table(layers) if layers else formats_table(rows)
    lines = formats if printer.quiet else f"{formats}\n\n{result.summary}"
    replace(printer, quiet=False).result(
        {"summary": result.summary.to_dict(), "tensors": rows, "layers": layers}, lines
    )
