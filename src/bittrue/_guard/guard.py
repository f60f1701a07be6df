"""The guard: keep a step's result only if a task metric improves or, where those are tied, the noise falls."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from bittrue._backends.backend import Backend
from bittrue._data.samples.samples import Samples
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.watched_tensors import cache_outputs
from bittrue._guard.noise import NoiseMeter, OutputHook, Stage, mean_ratios
from bittrue._guard.task_meter import TaskMeter
from bittrue._numerics.metrics import noise_ratio
from bittrue._plan.plan import State
from bittrue._support.arrays import Array
from bittrue._tasks.task import Task
from bittrue._verification.judging import TaskHints
from bittrue._verification.scoring import CONFIDENCE, probability_of_less_error, resampled
from bittrue._verification.verdict import FEWEST_SAMPLES, grade_of

# The thresholds are heuristic, unless a reason is given.
_ENOUGH_SAMPLES = 24  # if fewer are held out and the comparison is inconclusive, calibration samples are added
_NEGLIGIBLE_CHANGE = 0.05  # of the noise (0.2 dB); a smaller change is not worth further samples
_LIKELY = 0.8  # a metric that contradicts the noise with this probability is worth further samples
_STANDARD_ERRORS = 2.5  # Student's t at 95%, for about six samples
_NEGLIGIBLE_NOISE = 0.1  # of the mean; added to each stretch of a stream, so that quiet ones count little
_ACCEPTABLE_NOISE = noise_ratio(25)  # of a single sample; the default goal of mixed precision
_CLEAR_CHANGE = 2.0  # factor in the noise of a single sample
_LOUD = "loud_samples"  # for `Stage.judged_by`


def harms_a_sample(before: Array, after: Array) -> bool:
    """Whether the worst sample's noise grows clearly, to an unacceptable level. Both are [batch, part]."""
    return _worst(after) > max(_ACCEPTABLE_NOISE, _CLEAR_CHANGE * _worst(before))


def _worst(noise: Array) -> float:
    return float(mean_ratios(noise.T).max(initial=0))


def noise_by_sample(meter: NoiseMeter, backend: Backend, state: State, hook: OutputHook | None = None) -> Array:
    """Measure a whole plan, with the target's own arithmetic if the back end can run it."""
    candidate = backend.open_candidate(state, meter.watched) or backend.lower(state, meter.watched)
    return meter.by_sample(candidate, backend.optimization, hook=hook)


def error_of(meter: NoiseMeter, backend: Backend, state: State) -> float:
    return float(mean_ratios(noise_by_sample(meter, backend, state)).mean()) if meter.has_signal else 0.0


@dataclass(frozen=True)
class Measurement:
    noise: Array  # [batch, part]
    tallies: list[Array]  # for each task, [batch, sum]

    @property
    def error(self) -> float:
        return float(mean_ratios(self.noise).mean())


class CandidateEvaluator:
    """Measures the noise and the tasks' metrics of a state, in one run of its samples."""

    def __init__(
        self, hints: TaskHints, watched: Sequence[str], samples: Samples, seed: int, tasks: Sequence[Task[Any]] | None
    ) -> None:
        """If `tasks` is None, they are detected from the float model's outputs."""
        self._tasks, ignored = TaskMeter(samples), {*samples.state_outputs, *cache_outputs(hints.model)}
        ignored.difference_update(hints.chosen.by_output)
        names = [name for name in map(name_of, hints.model.graph.outputs) if name not in ignored]
        hook = OutputHook(names, self._tasks.record_float) if tasks is None or tasks else None
        self.meter = NoiseMeter(hints.model, watched, samples, seed, hook)
        self._tasks.decode_float(hints, tasks)
        self.tasks = self._tasks.tasks
        self.stretches = [len(list(one.shards(1))) for one in samples.stretches()] if samples.is_stream else []

    def measure(self, backend: Backend, state: State) -> Measurement:
        tallies: dict[int, list[Array]] = {}
        names = [name for task in self.tasks for name in task.outputs]
        hook = OutputHook(names, partial(self._tasks.tally, into=tallies)) if names else None
        return Measurement(noise_by_sample(self.meter, backend, state, hook), self._tasks.stacked(tallies))


class Guard:
    def __init__(
        self,
        state: State,
        evaluator: CandidateEvaluator,
        backend: Backend,
        tolerance: float,
        more: Callable[[int], CandidateEvaluator] | None,
    ) -> None:
        """`more(count)` makes an evaluator on that many further samples."""
        self._evaluator, self._backend, self._tolerance, self._more = evaluator, backend, tolerance, more
        self.state, self._measurements = state, [evaluator.measure(backend, state)]
        self._loud_meter: NoiseMeter | None = None
        self._loud_noise: Array = np.zeros((0, 0))
        self.stages: list[Stage] = []
        self.rejected: tuple[State, float] | None = None  # the last candidate, if it was rolled back, and its error

    def protect(self, loud: NoiseMeter) -> None:
        """From now on, reject a step that harms one of these outlier samples, whatever the others gain."""
        self._loud_meter = loud if loud.has_signal else None
        self._loud_noise = self._measure_loud(self.state)

    @property
    def error(self) -> float:
        return self._measurements[0].error

    @property
    def fails_a_task(self) -> bool:
        """Whether a task metric is significantly below the grade good, or an outlier sample is too noisy."""
        if _worst(self._loud_noise) > _ACCEPTABLE_NOISE:
            return True
        for task, tallies in zip(self._evaluator.tasks, self._measurements[0].tallies, strict=True):
            if len(tallies) >= FEWEST_SAMPLES and task.why_uninformative(tallies.sum(axis=0)) is None:
                best = task.sign * np.quantile(task.sign * resampled(task, tallies), CONFIDENCE)
                if grade_of(task, best) != "good":
                    return True
        return False

    def attempt(self, name: str, step: Callable[[State], State]) -> bool:
        """Run a step, and return whether its result is kept. States are immutable, so a rollback costs nothing."""
        started, before, candidate = time.perf_counter(), self.error, step(self.state)
        if candidate is self.state:
            self.rejected = None
            self.stages.append(Stage(name, before, None, False, time.perf_counter() - started))
            return False
        measurements = [self._evaluator.measure(self._backend, candidate)]
        loud_noise = self._measure_loud(candidate)
        loud_are_worse = _worst(loud_noise) > _CLEAR_CHANGE * measurements[0].error
        if loud_are_worse and harms_a_sample(self._loud_noise, loud_noise):
            kept, judge, is_clear = False, _LOUD, True
        elif harms_a_sample(loud_noise, self._loud_noise) and measurements[0].error <= max(_ACCEPTABLE_NOISE, before):
            kept, judge, is_clear = True, _LOUD, True
        else:
            kept, judge, is_clear = self._compare(measurements)
        if not is_clear and self._further is not None:
            self._measurements[1:] = self._measurements[1:] or [self._further.measure(self._backend, self.state)]
            measurements.append(self._further.measure(self._backend, candidate))
            kept, judge, _ = self._compare(measurements)
        if kept:
            self.state, self._measurements, self._loud_noise = candidate, measurements, loud_noise
        after, seconds = measurements[0].error, time.perf_counter() - started
        self.rejected = None if kept else (candidate, after)
        samples = sum(len(one.noise) for one in measurements)
        self.stages.append(Stage(name, before, after, kept, seconds, judged_by=judge, samples=samples))
        return kept

    def _measure_loud(self, state: State) -> Array:
        """Weak channels are left out: in one or two samples, any value near zero would pass for one."""
        if (meter := self._loud_meter) is None:
            return self._loud_noise
        return noise_by_sample(meter, self._backend, state)[:, [not weak for _, weak in meter.parts]]

    @cached_property
    def _further(self) -> CandidateEvaluator | None:
        lacking = _ENOUGH_SAMPLES - len(self._measurements[0].noise)
        evaluator = self._more(lacking) if self._more is not None and lacking > 0 else None
        return evaluator if evaluator is not None and evaluator.meter.has_signal else None

    def _compare(self, candidate: Sequence[Measurement]) -> tuple[bool, str, bool]:
        """Whether the candidate is better, the measure that decided, and whether that is conclusive."""
        sides, tolerance = (self._measurements[: len(candidate)], candidate), self._tolerance
        winner, chances = None, []
        for at, task in enumerate(self._evaluator.tasks):
            parts = [[one.tallies[at] for one in side if len(one.tallies[at])] for side in sides]
            if sum(map(len, parts[0])) >= FEWEST_SAMPLES:
                before, after = map(np.concatenate, parts)
                if probability_of_less_error(task, after, before, 1 / min(tolerance, 1)) >= CONFIDENCE:
                    return False, task.metric, True
                chances.append(chance := probability_of_less_error(task, before, after, tolerance))
                winner = winner or (task.metric if chance >= CONFIDENCE else None)
        if winner is not None:
            return True, winner, True
        noise_before, noise_after = (np.concatenate([_by_batch(one.noise) for one in side]) for side in sides)
        if self._evaluator.stretches:
            return _gains_by_stretch(noise_before, tolerance * noise_after, self._evaluator.stretches), "noise", True
        gains = noise_before - tolerance * noise_after
        kept, margin = bool(gains.sum() > 0), _STANDARD_ERRORS * gains.std() / np.sqrt(max(len(gains) - 1, 1))
        is_negligible = abs(gains.mean()) + margin <= _NEGLIGIBLE_CHANGE * noise_before.mean()
        is_contested = any(chance < 1 - _LIKELY if kept else chance > _LIKELY for chance in chances)
        return kept, "noise", bool(is_negligible or (abs(gains.mean()) > margin and not is_contested))


def _gains_by_stretch(before: Array, after: Array, lengths: Sequence[int]) -> bool:
    """Whether a stream's stretches gain more decibels than they lose.

    Any change can make a recurrent state diverge by chance, and that one burst of error would dominate a mean.
    """
    starts, floor = np.cumsum([0, *lengths[:-1]]), _NEGLIGIBLE_NOISE * min(before.mean(), after.mean()) + 1e-300
    old, new = (np.log(np.add.reduceat(noise, starts) / lengths + floor) for noise in (before, after))
    return bool((old - new) @ lengths > 0)


def _by_batch(noise: Array) -> Array:
    """Each batch's error, weighted so that the mean over batches is the overall error."""
    counts = np.maximum(np.count_nonzero(~np.isnan(noise), axis=0), 1)
    return np.asarray(np.nan_to_num(noise / counts, posinf=1e200).mean(axis=1) * len(noise))
