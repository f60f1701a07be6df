"""Detect wrongly scaled images from the statistics of the model's first layers and logits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._graph.core.access import all_nodes, constant, name_of, reads
from bittrue._graph.core.traits import Kind, kind_of
from bittrue._graph.patterns.layers import as_layer
from bittrue._graph.patterns.watched_tensors import before_softmax
from bittrue._support.arrays import Array
from bittrue._tasks.common.evidence import find_image_input

_SAMPLES = 6
_PIXEL_PEAK, _NORMALIZED_PEAK = 32, 4  # raw pixels exceed the first, and normalized ones stay under the second
# Flattened pictures are told from a sensor's counts by filling the range of a byte, with at least 8x8 values.
_BRIGHT, _BRIGHTEST, _FEWEST_PIXELS = 200, 255, 64
# Training leaves a first layer's outputs with a spread near one. Twelve models of the corpus have 0.19 to 3.2 on the
# right samples, and a divisor that is forgotten or added changes that over a hundredfold.
_WIDEST_SPREAD, _NARROWEST_SPREAD = 25.0, 0.02
_BIAS_OVER_SPREAD = 20  # the inputs are too small only if the bias also dwarfs their effect
_WIDEST_LOGITS = 50.0  # five classifiers of the corpus have a spread of 3 to 7 on the right samples


class _Response(NamedTuple):
    spread: float  # of each channel, over samples and positions
    bias: float


def preprocessing_problem(canonical: Callable[[], ir.Model], samples: Samples) -> str | None:
    """Say what seems wrong with the preprocessing, or None. `canonical` gives the model with folded batch norms."""
    some = samples.select(samples.rows[:: max(1, len(samples) // _SAMPLES)][:_SAMPLES])
    batches = list(some.batches())
    if (name := _picture_input(some, batches[0])) is None:
        return None
    peak = max(float(np.abs(batch.feeds[name]).max(initial=0)) for batch in batches)
    if _NORMALIZED_PEAK <= peak <= _PIXEL_PEAK:
        return None
    responses = list(_first_responses(model := canonical(), name, batches))
    spread, bias = max(responses, default=(0.0, 0.0))
    start = f"The samples do not look like what the model expects: their values reach {peak:.3g}, and"
    missing = "Is --divisor 255 missing, or --mean and --std?"
    if peak > _PIXEL_PEAK and spread > _WIDEST_SPREAD:
        return f"{start} its first layer's outputs vary by {spread:.3g}, where about 1 is usual. {missing}"
    if peak > _PIXEL_PEAK and (logits := _logit_spread(model, batches)) > _WIDEST_LOGITS:
        return f"{start} its logits vary by {logits:.3g}, where under 10 is usual. {missing}"
    if peak < _NORMALIZED_PEAK and 0 < spread < _NARROWEST_SPREAD and bias > _BIAS_OVER_SPREAD * spread:
        return (
            f"{start} its first layer's outputs vary by only {spread:.2g}, where about 1 is usual. "
            "Does it take pixels from 0 to 255, without --divisor?"
        )
    return None


def _picture_input(samples: Samples, first: Batch) -> str | None:
    if (frame := find_image_input(first.feeds)) is not None:
        return frame.name
    for name, array in first.feeds.items():
        column = samples.columns[name]
        if array.dtype.kind in "fu" and (column.images or _are_bytes([*map(column.read, samples.rows)])):
            return name
    return None


def _are_bytes(samples: Sequence[Array]) -> bool:
    if any(one.dtype.kind not in "fiu" or one.size < _FEWEST_PIXELS for one in samples):
        return False
    are_whole = all(np.array_equal(one, np.rint(one)) and one.min() >= 0 for one in samples)
    return are_whole and _BRIGHT <= max(one.max() for one in samples) <= _BRIGHTEST


def _first_responses(model: ir.Model, picture: str, batches: Sequence[Batch]) -> Iterator[_Response]:
    """Measure the first layers that the image reaches, past any scaling, padding or reshaping."""
    nodes = list(_first_layers(model, picture))
    layers = {node: as_layer(node) for node in nodes}
    tapped = {node: name_of(layer.output if layer else reads(node)[0]) for node, layer in layers.items()}
    taps = Taps(model, tapped.values(), "none")
    runs = [run_batch(taps.run, batch) for batch in batches]
    for node, layer in layers.items():
        if not (arrays := [array for run in runs for array in run[tapped[node]] if array.size]):
            continue
        axis = layer.channel_axis if layer else -1
        rows = np.concatenate([np.moveaxis(one, axis, -1).reshape(-1, one.shape[axis]) for one in arrays], dtype=float)
        if layer is None and (gates := constant(node.inputs[1])) is not None:
            rows = rows @ gates.reshape(-1, gates.shape[-1]).T  # a recurrent layer shows its gates only squashed
        bias = constant(layer.bias) if layer else None
        spread = np.sqrt(rows.var(axis=0).mean() if len(rows) > 1 else rows.var())
        yield _Response(float(spread), 0.0 if bias is None else float(np.sqrt(np.square(bias).mean())))


def _first_layers(model: ir.Model, picture: str) -> Iterator[ir.Node]:
    reached = {picture}
    for node in all_nodes(model.graph):
        if reached.isdisjoint(map(name_of, reads(node))) or kind_of(node) in (Kind.SHAPE, Kind.CONTROL):
            continue
        if as_layer(node) is not None or (kind_of(node) is Kind.RECURRENT and constant(node.inputs[1]) is not None):
            yield node
        else:
            reached.update(value.name for value in node.outputs if value.name)


def _logit_spread(model: ir.Model, batches: Sequence[Batch]) -> float:
    """The logits' standard deviation, which shows a wrong scale that small first-layer weights hide."""
    outputs = [name_of(value) for value in model.graph.outputs]
    names = [name for name in before_softmax(model, outputs) if name not in outputs]
    taps = Taps(model, names)
    arrays = [array for batch in batches for found in run_batch(taps.run, batch).values() for array in found]
    return float(np.median([array.std() for array in arrays if array.size > 1] or [0]))
