"""bittrue quantize"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

import bittrue
from bittrue._cli.options import (
    CUTTING,
    DEVICE,
    DEVICES,
    FORMATS,
    JUDGING,
    LABELS,
    QUANTIZING,
    READING,
    WRITING,
    data_option,
    eval_option,
    option,
    output_option,
    taking,
)
from bittrue._cli.printing import GOAL_MISSED, Printer, exit_unless_good
from bittrue._cli.writing import quantize_to_file

_MODEL_HELP = "An .onnx, .tflite or .pt2 model, or a Hugging Face folder or Hub name."
_OWN = {
    "min_qsnr": option(
        "DB",
        "For --target pow2: give each tensor the fewest of 8, 16 and 32 bits whose signal-to-noise ratio exceeds DB.",
        FORMATS,
        float,
    ),
    "time_budget": option(
        "SECONDS",
        "Give up the steps that would run past this time. For --effort max: how long it may train.",
        FORMATS,
        float,
    ),
    "max_flash": option(
        "BYTES", "Narrow weights until the constants fit, as in 256kB. Exit 3 if they cannot.", DEVICES
    ),
    "max_ram": option("BYTES", "Narrow activations until the arena fits. Exit 3 if it cannot.", DEVICES),
    "device": option("NAME", "For --effort max: the PyTorch device to train on, such as cuda.", FORMATS),
}


@taking(WRITING, QUANTIZING, _OWN, DEVICE, CUTTING, READING, LABELS, JUDGING)
def quantize(
    printer: Printer,
    model: Annotated[Path, Argument(metavar="MODEL", help=_MODEL_HELP)],
    output: Annotated[
        Path, output_option("The quantized model to write: .onnx, .tflite, .c, .cc, or a folder for a folder.")
    ],
    data: Annotated[list[str] | None, data_option("Calibration samples: about 100 typical inputs.")] = None,
    evaluation: Annotated[
        list[str] | None, eval_option("Samples to measure the result on. By default, an eighth of --data is held out.")
    ] = None,
    **options: Any,
) -> None:
    """Quantize a model, then measure the written file's accuracy, size and speed.

    Example: bittrue quantize model.onnx --data images/ --divisor 255 -o model.int8.onnx
    """
    from bittrue._cli.folders import quantize_to_folder
    from bittrue._hub.folder import names_folder

    options |= {"data": data or None, "eval": evaluation or None}
    strict = options.pop("strict", False)
    result = (
        quantize_to_folder(printer, model, output, **options)
        if names_folder(model)
        else quantize_to_file(printer, bittrue.quantize, model, output, **options)
    )
    if (budget := getattr(result.summary, "budget", None)) is not None and not budget.met:
        raise Exit(GOAL_MISSED)
    if strict:
        exit_unless_good(result.summary.verdict)
