"""Quantize every model of a Hugging Face folder."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from bittrue._api.folder_samples import feed_models
from bittrue._api.inputs import DataOptions
from bittrue._backends.registry import find_backend
from bittrue._data.inputs import model_inputs
from bittrue._folder_result import FolderResult
from bittrue._folders.folder import ModelFolder
from bittrue._plan.rules import named_nodes
from bittrue._readers.models import read_model
from bittrue._result import Result
from bittrue._support.errors import InputError
from bittrue._support.progress import Progress


def quantize_folder(
    folder: ModelFolder, quantize: Callable[..., Result], arguments: dict[str, Any], options: DataOptions
) -> FolderResult:
    """`arguments` are those of `quantize`, without the model and the options."""
    started, progress = time.perf_counter(), Progress(arguments["progress"])
    if ".onnx" not in find_backend(arguments["target"]).target.suffixes:
        raise InputError(
            f"A folder's loaders need ONNX, which {arguments['target']} does not write. Name one model file."
        )
    if arguments["report"] is not None and len(folder.models) > 1:
        raise InputError(f"A report is of one model, and {folder.name} has {len(folder.models)}. Drop --report.")
    patterns = [skip] if isinstance(skip := arguments["skip"], str) else skip
    interfaces, skips = {}, {}
    for name in folder.models:
        model = read_model(folder.model_file(name)).model
        interfaces[name], skips[name] = model_inputs(model), [one for one in patterns if _matches(model, one)]
    unmatched = [one for one in patterns if not any(one in found for found in skips.values())]
    sources = arguments["data"], arguments["eval"]
    feedings = feed_models(folder, interfaces, sources, options, arguments["seed"], progress)

    parts: dict[str, Result] = {}
    for name, feeding in feedings.items():
        own: dict[str, Any] = {"data": feeding.data, "eval": feeding.evaluation, "skip": [*skips[name], *unmatched]}
        if feeding.lack and arguments["activations"] != "float":
            own |= {"activations": "dynamic", "steps": ()}
        if (budget := arguments["time_budget"]) is not None and budget > 0:
            own["time_budget"] = max(budget - (time.perf_counter() - started), 1e-3) / (len(feedings) - len(parts))
        with progress.stage(f"Quantizing {name}"):
            parts[name] = quantize(folder.model_file(name), **(arguments | own), **feeding.options)
    return FolderResult(folder, parts, {name: feeding.lack for name, feeding in feedings.items() if feeding.lack})


def _matches(model: Any, pattern: str) -> Sequence[object]:
    try:
        return named_nodes(model, pattern)
    except InputError:
        return ()
