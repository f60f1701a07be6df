"""Equalize a state's graph, and work out the statistics of the result from those of the original."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from bittrue._graph.access import name_of, values_by_name
from bittrue._graph.editing import Editor
from bittrue._graph.equalization_groups import EqualizationGroup, channel_axes
from bittrue._graph.rescaling import rescale
from bittrue._numerics.statistics import Histogram, Statistics, TensorStatistics, Thinned, ThinnedReader
from bittrue._support.arrays import Array
from bittrue._support.threads import parallel_map


def rescale_with_statistics(
    model: ir.Model, factors: Mapping[EqualizationGroup, Array], statistics: Statistics
) -> tuple[list[str], Statistics]:
    """`model` is changed. Gives the constants that open ends needed, and all statistics that can be derived.

    Calibration collects the others again.
    """
    editor, axes = Editor(model), channel_axes(model)
    added, patches, stale = list[str](), dict(statistics.patches), set[str]()
    origins: dict[ir.Value, tuple[str, Array]] = {}  # of each scaled tensor: its earlier name, and its factors
    for group, by_channel in factors.items():
        names = {value: name_of(value) for value in group.axes}
        alike = {value for value, name in names.items() if axes.get(name) == group.axes[value]}
        entering = list(group.open_sources)
        added += (constants := rescale(editor, group, by_channel))
        for value, name in names.items():
            scaled = value if value not in entering else _equalized(value, constants)
            stale.add(name_of(scaled))
            if value in alike:
                origins[scaled] = name, by_channel.astype(np.float32)
        stale.update(name_of(layer.node.outputs[0]) for layer in group.sources)  # before a separate bias
        for layer in group.sinks:
            if (patch := patches.get(layer.name)) is not None:
                inputs = np.repeat(by_channel, layer.input_channels // len(by_channel)).reshape(layer.groups, -1)
                patches[layer.name] = patch.scaled(np.tile(inputs, patch.value.shape[1] // inputs.shape[1]))
    valid = values_by_name(model).keys() - stale
    unchanged = Statistics(
        {name: seen for name, seen in statistics.tensors.items() if name in valid},
        patches,
        {name: moments for name, moments in statistics.moments.items() if name in valid},
        {name: read for name, read in statistics.thinned.items() if name in valid},
    )
    derived = parallel_map(lambda value: _scaled(statistics, name_of(value), *origins[value]), origins)
    return added, unchanged.merge(*derived)


def _equalized(source: ir.Value, constants: list[str]) -> ir.Value:
    """The product by which an open source enters its group."""
    readers = (node for node in source.consumers() if any(one and one.name in constants for one in node.inputs))
    return next(readers).outputs[0]


def _scaled(statistics: Statistics, name: str, earlier: str, factors: Array) -> Statistics:
    seen, moments = statistics.tensors.get(earlier), statistics.moments.get(earlier)
    if seen is None or moments is None or earlier not in statistics.thinned or len(seen.high) % len(factors):
        return Statistics()
    factors = np.repeat(factors, len(seen.high) // len(factors))  # a flattened tensor has several columns for each
    with np.errstate(over="ignore"):
        low, high = seen.low * factors, seen.high * factors
    if not np.isfinite(magnitude := float(max(-low.min(), high.max()))):
        return Statistics()
    read = partial(_scaled_values, statistics.thinned[earlier], factors)
    histogram = reduce(Histogram.merge, (Histogram.of(parts, magnitude) for parts in read()))
    return Statistics(
        {name: TensorStatistics(low, high, histogram, seen.finite)},
        moments={name: moments.scaled(np.stack([factors, np.square(factors, dtype=float)]))},
        thinned={name: read},
    )


def _scaled_values(read: ThinnedReader, factors: Array) -> Iterator[list[Thinned]]:
    for parts in read():
        yield [replace(part, values=part.values * factors.take(part.channels(len(factors)))) for part in parts]
