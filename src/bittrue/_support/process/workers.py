"""Run tasks in worker processes or on a Dask cluster. A task gets all it needs in its arguments."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import require

_Task = TypeVar("_Task")
_Value = TypeVar("_Value")
_CONNECT_SECONDS = 15  # also how long a cluster may be without workers, which a nanny restarts in a few
_IN_FLIGHT = 16  # tasks hold their samples, so they are made only as needed


def remote_map(executor: Executor, work: Callable[[_Task], _Value], tasks: Iterable[_Task]) -> Iterator[_Value]:
    """An ordered `map`. A task whose worker dies is run locally, and so are the rest if the executor breaks."""
    pending: deque[tuple[_Task, Future[_Value] | None]] = deque()

    def finished() -> _Value:
        task, future = pending.popleft()
        try:
            return work(task) if future is None else future.result()
        except _losses():
            return work(task)

    try:
        for task in tasks:
            try:
                pending.append((task, executor.submit(work, task)))
            except _losses():
                pending.append((task, None))
            if len(pending) >= _IN_FLIGHT:
                yield finished()
        while pending:
            yield finished()
    finally:
        for future in filter(None, (future for _, future in pending)):
            future.cancel()


def _losses() -> tuple[type[Exception], ...]:
    """The exceptions that mean that a worker died, as opposed to an error in the task itself."""
    dask = sys.modules.get("distributed")
    return BrokenExecutor, CancelledError, *((dask.KilledWorker,) if dask else ())


@contextmanager
def open_executor(workers: int | None, scheduler: str | None) -> Iterator[tuple[Executor | None, int]]:
    """An executor, and how many tasks it can take at once."""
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
            with _Cluster(client) as cluster:
                yield cluster, workers or count
    elif workers is not None and workers > 1:
        # The runtime's threads do not survive a fork.
        with _hangup_blocked():
            pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _end_with_parent)
        with pool:
            yield pool, workers
    else:
        yield None, 1


@contextmanager
def _hangup_blocked() -> Iterator[None]:
    """Block SIGHUP. The pool's resource tracker inherits that, and must outlive a closed terminal."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def _end_with_parent() -> None:
    """Make a worker exit when its parent is killed. It would otherwise wait for tasks for ever."""

    def watch() -> None:
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # Ctrl-C reaches every worker, and needs no trace
        signal.signal(signal.SIGINT, lambda number, _: sys.exit(128 + number))


class _Cluster(Executor):
    """Dask's executor, but it breaks as a process pool does when no worker is left, instead of waiting for ever."""

    def __init__(self, client: Any) -> None:
        self._client, self._executor = client, client.get_executor(pure=False)
        self._ended, self._pending = threading.Event(), set[Future[Any]]()
        threading.Thread(target=self._watch, daemon=True).start()

    def submit(self, fn: Callable[..., _Value], /, *args: Any, **kwargs: Any) -> Future[_Value]:
        if self._ended.is_set() or self._client.status != "running":
            raise BrokenExecutor("the cluster has no workers")
        future: Future[_Value] = self._executor.submit(fn, *args, **kwargs)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._ended.set()

    def _watch(self) -> None:
        staffed = time.monotonic()
        while not self._ended.wait(1):
            with suppress(Exception):  # if the scheduler is gone too, Dask raises several types
                staffed = time.monotonic() if self._client.nthreads() else staffed
            if time.monotonic() - staffed > _CONNECT_SECONDS:
                self._ended.set()
        for future in list(self._pending):
            future.cancel()
