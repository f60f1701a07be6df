"""Work on several samples at once. The runtime, NumPy and Pillow all release the interpreter lock."""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar
from weakref import WeakSet

# Importing it sets an environment variable. Done later, that could crash a thread that is in `getenv`.
from threadpoolctl import ThreadpoolController

from bittrue._support.process.deadline import check_time
from bittrue._support.process.shared_change import SharedChange

_Arguments = ParamSpec("_Arguments")
_Item = TypeVar("_Item")
_Value = TypeVar("_Value")

# Each worker holds every tapped tensor of one sample, so more would cost memory for little speed.
_MAX_WORKERS = 8
_LOOPS: ContextVar[WeakSet[Generator[Any, None, None]] | None] = ContextVar("loops", default=None)


def worker_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, cpu_quota() or _MAX_WORKERS, _MAX_WORKERS)


@functools.cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cgroup's CPU limit in cores, if there is one. A container still sees all of the host's cores."""
    groups, quotas = [""], []
    with suppress(OSError):
        groups += [line.split(":", 2)[-1] for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for group in {one for name in groups for one in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents)}:
        for version, names in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with suppress(OSError, ValueError):  # no limit is a missing file, "max" or -1
                texts = [(root / "sys/fs/cgroup" / version / group / name).read_text() for name in names]
                allowed, period = map(int, " ".join(texts).split())
                quotas += [math.ceil(allowed / period)] if allowed > 0 else []
    return min(quotas, default=None)


def parallel_map(function: Callable[[_Item], _Value], items: Iterable[_Item]) -> Iterator[_Value]:
    """Like `map`: ordered and lazy, with a bounded number of results in flight."""
    loop = _in_parallel(function, items)
    if (loops := _LOOPS.get()) is not None:
        loops.add(loop)
    return loop


@contextmanager
def closing_loops() -> Iterator[None]:
    """Close unfinished `parallel_map`s on exit. A notebook keeps its last traceback, and so BLAS at one thread."""
    token = _LOOPS.set(loops := WeakSet[Generator[Any, None, None]]())
    try:
        yield
    finally:
        _LOOPS.reset(token)
        for loop in list(loops):
            loop.close()


def _in_parallel(function: Callable[[_Item], _Value], items: Iterable[_Item]) -> Generator[_Value, None, None]:
    workers = worker_count()
    pending: deque[Future[_Value]] = deque()
    with _ONE_BLAS_THREAD, ThreadPoolExecutor(workers) as pool:
        try:
            for item in items:
                check_time()
                pending.append(pool.submit(function, item))
                if len(pending) >= 2 * workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


@contextmanager
def meanwhile(work: Callable[[], _Value]) -> Iterator[Future[_Value]]:
    """Do `work` on another thread during the block. Loading a model leaves a core idle otherwise."""
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(work)


def first_call_alone(function: Callable[_Arguments, _Value]) -> Callable[_Arguments, _Value]:
    """Serialize calls of the function until one has succeeded.

    A runtime's bindings fill C++ statics on first use, and may release the interpreter lock while they do. A second
    thread then waits for the static with that lock in hand, and neither ever goes on. OpenVINO does this.
    """
    turn, succeeded = threading.Lock(), False

    @functools.wraps(function)
    def guarded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Value:
        nonlocal succeeded
        with nullcontext() if succeeded else turn:
            if not succeeded:
                value = function(*arguments, **options)
                succeeded = True
                return value
        return function(*arguments, **options)

    return guarded


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. Another thread may end the block, so threadpoolctl 3.8's ownership is cleared."""

    def let_go() -> None:
        for library in _blas().lib_controllers:
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()

    limit = _blas().limit(limits=1)
    let_go()
    try:
        yield
    finally:
        limit.restore_original_limits()
        let_go()


_ONE_BLAS_THREAD = SharedChange(_one_blas_thread)


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
