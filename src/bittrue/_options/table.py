"""Every option of every command. `--help` shows the groups in this order."""

from pathlib import Path
from typing import Any

from bittrue._options.option import Option
from bittrue._support.task_names import TASK_NAMES

_QUANTIZE, _TUNE, _COMPARE, _STATS, _RUN = ("quantize",), ("tune",), ("compare",), ("stats",), ("run",)
_QUANTIZING = _QUANTIZE + _TUNE
_SCORING = _QUANTIZING + _COMPARE
_READING = _SCORING + _STATS + _RUN
_ALL = (*_READING, "show", "export", "targets", "demo")

_SOURCES = (
    "A file, folder or quoted glob of images, sound, .npy or .npz arrays, CSV tables, or texts. For several inputs, "
    "repeat it as NAME=SOURCE."
)
_CALIBRATION = "Calibration samples: about 100 typical inputs."
_MODEL_FILE = "The quantized model to write: .onnx, .tflite, .c or .cc."
_TASKS = ", ".join(sorted(TASK_NAMES))


def _data(purpose: str, commands: tuple[str, ...], *, required: bool) -> Option:
    return Option("data", "SOURCE", f"{purpose} {_SOURCES}", commands, list[str], required=required)


def _output(metavar: str, help_text: str, commands: tuple[str, ...], *, required: bool) -> Option:
    return Option("output", metavar, help_text, commands, Path, ("--output", "-o"), required, is_keyword=False)


_MAIN = (
    _data(_CALIBRATION, _QUANTIZE, required=False),
    _data(_CALIBRATION, _TUNE, required=True),
    _data("Samples to run both models on.", _COMPARE, required=True),
    _data("Samples, for the statistics of activations.", _STATS, required=False),
    _data("Samples to run.", _RUN, required=True),
    _output("FILE", f"{_MODEL_FILE} For a folder, a folder.", _QUANTIZE, required=True),
    _output("FILE", _MODEL_FILE, ("tune", "export"), required=True),
    _output("FILE", "Also write the tables to a .csv, .json, .md or .xlsx file.", _COMPARE + _STATS, required=False),
    _output("FILE.npz", "Where to save the outputs, by name.", _RUN, required=True),
    _output("FILE.onnx", "Also write the quantized model.", ("demo",), required=False),
    Option(
        "target",
        "NAME",
        "The runtime to deploy on; bittrue targets lists them. The default is onnxruntime for .onnx, litert for "
        ".tflite, tflite-micro for .c and .cc, and llama.cpp for .gguf.",
        _QUANTIZING,
    ),
    Option(
        "eval",
        "SOURCE",
        "Samples to measure the result on. By default, an eighth of --data is held out.",
        _QUANTIZE,
        list[str],
    ),
    Option("eval", "SOURCE", "Samples that each trial is scored on.", _TUNE, list[str], required=True),
    Option(
        "effort",
        "LEVEL",
        "fast: calibration and bias correction only. standard (default): adds cross-layer equalization, SmoothQuant, "
        "mixed precision and GPTQ, where they help. max: adds AdaRound training, and needs PyTorch.",
        _QUANTIZING,
        choices=("fast", "standard", "max"),
    ),
    Option("report", "FILE.html", "Also write an HTML report of each layer's error.", _QUANTIZING, Path),
    Option("report", "FILE.html", "Also write an HTML report of each layer's error.", _COMPARE, Path, is_keyword=False),
    Option("layer", "PATTERN", "Show only operators with this name, as in 'conv*'. Repeatable.", _STATS, list[str]),
    Option("detailed", None, "Add a row for each channel.", _STATS),
    Option(
        "min_qsnr",
        "DB",
        "Count each tensor's bytes at the fewest of 8, 16 and 32 bits whose signal-to-noise ratio exceeds DB. "
        "The default is 30.",
        _STATS,
        float,
    ),
)
_GOAL = (
    Option(
        "max_drop",
        "DROP",
        "The loss to allow: relative (1%), absolute (0.01), in a picture's PSNR (0.1dB), or as a minimum SQNR (30dB). "
        "The default is what a good verdict allows, or 1% of top1.",
        _TUNE,
    ),
    Option("max_size", "BYTES", "The largest file to allow, such as 500kB.", _TUNE),
    Option(
        "metric",
        "NAME",
        "loss (the verdict's own), task (the task's metric against float), top1, top5, agreement or sqnr. The default "
        "is top1 with class labels; else loss, or task if --max-drop is given.",
        _TUNE,
    ),
    Option(
        "objective", "latency|size", "What to minimize among trials that meet the goal. The default is latency.", _TUNE
    ),
)
_SEARCH = (
    Option(
        "strategy",
        "NAME",
        "sensitivity (default), milp, tpe, gp, random or exhaustive.",
        _TUNE,
        choices=("sensitivity", "milp", "tpe", "gp", "random", "exhaustive"),
    ),
    Option("max_trials", "N", "Stop after N trials. The default is 30.", _TUNE, int, minimum=1),
    Option("time_budget", "SECONDS", "Give up the work that would run past this time.", _TUNE, float, above=0),
    Option(
        "workdir",
        "DIR",
        "Where trials are saved, so that the same command resumes. The default is OUTPUT.tuning.",
        _TUNE,
        Path,
    ),
    Option("tensorboard", "DIR", "Write a TensorBoard run for each trial.", _TUNE, Path),
    Option("workers", "N", "Run calibration and trials in N processes.", _TUNE, int, minimum=1),
    Option(
        "scheduler",
        "ADDRESS",
        "Run calibration and trials on a Dask cluster. It can run code here, so you must trust it.",
        _TUNE,
    ),
)
PREPROCESSING = (
    Option(
        "size", "N|HxW", "Resize images; by default to the model's size. With --crop, N is the shorter side.", _READING
    ),
    Option("crop", "N|HxW", "Centre-crop images to this size.", _READING),
    Option(
        "letterbox",
        "FILL",
        "Keep an image's proportions, and pad it with this pixel value, such as 114.",
        _READING,
        int,
    ),
    Option(
        "letterbox_align", "center|top-left", "Where the image lies in the padding. The default is center.", _READING
    ),
    Option(
        "channels", "rgb|bgr|gray", "Channel order of images. The default is rgb, or gray for one channel.", _READING
    ),
    Option("sample_rate", "HZ", "Resample sound to this rate.", _READING, int),
    Option(
        "preprocess",
        "FILE.py:FUNCTION",
        "In place of the options above: your function from a file's path to a sample. This runs the code in FILE.py.",
        _READING,
    ),
    Option("divisor", "X", "Divide samples by X. Pixels arrive as 0 to 255.", _READING, float),
    Option("offset", "X", "Add X.", _READING, float),
    Option("mean", "X,Y,Z", "Subtract the mean: one value, or one for each channel.", _READING),
    Option("std", "X,Y,Z", "Divide by the standard deviation: one value, or one for each channel.", _READING),
)
_QUANTIZATION = (
    Option(
        "weights",
        "FORMAT",
        "int8 (default), or another width such as int4. For GGUF: q4_k_m (default), q4_0, iq4_nl, q5_k_m, q6_k "
        "or q8_0.",
        _QUANTIZING,
    ),
    Option(
        "activations",
        "FORMAT",
        "int8 (default) or another width such as int16, for static quantization; dynamic, for dynamic quantization; "
        "or float, for weight-only quantization. The last two need no --data.",
        _QUANTIZING,
    ),
    Option(
        "skip", "PATTERN", "Leave operators with this name in float, as in 'head*'. Repeatable.", _QUANTIZING, list[str]
    ),
    Option(
        "recipe",
        "FILE.toml",
        "Formats for single layers, the calibration method, and each step's settings.",
        _QUANTIZING,
        Path,
    ),
    Option(
        "seed", "N", "Random seed, which picks the held-out samples. The default is 0.", _QUANTIZING, int, minimum=0
    ),
    Option(
        "min_qsnr",
        "DB",
        "For --target pow2: give each tensor the fewest of 8, 16 and 32 bits whose signal-to-noise ratio exceeds DB.",
        _QUANTIZE,
        float,
    ),
    Option(
        "time_budget",
        "SECONDS",
        "Give up the steps that would run past this time. For --effort max: how long it may train.",
        _QUANTIZE,
        float,
        above=0,
    ),
    Option("device", "NAME", "For --effort max: the PyTorch device to train on, such as cuda.", _QUANTIZE),
)
_VERDICT = (
    Option(
        "max_drop",
        "DROP",
        "The loss up to which a result is good: a share of the float model's score (1%, the default), a difference "
        "(0.01), or for pictures decibels (0.1dB, their default).",
        _QUANTIZE + _COMPARE,
    ),
    Option(
        "labels",
        "PATH",
        "The truth, to score both models: a .npy, or lines of LABEL or FILE,LABEL; a COCO .json; or a folder with a "
        "COCO file, YOLO .txt files, VOC .xml files or masks.",
        _SCORING,
        Path,
    ),
    Option(
        "classes",
        "FILE",
        "Class names in the order of the model's outputs: one on each line, a synset list, JSON, or a data.yaml.",
        _SCORING,
        Path,
    ),
    Option(
        "task",
        "[OUTPUT=]NAME",
        f"What the outputs are for, if Bittrue does not see it: {_TASKS}. Repeatable.",
        _SCORING,
        list[str],
    ),
    Option(
        "min_score",
        "SCORE",
        "For a detector: the score from which a box counts. The default is 0.25 for most.",
        _SCORING,
        float,
    ),
    Option(
        "nms_iou",
        "IOU",
        "For a detector: the overlap from which non-maximum suppression removes a box, or 0 for none. The default is "
        "0.45, unless the model picks its boxes itself.",
        _SCORING,
        float,
    ),
    Option(
        "strict",
        None,
        "Exit with 3 unless the verdict is good. It does not change what is written.",
        _SCORING,
        is_keyword=False,
    ),
)
_DEVICES = (
    Option(
        "features",
        "NAME|FILE.toml",
        "For C: a front end that turns PCM into the model's input, as in mlperf-kws. The samples are then signals.",
        _SCORING,
    ),
    Option(
        "ultralytics",
        None,
        "For a YOLO as .tflite: normalized boxes and packed metadata, as Ultralytics' loader wants them.",
        _SCORING,
    ),
    Option(
        "library",
        None,
        "For C: make its folder a library for CMake, Arduino, PlatformIO, Zephyr and ESP-IDF.",
        _QUANTIZE,
    ),
    Option(
        "integer_only",
        None,
        "Refuse an operator that has no integer kernel, or leave it in float. Only litert leaves it by default.",
        _QUANTIZING,
        flags=("--integer-only/--no-integer-only",),
    ),
    Option(
        "input_type",
        "TYPE",
        "int8, uint8, int16 or float32. With uint8, pictures go in as raw pixels, without normalization.",
        _QUANTIZING,
    ),
    Option("output_type", "TYPE", "int8, uint8, int16 or float32.", _QUANTIZING),
    Option(
        "max_flash", "BYTES", "Narrow weights until the constants fit, as in 256kB. Exit 3 if they cannot.", _QUANTIZE
    ),
    Option(
        "max_ram",
        "BYTES",
        "Run the first layers row by row, or narrow activations, until the arena fits. Exit 3 if it cannot.",
        _QUANTIZE,
    ),
    Option(
        "cpu",
        "CORE",
        "Verify the C on this emulated core, such as cortex-m4, cortex-m55 or rv32imac, and count instructions and "
        "code size. Needs its GCC and QEMU.",
        _QUANTIZING,
    ),
    Option(
        "accelerator",
        "NAME",
        "For ethos-u: also compile with Vela for this NPU, such as ethos-u55-128, into NAME_vela.tflite.",
        _QUANTIZING,
    ),
)
_MODELS = (
    Option("revision", "NAME", "For a Hub name: the branch, tag or commit. The default is main.", _QUANTIZE),
    Option(
        "only",
        "PATTERN",
        "For a folder or Hub name: the models to take, as in 'encoder*'. Repeatable.",
        _QUANTIZE,
        list[str],
    ),
    Option(
        "tokenizer",
        "NAME_OR_FOLDER",
        "Tokenizer for .txt, .csv, .tsv and .jsonl samples. A name is fetched from Hugging Face.",
        _READING,
    ),
    Option(
        "state",
        "OUTPUT=INPUT",
        "For a streaming model: feed this output back into this input. Samples are then frames in time order. "
        "Repeatable.",
        _READING,
        list[str],
    ),
    Option(
        "start_at",
        "TENSOR",
        "Cut the model, and make this tensor an input. Samples may be for either model. Repeatable.",
        _SCORING,
        list[str],
    ),
    Option("stop_at", "TENSOR", "Cut the model, and make this tensor an output. Repeatable.", _SCORING, list[str]),
    Option("trust_code", None, "Load a .pt2 model even if its pickles can run code.", _READING),
)
_OUTPUT = (
    Option(
        "save",
        "RUN.bittrue",
        "Also save the run, for the commands show, export and run.",
        _QUANTIZING,
        Path,
        is_keyword=False,
    ),
    Option(
        "force",
        None,
        "Write a result that is broken, and replace files beside the output that Bittrue did not write, or that were "
        "edited. Never inputs.",
        (*_QUANTIZING, "export"),
        is_keyword=False,
    ),
    Option("as_json", None, "Print the result as one JSON object.", _ALL, flags=("--json",), is_keyword=False),
    Option(
        "quiet",
        None,
        "Print no progress and no summary. Warnings remain.",
        _ALL,
        flags=("--quiet", "-q"),
        is_keyword=False,
    ),
)

GROUPS = {
    "Options": _MAIN,
    "Goal": _GOAL,
    "Search": _SEARCH,
    "Preprocessing, applied in this order": PREPROCESSING,
    "Quantization": _QUANTIZATION,
    "Labels and verdict": _VERDICT,
    "TFLite and C": _DEVICES,
    "Hugging Face, streaming, cut and .pt2 models": _MODELS,
    "Files and printing": _OUTPUT,
}


def options_of(command: str) -> dict[str, Option]:
    return {option.name: option for group in GROUPS.values() for option in group if command in option.commands}


def check_options(command: str, **values: Any) -> None:
    """Refuse values outside an option's choices or range. None stands for an option that was not given."""
    options = options_of(command)
    for name, value in values.items():
        if value is not None:
            options[name].check(value)
