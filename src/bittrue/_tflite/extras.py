"""What a TFLite file holds besides its graph: signatures, metadata and packed files, as an annotation."""

import base64
import json
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from bittrue._graph.core.annotations import Annotation

RUNTIME_METADATA = "bittrue_runtime"  # names the runtime that a file is for, unless that is LiteRT
MEDIAPIPE_METADATA = "TFLITE_METADATA"
# In the `meta` of a converted graph: the file's name for each value that is one of its tensors.
FILE_NAMES = "tflite.names"

# The metadata keys under which a written ONNX file keeps the extras, by field.
_BINARY_PREFIXES = {"metadata": "tflite.metadata.", "files": "tflite.file."}
_JSON_KEYS = {"signatures": "tflite.signatures", "subgraphs": "tflite.subgraphs", "types": "tflite.types"}

Ports = list[tuple[str, str]]  # each one's name in the graph, and in the subgraph that it came from


@dataclass(frozen=True)
class Extras:
    signatures: dict[str, list[dict[str, str]]] = field(default_factory=dict)  # tensors by input and by output name
    metadata: dict[str, bytes] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)  # such as labels, in a zip archive after the model
    # Of a file with several subgraphs, by signature: its subgraph's name, inputs and outputs.
    subgraphs: dict[str, tuple[str, Ports, Ports]] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)  # of the file's inputs and outputs

    @staticmethod
    def of(model: ir.Model) -> "Extras":
        """An ONNX model's own metadata becomes further entries, as UTF-8."""
        extras, own = _EXTRAS.get(model) or Extras(), model.metadata_props
        return replace(extras, metadata=extras.metadata | {key: text.encode() for key, text in own.items()})

    def attach(self, model: ir.Model) -> None:
        _EXTRAS.set(model, self)


_EXTRAS = Annotation("tflite", Extras)


def extras_to_onnx_metadata(model: ir.Model) -> None:
    """Copy the extras into the model's metadata, before it is written as ONNX."""
    extras = _EXTRAS.get(model) or Extras()
    for name, prefix in _BINARY_PREFIXES.items():
        for key, content in getattr(extras, name).items():
            model.metadata_props[prefix + key] = base64.b64encode(content).decode()
    for name, key in _JSON_KEYS.items():
        if table := getattr(extras, name):
            model.metadata_props[key] = json.dumps(table)


def extras_from_onnx_metadata(model: ir.Model) -> None:
    """Undo `extras_to_onnx_metadata`, after the model was read."""
    texts = model.metadata_props
    fields = {name: json.loads(texts.pop(key)) for name, key in _JSON_KEYS.items() if key in texts}
    for name, prefix in _BINARY_PREFIXES.items():
        for key in [key for key in texts if key.startswith(prefix)]:
            fields.setdefault(name, {})[key.removeprefix(prefix)] = base64.b64decode(texts.pop(key))
    for key, (name, *sides) in fields.get("subgraphs", {}).items():  # JSON has no tuples
        fields["subgraphs"][key] = (name, *([*map(tuple, side)] for side in sides))
    if fields:
        Extras(**fields).attach(model)
