"""One run from end to end: canonicalize, run an effort's steps, write, verify."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass

import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._backends.registry import find_backend, native_backend
from bittrue._data.samples import Samples
from bittrue._data.splits import Splits, split_samples
from bittrue._evaluation.equivalence import changed_outputs
from bittrue._evaluation.verification import verify
from bittrue._execution.session import Runner
from bittrue._execution.streams import with_float_state
from bittrue._graph.canonical import canonicalize
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.specs import Terms
from bittrue._readers.source import SourceModel
from bittrue._reports.outcome import Outcome, Written, summarize
from bittrue._reports.summary import Summary
from bittrue._steps.context import Context
from bittrue._steps.draft import UserStep
from bittrue._steps.efforts import run_effort
from bittrue._support.arrays import Tensors
from bittrue._support.progress import Progress
from bittrue._support.threads import meanwhile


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


def run_steps(job: Job) -> tuple[Outcome, Runner | None]:
    """Also gives the user's own model on its runtime, unless that lacks one of its operators."""
    source, progress = job.source, job.progress
    with meanwhile(lambda: job.backend.open_reference(source)) as loading:
        try:
            splits = split_job(job, loading.result)
            some = splits.calibration or splits.verification if splits else None
            model, terms = starting_point(source, job.recipe, job.backend, some)
            context = Context(
                terms, splits.calibration if splits else None, progress, job.seed, job.executor, deadline=job.deadline
            )
            with meanwhile(
                lambda: {} if terms.quantizers else _changed_outputs(source, loading.result(), model, some)
            ) as checking:
                state, splits, stages = run_effort(State(model), splits, context, job.effort, job.own_steps)
        finally:
            reference = loading.result()  # if the model is invalid, the runtime says best why
    return Outcome(source, terms, job.effort, splits, state, stages, checking.result()), reference


def split_job(job: Job, reference: Callable[[], Runner | None]) -> Splits | None:
    def prepare(samples: Samples) -> Samples:
        return with_float_state(samples, reference(), job.progress) if samples.links else samples

    return split_samples(job.data, job.evaluation, job.seed, prepare)


def starting_point(
    source: SourceModel, recipe: Recipe, backend: Backend, samples: Samples | None
) -> tuple[ir.Model, Terms]:
    shapes = {name: array.shape for name, array in next(samples.batches()).feeds.items()} if samples else {}
    model, quantizers = backend.prepare(canonicalize(source.model), shapes, recipe)
    return model, Terms(recipe, backend.target, quantizers, samples.links if samples else {})


def conclude(
    outcome: Outcome, reference: Runner | None, progress: Progress, started: float, baseline: Runner | None = None
) -> tuple[Summary, list[Tensors]]:
    """Write and verify. Errors are taken against `reference`, and speed against `baseline` if that is given.

    The last part is a few inputs for the self-test of a C file.
    """
    samples, backend = outcome.splits.verification if outcome.splits else None, find_backend(outcome.terms.target.name)
    if reference and samples:
        baseline = baseline or backend.open_baseline(outcome.source)
    with backend.build(outcome.state) as artifact:
        verification = (
            verify(artifact.deploy(), reference, baseline or reference, samples, progress) if reference else None
        )
        portability = artifact.portability()
    written = Written(
        artifact.bytes, verification, artifact.footprint(), backend.warnings + portability.warnings, portability
    )
    examples = [] if samples is None else backend.examples(outcome.state, samples)
    return summarize(outcome, written, time.perf_counter() - started), examples


def _changed_outputs(
    source: SourceModel, reference: Runner | None, model: ir.Model, samples: Samples | None
) -> dict[str, float]:
    if reference is None or samples is None:
        return {}
    native = native_backend(source).open_reference(source) if source.tflite else None
    return changed_outputs(native or reference, model, next(samples.batches()))
