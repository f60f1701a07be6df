"""The summary of a run. Its field names are the keys of `--json`."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from bittrue._backends.deployment import Kernels, Layout, Npu, PhaseSpeed, VerifiedBy
from bittrue._guard.noise import Stage
from bittrue._numerics.metrics import Energy
from bittrue._reports.budget import Budget
from bittrue._reports.summary_text import summary_text
from bittrue._tasks.common.choices import Decoding
from bittrue._tasks.common.loss_scorer import Score
from bittrue._tasks.registry import TASKS
from bittrue._verification.loss import Loss
from bittrue._verification.scoring import Metric
from bittrue._verification.verdict import Grade
from bittrue._writers.c.files import Footprint


@dataclass(frozen=True)
class SampleCounts:
    calibration: int = 0
    verification: int = 0
    held_out: bool = False  # whether nothing was fitted to the verification samples
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by sample name
    guard: int = 0  # held out for the guard; with none, it judged on the calibration samples
    passed_over: dict[str, int] = field(default_factory=dict)  # the number of files that were not read, by reason
    shared: int = 0  # verification samples of which --data has a copy
    loud: list[str] = field(default_factory=list)  # far louder than the rest of --data, and judged apart
    scored: int = 0  # for the verdict: those of verification, and others of --data
    optimism: float = 1.0  # how many times less noise the calibration samples had than the others


@dataclass(frozen=True)
class OutputQuality:
    sqnr_db: float
    top1_agreement: float | None  # None where the output does not look like class scores
    task: str | None = None  # None for a cache or a state
    metric: Metric | None = None  # against the float model; outputs that are decoded together share it
    score: Score | None = None  # against the labels
    loss: Loss | None = None  # None where there are no labels, and the task has no tested estimate
    decoding: Decoding | None = None  # how a detector's output was read


@dataclass(frozen=True)
class Accuracy:
    float_top1: float
    quantized_top1: float


@dataclass(frozen=True)
class Size:
    float_bytes: int
    quantized_bytes: int
    integer_weight_share: float


@dataclass(frozen=True)
class Speed:
    float_ms: float
    quantized_ms: float
    speedup: float
    prefill: PhaseSpeed | None = None  # these two only for a decoder with a cache
    decoding: PhaseSpeed | None = None
    # Shares of the written model's time, by operator: of those that compute in integer, and of the float islands.
    integer_shares: dict[str, float] = field(default_factory=dict)
    float_shares: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Attempt:
    """One model of a run that was not good at once."""

    change: str
    verdict: Grade
    loss: Loss | None
    kept: bool


@dataclass(frozen=True)
class Trial:
    number: int
    recipe: dict[str, Any]  # what it adds to the user's own
    score: float
    drop: float  # against float; positive is worse
    interval: float | None  # half the width of the drop's paired 95% interval, where there are scores by sample
    bytes: int
    latency_ms: float | None
    meets_goal: bool = False
    sqnr_db: float | None = None  # on a few samples, which breaks ties


@dataclass(frozen=True)
class Tuning:
    metric: str
    objective: str
    strategy: str
    baseline: float
    goal: float | None  # the score to reach
    max_bytes: int | None
    met: bool
    chosen: int  # the number of a trial
    metric_calls: int  # of this run, the float model's included
    raised: list[str]
    lowered: list[str]
    trials: list[Trial]

    @property
    def in_decibels(self) -> bool:
        return self.metric in ("sqnr", *(kind.metric for kind in TASKS.values() if kind.metric.endswith("_db")))

    def shown(self, score: float) -> str:
        """Format a score, in decibels where the metric has them."""
        return f"{score_in_decibels(score):.1f} dB" if self.in_decibels else f"{score:.4g}"


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What was measured on the written file. `print` it, or read its fields; None means not measured."""

    model: str
    target: str
    runtime: str
    effort: str
    weights: str
    activations: str
    preprocessing: dict[str, Any]
    samples: SampleCounts
    outputs: dict[str, OutputQuality]
    accuracy: Accuracy | None
    size: Size
    speed: Speed | None
    kernels: Kernels | None
    left_in_float: dict[str, list[str]]  # operator names, by reason
    warnings: list[str]
    seconds: float
    stages: list[Stage]
    footprint: Footprint | None
    tuning: Tuning | None = None
    budget: Budget | None = None
    verdict: Grade
    verdict_reason: str
    verified_by: VerifiedBy | None
    minimum_runtime: str | None
    npu: Npu | None
    formats_run: list[str] | None = None  # for a target that writes both "c" and "tflite"
    integer_providers: list[str] = field(default_factory=list)  # of ONNX Runtime
    contrib_operators: list[str] = field(default_factory=list)  # of the domain com.microsoft
    layouts: list[Layout] = field(default_factory=list)  # for TFLite and C
    search: list[Attempt] = field(default_factory=list)
    withheld: bool = False  # it is broken and no format was given, so only `force` writes it

    def to_dict(self) -> dict[str, Any]:
        return dict.fromkeys(("verdict", "verdict_reason", "verified_by")) | dataclasses.asdict(self)

    def __str__(self) -> str:
        return self.text(with_warnings=True)

    def text(self, *, with_warnings: bool) -> str:
        return summary_text(self, with_warnings=with_warnings)


def score_in_decibels(score: float) -> float:
    """`tune` scores a metric in decibels as one minus the noise-to-signal ratio. This is the inverse."""
    return Energy(1, max(1 - score, 0)).sqnr_db
