"""What TensorRT's ONNX parser refuses, from its table of supported operators (release 10.15)."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from bittrue._backends.tensorrt.dialect import is_signed_symmetric
from bittrue._graph.core.access import all_nodes, constant, input_at
from bittrue._graph.core.traits import is_op

_NEWEST_OPSET = 24
_MISSING = frozenset(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringNormalizer TfIdfVectorizer Unique""".split()  # noqa: SIM905
)
_QUANTIZED = (ir.DataType.INT8, ir.DataType.INT4, ir.DataType.UINT4)


def broken_rules(model: ir.Model) -> list[str]:
    """A phrase for each kind of fault in a written model, with how often it occurs."""
    found = Counter(fault for node in all_nodes(model.graph) for fault in _faults(node))
    if model.opset_imports[""] > _NEWEST_OPSET:
        found[f"an opset above {_NEWEST_OPSET}"] += 1
    return [fault if count == 1 else f"{fault} ({count} times)" for fault, count in found.items()]


def _faults(node: ir.Node) -> Iterator[str]:
    if node.domain or node.op_type in _MISSING:
        yield f"the operator {node.op_type}"
    elif is_op(node, "QuantizeLinear", "DequantizeLinear"):
        if not is_signed_symmetric(node):
            yield f"{node.op_type} that is not symmetric INT8, or INT4 in blocks"
        if (scale := constant(input_at(node, 1))) is None or not (scale > 0).all():
            yield f"{node.op_type} whose scale is not a positive constant"
    else:
        for value in filter(None, node.inputs):
            if is_op(value.producer(), "QuantizeLinear") or (value.is_initializer() and value.dtype in _QUANTIZED):
                yield f"{node.op_type} on quantized values"
