"""bittrue compare"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

import bittrue
from bittrue._cli.printing import Printer, exit_unless_good
from bittrue._cli.writing import write_report
from bittrue._reports.tabular.report import check_report
from bittrue._support.files.output import check_output


def compare(
    printer: Printer,
    model: Annotated[Path, Argument(metavar="FLOAT", help="The float model.")],
    quantized: Annotated[
        Path, Argument(metavar="QUANTIZED", help="A run file, or a QDQ ONNX or TFLite file from any tool.")
    ],
    *,
    data: list[str],
    output: Path | None = None,
    report: Path | None = None,
    strict: bool = False,
    **options: Any,
) -> None:
    """Compare a quantized model with its float model, and list the most sensitive layers first."""
    from bittrue._pipeline.inputs.files import InputFiles

    inputs = InputFiles.of([model, quantized], [data], options)
    if output is not None:
        check_report(output, inputs, pages=True)
    if report is not None:
        check_output(report, (".html",), inputs)
    comparison = bittrue.compare(model, quantized, data, progress=not printer.quiet, **options)
    write_report(printer, comparison, output, report)
    if strict:
        exit_unless_good(comparison["verdict"])
