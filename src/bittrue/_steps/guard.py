"""The guard keeps a step's work only if the error falls, on samples that no step sees."""

import time
from collections.abc import Callable

from bittrue._backends.backend import Backend
from bittrue._evaluation.noise import NoiseMeter, Stage
from bittrue._plan.plan import State


def error_of(meter: NoiseMeter, backend: Backend, state: State) -> float:
    return (
        float(meter.measure(backend.lower(state, meter.watched), backend.optimization).mean())
        if meter.has_signal
        else 0.0
    )


class Guard:
    def __init__(self, state: State, measure: Callable[[State], float], tolerance: float) -> None:
        self.state, self._measure, self._tolerance = state, measure, tolerance
        self.error = measure(state)
        self.stages: list[Stage] = []
        self.rejected: tuple[State, float] | None = None  # the last candidate, if it was rolled back, and its error

    def attempt(self, name: str, step: Callable[[State], State]) -> bool:
        """States are never changed in place, so rolling back is keeping the earlier one."""
        started, before = time.perf_counter(), self.error
        candidate = step(self.state)
        after = None if candidate is self.state else self._measure(candidate)
        kept = after is not None and after * self._tolerance < before
        if after is not None and kept:
            self.state, self.error = candidate, after
        self.rejected = None if kept or after is None else (candidate, after)
        self.stages.append(Stage(name, before, after, kept, time.perf_counter() - started))
        return kept
