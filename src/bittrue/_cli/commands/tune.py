"""bittrue tune"""

from pathlib import Path
from typing import Annotated, Any

import typer

import bittrue
from bittrue._cli.options import (
    CUTTING,
    DEVICE,
    JUDGING,
    LABELS,
    QUANTIZING,
    READING,
    WRITING,
    Model,
    QuantizedFile,
    data_option,
    eval_option,
    option,
    taking,
)
from bittrue._cli.printing import GOAL_MISSED, Printer, exit_unless_good
from bittrue._cli.writing import quantize_to_file

_GOAL, _SEARCH = "Goal", "Search"
_OWN = {
    "max_drop": option(
        "DROP",
        "The loss to allow: relative (1%), absolute (0.01), or as a minimum SQNR (30dB). The default is what a good "
        "verdict allows, or 1% of top1.",
        _GOAL,
    ),
    "max_size": option("BYTES", "The largest file to allow, such as 500kB.", _GOAL),
    "metric": option(
        "NAME",
        "task (the verdict's own), top1, top5, agreement or sqnr. The default is top1 with class labels, else task.",
        _GOAL,
    ),
    "objective": option(
        "latency|size", "What to minimize among trials that meet the goal. The default is latency.", _GOAL
    ),
    "strategy": option("NAME", "sensitivity (default), milp, tpe, gp, random or exhaustive.", _SEARCH),
    "max_trials": option("N", "Stop after N trials. The default is 30.", _SEARCH, int),
    "time_budget": option("SECONDS", "Give up the work that would run past this time.", _SEARCH, float),
    "workdir": option(
        "DIR", "Where trials are saved, so that the same command resumes. The default is OUTPUT.tuning.", _SEARCH, Path
    ),
    "tensorboard": option("DIR", "Write a TensorBoard run for each trial.", _SEARCH, Path),
    "workers": option("N", "Run calibration and trials in N processes.", _SEARCH, int),
    "scheduler": option(
        "ADDRESS", "Run calibration and trials on a Dask cluster. It can run code here, so you must trust it.", _SEARCH
    ),
}


@taking(WRITING, _OWN, QUANTIZING, DEVICE, CUTTING, READING, LABELS, JUDGING)
def tune(
    printer: Printer,
    model: Model,
    output: QuantizedFile,
    data: Annotated[list[str], data_option("Calibration samples: about 100 typical inputs.")],
    evaluation: Annotated[list[str], eval_option("Samples that each trial is scored on.")],
    **options: Any,
) -> None:
    """Search mixed-precision settings for the fastest or smallest model that meets an accuracy goal.

    If no trial meets the goal, the nearest is written and the exit status is 3.
    """
    options.setdefault("workdir", output.with_name(f"{output.name}.tuning"))
    strict = options.pop("strict", False)
    result = quantize_to_file(printer, bittrue.tune, model, output, data=data, eval=evaluation, **options)
    if (tuning := result.summary.tuning) is not None and not tuning.met:
        raise typer.Exit(GOAL_MISSED)
    if strict:
        exit_unless_good(result.summary.verdict)
