"""Keep the histograms' subsamples on disk, so that equalization can rescale statistics without running the model."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from bittrue._data.sources.columns import Spool
from bittrue._numerics.statistics import Statistics, Subsample

_MOST_BYTES = 1 << 30  # beyond this nothing is kept, and an equalized model is calibrated again
_NO_VALUES = np.zeros(0, np.float32)


class SubsampleStore:
    def __init__(self) -> None:
        self._spool: Spool | None = None
        self._free_bytes = _MOST_BYTES
        # By tensor: an index into the spool, and the size and the layout of each subsample that is stored there.
        self._entries: dict[str, list[tuple[int, list[tuple[int, Subsample]]]]] = defaultdict(list)

    def add(self, name: str, parts: list[Subsample]) -> None:
        self._free_bytes -= sum(part.values.nbytes for part in parts)
        if self._free_bytes < 0:
            self._spool = None
            self._entries.clear()
            return
        self._spool = self._spool or Spool()
        self._spool.append(np.concatenate([part.values for part in parts]))
        layouts = [(part.values.size, replace(part, values=_NO_VALUES)) for part in parts]
        self._entries[name].append((len(self._spool) - 1, layouts))

    def attach(self, statistics: Statistics) -> Statistics:
        return replace(statistics, subsamples={name: partial(self._read, name) for name in self._entries})

    def _read(self, name: str) -> Iterator[list[Subsample]]:
        assert self._spool is not None
        for place, layouts in self._entries[name]:
            arrays = np.split(self._spool[place], np.cumsum([size for size, _ in layouts[:-1]], dtype=int))
            yield [replace(layout, values=values) for (_, layout), values in zip(layouts, arrays, strict=True)]
