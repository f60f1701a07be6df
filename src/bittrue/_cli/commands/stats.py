"""bittrue stats"""

from pathlib import Path
from typing import Any

import bittrue
from bittrue._cli.flags import Model
from bittrue._cli.printing import Printer
from bittrue._cli.writing import write_report
from bittrue._reports.tabular.report import check_report


def stats(
    printer: Printer, model: Model, *, data: list[str] | None = None, output: Path | None = None, **options: Any
) -> None:
    """Print the ranges, outliers and best fixed-point formats of a model's weights and activations."""
    from bittrue._pipeline.inputs.files import InputFiles

    if output is not None:
        check_report(output, InputFiles.of([model], [data], options), pages=False)
    write_report(printer, bittrue.stats(model, data, progress=not printer.quiet, **options), output)
