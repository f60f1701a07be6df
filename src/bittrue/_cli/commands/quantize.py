"""bittrue quantize"""

from typing import Annotated, Any

import bittrue
from bittrue._cli.options import (
    FORMATS,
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
from bittrue._cli.printing import Printer
from bittrue._cli.writing import quantize_to_file

_OWN = {
    "min_qsnr": option(
        "DB",
        "For --target pow2: give each tensor the fewest of 8, 16 and 32 bits whose signal-to-noise ratio exceeds DB.",
        FORMATS,
        float,
    ),
    "time_budget": option("SECONDS", "For --effort max: how long it may train.", FORMATS, float),
    "device": option("NAME", "For --effort max: the PyTorch device to train on, such as cuda.", FORMATS),
}


@taking(WRITING, QUANTIZING, _OWN, READING, LABELS)
def quantize(
    printer: Printer,
    model: Model,
    output: QuantizedFile,
    data: Annotated[list[str] | None, data_option("Calibration samples: about 100 typical inputs.")] = None,
    evaluation: Annotated[
        list[str] | None, eval_option("Samples to measure the result on. By default, an eighth of --data is held out.")
    ] = None,
    **options: Any,
) -> None:
    """Quantize a model, then measure the written file's accuracy, size and speed.

    Example: bittrue quantize model.onnx --data images/ --divisor 255 -o model.int8.onnx
    """
    quantize_to_file(printer, bittrue.quantize, model, output, data=data or None, eval=evaluation or None, **options)
