"""Sample the input rows (tokens) of matrix products in the float model."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._support.arrays import Tensors
from bittrue._support.process.progress import Progress

_SAMPLES, _ROWS = 16, 512  # how many samples are run, and how many rows are kept of them all; heuristic


def draw_rows(model: ir.Model, names: Collection[str], samples: Samples, *, only_tokens: bool = False) -> Tensors:
    """Draw finite rows that are not padding. `only_tokens` leaves out tensors with a single row per sample."""
    taps, some = Taps(model, names), samples.few(_SAMPLES)

    def draw(batch: Batch) -> Tensors:
        found, rng = {}, np.random.default_rng(batch.rows[0])
        for name, arrays in run_batch(taps.run, batch).items():
            if arrays and arrays[0].size:
                rows = batch.unpadded(arrays[0]).reshape(-1, arrays[0].shape[-1])
                rows = rows[np.isfinite(rows).all(axis=1)]
                if len(rows) > only_tokens * (len(batch.rows) + batch.padding):
                    found[name] = rows[rng.permutation(len(rows))[: -(-_ROWS * len(batch.rows) // len(some))]]
        return found

    parts = defaultdict(list)
    for found in some.map(draw, Progress(), ""):
        for name, rows in found.items():
            parts[name].append(rows)
    return {name: np.concatenate(rows) for name, rows in parts.items()}


def count_rows(model: ir.Model, name: str, samples: Samples) -> int:
    """The number of a tensor's rows in all the samples, without padding."""
    taps = Taps(model, [name])
    arrays = (batch.unpadded(array) for batch in samples.batches() for array in run_batch(taps.run, batch)[name])
    return sum(array.size // max(array.shape[-1], 1) for array in arrays)
