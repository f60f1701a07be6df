"""Read a run file of any released version."""

import errno
import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from bittrue._graph.core.annotations import restore_annotations
from bittrue._graph.core.serial import flesh_out
from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.ranges import RangeMethod
from bittrue._numerics.rounding import Rounding
from bittrue._numerics.statistics import ExactMean, Histogram, Statistics, TensorStatistics
from bittrue._plan.plan import Fallback, Mode, Origin, Placement, Plan, Role, Spec, State
from bittrue._plan.runfile.migrations import migrate
from bittrue._plan.runfile.writer import FORMAT, VERSION
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, one_line
from bittrue._support.files.mapping import mapped_copy
from bittrue._support.files.reading import check_unpacked_size, member_offset, require_file


def read_run(path: Path) -> tuple[State, dict[str, Any]]:
    """The state and the whole of run.json, both migrated to the current version."""
    require_file(path, "a run file")
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as stream:
            check_unpacked_size(archive.infolist())
            index: dict[str, Any] = json.loads(archive.read("run.json"))
            if index["format"] != FORMAT:
                raise ValueError("it is another kind of archive")
            if index["version"] > VERSION:
                raise InputError(
                    f"{path} has format version {index['version']}, and this release reads up to "
                    f"{VERSION}. Upgrade Bittrue to {index['written_by']} or newer."
                )
            if (damaged := archive.testzip()) is not None:
                raise ValueError(f"{damaged} fails its checksum")
            reader = _ArchiveReader(archive, stream)
            weights = {name: ir.tensor(reader.array(entry)) for name, entry in index["weights"].items()}
            model = flesh_out(onnx.load_model_from_string(archive.read("graph.onnx")), weights)
            migrate(index, model)
            restore_annotations(model, index["annotations"])
            return State(model, reader.plan(index["plan"]), reader.statistics(index["statistics"])), index
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, json and protobuf each have their own
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:  # no room for the copy that is mapped
            raise
        raise damaged_run(path, error) from error


def damaged_run(path: Path, cause: Exception) -> InputError:
    return InputError(
        f"Expected a Bittrue run file, but {path} is not one, or is damaged ({one_line(cause, 200)}). "
        "Make one with `bittrue quantize --save`."
    )


class _ArchiveReader:
    def __init__(self, archive: zipfile.ZipFile, stream: io.BufferedReader) -> None:
        self._archive, self._stream = archive, stream
        self._mapped = mapped_copy(stream)

    def array(self, entry: Mapping[str, Any]) -> Array:
        dtype = ir.DataType[entry["dtype"]].numpy()
        if "value" in entry:
            return np.array(entry["value"], dtype).reshape(entry["shape"])
        member = self._archive.getinfo(entry["member"])
        if member.compress_type != zipfile.ZIP_STORED:
            return np.frombuffer(self._archive.read(member), dtype).reshape(entry["shape"])
        offset = member_offset(self._stream, member)
        return np.frombuffer(self._mapped, dtype, member.file_size // dtype.itemsize, offset).reshape(entry["shape"])

    def spec(self, entry: Mapping[str, Any]) -> Spec:
        form = Format(**{**entry["format"], "rounding": Rounding(entry["format"]["rounding"])})
        return Spec(
            Role(entry["role"]),
            form,
            Origin(entry["origin"]),
            tuple(entry["sources"]),
            RangeMethod(**entry["method"]),
            QParams(form, self.array(entry["scale"]), self.array(entry["zero_point"])),
            None if entry["codes"] is None else self.array(entry["codes"]),
        )

    def plan(self, entry: Mapping[str, Any]) -> Plan:
        return Plan(
            {
                name: Placement(**node | {"mode": Mode(node["mode"]), "fused": tuple(node["fused"])})
                for name, node in entry["nodes"].items()
            },
            {name: self.spec(spec) for name, spec in entry["specs"].items()},
            {(tensor, reader): self.spec(spec) for tensor, reader, spec in entry["overrides"]},
            {name: self.array(shift) for name, shift in entry["corrections"].items()},
            {name: Fallback(**fallback) for name, fallback in entry["fallbacks"].items()},
        )

    def statistics(self, entry: Mapping[str, Any]) -> Statistics:
        tensors = {
            name: TensorStatistics(
                self.array(seen["low"]),
                self.array(seen["high"]),
                Histogram(seen["bin_exponent"], self.array(seen["counts"]), seen["zeros"]),
                seen["finite"],
            )
            for name, seen in entry["tensors"].items()
        }
        return Statistics(tensors, self.means(entry["patches"]), self.means(entry["moments"]))

    def means(self, entry: Mapping[str, Any]) -> dict[str, ExactMean]:
        return {
            name: ExactMean({at: self.array(digit) for at, digit in mean["digits"]}, mean["count"])
            for name, mean in entry.items()
        }
