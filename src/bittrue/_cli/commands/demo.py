"""bittrue demo"""

from pathlib import Path

from bittrue._cli.printing import Printer
from bittrue._cli.writing import write_result
from bittrue._support.files.output import check_output


def demo(printer: Printer, *, output: Path | None = None) -> None:
    """Quantize the small digit classifier that ships with Bittrue."""
    from bittrue._demo import quantize_demo

    if output is not None:
        check_output(output, (".onnx",))
    write_result(printer, quantize_demo(progress=not printer.quiet), output)
