"""The contents of history.json, in the current version."""

from dataclasses import dataclass, field, replace
from typing import Self

from pydantic import TypeAdapter

from bittrue._data.samples.samples import Samples
from bittrue._data.samples.splits import Splits
from bittrue._guard.noise import Stage
from bittrue._pipeline.search.space import Space
from bittrue._reports.summary import Trial

FORMAT = "bittrue-tuning"
VERSION = 2
START, QUANTIZED = "start", "quantized"  # roles of stored states, besides those of `trial_role`
TIME_BUDGET = "time budget"  # a setting only if it cut the first trial short, on which all others build


@dataclass
class Start:
    """The sample rows and the stages of the first run, on which all trials build. Its state is in start.bittrue."""

    calibration: list[int]
    guard: list[int]
    guard_held_out: bool
    left_out: dict[str, str]  # the reason, by a sample's row in --data. Its name may be a path
    stages: list[Stage]
    # The stages of `quantize` itself, if mixed precision changed the model. That state is in quantized.bittrue.
    fallback_stages: list[Stage] | None
    verification: list[int]
    loud: list[int]
    loud_verified: list[int]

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
        """Apply the stored rows to freshly made splits."""
        data, verification = fresh.calibration, fresh.verification
        assert data is not None
        left_out = {data.name(int(row)): reason for row, reason in self.left_out.items()}
        return replace(
            fresh,
            calibration=data.select(self.calibration),
            verification=verification.select(self.verification),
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
    format: str = FORMAT
    version: int = VERSION
    baseline: list[float] | None = None  # the float model's scores
    start: Start | None = None
    spaces: dict[str, Space] = field(default_factory=dict)
    trials: list[Trial] = field(default_factory=list)
    stages: dict[int, list[Stage]] = field(default_factory=dict)  # by trial
    files: dict[str, StoredFile] = field(default_factory=dict)  # by role

    def to_json(self) -> bytes:
        return TypeAdapter(History).dump_json(self)


def trial_role(number: int) -> str:
    return f"trial-{number}"
