"""Collect calibration statistics (ranges, histograms, moments) in one streaming pass of the float model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Tapped, Taps
from bittrue._fitting.calibration.subsamples import SubsampleStore
from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.patterns.clamps import is_rectifier
from bittrue._graph.patterns.coupled_channels import channel_axes
from bittrue._graph.patterns.layers import all_layers
from bittrue._graph.patterns.patches import Patches
from bittrue._numerics.statistics import ExactMean, Sketch, Statistics, Subsample, TensorStatistics, channel_sums
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress
from bittrue._support.process.threads import parallel_map

# Sketches are binned once this many values or batches have gathered. These bound memory, and change no result.
_PENDING_VALUES, _PENDING_BY_TENSOR, _PENDING_BATCHES = 4_000_000, 80_000, 16
_BOOKKEEPING = 2000  # an entry's overhead, counted in values, so that tiny tensors reach the bound too
FRAMES_AT_ONCE = 16  # a stream's frames are joined, since reducing each alone took longer than running GTCRN

SubsampleSink = Callable[[str, list[Subsample]], None]


@dataclass(frozen=True)
class Request:
    """What to collect. Each of `tensors` gets a histogram and the range of each channel."""

    tensors: Sequence[str]
    layers: Sequence[str] = ()  # whose mean input patch is wanted
    moments: bool = False  # each channel's mean and mean square, for the tensors whose channel axis is known
    rescalable: bool = False  # keep the histograms' subsamples, to bin them again after equalization
    exact: bool = False  # for display: true minima after a rectifier, moments of all tensors, no padding samples


def collect_statistics(
    model: ir.Model,
    request: Request,
    samples: Samples,
    progress: Progress,
    title: str = "Calibrating",
    visit: Callable[[Batch, Tapped], None] | None = None,
) -> Statistics:
    """`visit` is also called with each batch's tensors, from several threads."""
    store = SubsampleStore()
    return store.attach(collect_into(store.add, model, request, samples, progress, title, visit))


def collect_into(
    sink: SubsampleSink,
    model: ir.Model,
    request: Request,
    samples: Samples,
    progress: Progress,
    title: str,
    visit: Callable[[Batch, Tapped], None] | None = None,
) -> Statistics:
    observer = _Observer(model, request, visit)
    parts = list(samples.shards(FRAMES_AT_ONCE if samples.is_stream else 1))
    total, pending = Statistics(), _Pending()
    for count, found in enumerate(progress.track(parallel_map(observer.observe, parts), title, len(parts)), start=1):
        pending.extend(found)
        crowded = pending.values > max(_PENDING_VALUES, _PENDING_BY_TENSOR * len(request.tensors))
        if crowded or count % _PENDING_BATCHES == 0 or count == len(parts):
            for name, sketches in pending.sketches.items() if request.rescalable else ():
                if name in observer.axes:
                    sink(name, [sketch.subsample for sketch in sketches])
            total, pending = total.merge(pending.statistics()), _Pending()
    return total


class _Observer:
    def __init__(self, model: ir.Model, request: Request, visit: Callable[[Batch, Tapped], None] | None) -> None:
        self._request, self._visit, self._observed = request, visit, set(request.tensors)
        self.axes = channel_axes(model)
        self._rectified = {
            name_of(node.outputs[0]) for node in all_nodes(model.graph) if is_rectifier(node) and not request.exact
        }
        self._readers: dict[str, list[tuple[str, Patches]]] = {name: [] for name in request.tensors}
        for layer in all_layers(model):
            if layer.name in request.layers:
                self._readers.setdefault(name_of(layer.input), []).append((layer.name, Patches(layer)))
        self._taps = Taps(model, self._readers)

    def observe(self, part: Samples) -> "_Pending":
        seen: Tapped = defaultdict(list)
        for batch in part.batches():
            tapped = run_batch(self._taps.run, batch)
            if self._visit is not None:
                self._visit(batch, tapped)
            for name, arrays in tapped.items():
                for array in arrays:
                    if self._request.exact:
                        seen[name] += [batch.trim(array)] if array.size and array.dtype.kind == "f" else []
                    elif array.size:
                        seen[name].append(batch.unpadded(array) if self.axes.get(name) == -1 else array)
        found = _Pending()
        with np.errstate(over="ignore", invalid="ignore"):
            for name, arrays in seen.items():
                for array, count in (
                    _joined(arrays, self.axes.get(name)) if part.is_stream else ((a, 1) for a in arrays)
                ):
                    self._record(found, name, array, part.rows[0], count)
        return found

    def _record(self, found: "_Pending", name: str, array: Array, phase: int, frames: int) -> None:
        request, axis, sums = self._request, self.axes.get(name) if array.ndim else None, None
        if name in self._observed:
            sketch = Sketch.of(array, axis, phase, frames, rectified=name in self._rectified)
            found.sketches[name].append(sketch)
            found.values += sketch.subsample.values.size + _BOOKKEEPING
        if name in self._observed and request.exact:
            array = np.nan_to_num(array, posinf=0, neginf=0) if not found.sketches[name][-1].finite else array
            found.moments[name].append(channel_sums(array.reshape(1, -1) if axis is None else array, axis or 0))
        elif name in self._observed and request.moments and axis is not None:
            found.moments[name].append(sums := channel_sums(array, axis))
        for layer, patches in self._readers[name]:
            known = sums is not None and axis == patches.channel_axis
            total = patches.total(array, sums[0][0] if sums and known else None)
            found.patches[layer].append((total, patches.count(array.shape)))
            found.values += total.size + _BOOKKEEPING


def _joined(arrays: list[Array], channel_axis: int | None) -> Iterator[tuple[Array, int]]:
    """Join the arrays of each shape into one, and yield it with their number."""
    by_shape = defaultdict(list)
    for array in arrays:
        by_shape[array.shape].append(array)
    for shape, alike in by_shape.items():
        has_batch_axis = len(shape) > -(channel_axis or -1)
        yield np.concatenate(alike) if has_batch_axis else np.stack(alike), len(alike)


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
