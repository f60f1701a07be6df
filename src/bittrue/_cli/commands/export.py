"""bittrue export"""

import bittrue
from bittrue._cli.options import QuantizedFile, RunFile, taking
from bittrue._cli.printing import Printer
from bittrue._reports.text import bytes_text


@taking()
def export(printer: Printer, run_file: RunFile, output: QuantizedFile) -> None:
    """Write the quantized model of a saved run again, without calibrating."""
    bittrue.load(run_file).export(output)
    size = output.stat().st_size
    printer.result({"output": str(output), "bytes": size}, f"Wrote {output} ({bytes_text(size)})")
