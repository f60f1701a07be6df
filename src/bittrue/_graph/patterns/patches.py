"""The input patches of a layer (im2col), with their values in the order of `Layer.to_matrix`."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from bittrue._graph.core.access import attribute
from bittrue._graph.patterns.layers import Layer
from bittrue._support.arrays import Array


@dataclass(frozen=True)
class _Axis:
    """The geometry of a convolution along one spatial axis."""

    kernel: int
    stride: int
    dilation: int
    pads: tuple[int, int]
    auto_pad: str
    transposed: bool
    output_padding: int
    output_size: int | None


@functools.lru_cache(maxsize=1024)
def _sources(axis: _Axis, size: int) -> Array:
    """[output position, kernel position]: the input index that is read there, or -1 for padding."""
    reach = (axis.kernel - 1) * axis.dilation + 1
    same = axis.auto_pad.startswith("SAME")
    before, after = axis.pads
    if axis.transposed:
        full = (size - 1) * axis.stride + reach + axis.output_padding
        length = axis.output_size or (size * axis.stride if same else full - before - after)
        padding = max(0, full - length)
    else:
        length = -(-size // axis.stride) if same else (size + before + after - reach) // axis.stride + 1
        padding = max(0, (length - 1) * axis.stride + reach - size)
    if same or axis.output_size:
        before = padding // 2 if axis.auto_pad == "SAME_UPPER" else padding - padding // 2
    positions, taps = np.arange(length)[:, None], np.arange(axis.kernel) * axis.dilation
    if axis.transposed:
        index, remainder = np.divmod(positions + before - taps, axis.stride)
        index = np.where(remainder == 0, index, -1)
    else:
        index = positions * axis.stride - before + taps
    return np.where((index >= 0) & (index < size), index, -1)


@functools.lru_cache(maxsize=1024)
def _visits(axis: _Axis, size: int) -> Array:
    """[input index, kernel position]: how often that kernel position reads that index."""
    counts = [np.bincount(column[column >= 0], minlength=size) for column in _sources(axis, size).T]
    return np.stack(counts, axis=1).astype(np.float32)


class Patches:
    def __init__(self, layer: Layer) -> None:
        self._groups, self.channel_axis = layer.groups, layer.channel_axis
        kernel = layer.weights.shape[2:] if layer.is_convolution else ()
        rank = len(kernel)

        def along(name: str, index: int, default: int) -> int:
            values = attribute(layer.node, name)
            return int(values[index]) if values else default

        self._axes = [
            _Axis(
                kernel=size,
                stride=along("strides", index, 1),
                dilation=along("dilations", index, 1),
                pads=(along("pads", index, 0), along("pads", rank + index, 0)),
                auto_pad=attribute(layer.node, "auto_pad", "NOTSET"),
                transposed=layer.is_transposed,
                output_padding=along("output_padding", index, 0),
                output_size=along("output_shape", index - rank, 0) or None,
            )
            for index, size in enumerate(kernel)
        ]
        plain = all((axis.kernel, axis.stride, axis.pads) == (1, 1, (0, 0)) for axis in self._axes)
        self._pointwise = plain and not any(axis.output_padding or axis.output_size for axis in self._axes)

    def count(self, shape: tuple[int, ...]) -> int:
        """How many patches an input of this shape has."""
        if not self._axes:
            return math.prod(shape[:-1])
        sizes = zip(self._axes, shape[2:], strict=True)
        return shape[0] * math.prod(len(_sources(axis, size)) for axis, size in sizes)

    def total(self, inputs: Array, channel_totals: Array | None = None) -> Array:
        """[group, reduction]: the sum of all patches, computed without forming them."""
        if channel_totals is not None and self._pointwise:
            return channel_totals.reshape(self._groups, -1)
        if not self._axes:
            return np.asarray(inputs.reshape(-1, inputs.shape[-1]).sum(axis=0, dtype=np.float64)[None])
        sums = inputs[0] if len(inputs) == 1 else inputs.sum(axis=0)
        if self._pointwise:
            flat = sums.reshape(len(sums), -1)
            return np.reshape(flat @ np.ones(flat.shape[1], np.float32), (self._groups, -1))
        channels, sizes = len(sums), sums.shape[1:]
        taps = 1
        for axis, size in zip(self._axes[::-1], sizes[::-1], strict=True):  # the last first, as one large product
            visits = _visits(axis, size)
            sums = visits.T @ sums.reshape(-1, size, taps) if taps > 1 else sums.reshape(-1, size) @ visits
            taps *= axis.kernel
        by_group = sums.reshape(self._groups, channels // self._groups, -1)
        return np.reshape(by_group.transpose(0, 2, 1), (self._groups, -1))

    def sample(self, inputs: Array, count: int, rng: np.random.Generator, padding: int = 0) -> Array:
        """[group, patch, reduction]: up to `count` different patches, drawn at random."""
        available = self.count(inputs.shape)
        chosen = np.sort(rng.choice(available, count, replace=False)) if count < available else np.arange(available)
        if not self._axes:
            return inputs.reshape(-1, inputs.shape[-1])[None, chosen]
        if self._pointwise and self._groups == 1:
            rows, places = np.divmod(chosen, available // len(inputs))
            return np.asarray(inputs.reshape(*inputs.shape[:2], -1)[None, rows, :, places].reshape(1, len(chosen), -1))
        tables = [_sources(axis, size) for axis, size in zip(self._axes, inputs.shape[2:], strict=True)]
        rows, *positions = np.unravel_index(chosen, (len(inputs), *map(len, tables)))
        index, real = np.zeros((len(chosen), 1), np.intp), np.ones((len(chosen), 1), bool)
        for table, position, size in zip(tables, positions, inputs.shape[2:], strict=True):
            sources = table[position][:, None]
            index = (index[..., None] * size + np.maximum(sources, 0)).reshape(len(chosen), -1)
            real = (real[..., None] & (sources >= 0)).reshape(len(chosen), -1)
        by_position = inputs.reshape(*inputs.shape[:2], -1).transpose(0, 2, 1)
        if index.size > by_position.shape[1]:  # each position is read several times
            by_position = np.ascontiguousarray(by_position)
        patches = by_position[rows[:, None], index]
        patches[~real] = padding
        by_group = patches.reshape(*index.shape, self._groups, -1).transpose(2, 0, 1, 3)
        return np.reshape(by_group, (self._groups, len(chosen), -1))
