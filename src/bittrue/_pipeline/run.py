"""The first part of a run: canonicalize the model, and run an effort's steps."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from bittrue._backends.backend import Backend
from bittrue._backends.file_format import OutputSpec
from bittrue._backends.registry import native_backend
from bittrue._data.samples.samples import Samples
from bittrue._data.samples.splits import Splits, split_samples
from bittrue._execution.running import owning_failures
from bittrue._execution.session import Runner
from bittrue._execution.streams import with_float_state
from bittrue._fitting.context import Context
from bittrue._graph.canonical.constants import HugeConstantError
from bittrue._graph.canonical.form import canonicalize
from bittrue._graph.core.access import name_of, static_shape
from bittrue._pipeline.efforts import run_effort
from bittrue._plan.device.front_end import attach_front_end
from bittrue._plan.device.full_integer import behind_cast
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.specs import PlanConstraints
from bittrue._readers.source import SourceModel
from bittrue._reports.run.outcome import Outcome
from bittrue._steps.custom import UserStep
from bittrue._support.errors import InputError
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import meanwhile
from bittrue._tasks.common.choices import TaskChoices
from bittrue._verification.equivalence import changed_outputs
from bittrue._verification.max_drop import MaxDrop
from bittrue._verification.preprocessing_check import preprocessing_problem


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
    tasks: TaskChoices = field(default_factory=TaskChoices)
    max_drop: MaxDrop = field(default_factory=MaxDrop)
    splits: Splits | None = None  # in place of `data` and `evaluation`, where the samples come divided
    has_default_formats: bool = False  # the recipe states them for the target, and not for the user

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
    odd_samples = preprocessing_problem(lambda: model, splits.fitting_verification) if splits and reference else None
    changed = checking.result()
    outcome = Outcome(source, constraints, job.effort, splits, state, stages, changed)
    return replace(outcome, tasks=job.tasks, odd_samples=odd_samples, max_drop=job.max_drop), reference


def split_job(job: Job, reference: Callable[[], Runner | None]) -> Splits | None:
    def prepare(samples: Samples) -> Samples:
        return with_float_state(samples, reference(), job.progress) if samples.is_stream else samples

    splits = job.splits or split_samples(job.data, job.evaluation, job.seed, prepare)
    if splits is None or splits.calibration is None or not job.backend.restores_free_axes:
        return splits
    return replace(splits, calibration=splits.calibration.at_sizes(_shapes(splits.calibration)))


def _shapes(samples: Samples) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in next(samples.batches()).feeds.items()}


def starting_point(
    source: SourceModel, recipe: Recipe, backend: Backend, samples: Samples | None
) -> tuple[ir.Model, PlanConstraints]:
    shapes = _shapes(samples) if samples else {}
    model = source.model if source.language else canonicalize(source.model)
    parts = source.parts or (samples and backend.split_front_end(model, samples, recipe))
    if parts:
        front_end, network = parts
        model, quantizers = backend.prepare(network, {name_of(network.graph.inputs[0]): (*front_end.shape,)}, recipe)
        features, port = model.graph.inputs[0], source.model.graph.inputs[0]
        name = name_of(port)
        attach_front_end(model, front_end, name, shapes.get(name) or static_shape(port))
        renamed = {name_of(features): name_of(behind_cast(model.graph.inputs[0]))}
        return model, PlanConstraints(recipe, backend.target, {renamed.get(k, k): one for k, one in quantizers.items()})
    if samples:
        backend.specialize(model, samples, recipe)
    model, quantizers = backend.prepare(model, shapes, recipe)
    quantizers |= backend.adapt_inputs(model, samples, recipe) if samples else {}
    return model, PlanConstraints(recipe, backend.target, quantizers, samples.state_map if samples else {})


def _changed_outputs(
    source: SourceModel, reference: Runner | None, model: ir.Model, samples: Samples | None
) -> dict[str, float]:
    if reference is None or samples is None or source.language:
        return {}
    native = native_backend(source).open_reference(source) if source.tflite else None
    return changed_outputs(native or reference, model, next(samples.batches()))
