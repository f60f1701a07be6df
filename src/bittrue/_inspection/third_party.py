"""Find the layers and quantizers in a graph that any tool wrote."""

from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import partial

import numpy as np
import onnx_ir as ir

from bittrue._backends.onnxruntime.rewrites.channel_padding import without_padded_channels
from bittrue._execution.session import Optimization
from bittrue._graph.core.access import constant, input_at, name_of, sole_reader, values_by_name
from bittrue._graph.core.editing import Editor, set_constant
from bittrue._graph.core.traits import Kind, is_op, kind_of
from bittrue._graph.patterns.clamps import past_clamps
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._graph.patterns.quantizers import PresetQuantizer, dequantize_constants
from bittrue._inspection.integer_products import restore_float_layers
from bittrue._inspection.pairing import LayerPair, Pairing, result_of
from bittrue._numerics.formats import QParams
from bittrue._numerics.metrics import Energy
from bittrue._numerics.pairs import PAIR_LIMIT, worst_pair
from bittrue._plan.placement import preset_qparams
from bittrue._support.arrays import Array
from bittrue._writers.onnx.probe import add_quantizer

_RESCALED_DB = 3.0  # a layer counts as equalized if per-channel factors explain half of its weights' error
_FITTING_ROUNDS = 12


@dataclass(frozen=True)
class _QuantizedLayer:
    weights: Array  # real values, in the float layer's shape and scaling
    bias: Array | None
    source: QParams | None


def pair_graphs(reference: ir.Model, quantized: ir.Model, optimization: Optimization) -> Pairing:
    """Pair the layers of two canonical graphs, by name, or else by their order and sizes."""
    quantized = without_padded_channels(quantized)
    plain = quantized.clone()
    quantizers = {name_of(value): quantizer for value, quantizer in dequantize_constants(plain).items()}
    pairs, quantized_layers, restored = [], {}, restore_float_layers(plain)
    for other in all_layers(plain):
        if padding := _channel_padding(other):
            set_constant(other.weight, other.weights[:, :-padding])
    for layer, other in _matched(all_layers(reference), all_layers(plain)):
        stored, source = quantizers.get(name_of(other.weight)), _source_qparams(other.input)
        weights = layer.from_matrix(other.to_matrix(other.weights).reshape(layer.to_matrix(layer.weights).shape))
        fitted = _undo_channel_scaling(layer, weights)
        rescaled = (
            Energy.between(layer.weights, fitted).sqnr_db
            > Energy.between(layer.weights, weights).sqnr_db + _RESCALED_DB
        )
        rescaled &= stored is None or np.std(weights - layer.weights) > stored.scale.mean()
        quantized_layers[layer.name] = _QuantizedLayer(
            fitted if rescaled else weights, None if rescaled else constant(other.bias), source
        )
        result, qparams = _dequantized_output(other)
        formats = stored.zero_point.dtype.name if stored else "float", source.format.name if source else "float"
        saturates = optimization == "all" and _saturates(other, stored, source)
        form = restored.get(name_of(other.weight), " x ".join(formats))
        pairs.append(LayerPair(layer, name_of(result), qparams, form, bool(rescaled), saturates))
    results = {pair.result for pair in pairs}
    return Pairing(reference, quantized, optimization, pairs, partial(_isolate, reference, quantized_layers, results))


def _channel_padding(layer: Layer) -> int:
    """The number of channels by which a convolution's quantized input is padded."""
    restore = layer.input.producer()
    codes = restore.inputs[0] if restore is not None and is_op(restore, "DequantizeLinear") else None
    pad = codes.producer() if codes is not None and layer.is_convolution else None
    pads = constant(input_at(pad, 1)) if pad is not None and is_op(pad, "Pad") else None
    return int(pads.sum()) if pads is not None and len(pads) == 8 and pads[5] == pads.sum() else 0


def _matched(ours: list[Layer], theirs: list[Layer]) -> list[tuple[Layer, Layer]]:
    def size(layer: Layer) -> tuple[int, int]:
        return layer.output_channels, layer.weights.size

    by_name = {layer.name: layer for layer in theirs}
    found = {
        layer.name: by_name[layer.name]
        for layer in ours
        if layer.name in by_name and size(by_name[layer.name]) == size(layer)
    }
    if len(found) < min(len(ours), len(theirs)):
        blocks = SequenceMatcher(
            None, list(map(size, ours)), list(map(size, theirs)), autojunk=False
        ).get_matching_blocks()
        found = {ours[block.a + at].name: theirs[block.b + at] for block in blocks for at in range(block.size)} | found
    # Tools sort branches differently, so a layer left over takes a spare one of its size.
    spare = [layer for layer in theirs if layer not in found.values()]
    for layer in (layer for layer in ours if layer.name not in found):
        if (other := next((other for other in spare if size(other) == size(layer)), None)) is not None:
            found[layer.name] = spare.pop(spare.index(other))
    return [(layer, found[layer.name]) for layer in ours if layer.name in found]


def _undo_channel_scaling(layer: Layer, weights: Array) -> Array:
    """Divide out factors for each input and output channel, fitted by alternating least squares."""
    wanted, found = layer.by_channel(layer.weights), layer.by_channel(weights)
    products, squares = (np.einsum("gokc,gokc->goc", wanted, other, dtype=float) for other in (found, wanted))
    rows, columns = np.ones((*products.shape[:2], 1)), np.ones((len(products), 1, products.shape[2]))
    for _ in range(_FITTING_ROUNDS):
        rows = (products * columns).sum(2, keepdims=True) / ((squares * columns**2).sum(2, keepdims=True) + 1e-300)
        columns = (products * rows).sum(1, keepdims=True) / ((squares * rows**2).sum(1, keepdims=True) + 1e-300)
    factors = (rows * columns)[:, :, None]
    plain = np.divide(found, factors, out=wanted.astype(float), where=factors > 0)
    return layer.from_matrix(plain.reshape(*plain.shape[:2], -1).astype(np.float32))


def _source_qparams(value: ir.Value) -> QParams | None:
    while (node := value.producer()) is not None and kind_of(node) is Kind.MOVE and node.inputs[0] is not None:
        value = node.inputs[0]
    return preset_qparams(value) if is_op(node, "DequantizeLinear") else None


def _dequantized_output(layer: Layer) -> tuple[ir.Value, QParams | None]:
    """The layer's output after its QDQ pair. Reading the value before that would keep the runtime from fusing."""
    value, adder = layer.output, sole_reader(layer.output)
    if adder is not None and is_op(adder, "Sum") and constant(input_at(adder, 1)) is not None:
        value = adder.outputs[0]
    value = later = past_clamps(value)
    while readers := [
        node
        for node in later.consumers()
        if is_op(node, *(("QuantizeLinear",) if later is value else ("Clip", "Min", "DequantizeLinear")))
    ]:
        later = readers[0].outputs[0]
        if is_op(readers[0], "DequantizeLinear"):
            return later, preset_qparams(later)
    return value, None


def _saturates(layer: Layer, stored: PresetQuantizer | None, source: QParams | None) -> bool:
    if stored is None or stored.codes is None or source is None or layer.is_depthwise or layer.is_transposed:
        return False
    paired = stored.codes.dtype == np.int8 and source.format.bits == 8
    return paired and bool(worst_pair(layer.to_matrix(stored.codes)).max() > PAIR_LIMIT)


def _isolate(
    reference: ir.Model,
    quantized_layers: Mapping[str, _QuantizedLayer],
    results: set[ir.Value],
    pair: LayerPair,
    gains: Mapping[str, Array],
) -> ir.Model:
    """A copy of the float graph with only this layer quantized."""
    layer, quantized, model = pair.layer, quantized_layers[pair.layer.name], reference.clone()
    values, editor = values_by_name(model), Editor(model)
    set_constant(values[name_of(layer.weight)], quantized.weights)
    if layer.bias is not None and quantized.bias is not None:
        set_constant(values[name_of(layer.bias)], quantized.bias.reshape(-1))
    origin = layer.input
    while origin not in results and (node := origin.producer()) and kind_of(node) is Kind.MOVE and node.inputs[0]:
        origin = node.inputs[0]
    # Inputs that are no layer's result have no measured gains, so a rescaled one is left out.
    source = None if origin in results or (pair.rescaled and origin.producer()) else quantized.source
    for value, qparams in ((layer.input, source), (result_of(layer), pair.qparams)):
        if qparams is not None:
            gain = gains.get(name_of(value), np.ones(1)).reshape(-1, *[1] * (-1 - layer.channel_axis))
            add_quantizer(editor, values[name_of(value)], qparams, gain if name_of(value) in gains else None)
    return model
