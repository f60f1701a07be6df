"""Which block type each tensor gets. Before the step `type_mix`, they are those of llama-quantize."""

from dataclasses import dataclass

import onnx_ir as ir

from bittrue._graph.core.access import name_of, static_shape
from bittrue._graph.patterns.layers import weight_values
from bittrue._numerics.block_types import MIXES, WIDE_IN_A_MIX, type_for_rows
from bittrue._numerics.formats import Format
from bittrue._plan.plan import Mode
from bittrue._plan.recipe import Weights
from bittrue._plan.target import Target
from bittrue._readers.gguf.header import EMBEDDING, OUTPUT_HEAD, Header, header_of, is_transposed

_SMALL_VALUES = 4  # query heads for each value head, from which IQ4_NL affords wider values


def row_length(weight: ir.Value) -> int:
    return static_shape(weight)[0 if is_transposed(name_of(weight)) else 1]


@dataclass(frozen=True)
class _LlamaCpp(Target):
    reads_gguf, only_steps, fine_weights = True, frozenset({"type_mix", "rounding"}), "q8_0"
    weights_only_reason = ""  # its kernels round the activations themselves, block by block

    def block_format(self, node: ir.Node, settings: Weights, model: ir.Model, *, is_usual: bool) -> Format:
        (weight,), header = weight_values(node), header_of(model)
        name = _type_in_file(settings.format, name_of(weight), header) if is_usual else settings.format
        return Format.of_blocks(type_for_rows(name, row_length(weight)), 0 if is_transposed(name_of(weight)) else 1)


def _type_in_file(name: str, tensor: str, header: Header) -> str:
    if tensor == (OUTPUT_HEAD if OUTPUT_HEAD in header.tensor_types else EMBEDDING):
        return name if name == "q8_0" else "q6_k"
    if tensor == EMBEDDING:
        return name
    _, number, role, _ = tensor.split(".")
    if name == "iq4_nl" and role == "attn_v" and header.heads[0] >= _SMALL_VALUES * header.heads[1]:
        return "q5_k"
    block, blocks = int(number), header.setting("block_count")
    is_picked = not blocks // 8 <= block < 7 * blocks // 8 or (block - blocks // 8) % 3 == 2
    return WIDE_IN_A_MIX if name in MIXES and role in ("attn_v", "ffn_down") and is_picked else name


TARGET = _LlamaCpp(
    name="llama.cpp",
    description="llama.cpp: a GGUF language model in its block types, from a float GGUF file",
    suffixes=(".gguf",),
    integer_ops=frozenset({"MatMul"}),
    modes=frozenset({Mode.WEIGHTS, Mode.FLOAT}),
    widest_bits=8,
    widest_weight_bits=8,
    kernel_bits=8,
    demands={},
)
