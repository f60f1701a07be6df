"""bittrue quantize"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

import bittrue
from bittrue._cli.printing import GOAL_MISSED, Printer, exit_unless_good
from bittrue._cli.writing import quantize_to_file

_MODEL_HELP = "An .onnx, .tflite, .pt2 or float .gguf model, or a Hugging Face folder or Hub name."


def quantize(
    printer: Printer,
    model: Annotated[Path, Argument(metavar="MODEL", help=_MODEL_HELP)],
    *,
    output: Path,
    strict: bool = False,
    **options: Any,
) -> None:
    """Quantize a model, then measure the written file's accuracy, size and speed.

    Example: bittrue quantize model.onnx --data images/ --divisor 255 -o model.int8.onnx
    """
    from bittrue._cli.folders import quantize_to_folder
    from bittrue._hub.folder.model_folder import names_folder

    result = (
        quantize_to_folder(printer, model, output, **options)
        if names_folder(model)
        else quantize_to_file(printer, bittrue.quantize, model, output, **options)
    )
    if (budget := getattr(result.summary, "budget", None)) is not None and not budget.met:
        raise Exit(GOAL_MISSED)
    if strict:
        exit_unless_good(result.summary.verdict)
