"""Progress bars on standard error."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from bittrue._support.process.deadline import check_time

_Item = TypeVar("_Item")

_QUIET_SECONDS = 1.0  # a log names only the stages that last longer
_TELLING_SECONDS = 15.0  # between a log's lines about one loop
_SILENT_SECONDS = 30.0  # without a line, after which a log is told that the stage still runs


class Progress:
    """On a terminal, a bar for each stage and each loop in it. In a log, their titles and the time left."""

    def __init__(self, enabled: bool | None = False) -> None:
        """None means: if standard error is a terminal."""
        self.enabled = bool(sys.stderr and sys.stderr.isatty()) if enabled is None else enabled
        self._bars: Any = None  # rich's display, while there is something to show
        self._logged: str | None = None
        self._lines = 0  # that a log has been told besides titles
        self._stages: list[threading.Event] = []

    def track(self, items: Iterable[_Item], title: str, total: int) -> Iterator[_Item]:
        started = told = time.perf_counter()
        with self._task(title, total) as task:
            for done, item in enumerate(items, start=1):
                yield item
                check_time()
                is_logging = task is None and self.enabled
                if is_logging and done < total and (now := time.perf_counter()) > told + _TELLING_SECONDS:
                    left, told = (now - started) * (total - done) / done, now
                    self._tell(f"{title}: {done} of {total}, about {left:.0f} s left")
                if task is not None and self._bars is not None:
                    self._bars.advance(task)

    def announce(self, title: str) -> None:
        """Print a title, for work that shows its own progress."""
        if self.enabled:
            self._tell(title)

    @contextmanager
    def stage(self, title: str) -> Iterator[None]:
        """Show a title during work of unknown length."""
        with self._task(title, None):
            yield

    @contextmanager
    def _task(self, title: str, total: int | None) -> Iterator[Any]:
        if not self.enabled:
            yield None
            return
        from rich.console import Console

        errors = Console(stderr=True)
        with ExitStack() as stack:
            if not (errors.is_terminal or errors.is_jupyter):
                timer = threading.Timer(0 if total else _QUIET_SECONDS, self._log, (errors, title))
                timer.start()
                stack.callback(timer.join)
                if not total:
                    stack.callback(timer.cancel)
                    stack.enter_context(self._reminding(title))
                yield None
                return
            if self._bars is None:
                self._bars = stack.enter_context(_display(errors))
                stack.callback(setattr, self, "_bars", None)
            task = self._bars.add_task(title, total=total)
            stack.callback(self._bars.remove_task, task)
            yield task

    @contextmanager
    def _reminding(self, title: str) -> Iterator[None]:
        """Log that the innermost stage is still running, whenever nothing has been logged for a while."""
        started, over = time.perf_counter(), threading.Event()

        def remind() -> None:
            lines = self._lines
            while not over.wait(_SILENT_SECONDS):
                if lines == self._lines and self._stages[-1] is over:
                    self._tell(f"{title}: still running after {time.perf_counter() - started:.0f} s")
                lines = self._lines

        self._stages.append(over)
        (thread := threading.Thread(target=remind)).start()
        try:
            yield
        finally:
            over.set()
            thread.join()
            self._stages.remove(over)

    def _tell(self, line: str) -> None:
        self._lines += 1
        print(line, file=sys.stderr, flush=True)

    def _log(self, errors: Any, title: str) -> None:
        if title != self._logged:
            self._logged = title
            errors.print(f"{title}...", markup=False, highlight=False)


def _display(errors: Any) -> Any:
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn("{task.completed}/{task.total}"),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
    )
    return progress.Progress(*columns, console=errors, transient=True, redirect_stdout=False)
