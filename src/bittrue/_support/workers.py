"""Work on other processes or machines. They get all they need in their arguments."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import require

_Task = TypeVar("_Task")
_Value = TypeVar("_Value")
_CONNECT_SECONDS = 15
_IN_FLIGHT = 16  # tasks hold their samples, so they are made only as needed


def remote_map(executor: Executor, work: Callable[[_Task], _Value], tasks: Iterable[_Task]) -> Iterator[_Value]:
    """In order. If the executor breaks, as a process pool does when a worker dies, the rest is done here."""
    pending: deque[tuple[_Task, Future[_Value] | None]] = deque()

    def finished() -> _Value:
        task, future = pending.popleft()
        try:
            return work(task) if future is None else future.result()
        except BrokenExecutor:
            return work(task)

    try:
        for task in tasks:
            try:
                pending.append((task, executor.submit(work, task)))
            except BrokenExecutor:
                pending.append((task, None))
            if len(pending) >= _IN_FLIGHT:
                yield finished()
        while pending:
            yield finished()
    finally:
        for future in filter(None, (future for _, future in pending)):
            future.cancel()


@contextmanager
def open_executor(workers: int | None, scheduler: str | None) -> Iterator[tuple[Executor | None, int]]:
    """An executor, and how many tasks it can take at once."""
    if workers is not None and workers < 1:
        raise InputError(f"There cannot be {workers} workers. Give one or more.")
    if scheduler is not None:
        distributed = require("distributed", "cluster", "Working on a cluster")
        try:
            client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot reach a scheduler at {scheduler}: {one_line(error)}. Start one with `dask scheduler`."
            ) from error
        with client:
            if not (count := len(client.nthreads())):
                raise InputError(
                    f"The scheduler at {scheduler} has no workers. Start some with `dask worker {scheduler}`."
                )
            yield client.get_executor(pure=False), workers or count
    elif workers is not None and workers > 1:
        # The runtime's threads do not survive a fork.
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            yield pool, workers
    else:
        yield None, 1
