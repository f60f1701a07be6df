"""Integer kernels for element-wise operators that ONNX Runtime has none for, or only a slow one.

A hard sigmoid is a sum whose quantizer saturates at 0 and 1. A constant for each channel is applied by a depthwise
convolution of one tap, which with 16 to 240 channels took half the time of a QLinearMul or QLinearAdd that broadcasts.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, name_of, sole_reader
from bittrue._graph.core.editing import Editor, become
from bittrue._graph.core.traits import Trait, has, is_op
from bittrue._support.arrays import Array

_FACTORS = "_channel_factors"
_TAP = 64  # the integer value of each weight, which sets the precision of the bias


class _Codes(NamedTuple):
    """An 8-bit operand: the inputs of its DequantizeLinear."""

    codes: ir.Value
    scale: float
    zero_point: ir.Value


def use_faster_kernel(editor: Editor, node: ir.Node, shape: ir.Shape | None) -> None:
    """Replace a lowered node by an equivalent with a faster kernel. `shape` is that of its non-constant input."""
    if not is_op(node, "HardSigmoid", "Mul", "Add"):
        return
    quantizer, operands = sole_reader(node.outputs[0]), [_codes_of(value) for value in node.inputs]
    if quantizer is None or (ends := _range_of(quantizer)) is None or None in operands:
        return
    first, *rest = sorted(filter(None, operands), key=lambda operand: operand.codes.is_initializer())
    if is_op(node, "HardSigmoid"):
        if ends[0] == 0 and ends[1] < 1 + 1e-6 and attribute(node, "alpha", 0.2) > 0:
            _add_and_saturate(editor, node, first)
    elif (numbers := _by_channel(rest[0], shape)) is not None:
        ones, zeros = np.ones(len(numbers)), np.zeros(len(numbers))
        _convolve(editor, node, first, *((numbers, zeros) if is_op(node, "Mul") else (ones, numbers)))


def is_channel_factor(node: ir.Node) -> bool:
    """Whether a kernel of the runtime's optimized graph is such a convolution, which is no layer of the model."""
    weights = input_at(node, 3) if node.op_type == "QLinearConv" else None
    return weights is not None and _FACTORS in name_of(weights)


def _add_and_saturate(editor: Editor, node: ir.Node, source: _Codes) -> None:
    slope, offset = attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)
    sloped = _restore(editor, node, source.codes, np.asarray(source.scale * slope), source.zero_point)
    codes = np.array([1 + np.sign(offset), 1], np.uint8)
    code, zero_point = (editor.constant(f"{node.name}_offset", np.asarray(one)) for one in codes)
    become(node, "Add", sloped, _restore(editor, node, code, np.asarray(abs(offset) or 1.0), zero_point))


def _convolve(editor: Editor, node: ir.Node, source: _Codes, factors: Array, offsets: Array) -> None:
    scales = np.where(factors != 0, np.abs(factors) / _TAP, 1).astype(np.float32)
    bias_scales = scales * np.float32(source.scale)
    steps = np.rint(offsets / bias_scales)
    if not np.abs(steps).max() < 2**30:
        return
    taps = editor.constant(f"{node.name}{_FACTORS}", (_TAP * np.sign(factors)).astype(np.int8).reshape(-1, 1, 1, 1))
    zeros = editor.constant(f"{node.name}_zeros", np.zeros(len(factors), np.int8))
    inputs = [_restore(editor, node, source.codes, np.asarray(source.scale), source.zero_point)]
    inputs.append(_restore(editor, node, taps, scales, zeros))
    if steps.any():
        inputs.append(_restore(editor, node, editor.constant(f"{node.name}_bias", steps.astype(np.int32)), bias_scales))
    become(node, "Conv", *inputs)
    node.attributes.add(ir.AttrInt64("group", len(factors)))


def _restore(editor: Editor, reader: ir.Node, codes: ir.Value, scale: Array, *zero_point: ir.Value) -> ir.Value:
    inputs = [codes, editor.constant(f"{reader.name}_scale", scale.astype(np.float32)), *zero_point]
    return editor.before(reader, "DequantizeLinear", inputs, f"{reader.name}_dq", **({"axis": 0} if scale.ndim else {}))


def _codes_of(value: ir.Value | None) -> _Codes | None:
    node = value.producer() if value is not None else None
    if node is None or not has(node, Trait.DEQUANTIZES) or _range_of(node) is None:
        return None
    codes, scale, zero_point = node.inputs[0], constant(node.inputs[1]), node.inputs[2]
    return None if codes is None or scale is None or zero_point is None else _Codes(codes, scale.item(), zero_point)


def _range_of(node: ir.Node) -> tuple[float, float] | None:
    """The lowest and highest value of a conversion to or from unsigned bytes with one scale."""
    scale, zero_point = constant(input_at(node, 1)), constant(input_at(node, 2))
    if not has(node, Trait.QUANTIZES | Trait.DEQUANTIZES) or scale is None or zero_point is None:
        return None
    if scale.size != 1 or zero_point.dtype != np.uint8:
        return None
    return -zero_point.item() * scale.item(), (255 - zero_point.item()) * scale.item()


def _by_channel(operand: _Codes, shape: ir.Shape | None) -> Array | None:
    """A constant's values, if it has one for each channel of an image."""
    codes, zero_point = constant(operand.codes), constant(operand.zero_point)
    if codes is None or zero_point is None or shape is None or len(shape) != 4 or codes.ndim < 3:
        return None
    fits = 1 < codes.size == codes.shape[-3] == shape[1]
    return (codes.ravel() - float(zero_point.item())) * operand.scale if fits else None
