"""Take the weights out of ONNX Runtime's fused operators, so that they can be quantized like any others.

Attention keeps its kernel, as MultiHeadAttention. Norms and GELU become standard operators, which the runtime fuses.
"""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, attribute, constant, input_at, name_of, rank_of
from bittrue._graph.core.editing import Editor, hand_over, remember, remove
from bittrue._graph.core.traits import RUNTIME_DOMAIN, is_op
from bittrue._support.arrays import Array

_Results = dict[int, ir.Value]  # by the place of the output that each stands for
_PLAIN_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign")
_WITH_PARAMETERS = (("LeakyRelu", 1), ("Elu", 1), ("ThresholdedRelu", 1), ("HardSigmoid", 2))


def unfuse_runtime_operators(model: ir.Model) -> None:
    """Decompose the fused operators. One with an option that the decomposition lacks is left alone."""
    fused = [node for node in all_nodes(model.graph) if node.domain == RUNTIME_DOMAIN and node.op_type in _REWRITES]
    editor = Editor(model) if fused else None
    for node in fused:
        assert editor is not None
        parts = _Parts(editor, node)
        results = _REWRITES[node.op_type](parts, node)
        read = [at for at, value in enumerate(node.outputs) if value.uses() or value.is_graph_output()]
        if results and results.keys() >= set(read):
            for part in parts.nodes:
                remember(part, node)
            for at in read:
                hand_over(node.outputs[at], results[at])
            remove(node)


class _Parts:
    """Inserts replacement nodes before a fused node. They are pruned if the replacement is abandoned."""

    def __init__(self, editor: Editor, node: ir.Node) -> None:
        self._editor, self._node = editor, node
        self.nodes: list[ir.Node] = []

    def add(self, op_type: str, what: str, *inputs: ir.Value | Array | None, **attributes: object) -> ir.Value:
        name = f"{name_of(self._node)}_{what}"
        values = [self._editor.constant(f"{name}_value", one) if isinstance(one, np.ndarray) else one for one in inputs]
        self.nodes.append(node := self._editor.node(op_type, values, name, **attributes))
        self._node.prepend(node)
        return node.outputs[0]

    def biased(self, value: ir.Value | None, bias: ir.Value | Array | None, what: str = "bias") -> ir.Value:
        assert value is not None
        return value if bias is None else self.add("Add", what, value, bias)


def _attention(parts: _Parts, node: ir.Node) -> _Results:
    weights, bias, mask = constant(node.inputs[1]), constant(input_at(node, 2)), input_at(node, 3)
    computed = mask is not None and (maker := mask.producer()) is not None and not is_op(maker, "Concat")
    plain_mask = mask is None or rank_of(mask) in (2, 3) or (computed and rank_of(mask) != 4)
    if weights is None or input_at(node, 4) or attribute(node, "do_rotary") or not plain_mask:
        return {}
    if bias is None and input_at(node, 2) is not None:
        return {}
    ends = np.cumsum([0, *attribute(node, "qkv_hidden_sizes", [weights.shape[1] // 3] * 3)])
    operands = []
    for what, start, end in zip(("query", "key", "value"), ends, ends[1:], strict=False):
        product = parts.add("MatMul", what, node.inputs[0], np.ascontiguousarray(weights[:, start:end]))
        operands.append(parts.biased(product, None if bias is None else bias[start:end].copy(), f"{what}_bias"))
    kept = {name: attribute(node, name) for name in ("num_heads", "scale", "unidirectional", "mask_filter_value")}
    kept = {name: value for name, value in kept.items() if value is not None}
    result = parts.add("MultiHeadAttention", "heads", *operands, None, mask, input_at(node, 5), **kept)
    parts.nodes[-1].domain = RUNTIME_DOMAIN
    return {0: result}


def _embeddings(parts: _Parts, node: ir.Node) -> _Results:
    tokens, segments, words, places, kinds, gain, shift, mask, positions = (input_at(node, at) for at in range(9))
    if positions is None:
        count = parts.add("Gather", "length", parts.add("Shape", "sizes", tokens), np.array(1))
        positions = parts.add("Range", "places", np.array(0), count, np.array(1))
    total = parts.biased(
        parts.add("Gather", "words", words, tokens), parts.add("Gather", "positions", places, positions)
    )
    if segments is not None:
        total = parts.biased(total, parts.add("Gather", "segments", kinds, segments))
    normed = parts.add("LayerNormalization", "norm", total, gain, shift, epsilon=attribute(node, "epsilon", 1e-12))
    lengths = {} if mask is None else {1: parts.add("ReduceSum", "lengths", mask, np.array([1]), keepdims=0)}
    return {0: normed, **lengths, 2: total}


def _skip_norm(parts: _Parts, node: ir.Node) -> _Results:
    simplified = "Simplified" in node.op_type
    total = parts.add(
        "Add", "sum", parts.biased(node.inputs[0], input_at(node, 3 if simplified else 4)), node.inputs[1]
    )
    norm, shift = ("SimplifiedLayerNormalization", []) if simplified else ("LayerNormalization", [input_at(node, 3)])
    epsilon = attribute(node, "epsilon", 1e-12)
    return {0: parts.add(norm, "norm", total, node.inputs[2], *shift, axis=-1, epsilon=epsilon), 3: total}


def _gelu(parts: _Parts, node: ir.Node) -> _Results:
    source = parts.biased(node.inputs[0], input_at(node, 1))
    return {0: parts.add("Gelu", "gelu", source, approximate="tanh" if node.op_type == "FastGelu" else "none")}


def _product(parts: _Parts, node: ir.Node) -> _Results:
    weights = constant(node.inputs[1])
    if weights is None or weights.ndim != 2 or any(attribute(node, f"trans{x}") for x in ("A", "BatchA", "BatchB")):
        return {}
    weights = (weights.T if attribute(node, "transB") else weights) * attribute(node, "alpha", 1.0)
    return {0: parts.add("MatMul", "product", node.inputs[0], np.ascontiguousarray(weights))}


def _activated_layer(parts: _Parts, node: ir.Node) -> _Results:
    own = {name: one.value for name, one in node.attributes.items() if not name.startswith("activation")}
    result = parts.add(node.op_type.removeprefix("Fused"), "layer", *node.inputs[:3], **own)
    result, kind = parts.biased(result, input_at(node, 3), "sum"), attribute(node, "activation")
    stated = [attribute(node, f"activation_{name}") for name in ("alpha", "beta")]
    numbers = attribute(node, "activation_params", [number for number in stated if number is not None])
    if kind == "Clip" and len(numbers) == 2:
        return {0: parts.add(kind, "activation", result, *(np.array(number, np.float32) for number in numbers))}
    if kind in _PLAIN_ACTIVATIONS or (kind, len(numbers)) in _WITH_PARAMETERS:
        named = {} if kind in _PLAIN_ACTIVATIONS else dict(zip(("alpha", "beta"), numbers, strict=False))
        return {0: parts.add(kind, "activation", result, **named)}
    return {} if kind else {0: result}


_REWRITES = {
    "Attention": _attention,
    "EmbedLayerNormalization": _embeddings,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
    "Gelu": _gelu,
    "BiasGelu": _gelu,
    "FastGelu": _gelu,
    "FusedMatMul": _product,
    "FusedConv": _activated_layer,
    "FusedGemm": _activated_layer,
}
