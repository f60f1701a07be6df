"""What `quantize` and `tune` do before and after their work."""

import os
import time
from dataclasses import replace
from pathlib import Path

from bittrue._api.compare import compare_result
from bittrue._backends.backend import Backend
from bittrue._backends.registry import find_backend
from bittrue._graph.core.access import name_of, static_shape
from bittrue._graph.core.traits import Trait, has
from bittrue._pipeline.inputs.language import split_text
from bittrue._pipeline.inputs.opening import open_inputs, preprocessing_of
from bittrue._pipeline.request import RunRequest
from bittrue._pipeline.result import Result
from bittrue._pipeline.run import Job
from bittrue._plan.recipe import Recipe, with_training_options
from bittrue._readers.gguf.file import read_gguf
from bittrue._readers.scikit_learn import refuse_trees
from bittrue._steps.registry import chosen_steps
from bittrue._support.errors import InputError
from bittrue._support.files.output import check_output
from bittrue._support.process.progress import Progress
from bittrue._tasks.registry import read_task_options

_REPORT_SAMPLES = 128


def open_job(model: object, request: RunRequest) -> Job:
    """Read the model and the samples, and refuse what the target cannot do."""
    data, options, target, recipe = request.data, request.data_options, request.target, request.merged_recipe()
    started, backend = time.perf_counter(), find_backend(target)
    if request.report is not None:
        check_output(Path(request.report), (".html",), request.input_files([model]))
    backend.require()
    if backend.target.reads_gguf:
        return _open_gguf_job(model, request, recipe, backend, started)
    if recipe.device.accelerator is not None:
        backend.check_accelerator(recipe.device.accelerator)
    if options.get("features") is not None:
        backend.require_c("--features", recipe)
        recipe = recipe.with_device(file_format="c")
    if options.get("ultralytics") and (not backend.restores_free_axes or recipe.device.input_type == "uint8"):
        raise InputError("--ultralytics is for a .tflite file of the target litert, without uint8 input. Drop it.")
    options = options.copy()  # a model can bring its classes
    opened = open_inputs(model, data, request.evaluation, options, for_device=".onnx" not in backend.formats)
    refuse_trees(opened.source)
    recipe = backend.with_class_names(recipe, options.get("classes"))
    recipe = backend.with_needed_format(opened.source.model, opened.data, recipe) if opened.data else recipe
    backend.check_job(opened.source.model, recipe)
    came_quantized = any(has(node, Trait.QUANTIZES) for node in opened.source.model.graph)
    if data is None and recipe.widest_activations and not (backend.target.reuses_preset_quantizers and came_quantized):
        raise InputError(
            "Quantizing activations needs samples. Give about 100 typical inputs with --data"
            f"{', or do without them: --activations dynamic or float' if backend.target.has_cheap_float else ''}."
        )
    recipe = with_training_options(recipe, None, recipe.steps.reconstruction.device or opened.device)
    tasks = read_task_options(
        opened.source.model, request.task, request.min_score, request.nms_iou, options.get("classes")
    )
    return Job(
        opened.source,
        opened.data,
        opened.evaluation,
        recipe,
        backend,
        request.effort,
        request.steps,
        request.seed,
        Progress(request.progress),
        started,
        request.executor,
        deadline=request.deadline(started),
        tasks=replace(tasks, sample_rate=options.get("sample_rate")),
        max_drop=request.max_drop,
    )


def names_gguf(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".gguf"


def _open_gguf_job(model: object, request: RunRequest, stated: Recipe, backend: Backend, started: float) -> Job:
    if not names_gguf(model):
        raise InputError(
            "The target llama.cpp takes a float GGUF file. Make one with llama.cpp's convert_hf_to_gguf.py."
        )
    preprocessing_of(request.data_options)  # refuses unknown names
    foreign = {"report": request.report, "steps": request.steps, "task": request.task, **request.data_options}
    if given := next(
        (name for name, value in foreign.items() if value is not None and value not in (False, (), [])), None
    ):
        raise InputError(f"--{given.replace('_', '-')} is not for a GGUF model. Leave it out.")
    progress = Progress(request.progress)
    with progress.stage("Reading the model"):
        source = read_gguf(Path(str(model)))
    backend.check_job(source.model, recipe := backend.with_defaults(source.model, stated))
    calibrates = bool(chosen_steps(backend.target, recipe, request.effort))
    return Job(
        source,
        None,
        None,
        recipe,
        backend,
        request.effort,
        (),
        request.seed,
        progress,
        started,
        deadline=request.deadline(started),
        max_drop=request.max_drop,
        splits=split_text(source, request.data, request.evaluation, request.seed, progress, calibrates=calibrates),
        has_default_formats=not stated.states_formats,
    )


def finish(result: Result, job: Job, request: RunRequest) -> Result:
    """Tell the result which files it must not replace, and write the HTML report."""
    result._inputs = request.input_files(job.source.files)
    if (path := request.report) is not None and (samples := job.evaluation or job.data) is not None:
        samples = samples.without(samples.non_finite_rows())
        some = samples.at_most(_REPORT_SAMPLES)
        if job.backend.restores_free_axes:
            some = some.at_sizes({name_of(port): static_shape(port) for port in result._state.model.graph.inputs})
        compare_result(job.source, result, some, job.progress, job.tasks, job.max_drop, own_verdict=True).save(path)
    return result
