"""The run file: a zip of JSON, an ONNX graph and raw arrays. docs/reference/stored-formats.md describes it."""

import dataclasses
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

from bittrue._graph.core.serial import flesh_out, skeleton
from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.ranges import RangeMethod
from bittrue._numerics.rounding import Rounding
from bittrue._numerics.statistics import ExactMean, Histogram, Statistics, TensorStatistics
from bittrue._plan.plan import Fallback, Mode, Origin, Placement, Plan, Role, Spec, State
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, one_line
from bittrue._support.files.mapping import mapped_copy, release
from bittrue._support.files.output import replacing
from bittrue._support.files.reading import check_unpacked_size, member_offset, require_file
from bittrue._support.version import __version__

_FORMAT = "bittrue-run"
_VERSION = 3
_DYNAMIC_IN_VERSION_1 = "no one range suits all of its inputs"


def write_run(path: Path, state: State, details: Mapping[str, Any]) -> None:
    """`details` is JSON that higher packages want back: the target, the recipe and the summary."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        writer = _Writer(archive)
        graph, weights = skeleton(state.model)
        writer.member("graph.onnx", graph.SerializeToString(deterministic=True))
        index = {
            "format": _FORMAT,
            "version": _VERSION,
            "written_by": __version__,
            **details,
            "weights": {name: writer.array(tensor.numpy(), mapped=True) for name, tensor in weights.items()},
            "plan": writer.plan(state.plan),
            "statistics": writer.statistics(state.statistics),
        }
        writer.member("run.json", json.dumps(index, allow_nan=False).encode())


def read_run(path: Path) -> tuple[State, dict[str, Any]]:
    require_file(path, "a run file")
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as stream:
            check_unpacked_size(archive.infolist())
            index: dict[str, Any] = json.loads(archive.read("run.json"))
            if index["format"] != _FORMAT:
                raise ValueError("it is another kind of archive")
            if index["version"] > _VERSION:
                raise InputError(
                    f"{path} has format version {index['version']}, and this release reads up to "
                    f"{_VERSION}. Upgrade Bittrue to {index['written_by']} or newer."
                )
            if (damaged := archive.testzip()) is not None:
                raise ValueError(f"{damaged} fails its checksum")
            if index["version"] == 1:
                _migrate_version_1(index["plan"])
            if index["version"] <= 2:
                _migrate_version_2(index)
            reader = _Reader(archive, stream)
            weights = {name: ir.tensor(reader.array(entry)) for name, entry in index["weights"].items()}
            model = flesh_out(onnx.load_model_from_string(archive.read("graph.onnx")), weights)
            return State(model, reader.plan(index["plan"]), reader.statistics(index["statistics"])), index
    except InputError:
        raise
    except Exception as error:  # zipfile, zlib, json and protobuf each have their own
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:  # no room for the copy that is mapped
            raise
        raise damaged_run(path, error) from error


def _migrate_version_1(plan: dict[str, Any]) -> None:
    """It had only each fallback's reason, and told a dynamic one by its wording."""
    plan["fallbacks"] = {
        name: {"reason": reason, "dynamic": reason == _DYNAMIC_IN_VERSION_1}
        for name, reason in plan.pop("unfit").items()
    }


def _migrate_version_2(index: dict[str, Any]) -> None:
    """It knew the float model only by its size. Its `examples` were real samples, which are no longer used."""
    sizes = [index["summary"]["size"]["float_bytes"]] if "summary" in index else []
    index["float_files"] = [{"bytes": size, "sha256": None} for size in sizes]


def damaged_run(path: Path, cause: Exception) -> InputError:
    return InputError(
        f"Expected a Bittrue run file, but {path} is not one, or is damaged ({one_line(cause, 200)}). "
        "Make one with `bittrue quantize --save`."
    )


class _Writer:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._written: dict[object, tuple[Array, str]] = {}

    def member(self, name: str, content: bytes, *, mapped: bool = False) -> None:
        # ZipInfo's default date is fixed, so the bytes do not depend on the clock.
        self._archive.writestr(
            zipfile.ZipInfo(name), content, zipfile.ZIP_STORED if mapped else zipfile.ZIP_DEFLATED, 1
        )

    def array(self, array: Array, *, mapped: bool = False) -> dict[str, Any]:
        entry = {"dtype": ir.DataType.from_numpy(array.dtype).name, "shape": list(array.shape)}
        if array.size == 1 and array.dtype.kind in "iuf":
            return {**entry, "value": array.item()}
        # Tied weights and shared scales are stored once.
        storage = (array.ctypes.data, array.shape, array.strides, array.dtype)
        if storage not in self._written:
            self._written[storage] = array, f"arrays/{len(self._written)}"
            self.member(self._written[storage][1], array.tobytes(), mapped=mapped)
            release(array)
        return {**entry, "member": self._written[storage][1]}

    def spec(self, spec: Spec) -> dict[str, Any]:
        return {
            "role": spec.role,
            "format": dataclasses.asdict(spec.format),
            "origin": spec.origin,
            "sources": spec.sources,
            "method": dataclasses.asdict(spec.method),
            "scale": self.array(spec.fitted.scale),
            "zero_point": self.array(spec.fitted.zero_point),
            "codes": None if spec.codes is None else self.array(spec.codes, mapped=True),
        }

    def plan(self, plan: Plan) -> dict[str, Any]:
        return {
            "nodes": {name: dataclasses.asdict(placement) for name, placement in plan.nodes.items()},
            "specs": {name: self.spec(spec) for name, spec in plan.specs.items()},
            "overrides": [[*key, self.spec(spec)] for key, spec in plan.overrides.items()],
            "corrections": {name: self.array(shift) for name, shift in plan.corrections.items()},
            "fallbacks": {name: dataclasses.asdict(fallback) for name, fallback in plan.fallbacks.items()},
        }

    def statistics(self, statistics: Statistics) -> dict[str, Any]:
        tensors = {
            name: {
                "low": self.array(seen.low),
                "high": self.array(seen.high),
                "finite": seen.finite,
                "bin_exponent": seen.histogram.exponent,
                "counts": self.array(seen.histogram.counts),
                "zeros": seen.histogram.zeros,
            }
            for name, seen in statistics.tensors.items()
        }
        return {
            "tensors": tensors,
            "patches": self.means(statistics.patches),
            "moments": self.means(statistics.moments),
        }

    def means(self, means: Mapping[str, ExactMean]) -> dict[str, Any]:
        return {
            name: {
                "count": mean.count,
                "digits": [[at, self.array(digit)] for at, digit in sorted(mean.digits.items())],
            }
            for name, mean in means.items()
        }


class _Reader:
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
