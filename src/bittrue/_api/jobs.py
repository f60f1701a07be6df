"""What `quantize` and `tune` do before and after their work."""

import time
from pathlib import Path
from typing import Any

from bittrue._api.compare import compare_result
from bittrue._backends.registry import find_backend
from bittrue._data.labels.class_names import read_class_names
from bittrue._graph.core.traits import Trait, has
from bittrue._pipeline.inputs.files import InputFiles
from bittrue._pipeline.inputs.opening import DataOptions, open_inputs
from bittrue._pipeline.result import Result
from bittrue._pipeline.run import Job
from bittrue._plan.recipe import Recipe, with_training_options
from bittrue._steps.registry import EFFORTS
from bittrue._support.errors import InputError, suggest
from bittrue._support.files.output import StrPath, check_output
from bittrue._support.process.progress import Progress
from bittrue._tasks.registry import TaskOption, read_task_option

_REPORT_SAMPLES = 128


def open_job(
    model: object,
    data: Any,
    evaluation: Any,
    options: DataOptions,
    target: str,
    effort: str,
    recipe: Recipe,
    report: StrPath | None,
    seed: int,
    progress: bool,
    task: TaskOption = None,
) -> Job:
    started, backend = time.perf_counter(), find_backend(target)
    if effort not in EFFORTS:
        raise InputError(f"There is no effort {effort!r}. {suggest(effort, EFFORTS)}")
    if seed < 0:
        raise InputError(f"The seed cannot be {seed}. Give a whole number from 0 up.")
    if report is not None:
        check_output(Path(report), (".html",), InputFiles.of([model], (data, evaluation), options))
    backend.require()
    if recipe.device.accelerator is not None:
        backend.check_accelerator(recipe.device.accelerator)
    opened = open_inputs(model, data, evaluation, options)
    if ".c" in backend.target.suffixes:
        recipe = recipe.with_device(class_names=read_class_names(options.get("classes")))
    elif recipe.device.cpu is not None:
        raise InputError(f"--cpu runs generated C, which the target {target} does not write. Write a .c file.")
    backend.check_job(opened.source.model, recipe)
    came_quantized = any(has(node, Trait.QUANTIZES) for node in opened.source.model.graph)
    if data is None and recipe.widest_activations and not (backend.target.integer_only and came_quantized):
        raise InputError(
            "Quantizing activations needs samples. Give about 100 typical inputs with --data"
            f"{'' if backend.target.integer_only else ', or do without them: --activations dynamic or float'}."
        )
    recipe = with_training_options(recipe, None, recipe.steps.reconstruction.device or opened.device)
    return Job(
        opened.source,
        opened.data,
        opened.evaluation,
        recipe,
        backend,
        effort,
        (),
        seed,
        Progress(progress),
        started,
        tasks=read_task_option(task, opened.source.model),
    )


def with_report(result: Result, job: Job, path: StrPath | None) -> Result:
    if path is not None and (samples := job.evaluation or job.data) is not None:
        samples = samples.without(samples.non_finite_rows())
        some = samples.select(samples.rows[:: 1 if samples.is_stream else -(-len(samples) // _REPORT_SAMPLES)])
        compare_result(job.source, result, some, job.progress, job.tasks, own_verdict=True).save(path)
    return result
