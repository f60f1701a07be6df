"""Build a trial's model from the first run's graph and statistics, in this process or on a worker."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bittrue._backends.registry import find_backend
from bittrue._data.samples.packing import PackedSamples
from bittrue._data.samples.splits import Splits
from bittrue._execution.running import open_user_model
from bittrue._fitting.context import Context
from bittrue._graph.patterns.quantizers import PresetQuantizer
from bittrue._guard.noise import Stage
from bittrue._pipeline.run import Job
from bittrue._pipeline.search.trial import build_trial
from bittrue._plan.plan import State
from bittrue._plan.recipe import read_recipe
from bittrue._plan.runfile import read_run, write_run
from bittrue._plan.specs import PlanConstraints
from bittrue._reports.run.outcome import Outcome
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress
from bittrue._support.process.workers import remote_map
from bittrue._tasks.common.choices import TaskChoices
from bittrue._tuning.history.schema import QUANTIZED
from bittrue._tuning.history.workdir import Workdir
from bittrue._tuning.metrics import TuningMetric
from bittrue._tuning.start import mixed_precision


@dataclass(frozen=True)
class BuiltTrial:
    state: State
    stages: list[Stage]
    scores: Array | None = None  # where a worker has taken them


@dataclass(frozen=True)
class _TrialRequest:
    """All that a worker needs to build a trial. With a built-in metric it scores the model too."""

    start: bytes
    calibration: PackedSamples
    guard: PackedSamples
    evaluation: PackedSamples | None
    metric: TuningMetric | None
    recipe: dict[str, Any]
    target: str
    quantizers: dict[str, PresetQuantizer]
    effort: str
    seed: int
    tables: dict[str, Any]
    tasks: TaskChoices


def _build_on_worker(request: _TrialRequest) -> tuple[bytes, list[Stage], Array | None]:
    start, calibration, scores = _unpacked(request.start), request.calibration.unpack(), None
    constraints = PlanConstraints(
        read_recipe(request.recipe), find_backend(request.target).target, request.quantizers, calibration.state_map
    )
    splits = Splits(calibration, calibration, False, guard=request.guard.unpack())
    context = Context(constraints, calibration, Progress(), request.seed, tasks=request.tasks)
    built = BuiltTrial(*build_trial(start, splits, context, request.effort, request.tables))
    if request.metric is not None and request.evaluation is not None:
        with find_backend(request.target).build(built.state) as written:
            scores = request.metric.scores(
                written.deploy().runner, open_user_model(start.model, "the model"), request.evaluation.unpack()
            )
    return _packed(built.state), built.stages, scores


def _packed(state: State) -> bytes:
    with tempfile.TemporaryDirectory(prefix="bittrue-") as folder:
        write_run(path := Path(folder, "state.bittrue"), state, {})
        return path.read_bytes()


def _unpacked(content: bytes) -> State:
    with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "state.bittrue")).write_bytes(content)
        return read_run(path)[0]


@dataclass
class TrialBuilder:
    """Builds trials in this process, or on the job's executor if it has one."""

    job: Job
    start: Outcome
    splits: Splits
    context: Context
    metric: TuningMetric
    workdir: Workdir

    def build(self, recipes: Sequence[dict[str, Any]]) -> Iterator[BuiltTrial]:
        job, start, known = self.job, self.start.state, self.workdir.history.start
        assert known is not None
        if recipes == [mixed_precision(enabled=True)] and (quantized := self.workdir.load(QUANTIZED)) is not None:
            yield BuiltTrial(quantized, known.fallback_stages or [])
        elif recipes == [{}]:
            yield BuiltTrial(start, [])
        elif job.executor is None:
            yield from (BuiltTrial(*build_trial(start, self.splits, self.context, job.effort, one)) for one in recipes)
        else:
            requests = (replace(self._request, tables=tables) for tables in recipes)
            for state, stages, scores in remote_map(job.executor, _build_on_worker, requests):
                yield BuiltTrial(_unpacked(state), stages, scores)

    @cached_property
    def _request(self) -> _TrialRequest:
        job, splits, metric = self.job, self.splits, self.metric
        assert splits.calibration is not None
        samples = PackedSamples.of(splits.calibration), PackedSamples.of(splits.guard or splits.calibration)
        evaluation = PackedSamples.of(splits.verification) if metric.function is None else None
        quantizers = dict(self.start.constraints.quantizers)
        return _TrialRequest(
            _packed(self.start.state),
            *samples,
            evaluation,
            metric if evaluation else None,
            job.recipe.to_dict(),
            job.backend.target.name,
            quantizers,
            job.effort,
            job.seed,
            {},
            job.tasks,
        )
