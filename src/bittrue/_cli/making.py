"""The commands that make a quantized model."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

import bittrue
from bittrue._cli.options import (
    DATA,
    LABELS,
    QUANTIZING,
    READING,
    Model,
    Output,
    ReportFile,
    RunFile,
    Save,
    TargetName,
    taking,
    text,
)
from bittrue._cli.printing import Printer
from bittrue._reports.text import bytes_text
from bittrue._support.files import check_output, together

if TYPE_CHECKING:
    from bittrue._result import Result

_GOAL_MISSED = 3
_QUANTIZE = {
    "min_qsnr": text("DB", "For pow2: the narrowest of 8, 16 and 32 bits that beats this.", "Formats", float),
    "time_budget": text("S", "Seconds that --effort max may train for.", kind=float),
    "device": text("NAME", "Where it trains, such as cuda."),
}
_TUNE = {
    "max_drop": text("1%|0.01|30dB", "The relative or absolute drop to allow. The default is 1%.", "Goal"),
    "max_size": text("BYTES", "A size budget, such as 500kB.", "Goal"),
    "metric": text(
        "NAME", "top1, top5, agreement or sqnr. The default is top1 where there are labels, else sqnr.", "Goal"
    ),
    "objective": text("latency|size", "What to make least. The default is latency.", "Goal"),
    "strategy": text("NAME", "sensitivity (default), milp, tpe, gp, random or exhaustive.", "Search"),
    "max_trials": text("N", "The default is 30.", "Search", int),
    "time_budget": text("S", "Start no trial after so many seconds.", "Search", float),
    "workdir": text(
        "DIR", "For the history, from which the same command resumes. The default is OUT.tuning.", "Search", Path
    ),
    "tensorboard": text("DIR", "Write a TensorBoard run for each trial.", "Search", Path),
    "workers": text("N", "Run calibration and trials in so many processes.", "Search", int),
    "scheduler": text("ADDRESS", "Run them on a Dask cluster. It can run code here, so you must trust it.", "Search"),
}


@taking(QUANTIZING, _QUANTIZE, LABELS, READING)
def quantize(
    printer: Printer,
    model: Model,
    output: Output,
    data: Annotated[list[str] | None, DATA] = None,
    evaluation: Annotated[
        list[str] | None, Option("--eval", metavar="SOURCE", help="Verify on these, not on an eighth of --data.")
    ] = None,
    target: TargetName = None,
    save: Save = None,
    report: ReportFile = None,
    **options: Any,
) -> None:
    """Quantize a model, then verify the written file on the real runtime."""
    _make(
        printer,
        bittrue.quantize,
        model,
        output,
        target,
        save,
        data=data or None,
        eval=evaluation or None,
        report=report,
        **options,
    )


@taking(_TUNE, QUANTIZING, LABELS, READING)
def tune(
    printer: Printer,
    model: Model,
    output: Output,
    data: Annotated[list[str], DATA],
    evaluation: Annotated[list[str], Option("--eval", metavar="SOURCE", help="The samples that the metric judges on.")],
    target: TargetName = None,
    save: Save = None,
    report: ReportFile = None,
    **options: Any,
) -> None:
    """Search for the fastest or smallest model that meets an accuracy goal. Exits 3 if none does."""
    options.setdefault("workdir", output.with_name(f"{output.name}.tuning"))
    tuning = _make(
        printer, bittrue.tune, model, output, target, save, data=data, eval=evaluation, report=report, **options
    ).summary.tuning
    if tuning is not None and not tuning.met:
        raise typer.Exit(_GOAL_MISSED)


@taking()
def demo(
    printer: Printer,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Keep the model.")] = None,
) -> None:
    """Quantize a small digit classifier that ships with Bittrue."""
    from bittrue._demo import quantize_demo

    if output is not None:
        check_output(output, (".onnx",))
    _deliver(printer, quantize_demo(progress=not printer.quiet), output, None, None)


@taking()
def export(printer: Printer, run_file: RunFile, output: Output) -> None:
    """Write a saved run's model again, without calibrating."""
    bittrue.load(run_file).export(output)
    size = output.stat().st_size
    printer.result({"output": str(output), "bytes": size}, f"Wrote {output} ({bytes_text(size)})")


def _make(
    printer: Printer,
    make: Callable[..., "Result"],
    model: Path,
    output: Path,
    target: str | None,
    save: Path | None,
    **options: Any,
) -> "Result":
    from bittrue._backends.registry import backend_for, find_backend
    from bittrue._readers.models import read_model
    from bittrue._result import RUN_SUFFIX, check_export

    chosen = backend_for(output.suffix) if target is None else find_backend(target)
    # Only the model itself can tell whether that side file is its own.
    risky = model.suffix.lower() == ".onnx" and os.path.exists(f"{output}.data")  # noqa: PTH110 (never raises)
    check_export(output, chosen, read_model(model).files if risky else [model])
    if save is not None:
        check_output(save, (RUN_SUFFIX,))
    result = make(model, target=chosen.target.name, progress=not printer.quiet, **options)
    _deliver(printer, result, output, save, options["report"])
    return result


def _deliver(printer: Printer, result: "Result", output: Path | None, save: Path | None, report: Path | None) -> None:
    with together():
        if output is not None:
            result.export(output)
        if save is not None:
            result.save(save)
    summary, sides = result.summary, () if output is None else result._backend.side_files(output)
    lines = summary.text(with_warnings=False)
    if written := [str(path) for path in (output, *sides, save, report) if path is not None]:
        lines += f"\n\nWrote {', '.join(written)}"
    printer.result({**summary.to_dict(), "output": output and str(output), "run_file": save and str(save)}, lines)
    for warning in summary.warnings:
        printer.warn(warning)
