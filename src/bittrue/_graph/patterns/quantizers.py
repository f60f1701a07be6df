"""Remove the Q/DQ nodes of a pre-quantized model, and return their parameters."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.constants import replace_by_constants
from bittrue._graph.core.access import attribute, constant, input_at, name_of, sole_reader
from bittrue._graph.core.editing import Editor, become, hand_over, prune, remove
from bittrue._graph.core.traits import Kind, Trait, has, kind_of, traits_of
from bittrue._support.arrays import Array


class PresetQuantizer(NamedTuple):
    scale: Array
    zero_point: Array  # in the type of the codes
    axis: int | None
    codes: Array | None = None  # of a constant


def strip_quantizers(model: ir.Model) -> dict[str, PresetQuantizer]:
    """The removed quantizers, by the name of their float tensor.

    Those that no integer kernel takes stay in the graph.
    """
    found = dequantize_constants(model)
    for node in list(model.graph):
        quantizer = _read(node) if has(node, Trait.DEQUANTIZES) else None
        if quantizer is None or (codes := node.inputs[0]) is None:
            continue
        result, encoder = node.outputs[0], codes.producer()
        if encoder is not None and has(encoder, Trait.QUANTIZES) and quantizer.axis is None:
            source = encoder.inputs[0]
            assert source is not None
            alone = sole_reader(source) is encoder and sole_reader(codes) is node and source not in found
            if alone and not result.is_graph_output():
                result.replace_all_uses_with(source)
            elif alone and source.producer() is not None:
                hand_over(result, source)
            else:
                become(node, "Identity", source)
                found[result] = quantizer
                continue
            found[source] = quantizer
            remove(node)
            remove(encoder)
    prune(model.graph)
    return {name_of(value): quantizer for value, quantizer in found.items()}


def restore_rectifiers(model: ir.Model, is_kept: Callable[[PresetQuantizer], bool] = lambda _: False) -> None:
    """Put back each ReLU or ReLU6 that a tool folded into the next quantizer's range, since that range may change."""
    editor = Editor(model)
    for node in list(model.graph):
        quantizer, source = _read(node) if has(node, Trait.QUANTIZES) else None, node.inputs[0] if node.inputs else None
        if quantizer is None or quantizer.axis is not None or source is None or source.producer() is None:
            continue
        codes = np.iinfo(quantizer.zero_point.dtype)
        if quantizer.zero_point == codes.min and not is_kept(quantizer) and _may_hide_clamp(source.producer() or node):
            ends = (0, (codes.max - codes.min) * quantizer.scale)
            limits = [editor.constant(f"{source.name}_limit", np.asarray(end, np.float32)) for end in ends]
            clamped = editor.before(node, "Clip", [source, *limits], f"{source.name}_clamped")
            clamped.type, clamped.shape = source.type, source.shape
            node.replace_input_with(0, clamped)


def _may_hide_clamp(writer: ir.Node) -> bool:
    gives_probabilities = traits_of(writer).gate or has(writer, Trait.TAKES_LOGITS)
    return not gives_probabilities and kind_of(writer) not in (Kind.CLAMP, Kind.MOVE)


def dequantize_constants(model: ir.Model) -> dict[ir.Value, PresetQuantizer]:
    editor, found = Editor(model), {}
    for node in list(model.graph):
        quantizer, result = _read(node) if has(node, Trait.DEQUANTIZES) else None, node.outputs[0]
        if quantizer is not None and quantizer.codes is not None and result.uses() and not result.is_graph_output():
            spread = [-1 if axis == quantizer.axis else 1 for axis in range(quantizer.codes.ndim)]
            steps = quantizer.codes.astype(np.float64) - quantizer.zero_point.reshape(spread)
            replace_by_constants(editor, node, [(steps * quantizer.scale.reshape(spread)).astype(np.float32)])
            found[model.graph.initializers[name_of(result)]] = quantizer
    return found


def _read(node: ir.Node) -> PresetQuantizer | None:
    source, scale, zero_point = node.inputs[0], constant(node.inputs[1]), constant(input_at(node, 2))
    if source is None or scale is None or attribute(node, "block_size"):
        return None
    if input_at(node, 2) is None and has(node, Trait.QUANTIZES):
        zero_point = np.zeros(scale.shape, (node.outputs[0].dtype or ir.DataType.UINT8).numpy())
    elif input_at(node, 2) is None and source.dtype is not None:
        zero_point = np.zeros(scale.shape, source.dtype.numpy())
    if zero_point is None or zero_point.dtype.kind not in "iu":
        return None
    if scale.size == 1:
        return PresetQuantizer(scale.astype(np.float32).reshape(()), zero_point.reshape(()), None, constant(source))
    axis = attribute(node, "axis", 1) % len(source.shape or (0,))
    return PresetQuantizer(scale.astype(np.float32), zero_point, axis, constant(source))
