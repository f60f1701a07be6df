"""Change a setting of the whole process for a while, in blocks that may overlap."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class SharedChange:
    """The first block to begin makes the change and the last to end undoes it, in any order and on any thread.

    If each block restored what it had found, one that began second and ended last would put the change back.
    """

    def __init__(self, change: Callable[[], AbstractContextManager[object]]) -> None:
        self._change, self._undo, self._blocks = change, ExitStack(), 0
        self._lock = threading.RLock()  # the garbage collector may end a generator's block at any time

    def __enter__(self) -> None:
        with self._lock:
            if not self._blocks:
                self._undo.enter_context(self._change())
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._undo.close()
