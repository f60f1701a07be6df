"""Matrix products outside QDQ: dynamic and blockwise ones. The node stays as the last operator, with its output."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, input_at, sole_reader
from bittrue._graph.core.editing import Editor, become, prune
from bittrue._graph.core.traits import RUNTIME_DOMAIN, is_op
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import Format, QParams
from bittrue._support.arrays import Array

_LOWEST_RESULTS = {"Relu": 0.0, "Gelu": -0.17}  # so a row's peak is found without an Abs
_SMALLEST_ROW_PEAK = 1e-20  # so that a row of zeros is not divided by zero
_IN_INTEGER = 4  # the kernel then scales each block of its input to 8 bits, and is up to three times as fast


def dynamic_product(
    editor: Editor, layer: Layer, weights: ir.Value, qparams: QParams, *, by_row: bool
) -> tuple[ir.Node, ir.Value]:
    """Write the dynamic quantization pattern that the runtime fuses. Returns its first node and the weight scales."""
    node, name, source, bias = layer.node, layer.name, layer.input, input_at(layer.node, 2)
    shape = [-1, *[1] * (-1 - layer.channel_axis)]

    def add(op_type: str, what: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
        return editor.before(node, op_type, inputs, f"{name}_{what}", **attributes)

    def number(what: str, values: Array) -> ir.Value:
        return editor.constant(f"{name}_{what}", values)

    first = None
    if by_row:  # the kernel has one range for all rows, so each is brought to the same one
        lowest = _LOWEST_RESULTS.get(maker.op_type) if (maker := source.producer()) and not maker.domain else None
        sizes = add("Abs", "sizes", source) if lowest is None else source
        peaks = add("ReduceMax", "peaks", sizes, number("axis", np.array([-1])))
        first = (sizes if lowest is None else peaks).producer()
        floor = np.array(max(-(lowest or 0), _SMALLEST_ROW_PEAK), np.float32)
        peaks = add("Max", "row_scale", peaks, number("floor", floor))
        source = add("Mul", "levelled", source, add("Reciprocal", "row_gain", peaks))
    measure = ir.node("DynamicQuantizeLinear", [source], num_outputs=3, name=editor.node_names.fresh(f"{name}_range"))
    for value, what in zip(measure.outputs, ("q", "scale", "zero_point"), strict=True):
        value.name = editor.value_names.fresh(f"{name}_input_{what}")
    node.prepend(measure)
    codes, scale, zero_point = measure.outputs
    weights = add("Transpose", "weights", weights) if attribute(node, "transB") else weights
    op_type, attributes = ("ConvInteger", dict(node.attributes)) if layer.is_convolution else ("MatMulInteger", {})
    sums = add("Cast", "cast", add(op_type, "sums", codes, weights, zero_point, **attributes), to=ir.DataType.FLOAT)
    scales = number("weight_scale", qparams.scale.reshape(shape) if qparams.scale.ndim else qparams.scale)
    operands = [sums, add("Mul", "scale", scale, scales)]
    operands = [add("Mul", "product", *operands), peaks] if by_row else operands
    if bias is None:
        become(node, "Mul", *operands)
    else:
        become(
            node,
            "Add",
            add("Mul", "result", *operands),
            add("Reshape", "bias", bias, number("bias_shape", np.array(shape))),
        )
    return first or measure, scales


def packed_blocks(form: Format, codes: Array) -> Array:
    """Pack weights for MatMulNBits: unsigned, as [output, block, byte], with the first int4 in the low nibble."""
    assert form.block is not None
    rows = codes if form.axis == 1 else codes.T
    unsigned = np.pad(rows, ((0, 0), (0, -rows.shape[1] % form.block))).view(np.uint8) + np.uint8(-form.lowest)
    packed = unsigned if form.bits == 8 else unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    return np.ascontiguousarray(packed).reshape(len(rows), -1, form.block * form.bits // 8)


def block_product(editor: Editor, layer: Layer, weights: ir.Value, qparams: QParams, *, dynamic: bool) -> None:
    """Rewrite a layer as MatMulNBits. With 8 bits, the kernel is tens of times slower unless it is dynamic."""
    node, form, bias = layer.node, qparams.format, input_at(layer.node, 2)
    scales = editor.constant(
        f"{layer.name}_scales", np.ascontiguousarray(qparams.scale if form.axis == 1 else qparams.scale.T)
    )
    sizes = {"K": layer.input_channels, "N": layer.output_channels, "bits": form.bits, "block_size": form.block or 0}
    sizes |= {"accuracy_level": _IN_INTEGER} if dynamic or form.bits == 8 else {}
    become(node, "MatMulNBits", layer.input, weights, scales, *([] if bias is None else [None, None, bias]))
    node.domain, editor.model.opset_imports[RUNTIME_DOMAIN] = RUNTIME_DOMAIN, 1
    for name, size in sizes.items():
        node.attributes.add(ir.AttrInt64(name, size))


def fuse_static_biases(lowered: ir.Model) -> None:
    """Fuse a QDQ MatMul with its bias. The runtime fuses the MatMul by itself, but adds the bias separately."""
    for node in lowered.graph:
        adder = sole_reader(node.outputs[0]) if is_op(node, "MatMul") else None
        makers = [
            maker for value in node.inputs if value and is_op(maker := value.producer(), "DequantizeLinear") and maker
        ]
        if adder is None or not is_op(adder, "Add", "Sum") or len(adder.inputs) != 2 or len(makers) != 2:
            continue
        (codes, scale, zero_point), (weights, scales, zero_points) = (
            [input_at(one, at) for at in range(3)] for one in makers
        )
        bias = adder.inputs[1 - adder.inputs.index(node.outputs[0])]
        stored, offset, addend = constant(weights), constant(zero_point), constant(bias)
        if stored is None or offset is None or addend is None or addend.shape != stored.shape[1:] or stored.ndim != 2:
            continue
        if (offset.dtype.name, offset.shape, stored.dtype.name) == ("uint8", (), "int8") and attribute(
            makers[1], "axis", 1
        ) == 1:
            become(adder, "MatMulIntegerToFloat", codes, weights, scale, scales, zero_point, zero_points, bias)
            adder.domain, adder.name, node.name = RUNTIME_DOMAIN, node.name, adder.name
    prune(lowered.graph)
