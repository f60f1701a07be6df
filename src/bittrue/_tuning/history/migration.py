"""Upgrade tuning histories of earlier versions. No other module knows their form."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.samples.samples import Samples
from bittrue._plan.runfile import read_run
from bittrue._support.errors import InputError
from bittrue._support.files.checksums import sha256_of
from bittrue._tuning.history.schema import QUANTIZED, START, trial_role

# Version 1 hashed the repr of these classes, which then showed these fields.
_V1_FIELDS = {
    "Preprocessing": ("size", "crop", "channels", "divisor", "offset", "mean", "std"),
    "BoxLabels": ("corners", "classes", "crowds", "picture", "preprocessing", "categories"),
    "MaskLabel": ("path", "preprocessing"),
    "TextLabel": ("text", "alphabet"),
}
_V1_STAGE_DEFAULTS = {"out_of_time": False, "judged_by": "noise", "samples": 0}


@dataclass(frozen=True)
class ResumingSearch:
    """The search that opens a history. It supplies what earlier versions did not store."""

    folder: Path
    settings: Mapping[str, str]
    data: Samples | None
    evaluation: Samples | None
    verification_rows: Callable[[], Sequence[int]]


def upgraded(content: dict[str, Any], search: ResumingSearch) -> dict[str, Any]:
    """The parsed history.json in the current version."""
    return _from_v1(content, search) if content["version"] == 1 else content


def _from_v1(content: dict[str, Any], search: ResumingSearch) -> dict[str, Any]:
    # The labels were part of the samples' digests, and the cut was not recorded.
    settings = content["settings"] | {key: search.settings[key] for key in ("labels", "cut")}
    for key, samples in (("data", search.data), ("eval data", search.evaluation)):
        if samples is not None and settings.get(key) == _v1_digest(samples):
            settings[key] = search.settings[key]
    trials = [{"sqnr_db": None} | trial for trial in content["trials"]]
    roles = [START, QUANTIZED, *(trial_role(int(trial["number"])) for trial in trials)]
    return content | {
        "version": 2,
        "settings": settings,
        "start": content["start"] and _v1_start(content["start"], search),
        "trials": trials,
        "stages": {number: _v1_stages(stages) for number, stages in content["stages"].items()},
        "files": _v1_files(search.folder, roles),
    }


def _v1_start(start: dict[str, Any], search: ResumingSearch) -> dict[str, Any]:
    """Samples that were left out were listed by name, and no step changed the verification samples."""
    data, fallback_stages = search.data, start.get("fallback_stages")
    rows = {data.name(row): str(row) for row in data.rows} if data else {}
    return start | {
        "left_out": {rows[name]: reason for name, reason in start["left_out"].items() if name in rows},
        "stages": _v1_stages(start["stages"]),
        "fallback_stages": fallback_stages and _v1_stages(fallback_stages),
        "verification": [*map(int, search.verification_rows())],
        "loud": [],
        "loud_verified": [],
    }


def _v1_stages(stages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [_V1_STAGE_DEFAULTS | stage for stage in stages]


def _v1_files(folder: Path, roles: Sequence[str]) -> dict[str, dict[str, str]]:
    """Files were not listed, but named after their roles. A run file with a summary is the user's own."""
    files = {}
    for role in roles:
        with suppress(InputError):
            if "summary" not in read_run(path := folder / f"{role}.bittrue")[1]:
                files[role] = {"name": path.name, "sha256": sha256_of(path)}
    return files


def _v1_digest(samples: Samples) -> str:
    preprocessing, labels = samples.preprocessing, None if samples.labels is None else samples.labels.tolist()
    digest = hashlib.sha256(f"({_v1_repr(preprocessing)}, {dict(samples.state_map)!r}, {_v1_repr(labels)})".encode())
    if preprocessing.letterbox is not None:
        digest.update(repr((preprocessing.letterbox, preprocessing.letterbox_align)).encode())
    for row in samples.rows:
        for column in samples.columns.values():
            digest.update(np.asarray(column.read(row)).tobytes())
    return digest.hexdigest()


def _v1_repr(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_v1_repr, value))}]"
    if (fields := _V1_FIELDS.get(name := type(value).__name__)) is None:
        return repr(value)
    return f"{name}({', '.join(f'{field}={_v1_repr(getattr(value, field))}' for field in fields)})"
