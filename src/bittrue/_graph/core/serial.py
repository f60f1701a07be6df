"""Serialize and load models, working around protobuf's limit of 2 GB for one message."""

from pathlib import Path

import onnx
import onnx_ir as ir

from bittrue._graph.core.annotations import Annotation
from bittrue._graph.core.protos import from_proto, graph_protos, restore_maps
from bittrue._graph.core.traits import RUNTIME_DOMAIN

# Smaller constants stay inside the message, because shape inference reads them.
SMALL_CONSTANT_BYTES = 1024
_SINGLE_FILE_BYTES = 1_900_000_000
NEWEST_QDQ_OPSET = 27  # for which ONNX Runtime 1.32 has kernels of QuantizeLinear and DequantizeLinear
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
ALWAYS_BY_LAYER = Annotation("always_by_layer", bool)  # of a model that counts as huge at any size


def constant_bytes(model: ir.Model, dtype: ir.DataType | None = None) -> int:
    constants = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in constants if tensor is not None and dtype in (None, tensor.dtype))


def is_huge(model: ir.Model) -> bool:
    """Whether the float weights alone exceed the limit of one file. Such a model is handled layer by layer."""
    return bool(ALWAYS_BY_LAYER.get(model)) or constant_bytes(model, ir.DataType.FLOAT) > _SINGLE_FILE_BYTES


def skeleton(model: ir.Model) -> tuple[onnx.ModelProto, dict[str, ir.TensorProtocol]]:
    """The model with its large constants turned into inputs, and those constants by name."""
    light = model.clone()
    lifted = {}
    for name, value in list(light.graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.nbytes > SMALL_CONSTANT_BYTES and tensor.dtype != ir.DataType.STRING:
            lifted[name] = tensor
            del light.graph.initializers[name]
            value.const_value = None
            light.graph.inputs.append(value)
    return restore_maps(ir.serde.serialize_model(light)), lifted


def flesh_out(proto: onnx.ModelProto, lifted: dict[str, ir.TensorProtocol]) -> ir.Model:
    """Rebuild a model from the two results of `skeleton`."""
    model = from_proto(proto)
    inputs = list(model.graph.inputs)
    model.graph.inputs.clear()
    for value in inputs:
        if value.name in lifted:
            value.const_value = lifted[value.name]
            value.const_value.name = value.name
            model.graph.register_initializer(value)
        else:
            model.graph.inputs.append(value)
    return model


def save(model: ir.Model, path: Path, *, side_file: bool = False) -> None:
    """Write one file, or a file and `<name>.data` where asked for or where one cannot hold the weights."""
    if side_file or constant_bytes(model) > _SINGLE_FILE_BYTES:
        threshold = SMALL_CONSTANT_BYTES + 1
        ir.save(model, path, "protobuf", external_data=f"{path.name}.data", size_threshold_bytes=threshold)
        path.write_bytes(_finished(_read(path)))
    else:
        path.write_bytes(to_bytes(model))


def to_bytes(model: ir.Model) -> bytes:
    return _finished(ir.serde.serialize_model(model))


def load(path: Path) -> ir.Model:
    """Read a model without opening its side files."""
    model = from_proto(_read(path))
    ir.external_data.set_base_dir(model.graph, path.absolute().parent)
    return model


def _read(path: Path) -> onnx.ModelProto:
    return onnx.load(path, "protobuf", load_external_data=False)


def _finished(proto: onnx.ModelProto) -> bytes:
    """Serialize. If the opset is too new for ONNX Runtime's standard Q/DQ kernels, use its contrib operators."""
    versions = {entry.domain: entry.version for entry in proto.opset_import}
    if versions.get("", 0) > NEWEST_QDQ_OPSET:
        for node in (node for graph in graph_protos(proto.graph) for node in graph.node):
            if node.op_type in _QUANTIZERS and not node.domain:
                node.domain = RUNTIME_DOMAIN
        if RUNTIME_DOMAIN not in versions:
            proto.opset_import.add(domain=RUNTIME_DOMAIN, version=1)
    return bytes(restore_maps(proto).SerializeToString(deterministic=True))
