"""The share of a written model's weights that are integers, whatever operator reads them.

Weights are the constants with several axes longer than one, and the narrower matrices that a layer or a lookup reads.
That includes an embedding table's column of scales. Biases, gains and the scales of layers are not weights.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, all_values, attribute, constant
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._plan.device.options import is_edge
from bittrue._support.extras import tflite_schema
from bittrue._tflite.objects import indices, operator_kind, unpack
from bittrue._tflite.passthrough import is_passthrough, passthrough_model

# Kernels of ONNX Runtime that pack several weights into a byte, and take their scales from input 2 on.
_PACKING = ("MatMulNBits", "GatherBlockQuantized")
_TFLITE_WEIGHT_READERS = ("CONV", "FULLY_CONNECTED", "MATMUL", "GATHER", "EMBEDDING", "LSTM", "RNN")  # in their names


class _Constant(NamedTuple):
    values: int
    is_integer: bool
    is_weight: bool  # other constants count only in a model without weights


def integer_weight_share(model: ir.Model) -> float:
    """The share of an ONNX model's weights that are integers, by count."""
    carried = [unpack(passthrough_model(node)) for node in all_nodes(model.graph) if is_passthrough(node)]
    return _share([*_constants(model), *(one for flat in carried for one in _tflite_constants(flat))])


def tflite_weight_share(content: bytes) -> float:
    """The share of a TFLite file's weights that are integers, by count."""
    return _share(list(_tflite_constants(unpack(content))))


def _share(constants: list[_Constant]) -> float:
    counts = Counter[bool]()
    for one in [one for one in constants if one.is_weight] or constants:
        counts[one.is_integer] += one.values
    return counts[True] / max(counts.total(), 1)


def _is_matrix(shape: Iterable[int]) -> bool:
    return sum(size > 1 for size in shape) > 1


def _constants(model: ir.Model) -> Iterator[_Constant]:
    for value in all_values(model):
        tensor = ir.convenience.get_const_tensor(value)
        if tensor is None or len(tensor.shape) < 2 or not value.uses():
            continue
        if any(
            _is_parameter(use.node, use.idx) or _unpacks_bytes(use.node) or is_edge(use.node) for use in value.uses()
        ):
            continue
        if tensor.dtype.is_floating_point() and all(has(use.node, Trait.ADDS) for use in value.uses()):
            continue  # an offset, as a bias is: a detector's anchors, or a mask
        shape, is_integer = tensor.shape.numpy(), tensor.dtype.is_integer()
        is_dequantized = any(has(use.node, Trait.DEQUANTIZES) for use in value.uses())
        # Wider integers are indices or shapes.
        if tensor.dtype.is_floating_point() or (is_integer and (tensor.dtype.bitwidth <= 16 or is_dequantized)):
            packers = [use.node for use in value.uses() if use.node.op_type in _PACKING and is_integer]
            per_value = tensor.dtype.bitwidth // attribute(packers[0], "bits", 4) if packers else 1
            yield _Constant(math.prod(shape) * per_value, is_integer, _is_matrix(shape) or _feeds_a_layer(value))


def _feeds_a_layer(value: ir.Value) -> bool:
    """Whether it is the weights of a layer or a lookup, directly or after dequantization."""
    for node, index in value.uses():
        if (kind_of(node) is Kind.LINEAR and index < 2) or (has(node, Trait.LOOKS_UP) and index == 0):
            return True
        restores = has(node, Trait.DEQUANTIZES | Trait.CASTS | Trait.MULTIPLIES | Trait.ADDS) and index == 0
        has_parameters = all(one is None or constant(one) is not None for one in node.inputs[1:])
        if restores and has_parameters and _feeds_a_layer(node.outputs[0]):
            return True
    return False


def _unpacks_bytes(node: ir.Node) -> bool:
    """Whether it is the lookup that decodes the bytes of a packed table."""
    cast = node.inputs[1].producer() if has(node, Trait.LOOKS_UP) and node.inputs[1] else None
    rows = cast.inputs[0].producer() if cast and has(cast, Trait.CASTS) and cast.inputs[0] else None
    table = rows.inputs[0] if rows and has(rows, Trait.LOOKS_UP) else None
    return table is not None and table.is_initializer() and table.dtype == ir.DataType.UINT8


def _tflite_constants(flat: Any) -> Iterable[_Constant]:
    """The constants of all subgraphs. A buffer that several tensors share counts once."""
    types, found = tflite_schema().TensorType, dict[int, _Constant]()
    for graph in flat.subgraphs:
        for index, readers in _tflite_readers(flat, graph).items():
            tensor = graph.tensors[index]
            shape, data = indices(tensor.shape), flat.buffers[tensor.buffer].data
            is_float = tensor.type in (types.FLOAT32, types.FLOAT16)
            if data is None or len(shape) < 2 or tensor.type in (types.INT32, types.INT64, types.BOOL):
                continue
            if not (is_float and readers <= {"ADD", "SUB"}):
                feeds_a_layer = any(word in kind for kind in readers for word in _TFLITE_WEIGHT_READERS)
                found[tensor.buffer] = _Constant(math.prod(shape), not is_float, _is_matrix(shape) or feeds_a_layer)
    return found.values()


def _tflite_readers(flat: Any, graph: Any) -> dict[int, set[str]]:
    """By tensor, the kinds of operators that read it, directly or through a DEQUANTIZE."""
    readers: dict[int, set[str]] = {}
    for operator in reversed(graph.operators or ()):
        kind = operator_kind(flat, operator)
        kinds = readers.get(operator.outputs[0], {kind}) if kind == "DEQUANTIZE" else {kind}
        for index in (index for index in indices(operator.inputs) if index >= 0):
            readers.setdefault(index, set()).update(kinds)
    return readers


def _is_parameter(node: ir.Node, index: int) -> bool:
    """Whether this input is a scale or a zero point."""
    if has(node, Trait.MULTIPLIES):  # weights that are cast and then scaled
        makers = [value.producer() for value in node.inputs if value is not None]
        return any(maker and has(maker, Trait.CASTS) and constant(maker.inputs[0]) is not None for maker in makers)
    return index >= 2 if node.op_type in _PACKING else index >= 1 and has(node, Trait.QUANTIZES | Trait.DEQUANTIZES)
