"""Progress bars on standard error."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

_Item = TypeVar("_Item")

_QUIET_SECONDS = 1.0  # a log names only the stages that last longer


class Progress:
    """A terminal shows a line for each stage and each loop inside it. A log gets each title once."""

    def __init__(self, enabled: bool = False) -> None:
        self.enabled = enabled
        self._bars: Any = None  # rich's display, while there is something to show
        self._logged: str | None = None

    def track(self, items: Iterable[_Item], title: str, total: int) -> Iterator[_Item]:
        with self._task(title, total) as task:
            for item in items:
                yield item
                if task is not None and self._bars is not None:
                    self._bars.advance(task)

    @contextmanager
    def stage(self, title: str) -> Iterator[None]:
        """For work whose length is not known."""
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
                yield None
                return
            if self._bars is None:
                self._bars = stack.enter_context(_display(errors))
                stack.callback(setattr, self, "_bars", None)
            task = self._bars.add_task(title, total=total)
            stack.callback(self._bars.remove_task, task)
            yield task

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
