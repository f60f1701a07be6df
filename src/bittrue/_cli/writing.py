"""Write what a command made, and print it."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bittrue._cli.printing import Printer, after_summary
from bittrue._reports.tabular.report import Report
from bittrue._support.files.output import check_output, replacing, together

if TYPE_CHECKING:
    from bittrue._pipeline.result import Result


def quantize_to_file(
    printer: Printer,
    function: Callable[..., "Result"],
    model: Path,
    output: Path,
    *,
    target: str | None = None,
    save: Path | None = None,
    report: Path | None = None,
    force: bool = False,
    **options: Any,
) -> "Result":
    """Check the output paths before the work starts, call `bittrue.quantize` or `bittrue.tune`, and write."""
    from bittrue._backends.registry import backend_for, find_backend
    from bittrue._pipeline.inputs.files import InputFiles
    from bittrue._pipeline.result import RUN_SUFFIX, check_export
    from bittrue._plan.recipe import read_recipe
    from bittrue._readers.models import read_model

    backend = backend_for(output.suffix) if target is None else find_backend(target)
    # Only the model itself can tell whether that side file is its own.
    risky = model.suffix.lower() == ".onnx" and os.path.exists(f"{output}.data")  # noqa: PTH110 (never raises)
    source = functools.cache(lambda: read_model(model, trust_code=options.get("trust_code", False)))
    inputs = InputFiles.of(source().files if risky else [model], map(options.get, ("data", "eval")), options)
    recipe = read_recipe(options.get("recipe")).with_device(accelerator=options.get("accelerator"))
    recipe = recipe.with_device(library=options.get("library") or None)
    check_export(output, backend, recipe, lambda: source().model, inputs, force=force)
    source.cache_clear()
    if len(backend.formats) > 1:
        options["recipe"] = recipe.with_device(file_format=backend.format_of(output).name).to_dict()
    if save is not None:
        check_output(save, (RUN_SUFFIX,), inputs)
    if report is not None:
        check_output(report, (".html",), inputs)
    with tempfile.TemporaryDirectory(prefix="bittrue-") as folder:
        page = report and Path(folder, "report.html")  # it waits there, to move into place with the other files
        result = function(model, target=backend.target.name, progress=not printer.quiet, report=page, **options)
        write_result(printer, result, output, save, report, page, force=force)
    with after_summary():
        result._refuse_broken(output, force=force)
    return result


def write_result(
    printer: Printer,
    result: "Result",
    output: Path | None,
    save: Path | None = None,
    report: Path | None = None,
    page: Path | None = None,
    *,
    force: bool = False,
) -> None:
    """`page` is a finished report, to be copied to `report`."""
    if result.summary.withheld and not force:
        output = None
    with together():
        sides = [] if output is None else result._export(output, force=force)
        if save is not None:
            result.save(save)
        if report is not None and page is not None:
            with replacing(report) as draft:
                shutil.copyfile(page, draft)
    summary = result.summary
    lines = summary.text(with_warnings=False)
    if written := [str(path) for path in (output, *sides, save, report) if path is not None]:
        lines += f"\n\nWrote {', '.join(written)}"
    printer.result({**summary.to_dict(), "output": output and str(output), "run_file": save and str(save)}, lines)
    for warning in summary.warnings:
        printer.warn(warning)


def write_report(printer: Printer, report: Report, *paths: Path | None) -> None:
    with together():
        for path in filter(None, paths):
            report.save(path)
    printer.result(report.to_dict(), str(report))
