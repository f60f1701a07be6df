"""bittrue tune"""

from pathlib import Path
from typing import Any

import typer

import bittrue
from bittrue._cli.flags import Model
from bittrue._cli.printing import GOAL_MISSED, Printer, exit_unless_good
from bittrue._cli.writing import quantize_to_file


def tune(printer: Printer, model: Model, *, output: Path, strict: bool = False, **options: Any) -> None:
    """Search mixed-precision settings for the fastest or smallest model that meets an accuracy goal.

    If no trial meets the goal, the nearest is written and the exit status is 3.
    """
    options.setdefault("workdir", output.with_name(f"{output.name}.tuning"))
    result = quantize_to_file(printer, bittrue.tune, model, output, **options)
    if (tuning := result.summary.tuning) is not None and not tuning.met:
        raise typer.Exit(GOAL_MISSED)
    if strict:
        exit_unless_good(result.summary.verdict)
