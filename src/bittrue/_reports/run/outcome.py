"""Assemble the summary of a finished run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from bittrue._backends.deployment import Layout, Portability
from bittrue._data.samples.splits import Splits
from bittrue._execution.session import runtime_name
from bittrue._guard.noise import Stage
from bittrue._plan.plan import Origin, State
from bittrue._plan.specs import PlanConstraints
from bittrue._readers.source import SourceModel
from bittrue._reports.run import figures, warnings
from bittrue._reports.run.verdict import Remedy, advice_for, labels_confirm_preprocessing, verdict_of
from bittrue._reports.summary import Attempt, SampleCounts, Size, Summary
from bittrue._support.errors import counted
from bittrue._support.files.private_paths import distinct_bare_names, without_folders
from bittrue._tasks.common.choices import TaskChoices
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.verdict import Finding
from bittrue._verification.verification import Verification
from bittrue._writers.c.files import Footprint


@dataclass(frozen=True)
class Written:
    """The size, cost and verification of the written model."""

    bytes: int
    verification: Verification | None  # None if the runtime cannot run the model
    footprint: Footprint | None
    warnings: tuple[str, ...]  # of its backend
    portability: Portability
    integer_weight_share: float
    findings: Sequence[Finding]  # of each task
    finding: Finding  # that decides the verdict
    formats_run: list[str] | None
    layouts: Sequence[Layout] = ()
    remedies: Sequence[Remedy] | None = None  # that were tried on it; None where no advice is given


@dataclass(frozen=True)
class Outcome:
    """The result of the quantization steps, or of training, before it is written."""

    source: SourceModel
    constraints: PlanConstraints
    effort: str
    splits: Splits | None
    state: State
    stages: list[Stage]
    changed_outputs: Mapping[str, float]  # SQNR of the canonical float graph, where it differs
    tasks: TaskChoices = field(default_factory=TaskChoices)
    odd_samples: str | None = None  # how they are unlike what the model expects
    max_drop: MaxDrop = field(default_factory=MaxDrop)
    search: list[Attempt] = field(default_factory=list)
    integer_speedup: float | None = None  # as estimated, if activations stay float because it is too small


def summarize(run: Outcome, written: Written, seconds: float) -> Summary:
    splits, verification = run.splits, written.verification
    comparison = verification and verification.comparison
    samples, judges = SampleCounts(), verification.judgement.judges if verification and verification.judgement else []
    if splits is not None:
        calibrated, verified = len(splits.calibration or ()), len(splits.verification) if comparison else 0
        guarding = len(splits.guard or ()) if splits.guard_held_out else 0
        samples = SampleCounts(
            calibrated,
            verified,
            splits.held_out and not splits.shared,
            dict(zip(distinct_bare_names([*splits.left_out]), splits.left_out.values(), strict=True)),
            guarding,
            splits.remarks.counts(),
            splits.shared if verified else 0,
            distinct_bare_names([*map(splits.loud.name, splits.loud.rows)] if splits.loud else []),
            max((judge.samples for judge in judges), default=0),
            max((judge.optimism.ratio for judge in judges), default=1.0),
        )
    size = Size(run.source.size, written.bytes, written.integer_weight_share)
    odd_samples = None if labels_confirm_preprocessing(verification) else run.odd_samples
    advice = advice_for(written.finding, written.findings, written.remedies, was_searched=len(run.search) > 1)
    verdict = verdict_of(written.finding, advice, odd_samples)
    outputs = figures.output_qualities(verification, written.findings)
    notices = [*filter(None, [odd_samples]), *warnings.verdict_warnings(written.finding, verdict)]
    summary = Summary(
        model=run.source.name,
        target=run.constraints.target.name,
        runtime=verification.runtime if verification else runtime_name(),
        effort=run.effort,
        weights=run.constraints.recipe.weights.description,
        activations=run.constraints.recipe.activations.description,
        preprocessing=splits.verification.preprocessing.to_dict() if splits else {},
        samples=samples,
        outputs=outputs,
        accuracy=figures.accuracy_of(outputs),
        size=size,
        speed=figures.speed_of(verification) if verification else None,
        kernels=verification.kernels if verification else None,
        left_in_float=figures.left_in_float(run.state),
        warnings=[*notices, *_warnings(run, written, samples, size)],
        seconds=seconds,
        stages=run.stages,
        footprint=written.footprint,
        verdict=verdict.grade,
        verdict_reason=verdict.reason,
        verified_by=verification.verified_by if verification and comparison else None,
        minimum_runtime=written.portability.minimum_runtime,
        npu=written.portability.npu,
        formats_run=written.formats_run,
        integer_providers=written.portability.integer_providers(verification.kernels) if verification else [],
        contrib_operators=[*written.portability.contrib_operators],
        search=run.search,
        layouts=[*written.layouts],
    )
    return _shareable(summary)


def _shareable(summary: Summary) -> Summary:
    """Remove folders from paths, since summaries end up in run files and reports that users share."""
    options = {key: without_folders(one) if isinstance(one, str) else one for key, one in summary.preprocessing.items()}
    return replace(
        summary,
        model=without_folders(summary.model),
        preprocessing=options,
        warnings=[*map(without_folders, summary.warnings)],
        verdict_reason=without_folders(summary.verdict_reason),
    )


def _warnings(run: Outcome, written: Written, samples: SampleCounts, size: Size) -> Iterator[str]:
    verification = written.verification
    if not size.integer_weight_share:
        yield "Nothing was quantized: the model has no float weights, or all of them were skipped."
    if verification is None:
        yield (
            "The result was not verified, because ONNX Runtime has no kernel for an operator of the model. "
            "Layers after that operator could not be calibrated. Test the file on your own runtime."
        )
    elif run.splits is None:
        yield "Accuracy and speed were not measured, because there were no samples. Add --eval."
    for name, decibels in run.changed_outputs.items():
        yield (
            f"Output {name!r} already differs ({decibels:.0f} dB) after conversion to ONNX opset 21 and float32, "
            "before any quantization. Export the model again at that opset."
        )
    if run.integer_speedup is not None:
        yield (
            f"Activations stay float, so the model gains only size: integer kernels would run at about "
            f"{run.integer_speedup:.2f} times float's speed on this CPU. For a phone, an NPU or another CPU on which "
            "they are faster, give --activations int8."
        )
    yield from written.warnings
    specs = run.state.plan.specs
    if again := [
        name for name in run.constraints.quantizers if name in specs and specs[name].origin is Origin.OBSERVED
    ]:
        yield (
            f"{counted(len(again), 'tensor')} came pre-quantized in a form that {run.constraints.target.name} cannot "
            "keep, and had to be quantized again. Start from the float model if you have it."
        )
    yield from warnings.sample_warnings(samples)
    if run.splits is not None:
        yield from run.splits.remarks.warnings()
        yield from warnings.preprocessing_warnings(run.splits)
    if verification is not None and size.integer_weight_share:
        yield from warnings.verification_warnings(run.state, verification)
        integer = verification.kernels.integer_layers > 0
        if specs and run.constraints.target.runs_on_host:
            yield from warnings.benefit_warnings(size, figures.speed_of(verification), computes_in_integer=integer)
