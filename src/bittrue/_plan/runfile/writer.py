"""Write a run file in the current version."""

import dataclasses
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._graph.core.annotations import dump_annotations
from bittrue._graph.core.serial import skeleton
from bittrue._numerics.statistics import ExactMean, Statistics
from bittrue._plan.plan import Plan, Spec, State
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release
from bittrue._support.files.output import replacing
from bittrue._support.version import __version__

FORMAT = "bittrue-run"
VERSION = 3


def write_run(path: Path, state: State, details: Mapping[str, Any]) -> None:
    """`details` holds further keys for run.json, such as the recipe and the summary. `read_run` returns them."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        writer = _ArchiveWriter(archive)
        graph, weights = skeleton(state.model)
        writer.member("graph.onnx", graph.SerializeToString(deterministic=True))
        index = {
            "format": FORMAT,
            "version": VERSION,
            "written_by": __version__,
            **details,
            "weights": {name: writer.array(tensor.numpy(), mapped=True) for name, tensor in weights.items()},
            "annotations": dump_annotations(state.model),
            "plan": writer.plan(state.plan),
            "statistics": writer.statistics(state.statistics),
        }
        writer.member("run.json", json.dumps(index, allow_nan=False).encode())


class _ArchiveWriter:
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
