"""The user's model, as a graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from bittrue._graph.core.serial import is_huge
from bittrue._numerics.front_ends.definition import FrontEnd


@dataclass(frozen=True)
class Vocabulary:
    """The tokenizer that a language model's file holds."""

    description: str  # as JSON, for the package `tokenizers`
    opening: tuple[int, ...]  # the tokens that every text starts with
    chat_template: str | None
    special_tokens: Mapping[str, str]  # by their names in a template
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class LanguageModel:
    vocabulary: Vocabulary
    context_length: int
    with_cache: Callable[[], ir.Model]  # builds the graph that generates text


@dataclass(frozen=True)
class SourceModel:
    model: ir.Model
    name: str
    files: tuple[Path, ...]  # the model file and its side files; none for a model in memory
    size: int  # in bytes
    converted: bool = False  # whether the file has another format than ONNX, or the graph was cut from it
    rounds: bool = False  # whether the file is pre-quantized, so that its runtime rounds where the graph does not
    rewritten: bytes | None = None  # the TFLite file after a cut or a merge of signatures
    parts: tuple[FrontEnd, ir.Model] | None = None  # with --features: the front end, and the canonical network after it
    language: LanguageModel | None = None  # of a GGUF file, whose graph is canonical and must keep its weights

    @property
    def loadable(self) -> Path | ir.Model:
        """What to load into ONNX Runtime: the user's own file if it is the same model and fits, or else the graph."""
        is_linked = len(self.files) > 1 and self.files[0].is_symlink()  # some releases refuse such side files
        is_other = self.converted or is_linked or is_huge(self.model)
        return self.files[0] if self.files and not is_other else self.model

    @property
    def tflite(self) -> Path | None:
        is_tflite = self.converted and self.files and self.files[0].suffix.lower() == ".tflite"
        return self.files[0] if is_tflite and self.parts is None else None
