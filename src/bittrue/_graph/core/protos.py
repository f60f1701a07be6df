"""Convert the parts of an ONNX file that `onnx_ir` cannot represent: map types and sparse tensors."""

import math
from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from bittrue._support import limits
from bittrue._support.errors import InputError

_MAP_TYPE_KEY = "bittrue.map_type"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Deserialize `proto`, which is modified. Sparse tensors become dense.

    The type of a map, such as scikit-learn's ZipMap returns, is parked in the value's metadata until `restore_maps`.
    """
    for graph in graph_protos(proto.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if _holds_map(value.type):
                value.metadata_props.add(key=_MAP_TYPE_KEY, value=value.type.SerializeToString().hex())
                value.ClearField("type")
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for attribute in (one for node in graph.node for one in node.attribute if one.name == "sparse_value"):
            attribute.CopyFrom(helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return ir.serde.deserialize_model(proto)


def restore_maps(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Put back the map types that `from_proto` removed, in place."""
    for graph in graph_protos(proto.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            for entry in [entry for entry in value.metadata_props if entry.key == _MAP_TYPE_KEY]:
                value.type.ParseFromString(bytes.fromhex(entry.value))
                value.metadata_props.remove(entry)
    return proto


def graph_protos(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for body in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from graph_protos(body)


def _holds_map(kind: onnx.TypeProto) -> bool:
    wrapper = kind.WhichOneof("value")
    inner = wrapper in ("sequence_type", "optional_type") and _holds_map(getattr(kind, wrapper).elem_type)
    return inner or wrapper == "map_type"


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    if any(part.data_location == onnx.TensorProto.EXTERNAL for part in (sparse.values, sparse.indices)):
        raise InputError(f"The sparse tensor {sparse.values.name!r} is in a side file. Save the model as one file.")
    if (size := math.prod(sparse.dims)) > limits.SPARSE_VALUES:
        raise InputError(
            f"The sparse tensor {sparse.values.name!r} has {size:,} values, and the limit is "
            f"{limits.SPARSE_VALUES:,}. Store it as a dense one."
        )
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices] = values
    return numpy_helper.from_array(dense, sparse.values.name)
