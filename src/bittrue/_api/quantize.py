"""Quantize a model."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

from bittrue._api.jobs import finish, names_gguf, open_job
from bittrue._api.resuming import finished_or_new
from bittrue._hub.folder.model_folder import names_folder, open_folder
from bittrue._hub.quantize import quantize_folder
from bittrue._options.table import check_options
from bittrue._pipeline.inputs.opening import DataOptions
from bittrue._pipeline.quantization import quantize_job
from bittrue._pipeline.request import RunRequest
from bittrue._pipeline.result import Result
from bittrue._plan.recipe import RecipeSource
from bittrue._readers.models import ModelSource
from bittrue._steps.custom import UserStep
from bittrue._support.errors import InputError
from bittrue._support.files.output import StrPath
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import closing_loops
from bittrue._tasks.registry import TaskOption
from bittrue._verification.max_drop import MaxDrop

if TYPE_CHECKING:
    import torch


@closing_loops()
def quantize(
    model: "ModelSource | torch.nn.Module",
    data: Any = None,
    *,
    target: str | None = None,
    effort: str = "standard",
    weights: str | None = None,
    activations: str | None = None,
    min_qsnr: float | None = None,
    skip: str | Sequence[str] = (),
    integer_only: bool | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    cpu: str | None = None,
    library: bool = False,
    max_flash: int | str | None = None,
    max_ram: int | str | None = None,
    budget_for: str | None = None,
    accelerator: str | None = None,
    recipe: RecipeSource | None = None,
    steps: Sequence[UserStep] = (),
    time_budget: float | None = None,
    device: str | None = None,
    eval: Any = None,
    max_drop: str | float | None = None,
    task: TaskOption = None,
    min_score: float | None = None,
    nms_iou: float | None = None,
    report: StrPath | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    revision: str | None = None,
    only: str | Sequence[str] = (),
    workdir: StrPath | None = None,
    progress: bool | None = None,
    **options: Unpack[DataOptions],
) -> Result:
    """Quantize a model, and verify the written file on the target's real runtime.

    Args:
        model: The path of an .onnx, .tflite, .pt2 or float .gguf file; or an ONNX model or a PyTorch module, which is
            not changed. For a Hugging Face folder or Hub name, with ONNX files or safetensors, the result exports a
            folder.
        trust_code: Load a .pt2 file even if its pickles can run code.
        data: Typical inputs, about 100: a file, folder or glob; an array; a dict by input name; or any
            iterable of samples or batches; or what `capture()` recorded. Not needed with `activations="float"`.
        target: The runtime to write for; see `targets()`. The default is `"onnxruntime"`, and for a .gguf file
            `"llama.cpp"`.
        effort: `"standard"`; `"fast"` for ranges and bias correction in one pass; or `"max"`, which trains each block.
        weights: `"int8"` (the default) or another `"intN"`. For GGUF: `"q4_k_m"` (the default), `"q4_0"`, `"iq4_nl"`,
            `"q5_k_m"`, `"q6_k"` or `"q8_0"`.
        activations: `"int8"` (the default), another `"intN"`, `"dynamic"`, or `"float"` to quantize only weights.
        min_qsnr: For `pow2`: give each tensor the narrowest of 8, 16 and 32 bits that beats this many decibels,
            unless its format is stated.
        skip: Name patterns of operators to leave in float.
        start_at, stop_at: Names of tensors at which to cut the model first. `data` may be for either model.
        integer_only: Whether an operator without an integer kernel is refused. By default it is, except on `litert`.
        input_type, output_type: For TFLite and C: `"int8"`, `"uint8"`, `"int16"` or `"float32"`.
        cpu: For C: verify on this emulated core, such as `"cortex-m4"`, and count instructions and code size.
        max_flash, max_ram: Bytes, as in `"256kB"`. Widths are lowered to fit; see `result.summary.budget.met`.
        budget_for: For `tflite-micro`: whether the budgets and the verification are for `"c"` (the default) or for
            `"tflite"`.
        accelerator: For `ethos-u`: the NPU that Vela compiles for, such as `"ethos-u55-128"`.
        recipe: A TOML file, or the same tables as a dict.
        steps: Your own steps, which run last and under the guard. Each is a function that changes a `Draft`.
        time_budget: Seconds after which the remaining steps are given up; for the effort `"max"`, of training.
        device: Where it trains: by default where the module is, or on the CPU.
        example: For a module, the arguments of one call, if the first sample does not show them.
        eval: Samples to verify on. Without them, an eighth of `data` is held out.
        max_drop: The loss up to which the result is good: a share of the float model's score, as `"1%"` (the default);
            a difference, as `0.01`; or for pictures `"0.1dB"` (their default). Unless a format is given, the run
            raises the precision until it is met.
        task: What the outputs are for, as `"detection"`, `"OUTPUT=NAME"`, a list of those or a dict. By default it is
            recognised.
        min_score, nms_iou: For a detector: the score from which a box counts, and the overlap from which non-maximum
            suppression removes one, or 0 for none. The summary says what was used.
        state: For a streaming model, `{output: input}` or `"OUTPUT=INPUT"`. Samples are then frames in order.
        labels: Classes, masks, texts, or a file or folder of labels, for `eval` if that is given and else for `data`.
        classes: Class names in the order of the model's outputs, or a file with one on each line.
        collate: Turns each item of an iterable into an array, a tuple or a dict of arrays.
        report: Also write an HTML report to this file.
        executor: A `concurrent.futures.Executor` to calibrate on. The result is the same.
        tokenizer: For text files: a folder with tokenizer.json, or a name to fetch from Hugging Face.
        size, crop, channels: How image files are resized, centre-cropped and coloured.
        letterbox, letterbox_align: Keep their proportions and pad with this value, at `"center"` or `"top-left"`.
        sample_rate: The rate in hertz that sound is resampled to.
        preprocess: A function from a file's path to a sample, or `"FILE.py:FUNCTION"`, which runs that file.
        divisor, offset, mean, std: Samples become `(x / divisor + offset - mean) / std`.
        seed: Decides which samples are held out.
        features: For C: a front end from PCM to the model's input, by name, as a TOML file or as a dict.
        ultralytics: For a YOLO as TFLite: follow the conventions of Ultralytics' loader.
        library: With C, `export` also writes the files that make its folder a library.
        revision, only: A Hub name's branch, tag or commit; and patterns of the models to take from it or from a folder.
        workdir: For a folder of several models: where finished ones are kept, so that the same call goes on after them.
        progress: Show progress bars on standard error. By default they show if that is a terminal.

    Raises:
        InputError: The model, a sample or an option is at fault.
    """
    check_options("quantize", effort=effort, seed=seed, time_budget=time_budget)
    if callable(steps) or not all(map(callable, steps)):
        raise InputError("Expected a list of functions as steps. Bittrue's own steps are set in the recipe.")
    request = RunRequest(
        data=data,
        evaluation=eval,
        data_options=options,
        target=target or ("llama.cpp" if names_gguf(model) else "onnxruntime"),
        effort=effort,
        recipe=recipe,
        weights=weights,
        activations=activations,
        skip=skip,
        min_qsnr=min_qsnr,
        device_options={
            "integer_only": integer_only,
            "input_type": input_type,
            "output_type": output_type,
            "cpu": cpu,
            "library": library or None,
            "accelerator": accelerator,
            "max_flash": max_flash,
            "max_ram": max_ram,
            "budget_for": budget_for,
        },
        steps=steps,
        time_budget=time_budget,
        training_device=device,
        max_drop=MaxDrop.parse(max_drop),
        task=task,
        min_score=min_score,
        nms_iou=nms_iou,
        report=report,
        executor=executor,
        seed=seed,
        progress=progress,
    )
    if names_folder(model):
        folder = open_folder(cast(StrPath, model), Progress(progress), revision, only)

        def quantize_part(file: Path, own: RunRequest) -> Result:
            return _quantize_model(file, own, workdir if len(folder.models) > 1 else None)

        return quantize_folder(folder, request, quantize_part)
    if revision is not None or only:
        raise InputError(
            f"--{'only' if only else 'revision'} is for a Hub name or a folder, not one model. Leave it out."
        )
    return _quantize_model(model, request)


def _quantize_model(model: object, request: RunRequest, workdir: StrPath | None = None) -> Result:
    if request.data is None and request.steps and not names_gguf(model):
        raise InputError("The guard needs samples to judge your steps on. Give about 100 typical inputs as data.")
    if request.data is None and request.evaluation is None and request.report is not None and not names_gguf(model):
        raise InputError("A report needs samples to measure on. Give some with --eval.")
    job = open_job(model, request)
    run = partial(quantize_job, job, searches=request.searches)
    return finish(run() if workdir is None else finished_or_new(job, Path(workdir), run), job, request)
