"""Digests and values of all that a search's trials depend on. A history is resumed only if they are the same."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.samples.samples import Samples
from bittrue._graph.core.access import name_of
from bittrue._graph.core.serial import skeleton
from bittrue._pipeline.run import Job
from bittrue._plan.recipe import Recipe
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Array
from bittrue._tuning.metrics import TuningMetric


def search_settings(job: Job, metric: TuningMetric) -> dict[str, str]:
    graph = job.source.model.graph
    ends = [[name_of(value) for value in values] for values in (graph.inputs, graph.outputs)]
    return {
        "model": _model_digest(job.source),
        "cut": hashlib.sha256(repr(ends).encode()).hexdigest(),
        "data": samples_digest(job.data),
        "eval data": samples_digest(job.evaluation),
        "labels": _labels_digest(job.evaluation),
        "metric": metric.identity,
        "recipe": _recipe_text(job.recipe),
        "target": job.backend.target.name,
        "effort": job.effort,
        "seed": str(job.seed),
    } | ({"task": json.dumps(job.tasks, sort_keys=True)} if job.tasks else {})


def _recipe_text(recipe: Recipe) -> str:
    """Trials are sized as TFLite unless C is asked for, so to name that format changes nothing."""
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
    if samples is None:
        return ""
    labels: Any = samples.labels
    digest = hashlib.sha256(
        repr((samples.preprocessing, dict(samples.state_map), None if labels is None else labels.tolist())).encode()
    )
    if (fill := samples.preprocessing.letterbox) is not None:
        digest.update(repr((fill, samples.preprocessing.letterbox_align)).encode())
    for row in samples.rows:
        for column in samples.columns.values():
            digest.update(_content(np.asarray(column.read(row))))
    return digest.hexdigest()


def _labels_digest(samples: Samples | None) -> str:
    """Their repr cuts long arrays short, and has only the path of a mask."""
    digest = hashlib.sha256()
    for part in _parts(None if samples is None else samples.labels):
        digest.update(part)
    return digest.hexdigest()


def _parts(label: Any) -> Iterator[bytes]:
    if isinstance(label, Path):
        yield label.read_bytes()
    elif isinstance(label, np.ndarray) and label.dtype.hasobject:
        yield from (part for item in label.flat for part in _parts(item))
    elif dataclasses.is_dataclass(label):
        yield from (part for field in dataclasses.fields(label) for part in _parts(getattr(label, field.name)))
    elif not callable(label):  # a preprocessing function shows in the samples
        yield label.tobytes() if isinstance(label, np.ndarray) else repr(label).encode()


def _content(array: Array) -> bytes:
    """The bytes of an array of strings are addresses."""
    return repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
