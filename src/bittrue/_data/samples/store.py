"""Decoded samples in a temporary file, so that a file is decoded once however many passes read it."""

import threading
from dataclasses import replace

from bittrue._data.sources.columns import Column, Spool
from bittrue._support import limits
from bittrue._support.arrays import Array

_LOCKS = 64  # far more than there are worker threads, so that different rows rarely wait for each other


class SampleStore:
    """Samples beyond `limits.STORED_BYTES` are decoded again on each pass. The file lives as long as its columns."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._free_bytes = limits.STORED_BYTES
        self._writing = threading.Lock()

    def cached(self, column: Column) -> Column:
        """The same column, which decodes a row on its first read and takes it from the store afterwards."""
        places: dict[int, int] = {}
        locks = [threading.Lock() for _ in range(_LOCKS)]

        def read(row: int) -> Array:
            with locks[row % _LOCKS]:
                if row not in places:
                    sample = column.read(row)
                    if (place := self._add(sample)) is None:
                        return sample
                    places[row] = place
            return self._spool[places[row]]

        return replace(column, read=read, decodes=False)

    def _add(self, sample: Array) -> int | None:
        with self._writing:
            if sample.nbytes > self._free_bytes:
                return None
            self._free_bytes -= sample.nbytes
            return self._spool.append(sample)


def stored_columns(columns: dict[str, Column]) -> dict[str, Column]:
    """Cache the columns that decode files. Arrays and tokens are already as cheap to read as the store is."""
    if not any(column.decodes for column in columns.values()):
        return columns
    store = SampleStore()
    return {name: store.cached(column) if column.decodes else column for name, column in columns.items()}
