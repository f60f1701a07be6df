"""What a GGUF file holds besides its tensors' values. It stays with the graph, so that the writer carries it over."""

from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from bittrue._graph.core.annotations import Annotation

EMBEDDING, OUTPUT_HEAD = "token_embd.weight", "output.weight"


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    value_types: dict[str, list[int]]  # by key: that of the value and, for an array, that of its items
    tensor_types: dict[str, str]  # by name, in the file's order

    def setting(self, name: str, default: Any = None) -> Any:
        """A key under the architecture's name. Without a default, a missing one raises `KeyError`."""
        key = f"{self.architecture}.{name}"
        return self.metadata[key] if default is None else self.metadata.get(key, default)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    @property
    def heads(self) -> tuple[int, int]:
        """Those of the queries, and those of the keys and values."""
        return (queries := self.setting("attention.head_count")), self.setting("attention.head_count_kv", queries)

    @property
    def head_size(self) -> int:
        return int(self.setting("attention.key_length", self.setting("embedding_length") // self.heads[0]))


HEADER = Annotation("gguf_header", Header)


def header_of(model: ir.Model) -> Header:
    header = HEADER.get(model)
    assert header is not None
    return header


def is_transposed(name: str) -> bool:
    """Whether the graph has a matrix as [input, output]. The tables of words keep the file's layout."""
    return name not in (EMBEDDING, OUTPUT_HEAD)
