"""Read a TFLite file into an ONNX graph that has the same inputs and outputs, in float."""

import io
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from bittrue._graph.editing import prune
from bittrue._graph.tflite_extras import Extras
from bittrue._readers.onnx_checks import leaves_folder
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite_builder import Builder, Operator, text
from bittrue._readers.tflite_ops import CONVERTERS, DATA_INPUTS
from bittrue._readers.tflite_ops.state import initializers
from bittrue._support.errors import InputError, listing, one_line
from bittrue._support.extras import tflite_schema

# These describe the old file's tensors and buffers.
_STALE_METADATA = ("OfflineMemoryAllocation", "COMPRESSION_METADATA")
_MAX_PACKED_FILE_BYTES = 1 << 28


def read_tflite(path: Path) -> SourceModel:
    schema = tflite_schema()
    try:
        content = path.read_bytes()
        flat = unpack(content)
        if len(flat.subgraphs) - len(initializers(flat)) > 1:
            raise InputError(
                f"{path} has {len(flat.subgraphs)} subgraphs, for control flow or several signatures, and Bittrue "
                "reads TFLite files with one. Convert each signature by itself, or export the model to ONNX."
            )
        builder = Builder(flat, content, schema)
        for operator in _needed(builder, path):
            CONVERTERS[operator.kind](builder, operator)
        model = builder.finish()
        prune(model.graph)
        model.doc_string = text(flat.description) or None
        model.metadata_props.update(_extras(flat, builder, content).to_properties())
    except InputError:
        raise
    except Exception as error:  # flatbuffers checks nothing, so damage shows as any kind of error
        raise InputError(
            f"Expected a TFLite model, but {path} is not one, or is damaged ({one_line(error, 200)}). "
            "Convert or download it again."
        ) from error
    return SourceModel(model, path.name, (path,), len(content), converted=True, rounds=builder.rounds)


def unpack(content: bytes) -> Any:
    if content[4:8] != b"TFL3":
        raise ValueError("it lacks the mark TFL3")
    return tflite_schema().ModelT.InitFromPackedBuf(content, 0)


def _needed(builder: Builder, path: Path) -> list[Operator]:
    """Every tensor states its shape, so operators that only compute sizes are left out."""
    wanted, needed, unknown = set(builder.outputs), [], defaultdict(list)
    for operator in reversed(builder.operators):
        if not operator.outputs or wanted.intersection(operator.outputs):
            needed.append(operator)
            wanted.update(operator.inputs[DATA_INPUTS.get(operator.kind, slice(None))])
            if operator.kind not in CONVERTERS:
                unknown[operator.kind].append(builder.name(operator.outputs[0]))
    if unknown:
        found = [f"{kind} (at {listing(names, 1)})" for kind, names in unknown.items()]
        raise InputError(
            f"{path} has operators that Bittrue does not read: {listing(found, 8)}. Export the model to ONNX instead."
        )
    return needed[::-1]


def _extras(flat: Any, builder: Builder, content: bytes) -> Extras:
    extras = Extras()
    for signature in flat.signatureDefs or ():
        extras.signatures[text(signature.signatureKey)] = [
            {text(port.name): builder.name(port.tensorIndex) for port in ports or ()}
            for ports in (signature.inputs, signature.outputs)
        ]
    for entry in flat.metadata or ():
        if text(entry.name) not in _STALE_METADATA:
            extras.metadata[text(entry.name)] = bytes(builder.buffer(entry.buffer))
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_PACKED_FILE_BYTES:
                raise ValueError("the files packed into it are too large")
            if any(map(leaves_folder, archive.namelist())):
                raise ValueError("a file packed into it has a path that leaves its folder")
            extras.files.update({name: archive.read(name) for name in archive.namelist()})
    return extras
