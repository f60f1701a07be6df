"""The summary of a run. Its field names are the keys of `--json`."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from bittrue._backends.deployment import Kernels, Npu, VerifiedBy
from bittrue._guard.noise import Stage
from bittrue._numerics.metrics import SQNR_LIMIT_DB, Energy
from bittrue._reports.budget import Budget
from bittrue._reports.footprint import footprint_rows
from bittrue._reports.text import bytes_text, labelled_lines, options_text, printable, ratio_text
from bittrue._support.errors import counted, listing, percent
from bittrue._verification.decoding_speed import PhaseSpeed
from bittrue._verification.labelled import Score
from bittrue._verification.scoring import Metric
from bittrue._verification.verdict import Grade
from bittrue._writers.c.files import Footprint

_MOST_ROWS = 4  # of one kind, so that the summary fits a screen


@dataclass(frozen=True)
class SampleCounts:
    calibration: int = 0
    verification: int = 0
    held_out: bool = False  # whether the verification samples were kept from every decision
    left_out: dict[str, str] = field(default_factory=dict)  # the reason, by sample name
    guard: int = 0  # held out for the guard; with none, it judged on the calibration samples
    passed_over: dict[str, int] = field(default_factory=dict)  # the number of files that were not read, by reason
    shared: int = 0  # verification samples of which --data has a copy
    loud: list[str] = field(default_factory=list)  # far louder than the rest of --data, and judged apart


@dataclass(frozen=True)
class OutputQuality:
    sqnr_db: float
    top1_agreement: float | None  # None where the output does not look like class scores
    task: str | None = None  # None for a cache or a state
    metric: Metric | None = None  # against the float model; outputs that are decoded together share it
    score: Score | None = None  # against the labels

    def text(self) -> str:
        sqnr = "exact" if self.sqnr_db >= SQNR_LIMIT_DB else f"SQNR {self.sqnr_db:.1f} dB"
        if self.task is None:
            return sqnr + ("" if self.top1_agreement is None else f", top-1 agreement {self.top1_agreement:.1%}")
        if self.metric is None:
            return f"{self.task}, not judged"
        figure = f"{self.task}, {self.metric.text()}"
        # Boxes change places, and class numbers are no quantities.
        is_meaningless = self.task == "detection" or (self.task == "classification" and self.top1_agreement is None)
        return figure if is_meaningless else f"{figure}; {sqnr}"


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
    def _in_decibels(self) -> bool:
        return self.metric in ("sqnr", "snr_db", "psnr_db", "mel_snr_db")

    def shown(self, score: float) -> str:
        """The score of a metric in decibels is the share of the signal's energy that survives."""
        return f"{Energy(1, max(1 - score, 0)).sqnr_db:.1f} dB" if self._in_decibels else f"{score:.4g}"

    def lines(self) -> Iterator[str]:
        trial = self.trials[self.chosen - 1]
        interval = "" if trial.interval is None else f" ± {trial.interval:.2g}"
        goals = [self.shown(self.goal)] if self.goal is not None else []
        goals += [bytes_text(self.max_bytes)] if self.max_bytes else []
        change = f"{self.baseline:.4g} -> {trial.score:.4g}, a drop of {trial.drop:.2g}{interval}"
        yield f"{self.metric} {self.shown(trial.score) if self._in_decibels else change}"
        outcome = f"{'met' if self.met else 'missed'} by trial {self.chosen} of {len(self.trials)}"
        yield f"goal of {' and '.join(goals)} {outcome}; {counted(self.metric_calls, 'metric call')}"
        yield from (
            f"{verb} {listing(names)}" for verb, names in (("raised", self.raised), ("lowered", self.lowered)) if names
        )


@dataclass(frozen=True)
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
    stages: list[Stage] = field(default_factory=list)
    footprint: Footprint | None = None
    tuning: Tuning | None = None
    budget: Budget | None = None
    verdict: Grade = "unknown"
    verdict_reason: str = "This run was saved before Bittrue gave verdicts. Run bittrue compare on it."
    verified_by: VerifiedBy | None = None
    minimum_runtime: str | None = None
    npu: Npu | None = None
    formats_run: list[str] | None = None  # for a target that writes both "c" and "tflite"

    def to_dict(self) -> dict[str, Any]:
        return dict.fromkeys(("verdict", "verdict_reason", "verified_by")) | dataclasses.asdict(self)

    def __str__(self) -> str:
        return self.text(with_warnings=True)

    def text(self, *, with_warnings: bool) -> str:
        title = f"{self.model}: {self.weights} weights, {self.activations} activations, effort {self.effort}"
        rows = [
            ("Verdict", f"{self.verdict}. {self.verdict_reason}"),
            *(("Verified", verified_text(self.verified_by, self.runtime)),) * (self.verified_by is not None),
            *self._quality_rows(),
            *(("Tuning", line) for line in (self.tuning.lines() if self.tuning else ())),
            *self._cost_rows(),
            *(("Budget", line) for line in (self.budget.lines() if self.budget else ())),
            *self._npu_rows(),
            *self._float_rows(),
            *self._stage_rows(),
            *self._method_rows(),
        ]
        if with_warnings:
            rows += [("Warning", warning) for warning in self.warnings]
        return "\n".join([printable(title), "", *labelled_lines(rows)])

    def _quality_rows(self) -> Iterator[tuple[str, str]]:
        # Outputs that are decoded together, as boxes and their scores are, share a row.
        groups: list[tuple[list[str], OutputQuality]] = []
        for name, quality in self.outputs.items():
            shared = quality.task in ("detection", "keypoints")
            same = [
                names for names, one in groups if shared and (one.task, one.metric) == (quality.task, quality.metric)
            ]
            if same:
                same[0].append(name)
            else:
                groups.append(([name], quality))
        if len(groups) > _MOST_ROWS:
            groups.sort(key=lambda group: (group[1].task is None, group[1].sqnr_db))
        shown = _MOST_ROWS - (len(groups) > _MOST_ROWS)
        for names, quality in groups[:shown]:
            yield "Output", f"{listing(names)}: {quality.text()}"
        if rest := groups[shown:]:
            yield "Output", f"{len(rest)} more, at {min(one.sqnr_db for _, one in rest):.1f} dB or better"
        score = next((one.score for one in self.outputs.values() if one.score is not None), None)
        if self.accuracy is not None:
            yield "Accuracy", f"{self.accuracy.float_top1:.1%} -> {self.accuracy.quantized_top1:.1%} top-1"
        elif score is not None:
            yield "Accuracy", f"{score.name} {score.float_value:.3f} -> {score.quantized_value:.3f}, against the labels"

    def _cost_rows(self) -> Iterator[tuple[str, str]]:
        size, speed, kernels = self.size, self.speed, self.kernels
        change = ratio_text(size.float_bytes / size.quantized_bytes, "smaller", "larger")
        yield (
            "Size",
            f"{bytes_text(size.float_bytes)} -> {bytes_text(size.quantized_bytes)}, {change}; "
            f"{percent(size.integer_weight_share)} of weights are integers",
        )
        if speed is not None and speed.prefill and speed.decoding:
            for phase, what in ((speed.prefill, "prefill of"), (speed.decoding, "decoding one token after")):
                times = f"{phase.float_ms:.3g} ms -> {phase.quantized_ms:.3g} ms on one thread"
                yield "Speed", f"{what} {phase.tokens} tokens: {times}, {ratio_text(phase.speedup, 'faster', 'slower')}"
        elif speed is not None:
            change = ratio_text(speed.speedup, "faster", "slower")
            yield "Speed", f"{speed.float_ms:.3g} ms -> {speed.quantized_ms:.3g} ms on one thread, {change}"
        if (cost := self.footprint) is not None:
            yield from footprint_rows(cost)
        if kernels is not None:
            conversions = counted(kernels.conversions, "conversion")
            verb = "are planned" if self.verified_by == "estimate" else "ran" if self.verified_by else "run"
            yield ("Kernels", f"{kernels.integer_layers} of {kernels.layers} layers {verb} in integer; {conversions}")
            for kind, counts in (("integer", kernels.integer), ("float", kernels.float)):
                if counts:
                    yield ("Kernels", f"{kind}: {listing([f'{count} {name}' for name, count in counts.items()], 6)}")

    def _npu_rows(self) -> Iterator[tuple[str, str]]:
        if (npu := self.npu) is None:
            return
        left = listing([f"{count} {name}" for name, count in npu.cpu_operators.items()])
        placed = f"leaves {left} to the CPU" if npu.cpu_operators else "places every operator on it"
        yield "NPU", f"{npu.accelerator}: {npu.compiler} {placed}"
        if npu.cycles is not None:
            memory = f"{bytes_text(npu.sram_bytes or 0)} of SRAM and {bytes_text(npu.flash_bytes or 0)} of flash"
            yield "NPU", f"it estimates {npu.cycles:,} cycles, {memory}"

    def _float_rows(self) -> Iterator[tuple[str, str]]:
        for reason, names in list(self.left_in_float.items())[:_MOST_ROWS]:
            yield "In float", f"{listing(names, 2)}: {reason}"
        if len(self.left_in_float) > _MOST_ROWS:
            yield "In float", f"more, for {len(self.left_in_float) - _MOST_ROWS} other reasons (see --json)"

    def _stage_rows(self) -> Iterator[tuple[str, str]]:
        width = max((len(stage.name) for stage in self.stages), default=0)
        for stage in self.stages:
            change = "out of time" if stage.out_of_time else "nothing to change"
            if stage.error_after is not None:
                change = f"-> {100 * stage.error_after:.3g}%, {'kept' if stage.kept else 'rolled back'}"
                change += "" if stage.judged_by == "noise" else f" by {stage.judged_by}"
            noise = f"noise {100 * stage.error_before:.3g}%{',' if stage.error_after is None else ''}"
            yield "Stages", f"{stage.name:<{width}}  {noise} {change}, {stage.seconds:.1f} s"

    def _method_rows(self) -> Iterator[tuple[str, str]]:
        samples = self.samples
        if samples.calibration:
            held_out = f"{samples.verification:,} held out" if samples.held_out else "the same ones"
            if samples.shared:
                held_out = f"{samples.verification - samples.shared:,} held out and {samples.shared:,} of those"
            held_out = f"the {samples.verification:,} of the search" if self.tuning else held_out
            guard = f", {samples.guard:,} to validate the stages" if samples.guard else " and validate the stages"
            yield "Samples", f"{samples.calibration:,} to calibrate{guard if self.stages else ''}, {held_out} to verify"
        if samples.passed_over:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in samples.passed_over.items())
            yield "Samples", f"passed over {counted(sum(samples.passed_over.values()), 'file')}: {reasons}"
        if self.preprocessing:
            yield "Samples", f"read with {options_text(self.preprocessing)}"
        if self.minimum_runtime:
            yield "Needs", f"{self.minimum_runtime} or newer"
        yield "Run", f"{self.seconds:.1f} s; target {self.target}{'' if self.verified_by else f', on {self.runtime}'}"


def verified_text(verified_by: VerifiedBy | None, runtime: str) -> str:
    return {
        "file": f"the written file ran on {runtime}",
        "reference": f"by {runtime}, which has the same bits as the written file",
        "estimate": f"an estimate: the target's runtime did not run, and {runtime} stood in",
        None: "nothing was run",
    }[verified_by]
