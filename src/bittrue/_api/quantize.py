"""Quantize a model."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack, cast

from bittrue._api.jobs import open_job, with_report
from bittrue._hub.folder import names_folder, open_folder
from bittrue._hub.quantize import quantize_folder
from bittrue._pipeline.budgets import run_within_budget
from bittrue._pipeline.inputs.files import InputFiles
from bittrue._pipeline.inputs.opening import DataOptions
from bittrue._pipeline.result import Result
from bittrue._pipeline.run import conclude
from bittrue._plan.recipe import RecipeSource, read_recipe, with_training_options
from bittrue._readers.models import ModelSource
from bittrue._steps.custom import UserStep
from bittrue._support.errors import InputError
from bittrue._support.files.output import StrPath
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import closing_loops
from bittrue._tasks.registry import TaskOption

if TYPE_CHECKING:
    import torch


@closing_loops()
def quantize(
    model: "ModelSource | torch.nn.Module",
    data: Any = None,
    *,
    target: str = "onnxruntime",
    effort: str = "standard",
    weights: str | None = None,
    activations: str | None = None,
    min_qsnr: float | None = None,
    skip: str | Sequence[str] = (),
    integer_only: bool | None = None,
    input_type: str | None = None,
    output_type: str | None = None,
    cpu: str | None = None,
    max_flash: int | str | None = None,
    max_ram: int | str | None = None,
    budget_for: str | None = None,
    accelerator: str | None = None,
    recipe: RecipeSource | None = None,
    steps: Sequence[UserStep] = (),
    time_budget: float | None = None,
    device: str | None = None,
    eval: Any = None,
    task: TaskOption = None,
    report: StrPath | None = None,
    executor: Executor | None = None,
    seed: int = 0,
    progress: bool = False,
    **options: Unpack[DataOptions],
) -> Result:
    """Quantize a model, and verify the written file on the target's real runtime.

    Args:
        model: The path of an .onnx, .tflite or .pt2 file; or an ONNX model or a PyTorch module, which is not changed.
            For a Hugging Face folder or Hub name, the result exports a folder.
        trust_code: Load a .pt2 file even if its pickles can run code.
        data: Typical inputs, about 100: a file, folder or glob; an array; a dict by input name; or any
            iterable of samples or batches; or what `capture()` recorded. Not needed with `activations="float"`.
        target: The runtime to write for; see `targets()`.
        effort: `"standard"`; `"fast"` for ranges and bias correction in one pass; or `"max"`, which trains each block.
        weights: `"int8"` (the default) or another `"intN"`.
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
        task: What the outputs are for, as `"detection"`, `"OUTPUT=NAME"`, a list of those or a dict. By default it is
            recognised.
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
        progress: Show progress bars on standard error.

    Raises:
        InputError: The model, a sample or an option is at fault.
    """
    arguments = {name: value for name, value in locals().items() if name not in ("model", "options")}
    if names_folder(model):
        folder = open_folder(cast(StrPath, model), Progress(progress))
        results = quantize_folder(folder, quantize, arguments, options)
        models = [*results._sources, *(folder.root / name for name in folder.models)]
        results._inputs = InputFiles.of([*models, recipe], (data, eval), options)
        return results
    if callable(steps) or not all(map(callable, steps)):
        raise InputError("Expected a list of functions as steps. Bittrue's own steps are set in the recipe.")
    if data is None and steps:
        raise InputError("The guard needs samples to judge your steps on. Give about 100 typical inputs as data.")
    if data is None and eval is None and report is not None:
        raise InputError("A report needs samples to measure on. Give some with --eval.")
    stated = with_training_options(
        read_recipe(recipe).with_options(weights, activations, skip, min_qsnr), time_budget, device
    ).with_device(
        integer_only=integer_only, input_type=input_type, output_type=output_type, cpu=cpu, accelerator=accelerator
    )
    stated = stated.with_device(max_flash=max_flash, max_ram=max_ram, budget_for=budget_for)
    job = replace(
        open_job(model, data, eval, options, target, effort, stated, report, seed, progress, task),
        own_steps=steps,
        executor=executor,
    )
    job = job if time_budget is None else replace(job, deadline=job.started + time_budget)
    job, outcome, reference, budget = run_within_budget(job)
    summary = conclude(outcome, reference, job.progress, job.started)
    if budget is not None:
        summary = replace(summary, budget=budget, warnings=[*budget.warnings(), *summary.warnings])
    result = Result(outcome.state, job.recipe, summary, job.source.files)
    result._inputs = InputFiles.of([*job.source.files, recipe], (data, eval), options)
    return with_report(result, job, report)
