"""One streaming pass of the float model, which yields every statistic that the steps need."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Self

import numpy as np
import onnx_ir as ir

from bittrue._data.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._graph.access import all_nodes, name_of
from bittrue._graph.clamps import is_rectifier
from bittrue._graph.equalization_groups import channel_axes
from bittrue._graph.layers import Layer
from bittrue._graph.patches import Patches
from bittrue._numerics.statistics import ExactMean, Sketch, Statistics, TensorStatistics, channel_sums
from bittrue._support.arrays import Array
from bittrue._support.progress import Progress

_PENDING_VALUES, _PENDING_BY_TENSOR = 4_000_000, 80_000
_PENDING_BATCHES = 16
_BOOKKEEPING = 2000  # what an entry weighs besides its values, so that tiny tensors are taken in too


def collect_statistics(
    model: ir.Model,
    tensors: Collection[str],
    layers: Sequence[Layer],
    samples: Samples,
    progress: Progress,
    *,
    moments: bool,
) -> Statistics:
    """Histograms, channel ranges and, if asked, channel moments of `tensors`; the mean input patch of `layers`."""
    axes = channel_axes(model)
    rectified = {name_of(node.outputs[0]) for node in all_nodes(model.graph) if is_rectifier(node)}
    observed = set(tensors)
    readers: dict[str, list[tuple[str, Patches]]] = {name: [] for name in tensors}
    for layer in layers:
        readers.setdefault(name_of(layer.input), []).append((layer.name, Patches(layer)))
    taps = Taps(model, readers)

    def observe(batch: Batch) -> _Pending:
        found = _Pending()
        for name, arrays in run_batch(taps.run, batch).items():
            for array in (batch.unpadded(array) if axes.get(name) == -1 else array for array in arrays if array.size):
                with np.errstate(over="ignore", invalid="ignore"):
                    if name in observed:
                        sketch = Sketch.of(array, axes.get(name), batch.rows[0], rectified=name in rectified)
                        found.sketches[name].append(sketch)
                        found.values += sketch.thinned.size + _BOOKKEEPING
                    if name in observed and moments and name in axes:
                        found.moments[name].append(channel_sums(array, axes[name]))
                    for layer, patches in readers[name]:
                        found.patches[layer].append((patches.total(array), patches.count(array.shape)))
                        found.values += found.patches[layer][-1][0].size + _BOOKKEEPING
        return found

    total, pending = Statistics(), _Pending()
    for count, found in enumerate(samples.map(observe, progress, "Calibrating"), start=1):
        pending.extend(found)
        if pending.values > max(_PENDING_VALUES, _PENDING_BY_TENSOR * len(readers)) or count % _PENDING_BATCHES == 0:
            total, pending = total.merge(pending.statistics()), _Pending()
    return total.merge(pending.statistics())


class _Pending:
    def __init__(self) -> None:
        self.sketches: dict[str, list[Sketch]] = defaultdict(list)
        self.patches: dict[str, list[tuple[Array, int]]] = defaultdict(list)
        self.moments: dict[str, list[tuple[Array, int]]] = defaultdict(list)
        self.values = 0

    def extend(self, other: Self) -> None:
        for name, sketches in other.sketches.items():
            self.sketches[name] += sketches
        for ours, theirs in ((self.patches, other.patches), (self.moments, other.moments)):
            for name, sums in theirs.items():
                ours[name] += sums
        self.values += other.values

    def statistics(self) -> Statistics:
        return Statistics(
            {name: TensorStatistics.of(sketches) for name, sketches in self.sketches.items()},
            {name: ExactMean.of(sums) for name, sums in self.patches.items()},
            {name: ExactMean.of(sums) for name, sums in self.moments.items()},
        )
