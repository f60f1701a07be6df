"""Quantize every model of a Hugging Face folder."""

import glob
import math
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from bittrue._backends.registry import find_backend
from bittrue._data.decoders.tokenizer import has_vocabulary, open_tokenizer
from bittrue._data.samples.inputs import ModelInput, model_inputs
from bittrue._data.sources.tables import Table
from bittrue._hub.folder import configuration
from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._hub.generation.comparison import OUTPUT, GeneratedText, compare_generations
from bittrue._hub.generation.greedy import Generator, Interfaces
from bittrue._hub.output.result import FolderResult
from bittrue._hub.samples.model_data import FloatTexts, feed_models
from bittrue._hub.samples.piper import voice_settings
from bittrue._hub.samples.reader import FolderReader
from bittrue._pipeline.inputs.files import InputFiles
from bittrue._pipeline.inputs.opening import DataOptions, preprocessing_of
from bittrue._pipeline.request import RunRequest
from bittrue._pipeline.result import Result
from bittrue._pipeline.search.widening import FIRST_ATTEMPT
from bittrue._plan.rules import named_nodes
from bittrue._readers.models import read_model
from bittrue._reports.summary import Attempt
from bittrue._support.errors import InputError
from bittrue._support.extras import require, require_torch
from bittrue._support.files.private_paths import without_folders
from bittrue._support.process.progress import Progress
from bittrue._tasks.registry import TASKS, TaskOption, task_of_config
from bittrue._tasks.task import Task
from bittrue._verification.verdict import GRADES, Finding


def quantize_folder(
    folder: ModelFolder, request: RunRequest, quantize_model: Callable[[Path, RunRequest], Result]
) -> FolderResult:
    started, progress, options = time.perf_counter(), Progress(request.progress), request.data_options
    if ".onnx" not in find_backend(request.target).target.suffixes:
        raise InputError(f"A folder's loaders need ONNX, which {request.target} does not write. Name one model file.")
    if not folder.models:
        require_torch("Exporting safetensors")
        require("transformers", "text", "Exporting safetensors")
        from bittrue._hub.export.exporter import export_folder

        export_folder(folder, folder.scratch, progress)
        folder.take_export()
    if request.report is not None and len(folder.models) > 1:
        raise InputError(f"A report is of one model, and {folder.name} has {len(folder.models)}. Drop --report.")
    patterns = [request.skip] if isinstance(request.skip, str) else request.skip
    interfaces, skips, task = {}, {}, None if _task_class(request.task).spans_models else request.task
    sizes: dict[str, int] = {}
    for name in folder.models:
        source = read_model(folder.model_file(name))
        model, sizes[name] = source.model, source.size
        interfaces[name], skips[name] = model_inputs(model), [one for one in patterns if _matches(model, one)]
        if task is None and len(folder.models) == 1 and [value.name for value in model.graph.outputs] == ["logits"]:
            task = task_of_config(folder.settings("config.json"))
    del source, model
    has_names = bool(folder.settings("config.json").get("id2label"))
    if has_names and _task_class(task).needs_class_names and options.get("classes") is None:
        options = options | {"classes": folder.root / "config.json"}
    unmatched = [one for one in patterns if not any(one in found for found in skips.values())]
    sources = request.data, request.evaluation
    folder.withhold(_own_paths(sources, options))
    data_by_model, reference = feed_models(folder, interfaces, sources, options, request.seed, progress)

    lacks = {name: without_folders(fed.lack) for name, fed in data_by_model.items() if fed.lack}
    is_open = not request.merged_recipe().states_formats

    def time_left(begun: float, finished: Sequence[str]) -> str:
        """By the models' sizes."""
        done = sum(map(sizes.__getitem__, finished))
        return f", about {(time.perf_counter() - begun) * (sum(sizes.values()) / done - 1):.0f} s left" if done else ""

    def quantized(request: RunRequest) -> FolderResult:
        parts, begun = dict[str, Result](), time.perf_counter()
        for name, fed in data_by_model.items():
            own = replace(request, data=fed.data, evaluation=fed.evaluation, data_options=fed.options)
            own = replace(own, skip=[*skips[name], *unmatched], task=task, searches=not is_judged_together)
            if is_open and voice_settings(folder, name):  # 8 bits put noise into its pauses, which a search would find
                own = replace(own, activations="float")
            elif fed.lack and request.activations != "float":
                own = replace(own, activations="dynamic", steps=())
            if request.time_budget is not None:
                left = max(request.time_budget - (time.perf_counter() - started), 1e-3)
                own = replace(own, time_budget=left / (len(data_by_model) - len(parts)))
            progress.announce(
                f"Quantizing {name} ({len(parts) + 1} of {len(data_by_model)}){time_left(begun, [*parts])}"
            )
            parts[name] = quantize_model(folder.model_file(name), own)
            if fed.processor:
                read_with = {"preprocess": fed.processor, **preprocessing_of(options).to_dict()}
                parts[name]._summary = replace(parts[name].summary, preprocessing=read_with)
                parts[name]._process = partial(_processed, folder, interfaces[name], options)
        result = FolderResult(folder, parts, lacks)
        result._inputs = request.input_files([*result._sources, *map(folder.path, (*folder.models, *folder.weights))])
        if reference is not None and is_judged_together:
            result._add_generation(*_generated(result, reference, interfaces, request), may_withhold=is_open)
        return result

    is_judged_together = reference is not None and reference.roles.encoder is not None
    results = {FIRST_ATTEMPT: quantized(request)}
    for wider in ("dynamic", "float") if is_judged_together and is_open else ():
        is_late = time.perf_counter() - started > (request.time_budget or math.inf)
        if is_late or [*results.values()][-1].summary.verdict in ("good", "unknown"):
            break
        progress.announce(f"Not good yet: trying {wider} activations")
        with suppress(InputError):  # the target has no such kernels
            results[f"{wider} activations"] = quantized(replace(request, activations=wider))
    return _best(results)


def _task_class(option: TaskOption) -> type[Task[Any]]:
    """The base class, unless the option names one task for all outputs."""
    names = [option] if isinstance(option, str) else option if isinstance(option, Sequence) else []
    return TASKS.get(names[0], Task) if len(names) == 1 else Task


def _generated(
    result: FolderResult, texts: FloatTexts, interfaces: Interfaces, request: RunRequest
) -> tuple[GeneratedText, Finding]:
    folder, progress = result._folder, Progress(request.progress)
    with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as scratch:
        files = {name: Path(scratch, f"{number}.onnx") for number, name in enumerate(result.files)}
        for name, part in result.files.items():
            part.export(files[name], force=True)
        generator = Generator(texts.roles, files, interfaces, configuration.generation_settings(folder))
        tokenizer = _tokenizer(folder, request.data_options)
        return compare_generations(texts, generator, tokenizer, request.max_drop, progress)


def _best(results: Mapping[str, FolderResult]) -> FolderResult:
    """The first with the best verdict, with a record of all."""
    best = min(results.values(), key=lambda one: GRADES.index(one.summary.verdict))
    if len(results) > 1:
        attempts = [
            Attempt(change, one.summary.verdict, one.summary.outputs[OUTPUT].loss, one is best)
            for change, one in results.items()
        ]
        best._summary = replace(best.summary, search=attempts)
    return best


def _processed(
    folder: ModelFolder, inputs: Sequence[ModelInput], options: DataOptions, source: Any
) -> tuple[Table, DataOptions]:
    reader = FolderReader(folder, inputs, cast(DataOptions, preprocessing_of(options).to_dict()))
    return reader.read(source, "the data"), reader.remaining_options()


def _own_paths(sources: Sequence[Any], options: DataOptions) -> list[Path]:
    """The files and folders of the user's samples and labels."""
    named = InputFiles.of((), sources, {"labels": options.get("labels")})
    matches = (glob.glob(str(source), recursive=True) for source in named.sample_sources if not source.exists())  # noqa: PTH207
    return [*named.files, *named.sample_sources, *(Path(match) for found in matches for match in found)]


def _tokenizer(folder: ModelFolder, options: DataOptions) -> Any:
    """None if there is none that can be loaded. Generated tokens are then compared, not characters."""
    with suppress(InputError):
        if name := options.get("tokenizer") or (has_vocabulary(folder.root) and folder.root):
            return open_tokenizer(name)
    return None


def _matches(model: Any, pattern: str) -> Sequence[object]:
    try:
        return named_nodes(model, pattern)
    except InputError:
        return ()
