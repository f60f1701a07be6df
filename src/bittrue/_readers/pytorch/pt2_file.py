"""Load a .pt2 file without running code from it, which `torch.export.load` does not offer."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch._export.serde import schema, serialize
from torch.export.pt2_archive import PT2ArchiveReader, _package

from bittrue._readers.pytorch.pt2_checks import UnsafeContentError, check_program
from bittrue._support.errors import InputError, one_line
from bittrue._support.files.reading import check_unpacked_size

_PROGRAM = "models/model.json"
_PROGRAM_UNTIL_2_7 = "serialized_exported_program.json"


def load_program(path: Path, *, trust_code: bool) -> torch.export.ExportedProgram:
    try:
        return torch.export.load(path) if trust_code else _load_data_only(path)
    except UnsafeContentError as error:
        raise InputError(
            f"Loading {path} could run code, because it holds {error}. If you trust where it came from, "
            "give --trust-code."
        ) from error
    except Exception as error:  # an archive, pickles and JSON each fail in their own way
        raise InputError(
            f"Expected an exported PyTorch program, but {path} is not one, or is damaged ({one_line(error, 200)}). "
            "Save it again with torch.export.save."
        ) from error


def _load_data_only(path: Path) -> torch.export.ExportedProgram:
    """Load the program and its tensors. AOTInductor's libraries and any other programs in the archive are not read."""
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(archive.infolist())
        if _PROGRAM_UNTIL_2_7 in archive.namelist():
            members = {Path(name).stem: name for name in archive.namelist() if name.startswith("serialized_")}
            parts = [members[f"serialized_{part}"] for part in ("state_dict", "constants", "example_inputs")]
            weights, constants, _ = (_unpickled(archive.read(name), name) for name in parts)
            return _deserialized(archive.read(_PROGRAM_UNTIL_2_7), weights, constants)
    reader = PT2ArchiveReader(str(path))
    if _PROGRAM not in reader.get_file_names():
        raise ValueError("it has no graph, like a package that AOTInductor compiled")
    _unpickled(reader.read_bytes(examples := "data/sample_inputs/model.pt"), examples)
    return _deserialized(reader.read_bytes(_PROGRAM), _tensors(reader, "weights"), _tensors(reader, "constants"))


def _deserialized(text: bytes, weights: Any, constants: Any) -> torch.export.ExportedProgram:
    check_program(program := serialize._bytes_to_dataclass(schema.ExportedProgram, text))
    # PyTorch would unpickle bytes in the place of a dict. With example inputs, it would write guards and run them.
    return serialize.ExportedProgramDeserializer().deserialize(program, dict(weights), dict(constants), None)


def _tensors(reader: PT2ArchiveReader, kind: str) -> Any:
    folder = f"data/{kind}/"
    if (whole := f"{folder}model.pt") in reader.get_file_names():  # as PyTorch 2.8 saves them
        return _unpickled(reader.read_bytes(whole), whole)
    listed = _package._load_payload_config(reader, f"{folder}model_{kind}_config.json")
    storages, tensors = _package._build_file_map(reader, listed, folder), {}
    for name, entry in listed.config.items():
        if entry.use_pickle or (layout := entry.tensor_meta) is None:
            tensors[name] = _unpickled(reader.read_bytes(folder + entry.path_name), folder + entry.path_name)
            continue
        tensor = storages[entry.path_name].as_strided(
            serialize.deserialize_size(layout.sizes),
            serialize.deserialize_stride(layout.strides),
            serialize.deserialize_storage_offset(layout.storage_offset),
        )
        tensors[name] = torch.nn.Parameter(tensor, layout.requires_grad) if entry.is_param else tensor
    return tensors


def _unpickled(content: bytes, name: str) -> Any:
    try:
        return torch.load(io.BytesIO(content), weights_only=True) if content else {}
    except Exception as error:  # a plain pickle fails in other ways than one from `torch.save`
        raise UnsafeContentError(f"a pickle of more than tensors ({name})") from error
