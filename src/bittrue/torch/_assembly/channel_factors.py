"""Measure by what factor equalization has multiplied each channel of a tensor, by running both graphs."""

from functools import cache
from itertools import islice

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._execution.session import Session
from bittrue._graph.core.access import name_of, values_by_name
from bittrue._graph.patterns.coupled_channels import channel_axes
from bittrue._support.arrays import Array, Tensors

_BATCHES = 2  # a channel that is silent on these takes the factor of the tensor before it
_RESIDUAL = 1e-4  # of the energy; more, and two tensors are not multiples of each other
_SAME = 1e-4  # factors this close count as equal


class ChannelFactors:
    """Compares the tensors of `start`, which are the module's own, with those of the calibrated graph."""

    def __init__(self, start: ir.Model, calibrated: ir.Model, samples: Samples) -> None:
        feeds = [batch.feeds for batch in islice(samples.batches(), _BATCHES)]
        self._old, self._new = _all_tensors(start, feeds), _all_tensors(calibrated, feeds)
        self._measured = cache(self._measure)
        self._values, self._axes = values_by_name(start), channel_axes(start)

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._new[name][0].shape if name in self._new else None

    def between(self, name: str, original: str) -> Array | None:
        """The factors from `original` to the calibrated graph's `name`, shaped to broadcast. None if there are none.

        Its shape does not depend on the samples, so that it is the same in all processes that train one model.
        """
        found = self._measured(name, original)
        if found is None:
            return None
        axis, factors = found
        factors = np.where(np.abs(factors - 1) < _SAME, 1, factors).astype(np.float32)
        if original not in self._axes and np.allclose(factors, factors[0], _SAME, 0):  # any axis would have fitted
            return np.ones((), np.float32) if factors[0] == 1 else factors[:1]
        return factors.reshape(-1, *[1] * (-1 - axis))

    def _measure(self, name: str, original: str) -> tuple[int, Array] | None:
        if name not in self._new or original not in self._old:
            return None
        olds, news = self._old[original], self._new[name]
        if olds[0].size != news[0].size or not olds[0].ndim:
            return None
        shape = olds[0].shape
        for axis in dict.fromkeys([self._axes.get(original, -1), *range(-len(shape), 0)]):
            if any(old.shape[axis] != shape[axis] for old in olds):
                continue
            old, new = _by_channel(olds, olds, axis), _by_channel(news, olds, axis)
            with np.errstate(all="ignore"):
                factors = (old * new).sum(axis=1) / (old * old).sum(axis=1)
                factors[~np.isfinite(factors) | (factors <= 0)] = np.nan
                if np.square(new - old * np.nan_to_num(factors)[:, None]).sum() > _RESIDUAL * np.square(new).sum():
                    continue
            if (silent := np.isnan(factors)).any():
                factors[silent] = self._inherited(original, len(factors))[silent]
            return axis, factors
        return None

    def _inherited(self, original: str, channels: int) -> Array:
        """The factors of the producer's inputs, for channels that are all zero. They pass Concat and Flatten too."""
        producer = self._values[original].producer()
        sources = [name_of(value) for value in producer.inputs if value and value.name in self._old] if producer else []
        parts = [found[1] for source in sources if (found := self._measured(source, source)) is not None]
        if parts and sum(map(len, parts)) == channels:
            return np.concatenate(parts)
        if parts and channels % len(parts[0]) == 0:
            return np.repeat(parts[0], channels // len(parts[0]))
        return np.ones(channels)


def _by_channel(arrays: list[Array], shaped: list[Array], axis: int) -> Array:
    moved = [np.moveaxis(array.reshape(like.shape), axis, 0) for array, like in zip(arrays, shaped, strict=True)]
    return np.hstack([array.reshape(len(array), -1) for array in moved], dtype=np.float64)


def _all_tensors(model: ir.Model, feeds: list[Tensors]) -> dict[str, list[Array]]:
    model = model.clone()
    known = set(model.graph.outputs)
    results = [value for node in model.graph for value in node.outputs if value.name and value not in known]
    model.graph.outputs.extend(value for value in results if value.dtype == ir.DataType.FLOAT)
    session = Session(model, "none")
    runs = [{**one, **session.run(one)} for one in feeds]
    return {name: [run[name] for run in runs] for name, array in runs[0].items() if array.dtype == np.float32}
