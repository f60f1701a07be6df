"""Read a TFLite file into an ONNX graph that has the same inputs and outputs, in float."""

import io
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._graph.core.editing import prune
from bittrue._readers.onnx.checks import leaves_folder
from bittrue._readers.source import SourceModel
from bittrue._readers.tflite.builder import GraphBuilder, Operator, text
from bittrue._readers.tflite.dynamic import DYNAMIC_CONVERTERS
from bittrue._readers.tflite.loops import convert_while, unfit_loops
from bittrue._readers.tflite.ops import CONVERTERS, DATA_INPUTS
from bittrue._readers.tflite.ops.state import operator_kinds
from bittrue._readers.tflite.passthrough import pass_through
from bittrue._readers.tflite.rewrites import cut_tflite, merge_signatures
from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import tflite_schema
from bittrue._tflite.extras import MEDIAPIPE_METADATA, RUNTIME_METADATA, Extras
from bittrue._tflite.objects import indices, pack, unpack

# These describe the old file's tensors and buffers.
_STALE_METADATA = ("OfflineMemoryAllocation", "COMPRESSION_METADATA", RUNTIME_METADATA)
_FOREIGN_TYPES = ("COMPLEX64", "COMPLEX128", "VARIANT")  # which ONNX Runtime cannot even reshape
_MAX_PACKED_FILE_BYTES = 1 << 28


def read_tflite(path: Path, starts: Sequence[str] = (), stops: Sequence[str] = ()) -> SourceModel:
    """Read a TFLite file, and cut it at the tensors `starts` and `stops`."""
    tflite_schema()  # a missing extra must not be reported as a damaged file
    try:
        content, rewritten = path.read_bytes(), None
        flat = unpack(content)
        extras = _extras(flat, content)
        if len({signature.subgraphIndex for signature in flat.signatureDefs or ()}) > 1:
            if "VAR_HANDLE" in operator_kinds(content):
                raise InputError(f"The signatures of {path} share variables. Convert the one for inference by itself.")
            flat = unpack(rewritten := pack(merge_signatures(flat, extras)))
        if starts or stops:
            cut_tflite(flat, starts, stops)
            # The signatures, and the metadata for MediaPipe, describe inputs and outputs that are gone.
            extras = Extras(metadata={name: one for name, one in extras.metadata.items() if name != MEDIAPIPE_METADATA})
            rewritten = pack(flat)
        builder, model = _read_graph(flat, rewritten or content, ())
        if unfit := unfit_loops(model):
            builder, model = _read_graph(flat, rewritten or content, unfit)
        _describe_ports(flat, builder, extras)
        model.doc_string = text(flat.description) or None
        extras.attach(model)
    except InputError:
        raise
    except Exception as error:  # flatbuffers checks nothing, so damage shows as any kind of error
        raise InputError(
            f"Expected a TFLite model, but {path} is not one, or is damaged ({one_line(error, 200)}). "
            "Convert or download it again."
        ) from error
    return SourceModel(
        model, path.name, (path,), len(content), converted=True, rounds=builder.rounds, rewritten=rewritten
    )


def _read_graph(flat: Any, content: bytes, unfit: Collection[str]) -> tuple[GraphBuilder, ir.Model]:
    """`unfit` names the loops that pass through."""
    builder = GraphBuilder(flat)
    for operator in _needed(builder):
        is_loop = operator.kind == "WHILE" and not _is_dynamic(builder, operator)
        if is_loop and builder.name(operator.outputs[0]) not in unfit:
            is_converted = convert_while(builder, operator, flat, _all_converted)
        else:
            is_converted = _converted(builder, operator)
        if not is_converted:
            pass_through(builder, operator, flat, content)
    prune((model := builder.finish()).graph)
    return builder, model


def _needed(builder: GraphBuilder) -> list[Operator]:
    """The operators that the outputs depend on. Those that only compute static sizes are left out."""
    wanted, needed = set(builder.outputs), []
    for operator in reversed(builder.operators):
        if not operator.outputs or wanted.intersection(operator.outputs):
            needed.append(operator)
            reads_sizes = operator.kind in DYNAMIC_CONVERTERS and _is_dynamic(builder, operator)
            reads_sizes |= _has_foreign_type(builder, operator)
            wanted.update(operator.inputs[slice(None) if reads_sizes else DATA_INPUTS.get(operator.kind, slice(None))])
    return needed[::-1]


def _is_dynamic(builder: GraphBuilder, operator: Operator) -> bool:
    return any(builder.varies(index) for index in (*operator.inputs, *operator.outputs) if index >= 0)


def _has_foreign_type(builder: GraphBuilder, operator: Operator) -> bool:
    return any(builder.type_name(at) in _FOREIGN_TYPES for at in (*operator.inputs, *operator.outputs) if at >= 0)


def _converted(builder: GraphBuilder, operator: Operator) -> bool:
    """Convert an operator, or return False if it has no converter or its converter raises InputError."""
    if _has_foreign_type(builder, operator):
        return False
    dynamic = DYNAMIC_CONVERTERS.get(operator.kind) if _is_dynamic(builder, operator) else None
    if (convert := dynamic or CONVERTERS.get(operator.kind)) is None:
        return False
    try:
        convert(builder, operator)
    except InputError:
        if not operator.outputs:
            raise
        return False
    return True


def _all_converted(builder: GraphBuilder) -> bool:
    return all(operator.outputs and _converted(builder, operator) for operator in _needed(builder))


def _describe_ports(flat: Any, builder: GraphBuilder, extras: Extras) -> None:
    for signature in flat.signatureDefs or ():
        extras.signatures[text(signature.signatureKey)] = [
            {text(port.name): builder.name(port.tensorIndex) for port in ports or ()}
            for ports in (signature.inputs, signature.outputs)
        ]
    for index in (*indices(flat.subgraphs[0].inputs), *builder.outputs):
        extras.types[builder.name(index)] = builder.type_name(index).lower()


def _extras(flat: Any, content: bytes) -> Extras:
    extras = Extras()
    for entry in flat.metadata or ():
        if text(entry.name) not in _STALE_METADATA:
            data = flat.buffers[entry.buffer].data
            extras.metadata[text(entry.name)] = b"" if data is None else bytes(data)
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_PACKED_FILE_BYTES:
                raise ValueError("the files packed into it are too large")
            if any(map(leaves_folder, archive.namelist())):
                raise ValueError("a file packed into it has a path that leaves its folder")
            extras.files.update({name: archive.read(name) for name in archive.namelist()})
    return extras
