"""Measure latency in interleaved rounds, so that a busy machine slows all models alike."""

import statistics
import time
from collections.abc import Callable, Sequence

_MOST_ROUNDS = 500  # ends the measurement of a fast model before the budget does


def median_seconds(contenders: Sequence[Callable[[], object]], budget: float, least_rounds: int = 3) -> list[float]:
    """The median time of each function, over rounds of about `budget` seconds in all. They must be warmed up."""
    times: list[list[float]] = [[] for _ in contenders]
    deadline = time.perf_counter() + budget
    while len(times[0]) < least_rounds or (time.perf_counter() < deadline and len(times[0]) < _MOST_ROUNDS):
        for run, record in zip(contenders, times, strict=True):
            start = time.perf_counter()
            run()
            record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in times]
