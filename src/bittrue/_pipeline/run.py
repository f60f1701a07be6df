"""One run from end to end: canonicalize, run an effort's steps, write, verify."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._backends.file_format import OutputSpec
from bittrue._backends.registry import find_backend, native_backend
from bittrue._backends.weight_share import integer_weight_share
from bittrue._data.samples.samples import Samples
from bittrue._data.samples.splits import Splits, split_samples
from bittrue._execution.running import owning_failures
from bittrue._execution.session import Runner
from bittrue._execution.streams import with_float_state
from bittrue._fitting.context import Context
from bittrue._fitting.remedies import Remedy, try_remedies
from bittrue._graph.canonical.constants import HugeConstantError
from bittrue._graph.canonical.form import canonicalize
from bittrue._pipeline.efforts import run_effort
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.specs import PlanConstraints
from bittrue._readers.source import SourceModel
from bittrue._reports.run.outcome import Outcome, Written, summarize
from bittrue._reports.run.verdict import decisive_finding
from bittrue._reports.summary import Summary
from bittrue._steps.custom import UserStep
from bittrue._steps.registry import EFFORTS
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import meanwhile
from bittrue._verification.equivalence import changed_outputs
from bittrue._verification.further_samples import score_further_samples
from bittrue._verification.judging import TaskHints
from bittrue._verification.per_sample import per_sample_findings
from bittrue._verification.preprocessing_check import preprocessing_problem
from bittrue._verification.verdict import Cause, Finding
from bittrue._verification.verification import Verification, verify


@dataclass(frozen=True)
class Job:
    source: SourceModel
    data: Samples | None
    evaluation: Samples | None
    recipe: Recipe
    backend: Backend
    effort: str
    own_steps: Sequence[UserStep]
    seed: int
    progress: Progress
    started: float
    executor: Executor | None = None
    deadline: float | None = None
    tasks: Mapping[str, str] = field(default_factory=dict)  # that the user named

    @cached_property
    def output(self) -> OutputSpec:
        return self.backend.output_spec(self.recipe)


def run_steps(job: Job) -> tuple[Outcome, Runner | None]:
    """Run the effort's steps. Also returns the user's model on its runtime, or None if that cannot run it."""
    source, progress = job.source, job.progress
    with meanwhile(lambda: job.backend.open_reference(source)) as loading:
        try:
            splits = split_job(job, loading.result)
            some = splits.calibration or splits.verification if splits else None
            model, constraints = starting_point(source, job.recipe, job.backend, some)
            context = Context(
                constraints,
                splits.calibration if splits else None,
                progress,
                job.seed,
                job.executor,
                deadline=job.deadline,
                tasks=job.tasks,
            )
            with (
                owning_failures(model, loading.result),
                meanwhile(
                    lambda: {} if constraints.quantizers else _changed_outputs(source, loading.result(), model, some)
                ) as checking,
            ):
                try:
                    state, splits, stages = run_effort(State(model), splits, context, job.effort, job.own_steps)
                except InputError:
                    raise
                except ValueError:
                    checking.result()  # old runtimes find sizes that do not match only when they run the model
                    raise
        except HugeConstantError:
            raise  # of which old runtimes say only that memory ran out
        except BaseException:
            loading.result()  # if the model is invalid, the runtime says best why
            raise
        reference = loading.result()
    odd_samples = preprocessing_problem(lambda: model, splits.verification) if splits and reference else None
    return Outcome(
        source, constraints, job.effort, splits, state, stages, checking.result(), job.tasks, odd_samples
    ), reference


def split_job(job: Job, reference: Callable[[], Runner | None]) -> Splits | None:
    def prepare(samples: Samples) -> Samples:
        return with_float_state(samples, reference(), job.progress) if samples.is_stream else samples

    return split_samples(job.data, job.evaluation, job.seed, prepare)


def starting_point(
    source: SourceModel, recipe: Recipe, backend: Backend, samples: Samples | None
) -> tuple[ir.Model, PlanConstraints]:
    shapes = {name: array.shape for name, array in next(samples.batches()).feeds.items()} if samples else {}
    model = canonicalize(source.model)
    if samples:
        backend.specialize(model, samples)
    model, quantizers = backend.prepare(model, shapes, recipe)
    quantizers |= backend.adapt_inputs(model, samples, recipe) if samples else {}
    return model, PlanConstraints(recipe, backend.target, quantizers, samples.state_map if samples else {})


def conclude(
    outcome: Outcome,
    reference: Runner | None,
    progress: Progress,
    started: float,
    baseline: Runner | None = None,
    *,
    advise: bool = True,
) -> Summary:
    """Write and verify. Errors are taken against `reference`, and speed against `baseline` if that is given.

    To `advise`, wider formats are tried on a result that is not good.
    """
    samples, backend = (
        outcome.splits.verification if outcome.splits else None,
        find_backend(outcome.constraints.target.name),
    )
    if reference and samples:
        baseline = baseline or backend.open_baseline(outcome.source)
    hints = TaskHints(outcome.source.model, outcome.tasks)
    output = backend.output_spec(outcome.constraints.recipe)
    with output.file_format.build(outcome.state) as artifact:
        verification, findings = None, list[Finding]()
        if reference:
            deployed = artifact.deploy()
            verification = verify(deployed, reference, baseline or reference, samples, hints, progress)
            if outcome.splits and (judgement := verification.judgement):
                models = reference, deployed.runner
                score_further_samples(judgement, outcome.splits, *models, outcome.max_drop, progress)
                findings = judgement.findings(outcome.max_drop)
                findings += per_sample_findings(judgement, outcome.splits, *models, outcome.max_drop, progress)
            del deployed  # its session holds the file open, and as much memory as the model
        portability = artifact.portability()
        share = artifact.weight_share() if artifact.weight_share else integer_weight_share(backend.lower(outcome.state))
    compiled = output.budget_format.compile_and_run(outcome.state, samples, output.device.cpu)
    runs = ((output.budget_format.payload, compiled), (artifact.payload, verification))
    formats_run = [name for name, ran in runs if ran and ran.verified_by == "file"]
    if compiled and verification:
        ran = [verification.runtime] * (verification.verified_by == "file" or not compiled.runtime)
        runtime = ", and on ".join([*ran, *filter(None, [compiled.runtime])])
        verification = replace(verification, runtime=runtime, verified_by=compiled.verified_by)
    calibration = outcome.splits.calibration if outcome.splits else None
    is_calibrated = calibration is not None and bool(outcome.constraints.recipe.widest_activations)
    finding = decisive_finding(verification, findings, calibration_alike=is_calibrated and _are_identical(calibration))
    remedies = _remedies(outcome, verification, finding, progress) if advise else []
    if outcome.splits and outcome.splits.loud and not finding.cause and not any(one.helps for one in remedies):
        finding = replace(finding, cause=Cause.LOUD_AND_QUIET)
    written = Written(
        artifact.bytes,
        verification,
        compiled.footprint if compiled else artifact.footprint(),
        backend.warnings + artifact.warnings + portability.warnings + (compiled.warnings if compiled else ()),
        portability,
        share,
        findings,
        finding,
        remedies,
    )
    summary = summarize(outcome, written, time.perf_counter() - started)
    return replace(summary, formats_run=formats_run) if len(backend.formats) > 1 else summary


def _are_identical(samples: Samples | None) -> bool:
    if samples is None or len(samples) < 2:
        return False
    batches = samples.batches()
    first = next(batches).feeds
    return len(samples) > len(next(samples.batches()).rows) and all(
        np.array_equal(array, batch.feeds[name]) for batch in batches for name, array in first.items()
    )


def _remedies(
    outcome: Outcome, verification: Verification | None, finding: Finding, progress: Progress
) -> list[Remedy]:
    """Try wider formats on a poor post-training result. A model from QAT keeps the formats it was trained in."""
    splits, judgement = outcome.splits, verification.judgement if verification else None
    is_open = finding.grade in ("degraded", "broken") and outcome.effort in EFFORTS and not outcome.odd_samples
    if not is_open or finding.task is None or splits is None or judgement is None:
        return []
    context = Context(outcome.constraints, splits.calibration, Progress(), 0)
    with progress.stage("Trying wider formats"):
        return try_remedies(outcome.state, context, finding.task, judgement.first, splits.verification)


def _changed_outputs(
    source: SourceModel, reference: Runner | None, model: ir.Model, samples: Samples | None
) -> dict[str, float]:
    if reference is None or samples is None:
        return {}
    native = native_backend(source).open_reference(source) if source.tflite else None
    return changed_outputs(native or reference, model, next(samples.batches()))
