"""Recorded calls of a model, as a source of samples."""

import hashlib
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from bittrue._data.samples.inputs import ModelInput
from bittrue._data.sources.columns import Column, Spool
from bittrue._data.sources.tables import Table
from bittrue._support import limits
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError

_MOST_CALLS = 256  # twice what the benchmark calibrates on
_FEWEST_CALLS = 32  # kept however large they are, so that some can be held out


class RecordedCalls:
    """A uniform random sample (reservoir sampling) of the calls that were added, kept in a temporary file."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._spool = Spool()
        self._places: dict[tuple[bytes, tuple[int, ...], str], int] = {}  # an encoder's result serves many calls
        self._kept: list[tuple[int, dict[str, int]]] = []  # each call's number, and the places of its arrays
        self._room, self._seen = _MOST_CALLS, 0
        self._rng, self._lock = np.random.default_rng(0), threading.Lock()

    def __len__(self) -> int:
        return len(self._kept)

    def __repr__(self) -> str:
        return f"<{len(self)} of {self._seen} calls of {self._model_name}>"

    def add(self, feeds: Mapping[str, Array]) -> None:
        size = sum(array.nbytes for array in feeds.values())
        with self._lock:
            self._seen += 1
            self._room = min(self._room, max(_FEWEST_CALLS, limits.STORED_BYTES // max(size, 1)))
            while len(self._kept) > self._room:
                self._kept.pop(self._rng.integers(len(self._kept)))
            slot = len(self._kept) if len(self._kept) < self._room else int(self._rng.integers(self._seen))
            if slot < self._room:
                self._kept[slot : slot + 1] = [(self._seen, {key: self._store(one) for key, one in feeds.items()})]

    def table(self, inputs: Sequence[ModelInput]) -> Table:
        """A call stays one sample, whatever its batch."""
        calls = sorted(self._kept, key=lambda call: call[0])

        def column(model_input: ModelInput) -> Column:
            if any(model_input.name not in places for _, places in calls):
                raise InputError(
                    f"The calls of {self._model_name} do not feed the model's {model_input}. "
                    "Give the calls of this very model."
                )

            def read(row: int) -> Array:
                array = self._spool[calls[row][1][model_input.name]]
                # An input of unknown rank is given a batch axis, and this array has its own.
                return array[0] if model_input.shape is None and array.shape[:1] == (1,) else array

            return Column(len(calls), read, lambda row: f"call {calls[row][0]} of {self._model_name}")

        return Table({model_input.name: column(model_input) for model_input in inputs})

    def _store(self, array: Array) -> int:
        key = hashlib.sha256(array.tobytes()).digest(), array.shape, array.dtype.str
        if key not in self._places:
            self._places[key] = self._spool.append(array)
        return self._places[key]
