"""The oldest release of ONNX Runtime that loads a file on the CPU. `make runtime-check` tries these on real wheels."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from bittrue._execution.session import runtime_name, runtime_release
from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, name_of
from bittrue._graph.core.editing import Editor, become, prune
from bittrue._graph.core.traits import is_op
from bittrue._support.errors import InputError

# Releases are 1.N, and these tables hold N.
_OLDEST = 18  # the first with opset 21, in which Bittrue writes
ALL_FORMATS = 24  # the first that runs dynamic convolutions, and so every format that Bittrue writes
SHARED_MASKS = 22  # before it, attention reads a mask that the heads share at the wrong place for later samples
_BYTE_MINIMUM = 24
_BLOCKED_RESULTS = 28  # before it, a product is fused with a block-wise quantizer, and then fails
_FOUR_BITS = (ir.DataType.INT4, ir.DataType.UINT4, ir.DataType.FLOAT4E2M1)
_BY_OPSET = {21: 18, 22: 21, 23: 24, 24: 24, 25: 24, 26: 25, 27: 32, 28: 32}
_BY_IR_VERSION = {10: 18, 11: 23, 12: 24, 13: 24, 14: 32}
# Kernels that came later than their opset, and those of other domains.
_NEW_KERNELS = {
    19: "SparseAttention",
    20: "QLinearMatMul DecoderMaskedMultiHeadAttention DynamicTimeWarping GatherBlockQuantized UnfoldTensor",
    21: "TreeEnsemble",
    23: "QMoE",
    24: "MoE",
    25: "DeformConv TensorScatter",
    26: "CausalConvWithState LinearAttention",
    29: "MRotaryEmbedding",
    30: "EngramGate GatedAdd GatedRMSNorm LinearAttentionGate NGramHashMapping",
    31: "BranchwiseRMSNorm HyperConnectionPostMix HyperConnectionPreMix ScaledSiLU VarlenNGramHashMapping",
    32: "GatedDeltaNet GatherPacked MoEGroupRouter VarlenCausalConvWithState",
}
_BY_OPERATOR = {name: release for release, names in _NEW_KERNELS.items() for name in names.split()}


def oldest_release(model: ir.Model) -> str | None:
    """The oldest release that loads the model. None if its opset or IR version is newer than the tables."""
    formats = _BY_OPSET.get(max(model.opset_imports[""], 21)), _BY_IR_VERSION.get(max(model.ir_version, 10))
    if None in formats:
        return None
    needs = (release for node in all_nodes(model.graph) for release in _needs(node))
    masks = (SHARED_MASKS for node in all_nodes(model.graph) if _is_masked_attention(node))
    return f"ONNX Runtime 1.{max(_OLDEST, *filter(None, formats), *needs, *masks)}"


def adapt_to_release(model: ir.Model) -> None:
    """Work around what the installed release lacks or gets wrong, with the same results."""
    _widen_byte_minimums(model)
    for node in list(all_nodes(model.graph)) if runtime_release() < _BLOCKED_RESULTS else ():
        if is_op(node, "QuantizeLinear") and attribute(node, "block_size"):
            apart = Editor(model).before(node, "Sum", node.inputs[:1], f"{name_of(node)}_apart")
            node.replace_input_with(0, apart)  # an Identity would be removed first


def _widen_byte_minimums(model: ir.Model) -> None:
    """Cap codes in 32 bits if the installed release has no kernel for 8."""
    if runtime_release() >= _BYTE_MINIMUM or not (nodes := list(filter(_is_byte_minimum, all_nodes(model.graph)))):
        return
    editor = Editor(model)
    for node in nodes:
        name, caps = name_of(node), constant(node.inputs[1])
        assert caps is not None
        codes = editor.before(node, "Cast", node.inputs[:1], f"{name}_wide", to=ir.DataType.INT32)
        wide_caps = editor.constant(f"{name}_caps", caps.astype(np.int32))
        become(node, "Cast", editor.before(node, "Min", [codes, wide_caps], f"{name}_least"))
        node.attributes.add(ir.AttrInt64("to", ir.DataType.from_numpy(caps.dtype)))
    prune(model.graph)


def require_release(model: ir.Model) -> None:
    """Refuse a quantized format that the installed ONNX Runtime is too old for."""
    if runtime_release() >= ALL_FORMATS:
        return
    for node in all_nodes(model.graph):
        if runtime_release() < (needed := max(_needs(node))) <= ALL_FORMATS:
            raise InputError(
                f"This format needs ONNX Runtime 1.{needed} or newer (for {node.op_type} at {node.name}), and "
                f"{runtime_name()} is installed. Upgrade it, or quantize with the default formats."
            )


def _is_masked_attention(node: ir.Node) -> bool:
    return node.op_type == "MultiHeadAttention" and input_at(node, 5) is not None


def _is_byte_minimum(node: ir.Node) -> bool:
    caps = constant(node.inputs[1]) if is_op(node, "Min") and len(node.inputs) == 2 else None
    return caps is not None and caps.dtype in (np.int8, np.uint8)


def _needs(node: ir.Node) -> Iterator[int]:
    yield _BY_OPERATOR.get(node.op_type, _OLDEST)
    if any(value and value.is_initializer() and value.dtype in _FOUR_BITS for value in node.inputs):
        yield 19 if is_op(node, "DequantizeLinear") else 23
    if is_op(node, "ConvInteger") and (weights := input_at(node, 1)) and weights.dtype != ir.DataType.UINT8:
        yield 24
    if node.op_type in ("MatMulNBits", "GatherBlockQuantized") and attribute(node, "bits", 4) != 4:
        yield 23 if node.op_type == "GatherBlockQuantized" else 22
    if node.op_type == "MatMulNBits" and input_at(node, 5) is not None:
        yield 19
    if _is_masked_attention(node):  # which broadcasts the mask
        yield 20
    if _is_byte_minimum(node):
        yield _BYTE_MINIMUM
    if is_op(node, "DequantizeLinear", "QuantizeLinear") and attribute(node, "block_size"):
        yield 19
