"""What a TFLite file holds besides its graph. It rides in the ONNX model's metadata, and so through run files too."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

_ENTRY, _FILE = "tflite.metadata.", "tflite.file."
_TABLES = {"tflite.signatures": "signatures", "tflite.subgraphs": "subgraphs", "tflite.types": "types"}
RUNTIME_METADATA = "bittrue_runtime"  # names the runtime that a file is for, unless that is LiteRT
MEDIAPIPE_METADATA = "TFLITE_METADATA"
# In the `meta` of a converted graph: the file's name for each value that is one of its tensors.
FILE_NAMES = "tflite.names"

Ports = list[tuple[str, str]]  # each one's name in the graph, and in the subgraph that it came from


@dataclass(frozen=True)
class Extras:
    signatures: dict[str, list[dict[str, str]]] = field(default_factory=dict)  # tensors by input and by output name
    metadata: dict[str, bytes] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # such as labels, in a zip archive after the model
    # Of a file with several subgraphs, by signature: its subgraph's name, inputs and outputs.
    subgraphs: dict[str, tuple[str, Ports, Ports]] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)  # of the file's inputs and outputs

    def to_properties(self) -> dict[str, str]:
        binary = {_ENTRY + name: content for name, content in self.metadata.items()}
        binary |= {_FILE + name: content for name, content in self.files.items()}
        texts = {key: base64.b64encode(content).decode() for key, content in binary.items()}
        return texts | {key: json.dumps(table) for key, name in _TABLES.items() if (table := getattr(self, name))}

    @classmethod
    def from_properties(cls, properties: Mapping[str, str]) -> Self:
        """An ONNX model's own properties become metadata entries, as UTF-8."""
        extras = cls(**{name: json.loads(properties.get(key, "{}")) for key, name in _TABLES.items()})
        for key, text in properties.items():
            if key.startswith(_ENTRY):
                extras.metadata[key.removeprefix(_ENTRY)] = base64.b64decode(text)
            elif key.startswith(_FILE):
                extras.files[key.removeprefix(_FILE)] = base64.b64decode(text)
            elif key not in _TABLES:
                extras.metadata[key] = text.encode()
        return extras
