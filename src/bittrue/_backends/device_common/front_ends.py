"""Find a log-mel or log-spectrum front end inside a graph. Its form is guessed, and then checked on a test signal."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Samples
from bittrue._device.prepare.static_shapes import fix_shapes
from bittrue._execution.taps import Taps
from bittrue._graph.core.access import attribute, constant, input_at, name_of
from bittrue._graph.core.cuts import cut_model
from bittrue._graph.core.extract import ancestors, places
from bittrue._graph.core.traits import is_op
from bittrue._numerics.front_ends.definition import PCM_SCALE, FrontEnd, bands_of
from bittrue._numerics.front_ends.fixed_point import radices_of
from bittrue._support.arrays import Array

_SHORTEST_FRAME = 32
_TOLERANCE = 0.01  # of a natural logarithm


def split_front_end(canonical: ir.Model, samples: Samples) -> tuple[FrontEnd, ir.Model] | None:
    """The front end up to its logarithm, and the network after it."""
    log = next((node for node in canonical.graph if is_op(node, "Log")), None)
    if log is None or len(canonical.graph.inputs) > 1 or log.outputs[0].is_graph_output():
        return None
    port, name = name_of(canonical.graph.inputs[0]), name_of(log.outputs[0])
    first = next(samples.batches()).feeds[port]
    nodes = ancestors(places(canonical.graph), log.outputs, ())
    if first.dtype != np.float32 or first.size != max(first.shape) or not any(map(_framing, nodes)):
        return None
    fix_shapes(model := canonical.clone(), {port: first.shape})
    taps, full_scale = Taps(model, [name]), _full_scale(samples, port)
    noise = np.random.default_rng(0).normal(0, 0.1 * full_scale, first.size)
    # Loud, with a quiet stretch and a silent one, which show the floor and how it is applied.
    faded = noise * np.interp(np.linspace(0, 1, first.size), [0.2, 0.3, 0.6, 0.7, 0.8], [1, 1e-3, 1e-7, 0, 1])
    loud, mixed, silent = (
        taps.run({port: x.astype("f").reshape(first.shape)})[name][0] for x in (noise, faded, 0 * noise)
    )
    floor = float(np.exp(silent.max())) if np.isfinite(silent).all() else 1e-6
    with np.errstate(all="ignore"):
        for guess in _guesses(ancestors(places(model.graph), _outputs(model, name), ()), first.size, loud.shape):
            guess = replace(guess, floor=floor, full_scale=full_scale)
            gain = float(np.exp(np.median(loud - guess.features(noise))))
            found = replace(guess, bands=bands_of(guess.filterbank() * gain)) if 0 < gain < np.inf else guess
            if np.abs(found.features(faded) - mixed).max() < _TOLERANCE and floor > 0:
                network = cut_model(model, [name], [])
                return (found, network) if len(network.graph.inputs) == 1 else None
    return None


def _outputs(model: ir.Model, name: str) -> list[ir.Value]:
    return [value for node in model.graph for value in node.outputs if value.name == name]


def _full_scale(samples: Samples, port: str) -> float:
    """Sound has 1 or 32,768. Other signals get twice their peak."""
    peak = max(float(np.abs(batch.feeds[port]).max()) for batch in samples.batches())
    return 1.0 if peak <= 1 else 1 / PCM_SCALE if 256 < peak <= 1 / PCM_SCALE else 2.0 ** math.ceil(math.log2(2 * peak))


def _framing(node: ir.Node) -> tuple[Array, int] | None:
    """The window and the hop of an STFT, or of a DFT as a convolution, whose filter for zero hertz is the window."""
    if is_op(node, "STFT") and (hop := constant(node.inputs[1])) is not None:
        window, length = constant(input_at(node, 2)), constant(input_at(node, 3))
        window = np.ones(length.item()) if window is None and length is not None else window
        return None if window is None else (window, int(hop.item()))
    weights = constant(node.inputs[1]) if is_op(node, "Conv") else None
    if weights is None or weights[0].size != max(weights.shape[1:]) or weights[0].size < _SHORTEST_FRAME:
        return None
    rows = weights.reshape(len(weights), -1)
    window = rows[rows.sum(axis=1).argmax()]
    return (window, max(attribute(node, "strides", [1]))) if window.min() > -1e-6 * window.max() else None


def _guesses(nodes: list[ir.Node], samples: int, shape: tuple[int, ...]) -> Iterator[FrontEnd]:
    framings = [found for found in map(_framing, nodes) if found]
    pads = {0, *(int(one) for node in nodes if is_op(node, "Pad", "Conv") for one in _pads(node))}
    matrices = [np.squeeze(one) for node in nodes for one in map(constant, node.inputs) if one is not None]
    filterbanks = [form for one in matrices if one.ndim == 2 and one.min() >= 0 for form in (one, one.T)]
    for (whole, hop), filterbank in product(framings[:1], filterbanks or [np.eye(size) for size in shape]):
        bins, bands = filterbank.shape
        frames, used, fft = math.prod(shape) // bands, np.flatnonzero(whole > 0), 2 * (bins - 1)
        window = whole[used[0] : used[-1] + 1].clip(0).tolist()
        if bands not in shape or fft < len(window) or radices_of(fft) is None:
            continue
        for pad, power, *flags in product(sorted(pads), (2, 1), *[(False, True)] * 4):
            guess = FrontEnd(samples, int(used[0]) - pad, frames, hop, window, fft, bands_of(filterbank), [*shape])
            time_first, reflects, divides_by_peak, adds_floor = map(bool, flags)
            if max(guess.padding) < samples:
                guess = replace(guess, power=power, time_first=time_first, reflects=reflects)
                yield replace(guess, divides_by_peak=divides_by_peak, adds_floor=adds_floor)


def _pads(node: ir.Node) -> list[int]:
    stated = constant(node.inputs[1]) if is_op(node, "Pad") else np.array(attribute(node, "pads", ()))
    return [] if stated is None else stated.tolist()
