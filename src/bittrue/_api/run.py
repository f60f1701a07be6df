"""Run a model on its real runtime."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack, cast

from bittrue._backends.deployment import Runnable
from bittrue._backends.onnx_common.backend import as_runnable
from bittrue._backends.registry import backend_of_file
from bittrue._data.decoders.registry import MEDIA_SUFFIXES
from bittrue._data.samples.samples import open_samples
from bittrue._execution.outputs import collect_outputs
from bittrue._execution.running import open_user_model
from bittrue._execution.session import RuntimeRefusalError
from bittrue._pipeline.inputs.files import InputFiles
from bittrue._pipeline.inputs.opening import (
    DataOptions,
    loaded_result,
    preprocessing_of,
    sample_reader,
    warn_about_data,
)
from bittrue._pipeline.result import Result
from bittrue._readers.models import ModelSource, read_model
from bittrue._support.arrays import Tensors
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import closing_loops


@closing_loops()
def run(model: ModelSource | Result, data: Any, *, progress: bool = False, **options: Unpack[DataOptions]) -> Tensors:
    """Run an ONNX or TFLite model, a result or a run file on its real runtime.

    The arguments are those of `quantize`. If no preprocessing is given, image and sound files get that of the
    result. Arrays may have it already, and get none; to repeat it, pass `**result.summary.preprocessing`. For a
    quantized input, samples are real values and get quantized, unless they have that input's integer type already.

    Returns:
        Outputs by name, in the model's own types, with samples along axis 0. An output whose shape
        differs between samples comes as `name/0`, `name/1` and so on.
    """
    loaded = _open(model := loaded_result(model), trust_code=options.get("trust_code", False))
    if isinstance(model, Result):
        options = cast(DataOptions, {**options, **inherited_preprocessing(model, data, options)})
        if model._process and options.get("preprocess") == model.summary.preprocessing["preprocess"]:
            data, options = model._process(data)
    samples = warn_about_data(
        open_samples(data, sample_reader(loaded.inputs, loaded.outputs, options), "the data", by_folder=False)
    )
    return collect_outputs(loaded.run, samples, Progress(progress), loaded.present)


def inherited_preprocessing(result: Result, data: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """The run's preprocessing, if the user gave none and the samples are image or sound files."""
    recorded = result.summary.preprocessing
    if not recorded or preprocessing_of(options) != preprocessing_of({}):
        return {}
    first = next(InputFiles.of((), [data], {}).samples(), None)
    if first is None or first.suffix.lower() not in MEDIA_SUFFIXES:
        return {}
    if "preprocess" in recorded and result._process is None:  # a run file must not make code run
        raise InputError(
            f"The run read its files with {recorded['preprocess']}. Give a function that does so with --preprocess, "
            "or give arrays."
        )
    return recorded


def _open(model: ModelSource | Result, *, trust_code: bool) -> Runnable:
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() != ".pt2":
        return backend_of_file(Path(model)).open_file(Path(model))
    if not isinstance(model, Result):
        source = read_model(model, trust_code=trust_code)
        return as_runnable(source.model, open_user_model(source.loadable, source.name))
    try:
        return model._backend.runnable(model._state)
    except RuntimeRefusalError as error:
        raise InputError(f"The runtime cannot load {model.summary.model}: {error}. Run it on your own.") from error
