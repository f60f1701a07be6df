"""Statistics of a model's weights, activations and accumulators."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.taps import Tapped
from bittrue._fitting.calibration.collector import Request, collect_statistics
from bittrue._graph.core.access import constant, name_of
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._graph.patterns.clamps import clamps_after
from bittrue._graph.patterns.layers import Layer, as_layer, weight_inputs
from bittrue._graph.patterns.patches import Patches
from bittrue._numerics.description import describe
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress

_KEPT_VALUES = 1 << 17  # of a tensor, for quartiles and QSNR
_KEPT_WEIGHTS = 1 << 20
_PARTIAL_SUMS = 1 << 24  # that are computed for a layer, over all samples

Row = dict[str, Any]


@dataclass(frozen=True)
class _TensorStatistics:
    channels: Array  # [(count, sum, sum of squares, min, max), channel]
    kept: list[Array]
    size: int  # the largest in one call

    @classmethod
    def of_constant(cls, array: Array, axis: int | None, rng: np.random.Generator) -> Self:
        array = np.nan_to_num(array, posinf=0, neginf=0)
        rows = array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
        sums = rows.sum(axis=1, dtype=float), np.einsum("ij,ij->i", rows, rows, dtype=float)
        channels = np.stack([np.full(len(rows), rows.shape[1]), *sums, rows.min(axis=1), rows.max(axis=1)])
        return cls(channels, [_subsample(array, _KEPT_WEIGHTS, rng)], array.size)

    def row(self, min_qsnr: float, *, may_clip: bool) -> Row:
        whole = _moments(_merge_channels(self.channels))
        precision = _precisions(self.channels).mean() if self.channels.shape[1] > 1 else None
        found = describe(np.concatenate(self.kept), whole["min"], whole["max"], self.size, min_qsnr, may_clip=may_clip)
        return found | whole | {"channel_precision": precision and float(precision)}

    def channel_rows(self) -> Iterator[Row]:
        for channel, (column, precision) in enumerate(zip(self.channels.T, _precisions(self.channels), strict=True)):
            yield {"channel": channel, **_moments(column), "precision": float(precision)}


def _merge_channels(columns: Array) -> Array:
    """Combine the channels' counts, sums and extremes into the whole tensor's."""
    return np.stack([*columns[:3].sum(axis=-1), columns[3].min(axis=-1), columns[4].max(axis=-1)])


def _moments(column: Array) -> dict[str, float]:
    count, total, squares, low, high = map(float, column)
    return {
        "min": low,
        "max": high,
        "mean": total / count,
        "deviation": max(squares / count - (total / count) ** 2, 0) ** 0.5,
    }


def _precisions(channels: Array) -> Array:
    """The share of a symmetric range for the whole tensor that each channel uses."""
    peaks = np.maximum(-channels[3], channels[4])
    return np.asarray(peaks / (peaks.max() or 1))


def model_statistics(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    samples: Samples | None,
    min_qsnr: float,
    progress: Progress,
    *,
    inputs: bool,
) -> tuple[list[Row], list[Row], list[Row]]:
    """Rows for the nodes' parameters, for their outputs, and for the channels of both."""
    parameters, activations, channels, rng = [], [], list[Row](), np.random.default_rng(0)
    for node in nodes:
        layer = as_layer(node)
        stored = [(node.inputs[index], "weight", axis) for index, axis in weight_inputs(node).items()]
        for value, role, axis in stored + ([(layer.bias, "bias", None)] if layer else []):
            if value is not None and (array := constant(value)) is not None:
                seen, names = _TensorStatistics.of_constant(array, axis, rng), {"layer": node.name, "name": value.name}
                parameters.append({**names, "role": role, **seen.row(min_qsnr, may_clip=True)})
                channels += [names | row for row in seen.channel_rows()] if role == "weight" else []
    if samples is not None:
        owners = {name_of(value): "" for value in model.graph.inputs if inputs} | _output_owners(nodes)
        layers = [layer for layer in map(as_layer, nodes) if layer]
        found, sums = _observe(model, list(owners), layers, samples, progress)
        for name, seen in found.items():
            names, (low, high) = {"layer": owners[name], "name": name}, sums.get(owners[name], (None, None))
            row = seen.row(min_qsnr, may_clip=not owners[name])
            activations.append({**names, **row, "accumulator_min": low, "accumulator_max": high})
            channels += [names | row for row in seen.channel_rows()]
    return parameters, activations, channels


def _output_owners(nodes: Sequence[ir.Node]) -> dict[str, str]:
    """Map each node's output, taken after its bias and activation, to the node's name."""
    owners: dict[str, str] = {}
    passed: set[ir.Value] = set()
    for node in nodes:
        layer = as_layer(node)
        value = layer.output if layer else node.outputs[0]
        chain = [value, *(clamp.outputs[0] for clamp in clamps_after(value))]
        if (
            value not in passed
            and value.name
            and (kind_of(node) is not Kind.MOVE or has(node, Trait.POOLS) or len(nodes) == 1)
        ):
            owners[name_of(chain[-1])] = name_of(node)
        passed.update(chain)
    return owners


def _observe(
    model: ir.Model, names: list[str], layers: Sequence[Layer], samples: Samples, progress: Progress
) -> tuple[dict[str, _TensorStatistics], dict[str, tuple[float, float]]]:
    """Collect ranges and moments, and in the same pass values for quantiles and accumulator ranges."""
    geometry = {layer.name: Patches(layer) for layer in layers}
    places = {row: at for at, row in enumerate(samples.rows)}
    kept: dict[str, dict[int, list[Array]]] = {name: {} for name in names}  # by row, since threads come in any order
    sizes: dict[str, set[int]] = {name: set() for name in names}
    ends: dict[str, list[float]] = {layer.name: [] for layer in layers}

    def visit(batch: Batch, tapped: Tapped) -> None:
        rng, at = np.random.default_rng(batch.rows[0]), places[batch.rows[0]]
        for name in names:
            arrays = [batch.trim(array) for array in tapped[name] if array.size and array.dtype.kind == "f"]
            kept[name][at] = [_subsample(array, _KEPT_VALUES // len(samples) + 1, rng) for array in arrays]
            sizes[name].update(array.size for array in arrays)
        for layer in layers:
            budget = max(_PARTIAL_SUMS // layer.weights.size, 1)
            count = (at + 1) * budget // len(samples) - at * budget // len(samples)
            for source in tapped[name_of(layer.input)] if count else ():
                if source.size:
                    sums = _partial_sums(layer, geometry[layer.name].sample(source, count, rng))
                    ends[layer.name] += [float(end) for end in (sums.min(), sums.max()) if np.isfinite(end)]

    tensors = list(dict.fromkeys([*names, *(name_of(layer.output) for layer in layers)]))
    request = Request(tensors, [layer.name for layer in layers], exact=True)
    found = collect_statistics(model, request, samples, progress, "Observing", visit)
    seen = {}
    for name in (name for name in names if name in found.tensors):
        ranges, moments = found.tensors[name], found.moments[name]
        counts = np.full(len(ranges.low), moments.count)
        channels = np.stack([counts, *(moments.value * moments.count), ranges.low, ranges.high])
        seen[name] = _TensorStatistics(
            channels, [array for at in sorted(kept[name]) for array in kept[name][at]], max(sizes[name])
        )
    for layer in layers:
        if (results := found.tensors.get(name_of(layer.output))) is not None:
            ends[layer.name] += results.extremes
    return seen, {name: (min(values), max(values)) for name, values in ends.items() if values}


def _subsample(array: Array, quota: int, rng: np.random.Generator) -> Array:
    values = array.ravel() if array.size <= quota else rng.choice(array.ravel(), quota)
    return np.asarray(np.nan_to_num(values, posinf=0, neginf=0))


def _partial_sums(layer: Layer, patches: Array) -> Array:
    """Every value that an accumulator takes, if it starts from the bias."""
    matrix, bias = layer.to_matrix(layer.weights), constant(layer.bias)
    start = 0 if bias is None else bias.reshape(len(matrix), 1, -1, 1)
    return np.asarray(start + np.cumsum(patches[:, :, None] * matrix[:, None], axis=-1))
