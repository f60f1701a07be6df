"""Convert any tool's dynamic and block-quantized layers back to float layers, so that they can be paired."""

import re

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.constants import replace_by_constants
from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, name_of, sole_reader
from bittrue._graph.core.editing import Editor, become, prune
from bittrue._graph.core.traits import RUNTIME_DOMAIN, is_op
from bittrue._support.arrays import Array

_NAME_SUFFIX = re.compile(r"_(quant|sums|Q[248])$")  # that ONNX Runtime's quantizers and Bittrue give a layer's kernel
_INTEGER_KERNEL = 4  # the accuracy level at which MatMulNBits quantizes its input


def restore_float_layers(model: ir.Model) -> dict[str, str]:
    """Rewrite in place, keeping output names. Returns `WEIGHTS x INPUT` formats by the new weights' names."""
    editor, formats = Editor(model), dict[str, str]()
    for node in all_nodes(model.graph):
        fused = node.op_type if node.domain == RUNTIME_DOMAIN else None
        if is_op(node, "MatMulInteger", "ConvInteger"):
            formats |= _restore_unfused(editor, node)
        elif fused in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat"):
            formats |= _restore_fused(editor, node)
        elif fused == "MatMulNBits":
            formats |= _restore_blocks(editor, node)
        elif is_op(node, "DequantizeLinear") and attribute(node, "block_size"):
            formats |= _restore_blocked_constant(editor, node)
    prune(model.graph)
    return formats


def _restore_unfused(editor: Editor, node: ir.Node) -> dict[str, str]:
    """Match DynamicQuantizeLinear, the integer kernel, a Cast, and a Mul by the product of both scales."""
    quantizer, cast = _producer(node.inputs[0]), sole_reader(node.outputs[0])
    last = sole_reader(cast.outputs[0]) if cast and is_op(cast, "Cast") else None
    if not (quantizer and cast and last and is_op(quantizer, "DynamicQuantizeLinear") and is_op(last, "Mul")):
        return {}
    scaling = _producer(_other_input(last, cast.outputs[0]))
    scale = _other_input(scaling, quantizer.outputs[1]) if scaling and is_op(scaling, "Mul") else None
    convolves, source = is_op(node, "ConvInteger"), quantizer.inputs[0]
    if (weights := _dequantized(node.inputs[1], scale, input_at(node, 3), 0 if convolves else -1)) is None:
        return {}
    following, normalizer = sole_reader(last.outputs[0]), _producer(source)
    gain = _producer(normalizer.inputs[1]) if normalizer and is_op(normalizer, "Mul") else None
    if normalizer and gain and following and is_op(gain, "Reciprocal") and gain.inputs[0] in following.inputs:
        source, last = normalizer.inputs[0], following  # each row had a range of its own
    bias, adder = None, sole_reader(last.outputs[0])
    if convolves and adder and is_op(adder, "Add"):
        addend = constant(_other_input(adder, last.outputs[0]))
        if addend is not None and addend.size == len(weights):
            bias, last = editor.constant(f"{node.name}_bias", addend.ravel()), adder
    attributes = list(node.attributes.values())
    weight = _become_layer(editor, last, node, "Conv" if convolves else "MatMul", source, weights, bias)
    for one in attributes:
        last.attributes.add(one)
    return {weight: f"{_dtype(node.inputs[1])} x dynamic"}


def _restore_fused(editor: Editor, node: ir.Node) -> dict[str, str]:
    whole = node.op_type == "DynamicQuantizeMatMul"
    quantizer = node if whole else _producer(node.inputs[0])
    scale, zero_point, bias = (input_at(node, at) for at in ((2, 3, 4) if whole else (3, 5, 6)))
    ranged = _dtype(input_at(node, 4)) if is_op(quantizer, "QuantizeLinear") else "dynamic"
    weights, form = _dequantized(node.inputs[1], scale, zero_point, -1), f"{_dtype(node.inputs[1])} x {ranged}"
    if (
        weights is None
        or quantizer is None
        or not (whole or is_op(quantizer, "DynamicQuantizeLinear", "QuantizeLinear"))
    ):
        return {}
    return {_become_layer(editor, node, node, "Gemm" if bias else "MatMul", quantizer.inputs[0], weights, bias): form}


def _restore_blocks(editor: Editor, node: ir.Node) -> dict[str, str]:
    packed, scales, zero_points = (constant(input_at(node, at)) for at in (1, 2, 3))
    inputs, outputs, block = (attribute(node, name) for name in ("K", "N", "block_size"))
    if packed is None or scales is None or input_at(node, 4) or 8 % (bits := attribute(node, "bits", 4)):
        return {}
    scales = scales.reshape(outputs, -1, 1).astype(np.float32)
    centres = np.asarray(1 << (bits - 1))
    if zero_points is not None:
        centres = zero_points.reshape(outputs, -1)
        centres = (_unpacked(centres, bits) if centres.dtype == np.uint8 else centres)[:, : scales.shape[1], None]
    steps = _unpacked(packed.reshape(outputs, -1), bits).reshape(outputs, -1, block) - centres.astype(np.float32)
    weights, bias = (steps * scales).reshape(outputs, -1)[:, :inputs].T, input_at(node, 5)
    form = f"int{bits} x {'dynamic' if attribute(node, 'accuracy_level') == _INTEGER_KERNEL else 'float'}"
    return {_become_layer(editor, node, node, "Gemm" if bias else "MatMul", node.inputs[0], weights, bias): form}


def _restore_blocked_constant(editor: Editor, node: ir.Node) -> dict[str, str]:
    codes, scales, zero_points = (constant(input_at(node, at)) for at in range(3))
    if codes is None or scales is None:
        return {}
    axis = attribute(node, "axis", 1)
    blocks = np.arange(codes.shape[axis]) // attribute(node, "block_size")
    centres = 0 if zero_points is None else zero_points.astype(np.float32).take(blocks, axis)
    formats = {name_of(node.outputs[0]): f"{codes.dtype.name} x float"}
    replace_by_constants(
        editor, node, [(codes.astype(np.float32) - centres) * scales.astype(np.float32).take(blocks, axis)]
    )
    return formats


def _become_layer(
    editor: Editor,
    last: ir.Node,
    kernel: ir.Node,
    op_type: str,
    source: ir.Value | None,
    weights: Array,
    bias: ir.Value | None,
) -> str:
    """Turn `last` into the float layer. The graph is never run, so a Gemm may stand for a product of any rank."""
    weight = editor.constant(f"{kernel.name}_dequantized", np.ascontiguousarray(weights, np.float32))
    last.name, last.domain = _NAME_SUFFIX.sub("", name_of(kernel)), ""
    become(last, op_type, source, weight, *([bias] if bias else []))
    return name_of(weight)


def _dequantized(
    stored: ir.Value | None, scale: ir.Value | None, zero_point: ir.Value | None, axis: int
) -> Array | None:
    codes, scales, centres = (
        constant(stored),
        constant(scale),
        np.zeros(1) if zero_point is None else constant(zero_point),
    )
    if codes is None or scales is None or centres is None or {scales.size, centres.size} - {1, codes.shape[axis]}:
        return None
    shape = [-1 if at == axis % codes.ndim else 1 for at in range(codes.ndim)]
    return np.asarray((codes - centres.astype(np.float32).reshape(shape)) * scales.reshape(shape))


def _unpacked(packed: Array, bits: int) -> Array:
    """Unpack sub-byte values, lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray((packed[..., None] >> shifts) & np.uint8((1 << bits) - 1)).reshape(len(packed), -1)


def _producer(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()


def _other_input(node: ir.Node, one: ir.Value) -> ir.Value | None:
    return node.inputs[1 - node.inputs.index(one)] if one in node.inputs else None


def _dtype(stored: ir.Value | None) -> str:
    return "" if (codes := constant(stored)) is None else codes.dtype.name
