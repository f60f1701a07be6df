"""Open the user's model and samples, with the options that all functions share."""

import copy
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import onnx_ir as ir

from bittrue._data.decoders.own_function import PreprocessOption
from bittrue._data.decoders.tokenizer import open_tokenizer
from bittrue._data.labels.annotations import Transcripts, holds_annotations
from bittrue._data.labels.checks import check_classes, check_labels
from bittrue._data.labels.class_names import ClassesOption, read_classes
from bittrue._data.labels.classes import LabelsOption
from bittrue._data.samples.inputs import ModelInput, model_inputs
from bittrue._data.samples.preprocessing import NumbersOption, Preprocessing, SizeOption
from bittrue._data.samples.samples import Samples, open_samples
from bittrue._data.sources.first_sample import example_feeds, first_sample
from bittrue._data.sources.reader import SourceReader
from bittrue._data.streams.state import StateOption, read_state_map
from bittrue._execution.running import open_user_model
from bittrue._execution.streams import with_float_state
from bittrue._graph.core.access import name_of
from bittrue._options.table import PREPROCESSING
from bittrue._pipeline.inputs.class_folders import confirm_folder_labels
from bittrue._pipeline.inputs.cut_samples import samples_at_cut
from bittrue._pipeline.inputs.features import check_signals, with_front_end
from bittrue._pipeline.result import RUN_SUFFIX, load
from bittrue._plan.device.feature_settings import FeaturesOption, read_features
from bittrue._readers.cutting import CutOption, cut_source, names_of
from bittrue._readers.models import ModelSource, read_model
from bittrue._readers.scikit_learn import with_plain_outputs
from bittrue._readers.source import SourceModel
from bittrue._readers.ultralytics import for_ultralytics_loader
from bittrue._support.errors import DataWarning, InputError, suggest
from bittrue._support.files.output import StrPath
from bittrue._support.process.progress import Progress


class DataOptions(TypedDict, total=False):
    start_at: CutOption
    stop_at: CutOption
    state: StateOption
    labels: LabelsOption
    classes: ClassesOption
    collate: Callable[[Any], Any] | None
    example: Any
    trust_code: bool
    tokenizer: StrPath | None
    size: SizeOption
    crop: SizeOption
    channels: str | None
    divisor: float | None
    offset: float | None
    mean: NumbersOption
    std: NumbersOption
    letterbox: int | None
    letterbox_align: str | None
    sample_rate: int | None
    features: FeaturesOption
    ultralytics: bool
    preprocess: PreprocessOption


@dataclass(frozen=True)
class ModelAndSamples:
    source: SourceModel
    data: Samples | None
    evaluation: Samples | None
    device: str | None  # of a module, unless it is the CPU


def preprocessing_of(options: Mapping[str, Any]) -> Preprocessing:
    for key in options.keys() - DataOptions.__annotations__.keys():
        raise TypeError(f"There is no option {key!r}. {suggest(key, DataOptions.__annotations__)}")
    return Preprocessing.parse(**{option.name: options.get(option.name) for option in PREPROCESSING})


def sample_reader(inputs: Sequence[ModelInput], outputs: Sequence[str], options: DataOptions) -> SourceReader:
    state_map = read_state_map(options.get("state"), [one.name for one in inputs], outputs)
    return SourceReader(
        inputs,
        preprocessing_of(options),
        read_classes(options.get("classes")),
        options.get("collate"),
        state_map,
        open_tokenizer(name) if (name := options.get("tokenizer")) else None,
    )


def open_inputs(
    model: object, data: Any, evaluation: Any, options: DataOptions, *, for_device: bool = False
) -> ModelAndSamples:
    preprocessing, device = preprocessing_of(options), None
    if _is_module(model):
        source, data, device = _read_module(model, data, options.get("example"), preprocessing, options.get("collate"))
    else:
        source = read_model(cast(ModelSource, model), trust_code=options.get("trust_code", False))
    source, classes = with_plain_outputs(source) if for_device else (source, [])
    if classes and options.get("classes") is None:
        options["classes"] = classes
    source = for_ultralytics_loader(source) if options.get("ultralytics") else source
    starts, stops = names_of(options.get("start_at")), names_of(options.get("stop_at"))
    cut = cut_source(source, starts, stops)
    if (features := options.get("features")) is not None:
        cut = with_front_end(cut, settings := read_features(features))
        if data is not None or evaluation is not None:
            rate: DataOptions = {} if options.get("preprocess") else {"sample_rate": settings.rate}
            found = _open_for(cut, data, evaluation, options | rate)
            for samples in filter(None, found):
                check_signals(samples, settings)
            return ModelAndSamples(cut, *found, device)
    if data is None and evaluation is None:
        return ModelAndSamples(cut, None, None, device)
    try:
        return ModelAndSamples(cut, *_open_for(cut, data, evaluation, options), device)
    except InputError as error:
        if not starts or isinstance(data, Iterator) or isinstance(evaluation, Iterator):
            raise
        try:  # they may be samples for the whole model
            found = _open_for(cut_source(source, None, stops), data, evaluation, options)
        except InputError:
            raise error from None
    calibration, verification = (one and samples_at_cut(source, cut, starts, one) for one in found)
    return ModelAndSamples(cut, calibration, verification, device)


def _open_for(
    source: SourceModel, data: Any, evaluation: Any, options: DataOptions
) -> tuple[Samples | None, Samples | None]:
    reader = sample_reader(model_inputs(source.model), [*map(name_of, source.model.graph.outputs)], options)
    check_classes(reader.classes, source.model)
    calibration, verification = _open_sources(reader, data, evaluation, _labels(options, source))
    if (labelled := verification or calibration) is not None:
        confirm_folder_labels(labelled, source)
        check_labels(labelled, source.model, stated=options.get("labels") is not None or reader.classes is not None)
    return calibration, verification


def _labels(options: DataOptions, source: SourceModel) -> LabelsOption | Transcripts:
    """Read the labels as transcripts if the model outputs strings, or scores for each frame as in CTC."""
    labels, outputs = options.get("labels"), source.model.graph.outputs
    is_file = isinstance(labels, str | os.PathLike)
    if labels is None or holds_annotations(labels) or (is_file and Path(str(labels)).suffix.lower() == ".npy"):
        return labels
    gives_names = any(value.dtype == ir.DataType.STRING for value in outputs) and options.get("classes") is None
    has_frames = all(
        value.shape is not None and len(value.shape) == 3 and 1 not in value.shape[1:] for value in outputs
    )
    is_text = is_file or np.asarray(labels).dtype.kind == "U"
    return Transcripts(labels, options.get("classes")) if is_text and (gives_names or has_frames) else labels


def _is_module(model: object) -> bool:
    return (loaded := sys.modules.get("torch")) is not None and isinstance(model, loaded.nn.Module)


def _read_module(
    module: Any, data: Any, example: Any, preprocessing: Preprocessing, collate: Callable[[Any], Any] | None
) -> tuple[SourceModel, Any, str | None]:
    """Export a module. Also returns the data, with a generator's first item put back, and the module's device."""
    from bittrue._readers.pytorch.module import device_of, parameter_names, read_module

    if any("bfloat16" in str(tensor.dtype) for tensor in (*module.parameters(), *module.buffers())):
        module = copy.deepcopy(module).float()  # ONNX Runtime has few kernels for it
    if example is not None:
        candidates = [example_feeds(example, *parameter_names(module))]
    elif data is not None:
        candidates, data = first_sample(data, *parameter_names(module), preprocessing, collate)
    else:
        raise InputError("A module is traced on an input. Give data, or the arguments of one call as example.")
    return read_module(module, candidates)[0], data, None if device_of(module).type == "cpu" else str(device_of(module))


def _open_sources(
    reader: SourceReader, data: Any, evaluation: Any, labels: LabelsOption | Transcripts
) -> tuple[Samples | None, Samples | None]:
    if evaluation is None:
        return open_samples(data, reader, "the data", labels, store=True), None
    calibration = None if data is None else open_samples(data, reader, "the data", store=True, by_folder=False)
    # A scalar such as a sample rate is given once, and serves both.
    columns = calibration.columns if calibration else {}
    constants = {name: column for name, column in columns.items() if column.length is None}
    return calibration, open_samples(evaluation, reader, "the eval data", labels, constants, store=True)


def loaded_result(model: Any) -> Any:
    return load(model) if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == RUN_SUFFIX else model


def warn_about_data(samples: Samples) -> Samples:
    """Issue the data warnings as Python warnings, for the functions that return no summary."""
    for text in samples.remarks.warnings():
        warnings.warn(text, DataWarning, stacklevel=3)
    return samples


def finite_samples(samples: Samples) -> Samples:
    warn_about_data(samples)
    if not (finite := samples.without(samples.non_finite_rows())):
        raise InputError(
            "Expected finite numbers, but every sample holds NaN or infinity. Check how they were computed."
        )
    return finite


def usable_samples(samples: Samples, model: ir.Model, name: str, progress: Progress) -> Samples:
    return with_float_state(
        finite_samples(samples), open_user_model(model, name, "float") if samples.is_stream else None, progress
    )
