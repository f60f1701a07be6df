"""Hash all that a search's trials depend on. A history is resumed only if none of it has changed."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.samples.samples import Samples
from bittrue._graph.core.access import name_of
from bittrue._graph.core.serial import skeleton
from bittrue._pipeline.run import Job
from bittrue._plan.recipe import Recipe
from bittrue._readers.source import SourceModel
from bittrue._tuning.metrics import TuningMetric


def search_settings(job: Job, metric: TuningMetric) -> dict[str, str]:
    return job_settings(job) | {"metric": metric.identity}


def job_settings(job: Job) -> dict[str, str]:
    graph = job.source.model.graph
    ends = [[name_of(value) for value in values] for values in (graph.inputs, graph.outputs)]
    tasks = {"task": json.dumps(job.tasks.by_output, sort_keys=True)} if job.tasks.by_output else {}
    tasks |= {flag: str(value) for flag, value in job.tasks.for_boxes.items()}
    return {
        "model": _model_digest(job.source),
        "cut": hashlib.sha256(repr(ends).encode()).hexdigest(),
        "data": samples_digest(job.data),
        "eval data": samples_digest(job.evaluation),
        "labels": _digest(None if part is None else part.labels for part in (job.data, job.evaluation)),
        "recipe": _recipe_text(job.recipe),
        "target": job.backend.target.name,
        "effort": job.effort,
        "seed": str(job.seed),
    } | tasks


def _recipe_text(recipe: Recipe) -> str:
    """The recipe as JSON. Trials are sized as TFLite unless C is asked for, so naming that format is ignored."""
    tables = recipe.to_dict()
    if recipe.device.file_format in ("tflite", "cc"):
        del tables["device"]["file_format"]
    return json.dumps({key: table for key, table in tables.items() if table or key != "device"}, sort_keys=True)


def _model_digest(source: SourceModel) -> str:
    digest = hashlib.sha256()
    for file in source.files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    if not source.files:
        graph, weights = skeleton(source.model)
        for content in (
            graph.SerializeToString(deterministic=True),
            *(tensor.tobytes() for tensor in weights.values()),
        ):
            digest.update(content)
    return digest.hexdigest()


def samples_digest(samples: Samples | None) -> str:
    """Hash the values and how they are fed to the model, but not the labels."""
    if samples is None:
        return ""
    # These two act before a sample is read, so they show in its values.
    options = {
        key: one for key, one in samples.preprocessing.to_dict().items() if key not in ("sample_rate", "preprocess")
    }
    values = (np.asarray(column.read(row)) for row in samples.rows for column in samples.columns.values())
    return _digest(chain([options, dict(samples.state_map)], values))


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        for part in _bytes_of(value):
            digest.update(part)
    return digest.hexdigest()


def _bytes_of(value: Any) -> Iterator[bytes]:
    """The whole content of a value, which a repr would cut short. A path stands for its file."""
    if isinstance(value, Path):
        yield value.read_bytes()
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from (part for item in value.flat for part in _bytes_of(item))
    elif isinstance(value, np.ndarray | bytes):
        yield value if isinstance(value, bytes) else value.tobytes()
    elif dataclasses.is_dataclass(value):
        yield from (part for field in dataclasses.fields(value) for part in _bytes_of(getattr(value, field.name)))
    elif not callable(value):  # a preprocessing function shows in the samples
        yield json.dumps(value, sort_keys=True, default=str).encode()
