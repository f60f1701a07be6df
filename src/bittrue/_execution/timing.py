"""Latency, measured so that a busy machine slows every contender alike."""

import statistics
import time
from collections.abc import Callable, Sequence


def median_seconds(contenders: Sequence[Callable[[], object]], budget: float, least_rounds: int = 3) -> list[float]:
    """Run the contenders, which are warm already, in turn for about `budget` seconds."""
    times: list[list[float]] = [[] for _ in contenders]
    deadline = time.perf_counter() + budget
    while len(times[0]) < least_rounds or (time.perf_counter() < deadline and len(times[0]) < 500):
        for run, record in zip(contenders, times, strict=True):
            start = time.perf_counter()
            run()
            record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in times]
