"""The commands that look at a model."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import bittrue
from bittrue._cli.options import DATA, LABELS, READING, Model, Output, ReportFile, RunFile, TableFile, taking, text
from bittrue._cli.printing import Printer
from bittrue._reports.report import Report, check_report
from bittrue._reports.text import options_text, printable, table
from bittrue._support.errors import listing
from bittrue._support.files import check_output, together

_STATS = {
    "layer": text("PATTERN", "Show only operators of this name. Repeatable.", kind=list[str]),
    "min_qsnr": text("DB", "What a width must beat for the column of bytes. The default is 30.", kind=float),
}


@taking(_STATS, READING)
def stats(
    printer: Printer,
    model: Model,
    data: Annotated[list[str] | None, DATA] = None,
    detailed: Annotated[bool, Option("--detailed", help="Add a row for each channel.")] = False,
    output: TableFile = None,
    **options: Any,
) -> None:
    """Print statistics of the weights, and with --data of the activations."""
    if output is not None:
        check_report(output, _files_read(data or [], options), pages=False)
    _present(
        printer, bittrue.stats(model, data or None, detailed=detailed, progress=not printer.quiet, **options), output
    )


@taking(LABELS, READING)
def compare(
    printer: Printer,
    model: Annotated[Path, Argument(metavar="FLOAT", help="The float model.")],
    quantized: Annotated[Path, Argument(metavar="QUANTIZED", help="A run file, or any tool's QDQ or TFLite file.")],
    data: Annotated[list[str], DATA],
    output: TableFile = None,
    report: ReportFile = None,
    **options: Any,
) -> None:
    """Print the error of a quantized model layer by layer, worst first."""
    if output is not None:
        check_report(output, _files_read(data, options), pages=True)
    if report is not None:
        check_output(report, (".html",))
    _present(printer, bittrue.compare(model, quantized, data, progress=not printer.quiet, **options), output, report)


def _files_read(data: list[str], options: dict[str, Any]) -> list[Path]:
    named = [options[key] for key in ("labels", "classes", "tokenizer") if key in options]
    return [Path(part) for part in (*named, *data, *(source.partition("=")[2] for source in data))]


def _present(printer: Printer, found: Report, *paths: Path | None) -> None:
    with together():
        for path in filter(None, paths):
            found.save(path)
    printer.result(found.to_dict(), str(found))


@taking()
def show(printer: Printer, run_file: RunFile) -> None:
    """Print the format chosen for every tensor, and the run's summary."""
    from bittrue._reports.formats import formats_table, layers_table

    result = bittrue.load(run_file)
    rows, layers = result.formats(), result._layers()
    formats = layers_table(layers) if layers else formats_table(rows)
    lines = formats if printer.quiet else f"{formats}\n\n{result.summary}"
    replace(printer, quiet=False).result(
        {"summary": result.summary.to_dict(), "tensors": rows, "layers": layers}, lines
    )


@taking(READING)
def run(
    printer: Printer,
    model: Annotated[Path, Argument(metavar="MODEL|RUN.bittrue", help="A model or a run file.")],
    data: Annotated[list[str], DATA],
    output: Output,
    **options: Any,
) -> None:
    """Run a model on samples, and write its outputs by name to a .npz file."""
    from bittrue._data.array_files import write_npz
    from bittrue._result import RUN_SUFFIX
    from bittrue._support.arrays import shape_text

    check_output(output, (".npz",), [model, *_files_read(data, options)])
    result = bittrue.load(model) if model.suffix.lower() == RUN_SUFFIX else None
    outputs = bittrue.run(result or model, data, progress=not printer.quiet, **options)
    write_npz(output, outputs)
    described = {name: {"shape": list(array.shape), "dtype": array.dtype.name} for name, array in outputs.items()}
    shapes = [f"{name} ({shape_text(array.shape)}, {array.dtype})" for name, array in outputs.items()]
    printer.result({"output": str(output), "arrays": described}, printable(f"Wrote {output}: {listing(shapes, 6)}"))
    recorded = result.summary.preprocessing if result else {}
    if recorded and not options.keys() - {"state", "tokenizer"}:
        printer.warn(f"The run was calibrated with {options_text(recorded)}. Repeat that unless these samples have it.")


@taking()
def targets(printer: Printer) -> None:
    """List the runtimes that Bittrue writes for."""
    found = bittrue.targets()
    rows = [(target["name"], " ".join(target["suffixes"]), target["description"]) for target in found]
    lines = "\n".join(row[0] for row in rows) if printer.quiet else table(("Target", "Writes", "For"), rows)
    replace(printer, quiet=False).result({"targets": found}, lines)
