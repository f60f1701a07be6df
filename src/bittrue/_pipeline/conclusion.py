"""Write a run's model, run the file, and judge it."""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from bittrue._backends.backend import Backend
from bittrue._backends.deployment import Deployment, Timed
from bittrue._backends.registry import find_backend
from bittrue._backends.weight_share import integer_weight_share
from bittrue._data.samples.samples import Samples
from bittrue._execution.session import Runner, RuntimeRefusalError
from bittrue._pipeline.speed import float_state
from bittrue._reports.run.outcome import Outcome, Written, summarize
from bittrue._reports.run.verdict import decisive_finding
from bittrue._reports.summary import Summary
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress
from bittrue._support.process.tools import ToolError
from bittrue._verification.further_samples import score_further_samples
from bittrue._verification.judging import TaskHints
from bittrue._verification.per_sample import per_sample_findings
from bittrue._verification.verdict import Cause, Finding
from bittrue._verification.verification import Verification, verify

_MOST_FOR_A_TRIAL = 1000  # verification samples


def conclude(
    outcome: Outcome, reference: Runner | None, progress: Progress, started: float, baseline: Runner | None = None
) -> Summary:
    return summarize(outcome, write_and_verify(outcome, reference, progress, baseline), time.perf_counter() - started)


def write_and_verify(
    outcome: Outcome, reference: Runner | None, progress: Progress, baseline: Runner | None = None
) -> Written:
    """Errors are taken against `reference`, and speed against `baseline` if that is given."""
    samples = outcome.splits.verification if outcome.splits else None
    backend = find_backend(outcome.constraints.target.name)
    if reference and samples:
        baseline = baseline or backend.open_baseline(outcome.source)
    output = backend.output_spec(outcome.constraints.recipe)
    with output.file_format.build(outcome.state) as artifact:
        verification, findings = None, list[Finding]()
        if reference:
            deployed = artifact.deploy()
            if samples and baseline is None and deployed.timed and not deployed.timed_float:
                deployed = replace(deployed, timed_float=_timed_in_float(outcome, backend, samples))
            verification, findings = _judge(outcome, deployed, reference, baseline or reference, progress)
            if deployed.benchmark is not None:
                with progress.stage("Measuring the speed"), suppress(ToolError):  # the float file may not fit in memory
                    prefill, _ = phases = deployed.benchmark(outcome.source.files[0])
                    seconds = prefill.float_ms / 1000, prefill.quantized_ms / 1000
                    verification = replace(verification, seconds=seconds, phases=phases)
            del deployed  # its session holds the file open
        portability = artifact.portability()
        share = artifact.weight_share() if artifact.weight_share else integer_weight_share(backend.lower(outcome.state))
    compiled = output.budget_format.compile_and_run(outcome.state, samples, output.device.cpu)
    runs = ((output.budget_format.payload, compiled), (artifact.payload, verification))
    formats_run = [name for name, ran in runs if ran and ran.verified_by == "file"]
    if compiled and verification:
        ran = [verification.runtime] * (verification.verified_by == "file" or not compiled.runtime)
        runtime = ", and on ".join([*ran, *filter(None, [compiled.runtime])])
        verification = replace(verification, runtime=runtime, verified_by=compiled.verified_by)
    return Written(
        compiled.footprint.flash_bytes if compiled and output.file_format.is_compiled else artifact.bytes,
        verification,
        compiled.footprint if compiled else artifact.footprint(),
        backend.warnings + artifact.warnings + portability.warnings + (compiled.warnings if compiled else ()),
        portability,
        share,
        findings,
        _decisive(outcome, verification, findings),
        formats_run if len(backend.formats) > 1 else None,
        artifact.layouts,
    )


def _timed_in_float(outcome: Outcome, backend: Backend, samples: Samples) -> Timed | None:
    with suppress(InputError, RuntimeRefusalError):  # the target lacks a float kernel
        return backend.timed_in_float(outcome.source, partial(float_state, outcome.source, backend, samples))
    return None


def finding_of(outcome: Outcome, reference: Runner) -> Finding:
    """What would decide the verdict. Nothing is timed or compiled."""
    assert outcome.splits is not None
    splits = replace(outcome.splits, verification=outcome.splits.verification.at_most(_MOST_FOR_A_TRIAL))
    output = find_backend(outcome.constraints.target.name).output_spec(outcome.constraints.recipe)
    with output.file_format.build(outcome.state) as artifact:
        deployed = replace(artifact.deploy(), timed=None, unfused=None)
        verification, findings = _judge(replace(outcome, splits=splits), deployed, reference, reference, Progress())
        del deployed  # its session holds the file open
    return _decisive(outcome, verification, findings)


def _judge(
    outcome: Outcome, deployed: Deployment, reference: Runner, baseline: Runner, progress: Progress
) -> tuple[Verification, list[Finding]]:
    splits, max_drop, hints = outcome.splits, outcome.max_drop, TaskHints(outcome.source.model, outcome.tasks)
    verification = verify(deployed, reference, baseline, splits.verification if splits else None, hints, progress)
    if splits is None or (judgement := verification.judgement) is None:
        return verification, []
    score_further_samples(judgement, splits, reference, deployed.runner, max_drop, progress)
    overlooked = per_sample_findings(judgement, splits, reference, deployed.runner, max_drop, progress)
    return verification, [*judgement.findings(max_drop), *overlooked]


def _decisive(outcome: Outcome, verification: Verification | None, findings: list[Finding]) -> Finding:
    calibration = outcome.splits.calibration if outcome.splits else None
    is_calibrated = calibration is not None and bool(outcome.constraints.recipe.widest_activations)
    found = decisive_finding(verification, findings, calibration_alike=is_calibrated and _are_identical(calibration))
    has_loud = outcome.splits is not None and outcome.splits.loud is not None
    return replace(found, cause=Cause.LOUD_AND_QUIET) if has_loud and not found.cause else found


def _are_identical(samples: Samples | None) -> bool:
    if samples is None or len(samples) < 2:
        return False
    batches = samples.batches()
    first = next(batches).feeds
    return len(samples) > len(next(samples.batches()).rows) and all(
        np.array_equal(array, batch.feeds[name]) for batch in batches for name, array in first.items()
    )
