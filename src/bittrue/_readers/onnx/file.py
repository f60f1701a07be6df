"""Read an ONNX model. Weights in side files are memory-mapped, not loaded."""

import copy
import mmap
from pathlib import Path
from typing import cast

import numpy as np
import onnx
import onnx_ir as ir

from bittrue._graph.core.access import all_nodes
from bittrue._graph.core.editing import set_constant
from bittrue._graph.core.protos import from_proto
from bittrue._graph.core.serial import load, skeleton
from bittrue._readers.onnx.checks import check_size, check_structure, external_tensors, leaves_folder
from bittrue._readers.onnx.early_opsets import upgrade_early_opset
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, one_line
from bittrue._support.files.mapping import mapping_of
from bittrue._support.files.reading import refuse_pointer
from bittrue._tflite.extras import extras_from_onnx_metadata


def read_onnx(source: Path | onnx.ModelProto | ir.Model) -> SourceModel:
    path = source if isinstance(source, Path) else None
    name = str(path or "the model")
    try:
        model = load(path) if path else _copy(source)
        if not model.graph.outputs or not model.opset_imports:
            raise _damaged(name, "it has no graph with outputs")
        check_size(model, name)
        model.graph.sort()
        side_files = _load_constants(model, name, path)
        check_structure(model)
        converted = upgrade_early_opset(model)
        extras_from_onnx_metadata(model)
    except InputError:
        raise
    except Exception as error:  # protobuf and onnx_ir raise many types on damaged input
        # ONNX's checker lets tensors of the wrong size and broken text pass, which show as these two.
        if not isinstance(_root(error), ValueError | TypeError) and _is_valid(source):
            raise
        raise _damaged(name, one_line(_root(error), 200)) from error

    files = () if path is None else (path, *side_files)
    size = sum(file.stat().st_size for file in files) if files else _size_in_memory(model)
    return SourceModel(model, name if path is None else path.name, files, size, converted)


def _damaged(name: str, cause: str) -> InputError:
    return InputError(
        f"Expected an ONNX model, but {name} is not one, or is damaged ({cause}). Export or download it again."
    )


def _is_valid(source: Path | onnx.ModelProto | ir.Model) -> bool:
    """Whether ONNX's own checker accepts the model. If it does, a failure to read it is a bug in Bittrue."""
    try:
        model = ir.serde.serialize_model(source) if isinstance(source, ir.Model) else source
        onnx.checker.check_model(str(model) if isinstance(model, Path) else model, full_check=True)
    except Exception:  # the checker's and protobuf's own types
        return False
    return True


def _copy(source: object) -> ir.Model:
    if isinstance(source, ir.Model):
        return source.clone()
    return from_proto(copy.deepcopy(cast(onnx.ModelProto, source)))


def _load_constants(model: ir.Model, name: str, path: Path | None) -> list[Path]:
    """Load or map every constant, and remove constants from the inputs, where old files list them."""
    side_files: dict[Path, mmap.mmap | None] = {}
    arrays = {}
    for external in external_tensors(model):
        try:
            if leaves_folder(str(external.location)):
                raise ValueError("that lies outside the model's folder")
            if Path(external.path) not in side_files:
                refuse_pointer(Path(external.path))
            arrays[id(external)] = _mapped(_through_link(external, path), side_files)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot read the weights of {name} from {external.location}: {one_line(error)}. "
                "Keep the whole side file in the model's folder, as a plain file."
            ) from error
    for graph in model.graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and tensor.dtype != ir.DataType.STRING:
                set_constant(value, arrays[id(tensor)] if id(tensor) in arrays else tensor.numpy())
    for node in all_nodes(model.graph):
        for attr in list(node.attributes.values()):
            if attr.type == ir.AttributeType.TENSOR and attr.value.dtype != ir.DataType.STRING:
                node.attributes.add(ir.AttrTensor(attr.name, ir.tensor(attr.value.numpy())))
    inputs = [value for value in model.graph.inputs if not value.is_initializer()]
    model.graph.inputs.clear()
    model.graph.inputs.extend(inputs)
    model.ir_version = max(model.ir_version, 4)  # the first that allows this
    return list(side_files)


def _through_link(tensor: ir.ExternalTensor, model: Path | None) -> ir.ExternalTensor:
    """Follow a link only to the folder that the model's own link leads to, as both do in the Hub's cache."""
    links = [path for path in (Path(tensor.path), model) if path is not None and path.is_symlink()]
    if len(links) < 2 or len({(link.parent / link.readlink()).parent.resolve() for link in links}) > 1:
        return tensor
    file, layout = links[0].resolve(), (tensor.offset, tensor.length, tensor.dtype)
    return ir.ExternalTensor(file.name, *layout, shape=tensor.shape, name=tensor.name or "", base_dir=file.parent)


def _mapped(tensor: ir.ExternalTensor, mappings: dict[Path, mmap.mmap | None]) -> Array:
    """Map a tensor of a side file. Each file is mapped once, to save descriptors, and onnx_ir checks its path then."""
    if (mapping := mappings.get(Path(tensor.path))) is None or tensor.dtype.bitwidth < 8:
        array = tensor.numpy()
        mappings[Path(tensor.path)] = mapping or mapping_of(array)
        return array
    return np.frombuffer(mapping, tensor.dtype.numpy(), tensor.size, tensor.offset or 0).reshape(tensor.shape.numpy())


def _size_in_memory(model: ir.Model) -> int:
    proto, lifted = skeleton(model)
    return int(proto.ByteSize()) + sum(tensor.nbytes for tensor in lifted.values())


def _root(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root(error.__cause__)
