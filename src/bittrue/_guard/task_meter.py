"""Compute the task metrics of candidate models from the outputs of the noise meter's runs."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np

from bittrue._data.samples.samples import Batch, Samples
from bittrue._data.sources.columns import Spool
from bittrue._support.arrays import Array, Tensors
from bittrue._tasks.registry import RECOGNITION_BATCHES, has_nan, task_outputs
from bittrue._tasks.task import Task
from bittrue._verification.judging import TaskHints, tasks_of
from bittrue._verification.scoring import FRAMES_PER_BLOCK, sanitized_outputs
from bittrue._verification.task_judge import Run

_MOST_KEPT_BYTES = 128 << 20  # of the float outputs; a language model's fill this with a few texts


class TaskMeter:
    """Call `record_float` for each batch, then `decode_float` once. `tally` then scores a candidate's outputs."""

    def __init__(self, samples: Samples) -> None:
        self._samples, self._lock = samples, threading.Lock()
        self._places = {row: at for at, row in enumerate(samples.rows)}
        self._recorded: dict[int, tuple[int, Callable[[], Run]]] = {}  # the outputs' bytes, and how to load the run
        self._spool = Spool()
        self._wanted: dict[int, list[Any]] = {}
        self._shapes: dict[int, dict[str, tuple[int, ...]]] = {}
        self.tasks: list[Task[Any]] = []

    def record_float(self, batch: Batch, outputs: Tensors) -> None:
        found, place = task_outputs(outputs, batch), self._places[batch.rows[0]]
        with self._lock:
            self._recorded[place] = sum(array.nbytes for array in found.values()), self._spill(batch, found)
            # Dropping the last rows keeps the result independent of the threads' order.
            while len(self._recorded) > 1 and self._bytes() > _MOST_KEPT_BYTES:
                del self._recorded[max(self._recorded)]

    def decode_float(self, hints: TaskHints, tasks: Sequence[Task[Any]] | None = None) -> None:
        """Detect the tasks unless they are given. Those whose metric is a noise ratio are left to the noise meter."""
        loaded = (self._recorded.pop(place)[1]() for place in sorted(self._recorded))
        runs = (run for run in loaded if run.wanted and not any(map(has_nan, run.wanted.values())))
        first = list(islice(runs, RECOGNITION_BATCHES))
        if tasks is None:
            found = tasks_of(hints, first, self._samples) if first else []
            tasks = [task.subsampled() for task in found if task.is_decoded and not task.is_noise_ratio]
        self.tasks = list(tasks)
        for batch, wanted, _ in chain(first, runs) if tasks else ():
            self._shapes[batch.rows[0]] = {name: array.shape for name, array in wanted.items()}
            with np.errstate(all="ignore"):
                self._wanted[batch.rows[0]] = [task.decode(wanted, batch) for task in tasks]
        self._recorded.clear()

    def tally(self, batch: Batch, outputs: Tensors, into: dict[int, list[Array]]) -> None:
        row, actual = batch.rows[0], task_outputs(outputs, batch)
        for task, wanted in zip(self.tasks, self._wanted.get(row, ()), strict=False):
            usable, _ = sanitized_outputs(task, {name: self._shapes[row][name] for name in task.outputs}, actual)
            with np.errstate(all="ignore"):
                tally = np.nan_to_num(task.tally(wanted, task.decode(usable, batch)), posinf=1e200)
            into.setdefault(row, []).append(tally)

    def stacked(self, tallies: dict[int, list[Array]]) -> list[Array]:
        """The tallies of each task, as [block of batches, sum]."""
        starts = np.arange(0, len(self._wanted), FRAMES_PER_BLOCK if self._samples.is_stream else 1)
        return [
            np.add.reduceat([tallies[row][at] for row in self._wanted], starts) if self._wanted else np.zeros((0, 0))
            for at in range(len(self.tasks))
        ]

    def _spill(self, batch: Batch, outputs: Tensors) -> Callable[[], Run]:
        """Write the float arrays to disk, so that memory does not grow with the samples. Returns their loader."""

        def stored(tensors: Tensors) -> Callable[[], Tensors]:
            kept: dict[str, Array | int] = dict(tensors)
            for name, array in tensors.items():
                if isinstance(array, np.ndarray) and array.dtype.kind == "f":
                    kept[name] = len(self._spool)
                    self._spool.append(array)
            return lambda: {name: self._spool[one] if isinstance(one, int) else one for name, one in kept.items()}

        bare, feeds, wanted = replace(batch, feeds={}), stored(batch.feeds), stored(outputs)
        return lambda: Run(replace(bare, feeds=feeds()), wanted(), {})

    def _bytes(self) -> int:
        return sum(size for size, _ in self._recorded.values())
