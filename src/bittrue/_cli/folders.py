"""bittrue quantize FOLDER -o FOLDER"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bittrue
from bittrue._api.resuming import forget_finished
from bittrue._cli.printing import Printer, after_summary
from bittrue._hub.folder.model_folder import open_folder
from bittrue._hub.output.result import FolderResult, require_one_model
from bittrue._hub.output.writing import check_folder_output
from bittrue._pipeline.inputs.files import InputFiles
from bittrue._pipeline.result import RUN_SUFFIX
from bittrue._support.errors import InputError
from bittrue._support.files.output import check_output, together
from bittrue._support.process.progress import Progress


def quantize_to_folder(
    printer: Printer,
    model: Path,
    output: Path,
    *,
    save: Path | None = None,
    force: bool = False,
    revision: str | None = None,
    only: Sequence[str] = (),
    **options: Any,
) -> FolderResult:
    """Check the output paths before the work starts, quantize, and write."""
    folder = open_folder(model, Progress(not printer.quiet), revision, only)
    if output.suffix.lower() in (".tflite", ".c", ".cc"):
        raise InputError(
            f"Cannot write {output} from a folder. Name a folder to write, or one .onnx file as the model."
        )
    for path in filter(None, (save, options.get("report"))):
        if path.resolve().is_relative_to(output.resolve()):
            raise InputError(f"Cannot write {path}: {output} is for the model alone. Choose a place outside it.")
    inputs = InputFiles.of(
        [*map(folder.path, (*folder.models, *folder.weights))], map(options.get, ("data", "eval")), options
    )
    if output.suffix.lower() == ".onnx":
        require_one_model(folder, output)
        check_output(output, (), inputs)
    else:
        check_folder_output(output, folder, inputs, force=force)
    if save is not None:
        require_one_model(folder, save)
        check_output(save, (RUN_SUFFIX,), inputs)
    workdir = output.absolute().with_name(f"{output.absolute().name}.unfinished")
    result = bittrue.quantize(folder, progress=not printer.quiet, workdir=workdir, **options)
    assert isinstance(result, FolderResult)
    is_written = force or not result.summary.withheld
    with together():
        if save is not None:
            result.save(save)
        if is_written:
            result.export(output, force=force)
    forget_finished(workdir)
    summaries = {name: part.summary for name, part in result.files.items()}
    written = [str(path) for path in (is_written and output, save, options.get("report")) if path]
    paths = {"output": str(output) if is_written else None, "run_file": save and str(save)}
    fields = {**result.summary.to_dict(), **result._figures(), **paths, "not_copied": folder.left_out}
    printer.result(fields, result._text() + (f"\n\nWrote {', '.join(written)}" if written else ""))
    for name, summary in summaries.items():
        for warning in summary.warnings:
            printer.warn(f"{name}: {warning}" if len(summaries) > 1 else warning)
    with after_summary():
        result._refuse_broken(output, force=force)
    return result
