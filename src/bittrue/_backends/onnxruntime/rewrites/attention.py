"""Fuse self-attention into MultiHeadAttention, which ONNX Runtime does not do between quantized layers.

The kernel splits and joins the heads without copies. Without a mask it works in tiles, and never holds all scores.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._backends.onnxruntime.releases import SHARED_MASKS
from bittrue._execution.session import runtime_release
from bittrue._graph.core.access import attribute, constant, input_at, name_of, sole_reader, values_by_name
from bittrue._graph.core.editing import Editor, become, prune
from bittrue._graph.core.traits import RUNTIME_DOMAIN, is_op
from bittrue._graph.patterns.layers import Layer, all_layers
from bittrue._plan.plan import Mode, State

_HEADS_FIRST, _KEYS_LAST = (0, 2, 1, 3), (0, 2, 3, 1)  # from [batch, token, head, channel]


@dataclass(frozen=True)
class _Attention:
    operands: tuple[ir.Value, ...]  # queries, keys and values, each [batch, token, head, channel]
    mask: ir.Value | None  # added to the scores
    result: ir.Value  # laid out as the operands are
    heads: int
    scale: float


def fuse_attention(state: State, lowered: ir.Model) -> bool:
    """Rewrite the lowered graph in place, and return whether anything was fused."""
    placed = [(layer, state.plan.nodes.get(layer.name)) for layer in all_layers(state.model)]
    layers = {layer.output: layer for layer, one in placed if one and (one.mode is Mode.DYNAMIC or one.float_output)}
    found = [one for node in state.model.graph if layers and (one := _match(node, layers))]
    if not found:
        return False
    editor, values, masks = Editor(lowered), values_by_name(lowered), dict[tuple[ir.Value, int], ir.Value]()
    for attention in found:
        _replace(editor, attention, values, masks)
    lowered.opset_imports[RUNTIME_DOMAIN] = 1
    prune(lowered.graph)
    return True


def _replace(
    editor: Editor, attention: _Attention, values: dict[str, ir.Value], masks: dict[tuple[ir.Value, int], ir.Value]
) -> None:
    last = values[name_of(attention.result)].producer()
    assert last is not None

    def add(op_type: str, what: str, *inputs: ir.Value | list[int] | None, **attributes: object) -> ir.Value:
        name = f"{last.name}_{what}"
        given = [editor.constant(f"{name}_sizes", np.array(one)) if isinstance(one, list) else one for one in inputs]
        return editor.before(last, op_type, given, name, **attributes)

    inputs: list[ir.Value | None] = [
        add("Reshape", "joined", values[name_of(one)], [0, 0, -1]) for one in attention.operands
    ]
    if attention.mask is not None:
        # The kernel broadcasts over the batch, and in newer releases over the heads, but not over the tokens.
        heads = 1 if runtime_release() >= SHARED_MASKS else attention.heads
        if (key := (attention.mask, heads)) not in masks:
            tokens = add("Shape", "tokens", inputs[0], start=1, end=2)
            sizes = add("Concat", "scores", [1, heads], tokens, tokens, axis=0)
            masks[key] = add("Expand", "mask", values[name_of(attention.mask)], sizes)
        inputs += [None, None, masks[key]]
    fused = add("MultiHeadAttention", "attention", *inputs, num_heads=attention.heads, scale=attention.scale)
    kernel = fused.producer()
    assert kernel is not None
    kernel.domain, fused.type = RUNTIME_DOMAIN, ir.TensorType(ir.DataType.FLOAT)
    become(last, "Reshape", fused, editor.constant(f"{last.name}_heads", np.array([0, 0, attention.heads, -1])))


def _match(softmax: ir.Node, layers: dict[ir.Value, Layer]) -> _Attention | None:
    if not is_op(softmax, "Softmax") or attribute(softmax, "axis", -1) not in (-1, 3):
        return None
    blend = sole_reader(softmax.outputs[0])
    if blend is None or not is_op(blend, "MatMul") or blend.inputs[0] is not softmax.outputs[0]:
        return None
    join, values = sole_reader(blend.outputs[0]), _before_transpose(blend.inputs[1], _HEADS_FIRST)
    if join is None or _before_transpose(join.outputs[0], _HEADS_FIRST) is None or values is None:
        return None
    if (split := _split(values, layers)) is None:
        return None
    head_size, adder = split[2], _producer(softmax.inputs[0])
    readings = [adder.inputs[:], adder.inputs[::-1]] if adder and is_op(adder, "Add") else [(softmax.inputs[0], None)]
    for scores, mask in readings:
        scores, scale = _unscaled(scores, head_size)
        if (product := _producer(scores)) is None or not is_op(product, "MatMul"):
            continue
        (queries, query_scale), (keys, key_scale) = (_unscaled(one, head_size) for one in product.inputs)
        queries, keys = _before_transpose(queries, _HEADS_FIRST), _before_transpose(keys, _KEYS_LAST)
        scale *= query_scale * key_scale
        # With one source, no operand is broadcast over the batch or the heads.
        if queries and keys and _split(queries, layers) == _split(keys, layers) == split and scale > 0:
            return _Attention((queries, keys, values), mask, join.outputs[0], split[1], scale)
    return None


def _producer(value: ir.Value | None) -> ir.Node | None:
    return None if value is None else value.producer()


def _before_transpose(value: ir.Value | None, order: tuple[int, ...]) -> ir.Value | None:
    node = _producer(value)
    return node.inputs[0] if node and is_op(node, "Transpose") and tuple(attribute(node, "perm", ())) == order else None


def _split(operand: ir.Value, layers: dict[ir.Value, Layer]) -> tuple[ir.Value, int, int] | None:
    """The input of the layer whose result is reshaped into this, and the number and size of its heads."""
    reshape = operand.producer()
    if reshape is None or not is_op(reshape, "Reshape"):
        return None
    source, sizes = reshape.inputs[0], _stated_sizes(reshape.inputs[1])
    while (
        source not in layers
        and (node := _producer(source))
        and is_op(node, "Mul")
        and constant(node.inputs[1]) is not None
    ):
        source = node.inputs[0]
    if source not in layers or len(sizes) != 4 or sizes[3] < 1:
        return None
    heads, rest = divmod(layers[source].output_channels, sizes[3])
    return None if rest or sizes[2] not in (-1, heads) else (layers[source].input, heads, sizes[3])


def _stated_sizes(shape: ir.Value | None) -> list[int]:
    """The constant sizes in a shape tensor, with 0 for each computed one."""
    if (sizes := constant(shape)) is not None:
        return list(map(int, sizes))
    node = _producer(shape)
    parts = node.inputs if node and is_op(node, "Concat") else ()
    return [int(size) for part in map(constant, parts) for size in ((0,) if part is None else part)]


def _unscaled(value: ir.Value | None, head_size: int) -> tuple[ir.Value | None, float]:
    """Strip a multiplication or division by a scalar. Returns the operand and the factor."""
    node = _producer(value)
    if node is None or not is_op(node, "Mul", "Div") or not (number := _number(node.inputs[1], head_size)):
        return value, 1.0
    source, factor = _unscaled(node.inputs[0], head_size)
    return source, factor * (number if is_op(node, "Mul") else 1 / number)


def _number(value: ir.Value | None, head_size: int) -> float | None:
    """A constant, or the scale that PyTorch's exporter computes from the last size of the queries."""
    if (array := constant(value)) is not None:
        return float(array.item()) if array.size == 1 and array.ndim <= 4 else None
    if (node := _producer(value)) is None:
        return None
    if is_op(node, "Slice") and is_op(shape := _producer(node.inputs[0]), "Shape") and shape and not shape.attributes:
        is_last = _number(node.inputs[1], 0) == -1 and (_number(input_at(node, 2), 0) or 0) >= 4
        return head_size if is_last and _before_transpose(shape.inputs[0], _HEADS_FIRST) else None
    known = is_op(node, "Sqrt", "Div") or (is_op(node, "Cast") and attribute(node, "to") == ir.DataType.FLOAT)
    numbers = [_number(one, head_size) or 0.0 for one in node.inputs] if known else [0.0]
    if min(numbers) <= 0:
        return None
    return numbers[0] / numbers[1] if is_op(node, "Div") else numbers[0] ** (0.5 if is_op(node, "Sqrt") else 1)
