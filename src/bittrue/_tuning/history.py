"""What a search has done so far, kept in a folder after each trial. See docs/reference/stored-formats.md."""

import hashlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from bittrue._data.samples import Samples
from bittrue._evaluation.noise import Stage
from bittrue._graph.serial import skeleton
from bittrue._readers.source import SourceModel
from bittrue._reports.summary import Trial
from bittrue._support.errors import InputError, listing, one_line
from bittrue._support.files import replacing
from bittrue._tuning.space import Space

_VERSION = 1
_NAME = "history.json"
TIME_BUDGET = "time budget"  # a setting only if it cut the first trial short, on which all others build


@dataclass
class Start:
    """Of the run that all trials build on, whose state is in start.bittrue."""

    calibration: list[int]
    guard: list[int]
    guard_held_out: bool
    left_out: dict[str, str]
    stages: list[Stage]
    # Those of `quantize` itself, if its float fallback changed the model. That state is in quantized.bittrue.
    fallback_stages: list[Stage] | None = None


@dataclass
class History:
    settings: dict[str, str]
    format: str = "bittrue-tuning"
    version: int = _VERSION
    baseline: list[float] | None = None  # the float model's scores
    start: Start | None = None
    spaces: dict[str, Space] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    stages: dict[int, list[Stage]] = field(default_factory=dict)  # by trial

    def save(self, folder: Path) -> None:
        with replacing(folder / _NAME) as draft:
            draft.write_bytes(TypeAdapter(History).dump_json(self))


def read_history(path: Path) -> History:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] > _VERSION:
            raise InputError(
                f"{path} has format version {content['version']}, which is newer than this release. Upgrade Bittrue."
            )
        return TypeAdapter(History).validate_python(content)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"The tuning history {path} is damaged ({one_line(error, 200)}). Delete it, or give another --workdir."
        ) from error


def open_history(folder: Path, settings: Mapping[str, str], time_budget: float | None) -> tuple[History, str | None]:
    """A history of other settings is moved aside, and the text says so."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {folder}: {one_line(error)}. Give another --workdir.") from error
    if not (folder / _NAME).exists():
        return History(dict(settings)), None
    history = read_history(folder / _NAME)
    wanted = {**settings, **({TIME_BUDGET: str(time_budget)} if TIME_BUDGET in history.settings else {})}
    if not (changed := [key for key, value in wanted.items() if history.settings.get(key) != value]):
        return history, None
    aside = next(path for number in itertools.count(1) if not (path := folder / f"earlier-{number}").exists())
    aside.mkdir()
    for file in (
        folder / _NAME,
        *folder.glob("start.bittrue"),
        *folder.glob("quantized.bittrue"),
        *folder.glob("trial-*.bittrue"),
    ):
        file.replace(aside / file.name)
    return History(
        dict(settings)
    ), f"The {listing(changed, 8)} changed since the last search, so this one began afresh. That history is in {aside}."


def model_digest(source: SourceModel) -> str:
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
        repr((samples.preprocessing, dict(samples.links), None if labels is None else labels.tolist())).encode()
    )
    if (fill := samples.preprocessing.letterbox) is not None:
        digest.update(repr((fill, samples.preprocessing.letterbox_align)).encode())
    for row in samples.rows:
        for column in samples.columns.values():
            digest.update(np.asarray(column.read(row)).tobytes())
    return digest.hexdigest()
