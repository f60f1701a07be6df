"""Statistics of a model's weights, activations and accumulators."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from bittrue._data.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._graph.access import constant, name_of
from bittrue._graph.clamps import clamps_after
from bittrue._graph.equalization_groups import channel_axes
from bittrue._graph.layers import Layer, as_layer, weight_inputs
from bittrue._graph.patches import Patches
from bittrue._graph.traits import Kind, kind_of
from bittrue._numerics.description import describe
from bittrue._support.arrays import Array
from bittrue._support.progress import Progress

_KEPT_VALUES = 1 << 17  # of a tensor, for quartiles and QSNR
_PARTIAL_SUMS = 1 << 24  # of a layer

Row = dict[str, Any]


@dataclass(frozen=True)
class _Seen:
    channels: Array  # [(count, sum, sum of squares, min, max), channel]
    kept: list[Array]
    size: int  # the largest in one call

    @classmethod
    def of(cls, array: Array, axis: int | None, quota: int, rng: np.random.Generator) -> Self:
        array = np.nan_to_num(array, posinf=0, neginf=0)
        rows = array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
        sums = rows.sum(axis=1, dtype=float), np.einsum("ij,ij->i", rows, rows, dtype=float)
        channels = np.stack([np.full(len(rows), rows.shape[1]), *sums, rows.min(axis=1), rows.max(axis=1)])
        return cls(channels, [array.ravel() if array.size <= quota else rng.choice(array.ravel(), quota)], array.size)

    def merge(self, other: Self) -> Self:
        return type(self)(
            _joined(np.stack([self.channels, other.channels], axis=-1)),
            self.kept + other.kept,
            max(self.size, other.size),
        )

    def row(self, min_qsnr: float, *, may_clip: bool) -> Row:
        whole = _moments(_joined(self.channels))
        precision = _precisions(self.channels).mean() if self.channels.shape[1] > 1 else None
        found = describe(np.concatenate(self.kept), whole["min"], whole["max"], self.size, min_qsnr, may_clip=may_clip)
        return found | whole | {"channel_precision": precision and float(precision)}

    def channel_rows(self) -> Iterator[Row]:
        for channel, (column, precision) in enumerate(zip(self.channels.T, _precisions(self.channels), strict=True)):
            yield {"channel": channel, **_moments(column), "precision": float(precision)}


def _joined(columns: Array) -> Array:
    """Along the last axis."""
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
    """Rows for the nodes' parameters, for their results, and for the channels of both."""
    parameters, activations, channels, rng = [], [], list[Row](), np.random.default_rng(0)
    for node in nodes:
        layer = as_layer(node)
        stored = [(node.inputs[index], "weight", axis) for index, axis in weight_inputs(node).items()]
        for value, role, axis in stored + ([(layer.bias, "bias", None)] if layer else []):
            if value is not None and (array := constant(value)) is not None:
                seen, names = _Seen.of(array, axis, 8 * _KEPT_VALUES, rng), {"layer": node.name, "name": value.name}
                parameters.append({**names, "role": role, **seen.row(min_qsnr, may_clip=True)})
                channels += [names | row for row in seen.channel_rows()] if role == "weight" else []
    if samples is not None:
        owners = {name_of(value): "" for value in model.graph.inputs if inputs} | _results(nodes)
        layers = [layer for layer in map(as_layer, nodes) if layer]
        found, sums = _observe(model, list(owners), layers, samples, progress)
        for name, seen in found.items():
            names, (low, high) = {"layer": owners[name], "name": name}, sums.get(owners[name], (None, None))
            activations.append(
                {
                    **names,
                    **seen.row(min_qsnr, may_clip=not owners[name]),
                    "accumulator_min": low,
                    "accumulator_max": high,
                }
            )
            channels += [names | row for row in seen.channel_rows()]
    return parameters, activations, channels


def _results(nodes: Sequence[ir.Node]) -> dict[str, str]:
    """Each node's result after its bias and activation, which count as part of it."""
    owners: dict[str, str] = {}
    passed: set[ir.Value] = set()
    for node in nodes:
        layer = as_layer(node)
        value = layer.output if layer else node.outputs[0]
        chain = [value, *(clamp.outputs[0] for clamp in clamps_after(value))]
        if (
            value not in passed
            and value.name
            and (kind_of(node) is not Kind.MOVE or "Pool" in node.op_type or len(nodes) == 1)
        ):
            owners[name_of(chain[-1])] = name_of(node)
        passed.update(chain)
    return owners


def _observe(
    model: ir.Model, names: list[str], layers: Sequence[Layer], samples: Samples, progress: Progress
) -> tuple[dict[str, _Seen], dict[str, tuple[float, float]]]:
    axes = channel_axes(model)
    taps = Taps(model, [*names, *(name_of(value) for layer in layers for value in (layer.input, layer.output))])
    geometry, places = (
        {layer.name: Patches(layer) for layer in layers},
        {row: at for at, row in enumerate(samples.rows)},
    )

    def look(batch: Batch) -> tuple[dict[str, _Seen], dict[str, list[float]]]:
        tapped, rng = run_batch(taps.run, batch), np.random.default_rng(batch.rows[0])
        seen, ends = {}, defaultdict[str, list[float]](list)
        for name in names:
            arrays = [batch.trim(array) for array in tapped[name] if array.size and array.dtype.kind == "f"]
            if parts := [_Seen.of(array, axes.get(name), _KEPT_VALUES // len(samples) + 1, rng) for array in arrays]:
                seen[name] = reduce(_Seen.merge, parts)
        for layer in layers:
            budget, at = max(_PARTIAL_SUMS // layer.weights.size, 1), places[batch.rows[0]]
            count = (at + 1) * budget // len(samples) - at * budget // len(samples)
            for source, result in zip(tapped[name_of(layer.input)], tapped[name_of(layer.output)], strict=True):
                sums = [
                    result,
                    *(
                        [_partial_sums(layer, geometry[layer.name].sample(source, count, rng))]
                        if count and source.size
                        else []
                    ),
                ]
                ends[layer.name] += [
                    float(end) for array in sums if array.size for end in (array.min(), array.max()) if np.isfinite(end)
                ]
        return seen, ends

    total: dict[str, _Seen] = {}
    extremes: dict[str, tuple[float, float]] = {}
    for seen, ends in samples.map(look, progress, "Observing"):
        total |= {name: total[name].merge(part) if name in total else part for name, part in seen.items()}
        for name, found in ends.items():
            both = [*found, *extremes.get(name, ())]
            extremes |= {name: (min(both), max(both))} if both else {}
    return total, extremes


def _partial_sums(layer: Layer, patches: Array) -> Array:
    """Every value that an accumulator takes, if it starts from the bias."""
    matrix, bias = layer.to_matrix(layer.weights), constant(layer.bias)
    start = 0 if bias is None else bias.reshape(len(matrix), 1, -1, 1)
    return np.asarray(start + np.cumsum(patches[:, :, None] * matrix[:, None], axis=-1))
