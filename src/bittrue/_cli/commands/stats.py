"""bittrue stats"""

from typing import Annotated, Any

import bittrue
from bittrue._cli.options import READING, Model, TableFile, data_option, option, switch, taking
from bittrue._cli.printing import Printer
from bittrue._cli.writing import write_report
from bittrue._reports.report import check_report

_OWN = {
    "layer": option("PATTERN", "Show only operators with this name, as in 'conv*'. Repeatable.", kind=list[str]),
    "detailed": switch("--detailed", "Add a row for each channel."),
    "min_qsnr": option(
        "DB",
        "Count each tensor's bytes at the fewest of 8, 16 and 32 bits whose signal-to-noise ratio exceeds DB. "
        "The default is 30.",
        kind=float,
    ),
}


@taking(_OWN, READING)
def stats(
    printer: Printer,
    model: Model,
    data: Annotated[list[str] | None, data_option("Samples, for the statistics of activations.")] = None,
    output: TableFile = None,
    **options: Any,
) -> None:
    """Print the ranges, outliers and best fixed-point formats of a model's weights and activations."""
    from bittrue._pipeline.inputs.files import InputFiles

    if output is not None:
        check_report(output, InputFiles.of([model], [data], options), pages=False)
    write_report(printer, bittrue.stats(model, data or None, progress=not printer.quiet, **options), output)
