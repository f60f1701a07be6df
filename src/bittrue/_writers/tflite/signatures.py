"""Add signatures, metadata and associated files to a TFLite model."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bittrue._device.program.operation import Op
from bittrue._device.program.program import Program
from bittrue._support.extras import tflite_schema
from bittrue._tflite.extras import Extras, Ports
from bittrue._tflite.objects import copy_subgraph, empty_model, pack


def signature_part(inputs: Ports, outputs: Ports, program: Program) -> Program:
    """The part of the program that one signature computes."""
    ports = {port.name: port for port in (*program.inputs, *program.outputs)}
    given, wanted = (tuple(ports[name] for name, _ in side) for side in (inputs, outputs))
    needed, ops = {port.tensor for port in wanted}, list[Op]()
    for op in reversed(program.ops):
        if needed.intersection(op.outputs):
            ops.append(op)
            needed.update(op.inputs)
    return replace(program, inputs=given, outputs=wanted, ops=tuple(reversed(ops)))


def joined_signatures(parts: Mapping[str, Any], extras: Extras) -> Any:
    """Merge one model for each signature into a model with a subgraph for each."""
    whole = empty_model()
    whole.subgraphs, whole.signatureDefs = [], []
    for key, part in parts.items():
        number = copy_subgraph(part, 0, whole)
        graph = whole.subgraphs[number]
        whole.signatureDefs.append(_signature(key, extras.signatures[key], graph, number))
        graph.name, *sides = extras.subgraphs[key]
        for index, (_, name) in zip((*graph.inputs, *graph.outputs), (*sides[0], *sides[1]), strict=True):
            graph.tensors[index].name = name
    return whole


def add_signatures(model: Any, extras: Extras) -> None:
    graph = model.subgraphs[0]
    own = [{graph.tensors[one].name: graph.tensors[one].name for one in side} for side in (graph.inputs, graph.outputs)]
    signatures = extras.signatures if extras.signatures and not extras.subgraphs else {"serving_default": own}
    model.signatureDefs = [_signature(key, sides, graph, 0) for key, sides in signatures.items()]


def _signature(key: str, sides: Sequence[Mapping[str, str]], graph: Any, number: int) -> Any:
    schema, maps = tflite_schema(), []
    for side, ports in zip(sides, (graph.inputs, graph.outputs), strict=True):
        known = {graph.tensors[index].name: index for index in ports}
        maps.append([schema.TensorMapT(name, known[tensor]) for name, tensor in side.items() if tensor in known])
    return schema.SignatureDefT(*maps, key, number)


def with_metadata(model: Any, extras: Extras) -> bytes:
    schema, model.metadata = tflite_schema(), []
    for name, content in extras.metadata.items():
        model.metadata.append(schema.MetadataT(name, len(model.buffers)))
        model.buffers.append(schema.BufferT(content))
    file = io.BytesIO(pack(model))
    if extras.files:
        with zipfile.ZipFile(file, "a") as archive:
            for name, content in extras.files.items():
                archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()
