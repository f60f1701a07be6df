"""The user's model, as a graph."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from bittrue._graph.core.serial import is_huge


@dataclass(frozen=True)
class SourceModel:
    model: ir.Model
    name: str
    files: tuple[Path, ...]  # the model file and its side files; none for a model in memory
    size: int  # in bytes
    converted: bool = False  # whether the file has another format than ONNX, or the graph was cut from it
    rounds: bool = False  # whether the file is pre-quantized, so that its runtime rounds where the graph does not
    rewritten: bytes | None = None  # the TFLite file after a cut or a merge of signatures

    @property
    def loadable(self) -> Path | ir.Model:
        """What to load into ONNX Runtime: the user's own file if it is the same model and fits, or else the graph."""
        return self.files[0] if self.files and not self.converted and not is_huge(self.model) else self.model

    @property
    def tflite(self) -> Path | None:
        return self.files[0] if self.converted and self.files and self.files[0].suffix.lower() == ".tflite" else None
