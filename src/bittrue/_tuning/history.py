"""What a search has done so far, kept in a folder after each trial. See docs/reference/stored-formats.md."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter

from bittrue._data.samples.samples import Samples
from bittrue._data.samples.splits import Splits
from bittrue._guard.noise import Stage
from bittrue._reports.summary import Trial
from bittrue._support.errors import InputError, one_line
from bittrue._tuning.space import Space

_FORMAT = "bittrue-tuning"
_VERSION = 1
TIME_BUDGET = "time budget"  # a setting only if it cut the first trial short, on which all others build


@dataclass
class Start:
    """Of the run that all trials build on, whose state is in start.bittrue."""

    calibration: list[int]
    guard: list[int]
    guard_held_out: bool
    left_out: dict[str, str]  # the reason, by a sample's row in --data. Its name may be a path
    stages: list[Stage]
    # Those of `quantize` itself, if its float fallback changed the model. That state is in quantized.bittrue.
    fallback_stages: list[Stage] | None = None
    verification: list[int] | None = None  # all of them, if None
    loud: list[int] = field(default_factory=list)
    loud_verified: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, splits: Splits, data: Samples, stages: list[Stage], fallback_stages: list[Stage] | None) -> Self:
        def rows(part: Samples | None) -> list[int]:
            return list(map(int, part.rows if part else ()))

        left_out = {str(row): reason for row in data.rows if (reason := splits.left_out.get(data.name(row)))}
        return cls(
            rows(splits.calibration),
            rows(splits.guard),
            splits.guard_held_out,
            left_out,
            stages,
            fallback_stages,
            *map(rows, (splits.verification, splits.loud, splits.loud_verified)),
        )

    def restore(self, fresh: Splits) -> Splits:
        """The splits as that run left them. Earlier releases kept `left_out` by name."""
        data, verification = fresh.calibration, fresh.verification
        assert data is not None
        left_out = {data.name(int(key)) if key.isdecimal() else key: why for key, why in self.left_out.items()}
        return replace(
            fresh,
            calibration=data.select(self.calibration),
            verification=verification.select(self.verification or verification.rows),
            guard=data.select(self.guard) or None,
            guard_held_out=self.guard_held_out,
            left_out=fresh.left_out | left_out,
            loud=data.select(self.loud) or None,
            loud_verified=verification.select(self.loud_verified) or None,
        )


@dataclass
class StoredFile:
    name: str
    sha256: str


@dataclass
class History:
    settings: dict[str, str]
    format: str = _FORMAT
    version: int = _VERSION
    baseline: list[float] | None = None  # the float model's scores
    start: Start | None = None
    spaces: dict[str, Space] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    stages: dict[int, list[Stage]] = field(default_factory=dict)  # by trial
    files: dict[str, StoredFile] | None = None  # by role; None if an earlier release wrote the history

    def to_json(self) -> bytes:
        return TypeAdapter(History).dump_json(self)


def read_history(path: Path) -> History:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != _FORMAT:
            raise ValueError("it has another format")
        if content["version"] > _VERSION:
            raise InputError(
                f"{path} has format version {content['version']}, which is newer than this release. Upgrade Bittrue."
            )
        return TypeAdapter(History).validate_python(content)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path} is no tuning history, or is damaged ({one_line(error, 200)}). Move it, or give another --workdir."
        ) from error
