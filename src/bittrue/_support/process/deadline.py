"""Deadlines for optional work. Loops call `check_time`, which raises once the time is over."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_DEADLINE: ContextVar[float | None] = ContextVar("deadline", default=None)


class OutOfTimeError(Exception):
    pass


@contextmanager
def until(deadline: float | None) -> Iterator[None]:
    """Loops over samples and layers on this thread stop at that `time.perf_counter()`, or at an outer deadline."""
    token = _DEADLINE.set(min((one for one in (deadline, _DEADLINE.get()) if one is not None), default=None))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def check_time() -> None:
    if (deadline := _DEADLINE.get()) is not None and time.perf_counter() > deadline:
        raise OutOfTimeError
