"""ONNX Runtime sessions. Each runs on one thread; callers work on several samples at once."""

import errno
import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import onnx_ir as ir

from bittrue._graph.core import serial
from bittrue._graph.core.access import all_nodes, name_of, reads, subgraphs
from bittrue._graph.core.random_ops import with_fixed_noise
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, one_line
from bittrue._support.process.threads import first_call_alone
from bittrue._tflite.passthrough import runs_on_litert

# "all" is what a user's session does. "float" keeps the runtime from fusing or adding quantizers.
Optimization = Literal["all", "float", "none"]

_PROVIDER = "CPUExecutionProvider"  # which every build has, also those for a GPU
# Larger models go through a file with side data, which the runtime maps instead of copying.
_IN_MEMORY_BYTES = 16 << 20
OWN_LOG_ID = "bittrue"  # tells our sessions from the user's

# Before any thread starts: changing the environment can crash another thread that is reading it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class RuntimeRefusalError(Exception):
    """The runtime could not load or run a model. The caller knows whether that is the user's fault or a bug."""


class Runner(Protocol):
    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]: ...


class FunctionRunner:
    def __init__(self, run: Callable[[Mapping[str, Array]], dict[str, Any]]) -> None:
        self._run = run

    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        return self._run(feeds)


@functools.cache
def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise InputError(
            f"Cannot import ONNX Runtime ({one_line(error, 200)}). Install one of its builds, such as onnxruntime or "
            "onnxruntime-gpu."
        ) from error
    onnxruntime.disable_telemetry_events()
    return onnxruntime


def runtime_release() -> int:
    """The N of its version 1.N."""
    return int(runtime().__version__.split(".")[1])


def runtime_name() -> str:
    return f"ONNX Runtime {runtime().__version__}"


class Session:
    def __init__(
        self,
        model: ir.Model | Path,
        optimization: Optimization = "all",
        optimized_copy: Path | None = None,
        *,
        frugal: bool = False,
        copy_in_one_file: bool = False,
        profile: Path | None = None,
    ) -> None:
        """Random operators of a graph get fixed noise; a file runs as it is. `frugal` frees memory after each run."""
        ort = runtime()
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.logid = 1, OWN_LOG_ID
        options.log_severity_level = 4  # failures come back as exceptions
        options.enable_cpu_mem_arena = options.enable_mem_pattern = not frugal and optimization != "none"
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        if optimization == "none":
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        elif optimization == "float":
            options.add_session_config_entry("session.disable_quant_qdq", "1")
        if optimized_copy is not None:
            options.optimized_model_filepath = str(optimized_copy)
        if optimized_copy is not None and not copy_in_one_file:
            side_file = f"{optimized_copy.name}.data"
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", side_file)

        source: str | bytes
        model = model if isinstance(model, Path) else with_fixed_noise(model)
        if isinstance(model, Path):
            source = str(model)
        elif serial.constant_bytes(model) <= _IN_MEMORY_BYTES:
            source = serial.to_bytes(model)
        else:
            self._folder = tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True)
            source = str(Path(self._folder.name, "model.onnx"))
            serial.save(model.clone(), Path(source), side_file=True)  # saving swaps tensors, and threads share it
        try:
            self._session: Any = ort.InferenceSession(source, options, [_PROVIDER], enable_fallback=0)
        except Exception as error:  # the runtime's exceptions share no narrower base
            if optimized_copy is None or not Session(model, optimization):
                raise RuntimeRefusalError(one_line(error)) from error
            # Only the writing failed. Old releases cannot write constant strings when there is a side file.
            if copy_in_one_file or "Unsupported type" not in str(error):
                raise OSError(errno.ENOSPC, "The runtime could not write its copy of the model") from error
            again = Session(model, optimization, optimized_copy, frugal=frugal, copy_in_one_file=True, profile=profile)
            self._session = again._session
        self._inputs: list[str] = [value.name for value in self._session.get_inputs()]
        self._outputs: list[str] = [value.name for value in self._session.get_outputs()]

    def end_profile(self) -> Path:
        """The file of the runs so far, in Chrome's trace format."""
        return Path(self._session.end_profiling())

    @first_call_alone
    def run(self, feeds: Mapping[str, Array]) -> dict[str, Any]:
        """Outputs by name. One of sequence type comes as a list of arrays."""
        try:
            results = self._session.run(self._outputs, {name: feeds[name] for name in self._inputs})
        except Exception as error:
            raise RuntimeRefusalError(one_line(error)) from error
        outputs = dict(zip(self._outputs, results, strict=True))
        for name in self._inputs:
            # For an output that is also an input, old releases return the feed's memory and do not keep it alive.
            if isinstance(echo := outputs.get(name), np.ndarray):
                outputs[name] = np.array(feeds[name], echo.dtype, order="C")
        return outputs


def unknown_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes for which the runtime has no kernel, such as a user's custom operators."""
    from onnx import defs

    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    nodes = [node for graph in graphs for node in all_nodes(graph) if node.op_identifier() not in model.functions]
    unusual = [node for node in nodes if not defs.has(node.op_type, node.domain)]
    if not (unusual := [node for node in unusual if not runs_on_litert(node)]):
        return []
    kernels = runtime().capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    known = {(kernel.domain, kernel.op_name) for kernel in kernels if kernel.provider == _PROVIDER}
    return [node for node in unusual if (node.domain, node.op_type) not in known]


def uncomputable(model: ir.Model) -> set[str]:
    """The names of the tensors that depend on a node for which the runtime has no kernel."""
    unknown = set(unknown_nodes(model))
    blocked: set[ir.Value] = set()
    for owner in model.graph if unknown else ():
        inside = [owner, *(node for body in subgraphs(owner) for node in all_nodes(body))]
        if not unknown.isdisjoint(inside) or not blocked.isdisjoint(reads(owner)):
            blocked.update(value for node in inside for value in node.outputs)
            blocked.update(value for node in inside[1:] if node.graph for value in node.graph.inputs)
    return set(map(name_of, blocked))
