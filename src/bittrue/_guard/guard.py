"""The guard keeps a step's work only if the tasks' metrics improve, or if they cannot tell and the noise falls."""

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
from bittrue._guard.noise import Listener, NoiseMeter, Stage, mean_ratios
from bittrue._guard.task_meter import TaskMeter
from bittrue._plan.plan import State
from bittrue._support.arrays import Array
from bittrue._tasks.task import Task
from bittrue._verification.judging import TaskHints
from bittrue._verification.scoring import CONFIDENCE, chance_of_less_harm, resampled
from bittrue._verification.verdict import FEWEST_SAMPLES, grade_of

_ENOUGH_SAMPLES = 24  # where fewer are held out and cannot tell, calibration samples make up this many
_TRIFLING_CHANGE = 0.05  # of the noise, which is 0.2 dB; no further samples are run for less
_LEANING = 0.8  # the chance from which a metric that cannot tell yet is worth further samples
_STANDARD_ERRORS = 2.5  # as Student's t asks of about six samples
_NEGLIGIBLE_NOISE = 0.1  # of the mean; a stretch of a stream that stays under it has little say
_SERVED = 10**-2.5  # the noise up to which a single sample is served well, which is 25 dB
_CLEAR_CHANGE = 2.0  # in the noise of a single sample
_LOUD = "loud_samples"  # as the judge of a stage


def harms_a_sample(before: Array, after: Array) -> bool:
    """Whether the worst sample gets clearly worse, and is not served well. Both are [batch, part]."""
    return _worst(after) > max(_SERVED, _CLEAR_CHANGE * _worst(before))


def _worst(noise: Array) -> float:
    return float(mean_ratios(noise.T).max(initial=0))


def noise_by_sample(meter: NoiseMeter, backend: Backend, state: State, listener: Listener | None = None) -> Array:
    """Every measurement of a whole plan runs through here, on the target's own arithmetic where that can be had."""
    candidate = backend.open_candidate(state, meter.watched) or backend.lower(state, meter.watched)
    return meter.by_sample(candidate, backend.optimization, listener=listener)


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
        """With None for `tasks`, they are recognised."""
        self._tasks, ignored = TaskMeter(samples), {*samples.state_map, *cache_outputs(hints.model)}
        names = [
            name for name in map(name_of, hints.model.graph.outputs) if name not in ignored or name in hints.chosen
        ]
        listener = Listener(names, self._tasks.remember) if tasks is None or tasks else None
        self.meter = NoiseMeter(hints.model, watched, samples, seed, listener)
        self._tasks.settle(hints, tasks)
        self.tasks = self._tasks.tasks
        self.stretches = [len(list(one.shards(1))) for one in samples.stretches()] if samples.is_stream else []

    def read(self, backend: Backend, state: State) -> Measurement:
        tallies: dict[int, list[Array]] = {}
        names = [name for task in self.tasks for name in task.outputs]
        listener = Listener(names, partial(self._tasks.tally, into=tallies)) if names else None
        return Measurement(noise_by_sample(self.meter, backend, state, listener), self._tasks.stacked(tallies))


class Guard:
    def __init__(
        self,
        state: State,
        evaluator: CandidateEvaluator,
        backend: Backend,
        tolerance: float,
        more: Callable[[int], CandidateEvaluator] | None,
    ) -> None:
        """`more` makes a gauge of as many further samples."""
        self._evaluator, self._backend, self._tolerance, self._more = evaluator, backend, tolerance, more
        self.state, self._readings = state, [evaluator.read(backend, state)]
        self._loud_meter: NoiseMeter | None = None
        self._loud_noise: Array = np.zeros((0, 0))
        self.stages: list[Stage] = []
        self.rejected: tuple[State, float] | None = None  # the last candidate, if it was rolled back, and its error

    def protect(self, loud: NoiseMeter) -> None:
        """From now on, no gain on the ordinary samples excuses harm to one of these."""
        self._loud_meter = loud if loud.has_signal else None
        self._loud_noise = self._read_loud(self.state)

    @property
    def error(self) -> float:
        return self._readings[0].error

    @property
    def fails_a_task(self) -> bool:
        """Whether a metric is surely short of good or a loud sample is not served, however small the noise is."""
        if _worst(self._loud_noise) > _SERVED:
            return True
        for task, tallies in zip(self._evaluator.tasks, self._readings[0].tallies, strict=True):
            if len(tallies) >= FEWEST_SAMPLES and task.blind_spot(tallies.sum(axis=0)) is None:
                best = task.sign * np.quantile(task.sign * resampled(task, tallies), CONFIDENCE)
                if grade_of(task, best) != "good":
                    return True
        return False

    def attempt(self, name: str, step: Callable[[State], State]) -> bool:
        """States are never changed in place, so rolling back is keeping the earlier one."""
        started, before, candidate = time.perf_counter(), self.error, step(self.state)
        if candidate is self.state:
            self.rejected = None
            self.stages.append(Stage(name, before, None, False, time.perf_counter() - started))
            return False
        readings = [self._evaluator.read(self._backend, candidate)]
        loud_noise = self._read_loud(candidate)
        is_unfair = _worst(loud_noise) > _CLEAR_CHANGE * readings[0].error
        if is_unfair and harms_a_sample(self._loud_noise, loud_noise):
            kept, judge, is_clear = False, _LOUD, True
        elif harms_a_sample(loud_noise, self._loud_noise) and readings[0].error <= max(_SERVED, before):
            kept, judge, is_clear = True, _LOUD, True
        else:
            kept, judge, is_clear = self._compare(readings)
        if not is_clear and self._further is not None:
            self._readings[1:] = self._readings[1:] or [self._further.read(self._backend, self.state)]
            readings.append(self._further.read(self._backend, candidate))
            kept, judge, _ = self._compare(readings)
        if kept:
            self.state, self._readings, self._loud_noise = candidate, readings, loud_noise
        after, seconds = readings[0].error, time.perf_counter() - started
        self.rejected = None if kept else (candidate, after)
        samples = sum(len(reading.noise) for reading in readings)
        self.stages.append(Stage(name, before, after, kept, seconds, judged_by=judge, samples=samples))
        return kept

    def _read_loud(self, state: State) -> Array:
        """Without the weak channels: in a sample or two, any value that happens to be near zero passes for one."""
        if (meter := self._loud_meter) is None:
            return self._loud_noise
        return noise_by_sample(meter, self._backend, state)[:, [not weak for _, weak in meter.parts]]

    @cached_property
    def _further(self) -> CandidateEvaluator | None:
        lacking = _ENOUGH_SAMPLES - len(self._readings[0].noise)
        evaluator = self._more(lacking) if self._more is not None and lacking > 0 else None
        return evaluator if evaluator is not None and evaluator.meter.has_signal else None

    def _compare(self, candidate: Sequence[Measurement]) -> tuple[bool, str, bool]:
        """Whether the candidate wins, by which measure, and whether further samples could hardly change that."""
        sides, tolerance = (self._readings[: len(candidate)], candidate), self._tolerance
        winner, leanings = None, []
        for at, task in enumerate(self._evaluator.tasks):
            parts = [[reading.tallies[at] for reading in side if len(reading.tallies[at])] for side in sides]
            if sum(map(len, parts[0])) >= FEWEST_SAMPLES:
                before, after = map(np.concatenate, parts)
                if chance_of_less_harm(task, after, before, 1 / min(tolerance, 1)) >= CONFIDENCE:
                    return False, task.metric, True
                leanings.append(chance := chance_of_less_harm(task, before, after, tolerance))
                winner = winner or (task.metric if chance >= CONFIDENCE else None)
        if winner is not None:
            return True, winner, True
        noise_before, noise_after = (np.concatenate([_by_batch(one.noise) for one in side]) for side in sides)
        if self._evaluator.stretches:
            return _gains_by_stretch(noise_before, tolerance * noise_after, self._evaluator.stretches), "noise", True
        gains = noise_before - tolerance * noise_after
        kept, margin = bool(gains.sum() > 0), _STANDARD_ERRORS * gains.std() / np.sqrt(max(len(gains) - 1, 1))
        is_trifling = abs(gains.mean()) + margin <= _TRIFLING_CHANGE * noise_before.mean()
        is_contested = any(chance < 1 - _LEANING if kept else chance > _LEANING for chance in leanings)
        return kept, "noise", bool(is_trifling or (abs(gains.mean()) > margin and not is_contested))


def _gains_by_stretch(before: Array, after: Array, lengths: Sequence[int]) -> bool:
    """Whether a stream's stretches gain more decibels than they lose.

    Any change can tip a recurrent state over by chance, and that one burst would decide the mean.
    """
    starts, floor = np.cumsum([0, *lengths[:-1]]), _NEGLIGIBLE_NOISE * min(before.mean(), after.mean()) + 1e-300
    old, new = (np.log(np.add.reduceat(noise, starts) / lengths + floor) for noise in (before, after))
    return bool((old - new) @ lengths > 0)


def _by_batch(noise: Array) -> Array:
    """Each batch's share of the mean error, times their number."""
    counts = np.maximum(np.count_nonzero(~np.isnan(noise), axis=0), 1)
    return np.asarray(np.nan_to_num(noise / counts, posinf=1e200).mean(axis=1) * len(noise))
