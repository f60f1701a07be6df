"""Write a state as a GGUF file, a tensor at a time, with the metadata of the file that it was read from."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._graph.core.access import constant
from bittrue._plan.plan import Spec, State
from bittrue._readers.gguf.header import Header, header_of, is_transposed
from bittrue._support.arrays import Array
from bittrue._support.extras import gguf_package
from bittrue._support.files.mapping import release
from bittrue._writers.gguf.blocks import pack_rows

_ROWS_AT_ONCE = 4096  # bounds memory


def write_gguf(state: State, path: Path, header: Header | None = None) -> None:
    """`header` takes the place of the model's own."""
    package, header = gguf_package(), header or header_of(state.model)
    floats = {
        name: _in_file_layout(name, constant(state.model.graph.initializers[name])) for name in header.tensor_types
    }
    specs, types = state.plan.specs, package.GGMLQuantizationType
    with closing(package.GGUFWriter(path, header.architecture)) as writer:
        _add_metadata(writer, header)
        for name, array in floats.items():
            kind = types[specs[name].format.name.upper() if name in specs else header.tensor_types[name]]
            together, size = package.GGML_QUANT_SIZES[kind]
            writer.add_tensor_info(name, array.shape, array.dtype, array.size // together * size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, array in floats.items():
            if name in specs:
                writer.write_tensor_data(_packed(name, specs[name]))
            else:
                writer.write_tensor_data(
                    package.quantize(np.ascontiguousarray(array), types[header.tensor_types[name]])
                )
                release(array)


def _add_metadata(writer: Any, header: Header) -> None:
    value_type = gguf_package().GGUFValueType
    writer.data_alignment = header.metadata.get("general.alignment", writer.data_alignment)
    for key, value in header.metadata.items():
        if key != "general.architecture" and value != []:  # the package writes the former, and cannot the latter
            writer.add_key_value(key, value, *map(value_type, header.value_types[key][:2]))


def _in_file_layout(name: str, array: Array | None) -> Array:
    assert array is not None
    return array.ravel() if array.ndim != 2 else array.T if is_transposed(name) else array


def _packed(name: str, spec: Spec) -> Array:
    kind = spec.format.block_type
    assert kind is not None
    arrays = [_in_file_layout(name, one) for one in (spec.codes, spec.fitted.scale, spec.fitted.zero_point)]
    starts = range(0, len(arrays[0]), _ROWS_AT_ONCE)
    rows = [pack_rows(kind, *(np.ascontiguousarray(one[at : at + _ROWS_AT_ONCE]) for one in arrays)) for at in starts]
    release(spec.codes)
    return np.concatenate(rows)
