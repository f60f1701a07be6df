"""Derive the calibration statistics of an equalized graph from the original's, without running it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import name_of, values_by_name
from bittrue._graph.core.editing import Editor
from bittrue._graph.patterns.coupled_channels import EqualizationGroup, channel_axes
from bittrue._numerics.statistics import Histogram, Statistics, Subsample, SubsampleReader, TensorStatistics
from bittrue._steps.equalization.rescaling import rescale
from bittrue._support.arrays import Array
from bittrue._support.process.threads import parallel_map

_Monotone = Callable[[Array], Array]  # a non-decreasing function, which maps extremes to extremes


def rescale_with_statistics(
    model: ir.Model, factors: Mapping[EqualizationGroup, Array], statistics: Statistics
) -> tuple[list[str], Statistics]:
    """Rescale `model` in place. Returns the constants added at open ends, and the statistics that can be derived.

    Calibration collects the others again.
    """
    editor, axes = Editor(model), channel_axes(model)
    added, patches, stale = list[str](), dict(statistics.patches), set[str]()
    origins: dict[ir.Value, tuple[str, Array, _Monotone]] = {}  # the arguments of `_scaled` for each changed tensor
    for group, by_channel in factors.items():
        own = {value: by_channel[places].astype(np.float32) for value, places in group.places.items()}
        names = {value: name_of(value) for value, found in own.items() if (found != 1).any()}
        alike = {value for value, name in names.items() if axes.get(name) == group.axes[value]}
        constants, gated = rescale(editor, group, by_channel)
        added += constants
        for value, name in names.items():
            scaled = value if value not in group.open_sources else _equalized(value, constants)
            stale.add(name_of(scaled))
            if value in alike:
                origins[scaled] = name, own[value], _same
        origins |= {value: (names[source], np.ones(1, np.float32), how) for value, (source, how) in gated.items()}
        # The product before a separate bias is scaled too.
        stale.update(name_of(layer.node.outputs[0]) for layer in group.sources if layer.output in names)
        for layer in group.sinks:
            if (patch := patches.get(layer.name)) is not None:
                inputs = by_channel[group.places[layer.input]]
                inputs = np.repeat(inputs, layer.input_channels // len(inputs)).reshape(layer.groups, -1)
                patches[layer.name] = patch.scaled(np.tile(inputs, patch.value.shape[1] // inputs.shape[1]))
    valid = values_by_name(model).keys() - stale
    unchanged = Statistics(
        {name: seen for name, seen in statistics.tensors.items() if name in valid},
        patches,
        {name: moments for name, moments in statistics.moments.items() if name in valid},
        {name: read for name, read in statistics.subsamples.items() if name in valid},
    )
    derived = parallel_map(lambda value: _scaled(statistics, name_of(value), *origins[value]), origins)
    return added, unchanged.merge(*derived)


def _equalized(source: ir.Value, constants: list[str]) -> ir.Value:
    """The output of the Mul that was added after an open source."""
    readers = (node for node in source.consumers() if any(one and one.name in constants for one in node.inputs))
    return next(readers).outputs[0]


def _same(values: Array) -> Array:
    return values


def _scaled(statistics: Statistics, name: str, earlier: str, factors: Array, then: _Monotone) -> Statistics:
    """The statistics of `then(factors * earlier)`. Moments can be derived only if `then` is the identity."""
    seen, moments = statistics.tensors.get(earlier), statistics.moments.get(earlier)
    if seen is None or moments is None or earlier not in statistics.subsamples or len(seen.high) % len(factors):
        return Statistics()
    factors = np.repeat(factors, len(seen.high) // len(factors))  # a flattened tensor has several columns for each
    with np.errstate(over="ignore"):
        low, high = then(seen.low * factors), then(seen.high * factors)
    if not np.isfinite(magnitude := float(max(-low.min(), high.max()))):
        return Statistics()
    read = partial(_scaled_values, statistics.subsamples[earlier], factors, then)
    histogram = reduce(Histogram.merge, (Histogram.of(parts, magnitude) for parts in read()))
    return Statistics(
        {name: TensorStatistics(low, high, histogram, seen.finite)},
        moments={name: moments.scaled(np.stack([factors, np.square(factors, dtype=float)]))} if then is _same else {},
        subsamples={name: read},
    )


def _scaled_values(read: SubsampleReader, factors: Array, then: _Monotone) -> Iterator[list[Subsample]]:
    for parts in read():
        yield [replace(part, values=then(part.values * factors.take(part.channels(len(factors))))) for part in parts]
