"""Build the graph that llama.cpp computes for a Llama or Qwen model. Constants have the names of the file's tensors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.editing import Editor, remember
from bittrue._graph.core.serial import ALWAYS_BY_LAYER
from bittrue._graph.core.shapes import infer_shapes
from bittrue._readers.gguf.header import EMBEDDING, HEADER, OUTPUT_HEAD, Header
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError

# Whether the rotary embedding pairs neighbouring channels, rather than a head's two halves.
ARCHITECTURES = {"llama": True, "qwen2": False, "qwen3": False}
TOKENS, LOGITS, WINDOW = "input_ids", "logits", 256
_MOST_LOGITS = 1 << 22  # of a window; several windows' are in memory at once
_YARN_ROTATIONS = 32, 1  # in the original context: channels with more are not stretched, and those with fewer wholly
_OPSET, _IR_VERSION = 21, 10


def scored_stride(words: int) -> int:
    """The graph gives the logits of one position in this many."""
    return -(-WINDOW * words // _MOST_LOGITS)


def scoring_decoder(header: Header, weights: Mapping[str, Array]) -> ir.Model:
    """From a window of tokens to the logits of some of its positions. It is in canonical form."""
    decoder = _Decoder(header, weights, is_cached=False)
    stride = scored_stride(len(weights[EMBEDDING]))
    HEADER.set(model := decoder.finished(0, stride), header)
    return model


def cached_decoder(header: Header, weights: Mapping[str, Array]) -> ir.Model:
    """For generating: from a batch of tokens and `past.NAME` to the last logits and `present.NAME`."""
    return _Decoder(header, weights, is_cached=True).finished(-1, 1)


class _Decoder:
    def __init__(self, header: Header, weights: Mapping[str, Array], *, is_cached: bool) -> None:
        self._header, self._weights, self._is_cached = header, weights, is_cached
        self._tokens = ir.val(TOKENS, ir.DataType.INT64, ["batch" if is_cached else 1, "tokens"])
        self._graph = ir.Graph([self._tokens], [], nodes=[], opset_imports={"": _OPSET}, name=header.architecture)
        self._editor = Editor(ir.Model(self._graph, ir_version=_IR_VERSION))
        self._scope, self._width = "input", header.setting("embedding_length")
        (self._heads, self._kv_heads), self._size = header.heads, header.head_size
        if header.setting("rope.dimension_count", self._size) != self._size or self._heads % self._kv_heads:
            raise InputError("The model's heads are not rotated or grouped as a Llama's are. Use llama-quantize.")
        self._pasts = {
            name: ir.val(f"past.{name}", ir.DataType.FLOAT, ["batch", self._kv_heads, "past", self._size])
            for block in range(header.setting("block_count") * is_cached)
            for name in (f"blk.{block}.key", f"blk.{block}.value")
        }
        self._graph.inputs.extend(self._pasts.values())

    def finished(self, first: int, stride: int) -> ir.Model:
        words = len(self._weights[EMBEDDING])
        x = self._op("Gather", self._tensor(EMBEDDING, words, self._width), self._tokens, name="token_embd")
        self._place_tokens()
        for block in range(self._header.setting("block_count")):
            self._scope = f"blk.{block}"
            x = self._op("Add", x, self._attention(self._norm(x, "attn_norm", self._width)))
            x = self._op("Add", x, self._feed_forward(self._norm(x, "ffn_norm", self._width)))
        self._scope = ""
        x = self._norm(
            self._op("Slice", x, [first], [np.iinfo(np.int64).max], [1], [stride]), "output_norm", self._width
        )
        # The table is the left operand: it then needs no transposed copy, and no step fits it to one of its uses.
        table = self._tensor(OUTPUT_HEAD if OUTPUT_HEAD in self._weights else EMBEDDING, words, self._width)
        columns = self._op("Transpose", self._op("Reshape", x, [-1, self._width]))
        scores = self._op("Transpose", self._op("MatMul", table, columns, name="output"))
        if len(readers := table.consumers()) == 2:  # a rule for either use of a tied table is for both
            remember(readers[0], readers[1])
            remember(readers[1], readers[0])
        logits = self._op("Reshape", scores, [-1, 1, words] if self._is_cached else [1, -1, words])
        self._output(logits, LOGITS, ["batch" if self._is_cached else 1, "scored", words])
        ALWAYS_BY_LAYER.set(model := self._editor.model, True)
        infer_shapes(model)
        return model

    def _op(self, op_type: str, *inputs: Any, name: str = "", **attributes: Any) -> ir.Value:
        name = name or f"{self._scope or 'output'}.{op_type.lower()}"
        values = [
            one if isinstance(one, ir.Value) else self._editor.constant(f"{name}_operand", np.asarray(one))
            for one in inputs
        ]
        self._graph.append(node := self._editor.node(op_type, values, name, **attributes))
        return node.outputs[0]

    def _output(self, value: ir.Value, name: str, shape: list[int | str]) -> None:
        value.name, value.type, value.shape = name, ir.TensorType(ir.DataType.FLOAT), ir.Shape(shape)
        self._graph.outputs.append(value)

    def _tensor(self, name: str, *shape: int) -> ir.Value:
        array = self._weights[name]
        if array.ndim == 1 and len(shape) > 1 and array.size == math.prod(shape):
            array = array.reshape(shape)
        if array.shape != shape:
            raise InputError(
                f"The tensor {name} is {shape_text(array.shape)}, but the metadata make it {shape_text(shape)}. "
                "Convert the model to GGUF again."
            )
        return self._graph.initializers.get(name) or self._editor.constant(name, array)

    def _linear(self, x: ir.Value, role: str, inputs: int, outputs: int) -> ir.Value:
        name = f"{self._scope}.{role}"
        product = self._op("MatMul", x, self._tensor(f"{name}.weight", inputs, outputs), name=name)
        if f"{name}.bias" not in self._weights:
            return product
        # With three axes it does not count as the layer's own, for whose correction calibration would take a pass.
        return self._op("Add", product, self._tensor(f"{name}.bias", 1, 1, outputs))

    def _norm(self, x: ir.Value, role: str, width: int) -> ir.Value:
        epsilon = np.float32(self._header.setting("attention.layer_norm_rms_epsilon"))
        power = self._op("Add", self._op("ReduceMean", self._op("Mul", x, x), [-1]), epsilon)
        name = f"{self._scope}.{role}".lstrip(".")
        return self._op(
            "Mul", self._op("Div", x, self._op("Sqrt", power)), self._tensor(f"{name}.weight", width), name=name
        )

    def _feed_forward(self, x: ir.Value) -> ir.Value:
        hidden = self._header.setting("feed_forward_length")
        gate, up = (self._linear(x, role, self._width, hidden) for role in ("ffn_gate", "ffn_up"))
        gated = self._op("Mul", self._op("Mul", gate, self._op("Sigmoid", gate)), up)
        return self._linear(gated, "ffn_down", hidden, self._width)

    def _attention(self, x: ir.Value) -> ir.Value:
        size, counts = self._size, {"attn_q": self._heads, "attn_k": self._kv_heads, "attn_v": self._kv_heads}
        products = {role: self._linear(x, role, self._width, count * size) for role, count in counts.items()}
        query, key, value = (self._in_heads(products[role], role, count) for role, count in counts.items())
        key, value = self._with_past(self._rotated(key), "key"), self._with_past(value, "value")
        # The queries that share a key head are stacked along the tokens, so that the keys need no copies.
        query = self._op(
            "Reshape", self._op("Mul", self._rotated(query), np.float32(size**-0.5)), [0, self._kv_heads, -1, size]
        )
        scores = self._op("Add", self._op("MatMul", query, self._op("Transpose", key, perm=[0, 1, 3, 2])), self._mask)
        mixed = self._op("Reshape", self._op("MatMul", self._op("Softmax", scores), value), [0, self._heads, -1, size])
        joined = self._op("Reshape", self._op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, self._heads * size])
        return self._linear(joined, "attn_output", self._heads * size, self._width)

    def _in_heads(self, x: ir.Value, role: str, count: int) -> ir.Value:
        """[batch, head, token, channel]. A query's and a key's rotated pairs lie in a head's two halves."""
        x = self._op("Reshape", x, [0, 0, count, self._size])
        if f"{self._scope}.{role}_norm.weight" in self._weights and not ARCHITECTURES[self._header.architecture]:
            x = self._norm(x, f"{role}_norm", self._size)
        if role == "attn_v" or not ARCHITECTURES[self._header.architecture]:
            return self._op("Transpose", x, perm=[0, 2, 1, 3])
        pairs = self._op("Transpose", self._op("Reshape", x, [0, 0, count, self._size // 2, 2]), perm=[0, 2, 1, 4, 3])
        return self._op("Reshape", pairs, [0, 0, 0, self._size])

    def _rotated(self, x: ir.Value) -> ir.Value:
        half = self._size // 2
        halves = (self._op("Slice", x, [start], [start + half], [3]) for start in (half, 0))
        swapped = self._op("Concat", *halves, axis=3)
        return self._op("Add", self._op("Mul", x, self._cosines), self._op("Mul", swapped, self._sines))

    def _with_past(self, x: ir.Value, kind: str) -> ir.Value:
        if (past := self._pasts.get(name := f"{self._scope}.{kind}")) is None:
            return x
        self._output(
            x := self._op("Concat", past, x, axis=2), f"present.{name}", ["batch", self._kv_heads, "all", self._size]
        )
        return x

    def _place_tokens(self) -> None:
        """The causal mask and the rotary embedding's angles, which all blocks share."""

        def length(value: ir.Value, axis: int) -> ir.Value:
            return self._op("Gather", self._op("Shape", value), axis)

        start = length(next(iter(self._pasts.values())), 2) if self._pasts else 0
        end = self._op("Add", length(self._tokens, 1), start)
        positions = self._op("Unsqueeze", self._op("Range", start, end, 1), [1])
        stacked = self._op("Tile", positions, [self._heads // self._kv_heads, 1])
        is_later = self._op("Greater", self._op("Range", 0, end, 1), stacked)
        self._mask = self._op("Where", is_later, np.float32(-np.inf), np.float32(0))
        frequencies, gain = _rotary_frequencies(self._header)
        angles = self._op("Mul", self._op("Cast", positions, to=ir.DataType.FLOAT), frequencies)
        if "rope_freqs.weight" in self._weights:
            angles = self._op("Div", angles, self._tensor("rope_freqs.weight", self._size // 2))
        angles = self._op("Concat", self._op("Neg", angles), angles, axis=1)
        self._cosines, self._sines = (
            self._op("Mul", self._op(one, angles), np.float32(gain)) for one in ("Cos", "Sin")
        )


def _rotary_frequencies(header: Header) -> tuple[Array, float]:
    """The radians per token of each pair of channels, and the gain of the rotation."""
    size, base = header.head_size, header.setting("rope.freq_base", 1e4)
    kind, pairs = header.setting("rope.scaling.type", "linear"), np.arange(size // 2)
    factor = (
        1.0
        if kind == "none"
        else header.setting("rope.scaling.factor", header.setting("rope.scale_linear", 1.0)) or 1.0
    )
    kept, gain = np.zeros(len(pairs)), header.setting("rope.scaling.attn_factor", 1.0)
    if kind == "yarn":
        context = header.setting("rope.scaling.original_context_length", header.setting("context_length"))
        low, high = (
            size * math.log(context / (2 * math.pi * turns)) / (2 * math.log(base)) for turns in _YARN_ROTATIONS
        )
        low, high = max(math.floor(low), 0), min(math.ceil(high), size - 1)
        kept, gain = 1 - np.clip((pairs - low) / max(high - low, 1e-3), 0, 1), gain * (1 + 0.1 * math.log(factor))
    return (base ** (-2 * pairs / size) * (kept + (1 - kept) / factor)).astype(np.float32), gain
