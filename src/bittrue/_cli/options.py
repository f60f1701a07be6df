"""Arguments and options that several commands share, each declared once.

An option in a group reaches the public function of every command that takes the group, as the keyword of that name.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bittrue._cli.printing import Printer

# The panels of --help.
FORMATS, _VERDICT = "Quantization", "Verdict"
_READING, _PREPROCESSING, _LABELS, _PRINTING = "Samples", "Preprocessing, applied in this order", "Labels", "Printing"


def option(metavar: str, help_text: str, panel: str | None = None, kind: type = str) -> Any:
    """An option with a value. If it is left out, the public function's default applies."""
    return Annotated[kind | None, Option(metavar=metavar, help=help_text, rich_help_panel=panel)]


def switch(flags: str, help_text: str, panel: str | None = None) -> Any:
    """An option without a value: `--name`, or `--name/--no-name`. Left out, it is not passed on."""
    return Annotated[bool | None, Option(flags, help=help_text, rich_help_panel=panel)]


def output_option(help_text: str, metavar: str = "FILE") -> Any:
    return Option("--output", "-o", metavar=metavar, help=help_text)


def data_option(purpose: str) -> Any:
    sources = "A file, folder or quoted glob of images, sound, .npy or .npz arrays, CSV tables, or texts."
    return Option("--data", metavar="SOURCE", help=f"{purpose} {sources} For several inputs, repeat it as NAME=SOURCE.")


def eval_option(help_text: str) -> Any:
    return Option("--eval", metavar="SOURCE", help=help_text)


Model = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .tflite or .pt2 model.")]
RunFile = Annotated[Path, Argument(metavar="RUN.bittrue", help="A run file, as written by quantize --save.")]
QuantizedFile = Annotated[Path, output_option("The quantized model to write: .onnx, .tflite, .c or .cc.")]
TableFile = Annotated[Path | None, output_option("Also write the tables to a .csv, .json, .md or .xlsx file.")]
ReportFile = Annotated[
    Path | None, Option(metavar="FILE.html", help="Also write an HTML report of each layer's error.")
]

FORCE = {
    "force": switch(
        "--force", "Also replace files beside the output that Bittrue did not write, or that were edited. Never inputs."
    )
}
WRITING = {
    "target": option(
        "NAME",
        "The runtime to deploy on; bittrue targets lists them. The default is onnxruntime for .onnx, litert for "
        ".tflite and tflite-micro for .c and .cc.",
    ),
    "save": option("RUN.bittrue", "Also save the run, for the commands show, export and run.", kind=Path),
    "report": ReportFile,
    **FORCE,
}
QUANTIZING = {
    "weights": option("FORMAT", "int8 (default), or another width such as int4.", FORMATS),
    "activations": option(
        "FORMAT",
        "int8 (default) or another width such as int16, for static quantization; dynamic, for dynamic quantization; "
        "or float, for weight-only quantization. The last two need no --data.",
        FORMATS,
    ),
    "effort": option(
        "LEVEL",
        "fast: calibration and bias correction only. standard (default): adds cross-layer equalization, SmoothQuant, "
        "mixed precision and GPTQ, where they help. max: adds AdaRound training, and needs PyTorch.",
        FORMATS,
    ),
    "skip": option(
        "PATTERN", "Leave operators with this name in float, as in 'head*'. Repeatable.", FORMATS, list[str]
    ),
    "recipe": option(
        "FILE.toml", "Formats for single layers, the calibration method, and each step's settings.", FORMATS, Path
    ),
    "seed": option("N", "Random seed, which picks the held-out samples. The default is 0.", FORMATS, int),
}
DEVICES = "TFLite and C"
DEVICE = {
    "integer_only": switch(
        "--integer-only/--no-integer-only",
        "Refuse an operator that has no integer kernel, or leave it in float. Only litert leaves it by default.",
        DEVICES,
    ),
    "accelerator": option(
        "NAME",
        "For ethos-u: also compile with Vela for this NPU, such as ethos-u55-128, into NAME_vela.tflite.",
        DEVICES,
    ),
    "input_type": option(
        "TYPE",
        "int8, uint8, int16 or float32. With uint8, pictures go in as raw pixels, without normalization.",
        DEVICES,
    ),
    "output_type": option("TYPE", "int8, uint8, int16 or float32.", DEVICES),
    "cpu": option(
        "CORE",
        "Verify the C on this emulated core, such as cortex-m4 or cortex-m55, and count instructions and code size. "
        "Needs arm-none-eabi-gcc and qemu-system-arm.",
        DEVICES,
    ),
}
CUTTING = {
    "start_at": option(
        "TENSOR",
        "Cut the model, and make this tensor an input. Samples may be for either model. Repeatable.",
        None,
        list[str],
    ),
    "stop_at": option("TENSOR", "Cut the model, and make this tensor an output. Repeatable.", None, list[str]),
}
READING = {
    "trust_code": switch("--trust-code", "Load a .pt2 model even if its pickles can run code."),
    "tokenizer": option(
        "NAME_OR_FOLDER",
        "Tokenizer for .txt, .csv, .tsv and .jsonl samples. A name is fetched from Hugging Face.",
        _READING,
    ),
    "state": option(
        "OUTPUT=INPUT",
        "For a streaming model: feed this output back into this input. Samples are then frames in time order. "
        "Repeatable.",
        _READING,
        list[str],
    ),
    "size": option(
        "N|HxW", "Resize images; by default to the model's size. With --crop, N is the shorter side.", _PREPROCESSING
    ),
    "crop": option("N|HxW", "Centre-crop images to this size.", _PREPROCESSING),
    "letterbox": option(
        "FILL", "Keep an image's proportions, and pad it with this pixel value, such as 114.", _PREPROCESSING, int
    ),
    "letterbox_align": option(
        "center|top-left", "Where the image lies in the padding. The default is center.", _PREPROCESSING
    ),
    "channels": option(
        "rgb|bgr|gray", "Channel order of images. The default is rgb, or gray for one channel.", _PREPROCESSING
    ),
    "sample_rate": option("HZ", "Resample sound to this rate.", _PREPROCESSING, int),
    "preprocess": option(
        "FILE.py:FUNCTION",
        "In place of the options above: your function from a file's path to a sample. This runs the code in FILE.py.",
        _PREPROCESSING,
    ),
    "divisor": option("X", "Divide samples by X. Pixels arrive as 0 to 255.", _PREPROCESSING, float),
    "offset": option("X", "Add X.", _PREPROCESSING, float),
    "mean": option("X,Y,Z", "Subtract the mean: one value, or one for each channel.", _PREPROCESSING),
    "std": option("X,Y,Z", "Divide by the standard deviation: one value, or one for each channel.", _PREPROCESSING),
}
LABELS = {
    "labels": option(
        "PATH",
        "The truth, to score both models: a .npy, or lines of LABEL or FILE,LABEL; a COCO .json; or a folder with a "
        "COCO file, YOLO .txt files, VOC .xml files or masks.",
        _LABELS,
        Path,
    ),
    "classes": option(
        "FILE",
        "Class names in the order of the model's outputs: one on each line, a synset list, JSON, or a data.yaml.",
        _LABELS,
        Path,
    ),
}
JUDGING = {
    "task": option(
        "[OUTPUT=]NAME",
        "What the outputs are for, if Bittrue does not see it: classification, detection, segmentation, keypoints, "
        "embedding, language, transcription, audio, image or regression. Repeatable.",
        _VERDICT,
        list[str],
    ),
    "strict": switch(
        "--strict", "Exit with 3 unless the verdict is good. The files are written all the same.", _VERDICT
    ),
}
_EVERY_COMMAND = {
    "as_json": switch("--json", "Print the result as one JSON object.", _PRINTING),
    "quiet": Annotated[
        bool | None,
        Option("--quiet", "-q", help="Print no progress and no summary. Warnings remain.", rich_help_panel=_PRINTING),
    ],
}


def taking(*groups: Mapping[str, Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add groups of options to a command. It gets a `printer`, and as `**options` those that the user gave."""
    shared = {name: annotation for group in groups for name, annotation in group.items()}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(*, as_json: bool | None, quiet: bool | None, **given: Any) -> None:
            stated = {name: value for name, value in given.items() if name not in shared or value not in (None, [])}
            command(Printer(bool(as_json), bool(quiet)), **stated)

        own = [one for one in inspect.signature(command).parameters.values() if one.name not in ("printer", "options")]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in (shared | _EVERY_COMMAND).items()
        ]
        run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {one.name: one.annotation for one in (*own, *added)}
        return run

    return decorate
