"""Load and time a file on TFLite Micro. Where that is not installed, the executor has the same bits and stands in."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from bittrue._backends.deployment import Deployment, Kernels, Runnable
from bittrue._backends.device_common.backend import DeviceBackend
from bittrue._backends.device_common.runner import Device
from bittrue._backends.device_common.runtime import DeviceRuntime
from bittrue._backends.litert.backend import BACKEND as LITERT
from bittrue._backends.litert.interpreter import open_source, open_user_tflite
from bittrue._backends.litert.target import TfliteTarget
from bittrue._backends.tflite_micro.interpreter import MicroInterpreter, has_micro, micro_name
from bittrue._backends.tflite_micro.vendor_forms import for_vendor_kernels
from bittrue._device.float_ops import float_refusals
from bittrue._device.float_ops.builder import Builtin
from bittrue._device.ops.functions import is_table
from bittrue._device.program.arithmetic import Tflite
from bittrue._device.program.program import Program
from bittrue._execution.session import FunctionRunner, RuntimeRefusalError
from bittrue._graph.core.access import attribute, name_of
from bittrue._graph.core.traits import Kind, is_op, kind_of
from bittrue._plan.device.full_integer import edge_nodes
from bittrue._plan.device.options import DeviceOptions
from bittrue._plan.plan import Mode, Placement, Plan, State
from bittrue._readers.source import SourceModel
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import listing
from bittrue._tflite.extras import RUNTIME_METADATA
from bittrue._writers.tflite.flatbuffer import TfliteDialect

_MARK = b"bittrue:tflite-micro"
# Float kernels that it has for up to four axes. On others it may abort the process, so they are not tried.
_FLOAT_KERNELS = """
    ABS ADD AVERAGE_POOL_2D BATCH_MATMUL CONCATENATION CONV_2D COS DEPTHWISE_CONV_2D DIV ELU EXP FULLY_CONNECTED
    HARD_SWISH LEAKY_RELU LOG LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG PAD PADV2 PRELU
    REDUCE_MAX RELU RELU6 RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SIN SLICE SOFTMAX SQRT STRIDED_SLICE SUB SUM
    TANH TRANSPOSE_CONV
""".split()  # noqa: SIM905 (as a list it would take 40 lines)
_MAX_INPUTS = 10  # of its CONCATENATION


class _MicroTarget(TfliteTarget):
    def is_byte_only(self, node: ir.Node) -> bool:
        blends = is_op(node, "Resize") and attribute(node, "mode") == "linear"
        return super().is_byte_only(node) or blends or is_table(node)


class TfliteMicro(DeviceRuntime):
    tflite_dialect = TfliteDialect(metadata={RUNTIME_METADATA: _MARK})

    def tflite(self, program: Program, state: State) -> bytes:
        return super().tflite(for_vendor_kernels(program), state)

    def load(self, program: Program, state: State) -> Device:
        return self._load(program, state) or super().load(program, state)

    def deploy(self, program: Program, state: State) -> Deployment:
        """Speed is measured only against the float model on the same runtime."""
        if (device := self._load(program, state)) is None:
            return super().deploy(program, state)
        deployed = Deployment(device, micro_name(), device.kernels(), None, verified_by="file")
        baseline = self._load_in_float(state)
        return deployed if baseline is None else replace(deployed, timed=device.call, timed_float=baseline.call)

    def warnings(self, program: Program, state: State) -> Iterator[str]:
        yield from super().warnings(program, state)
        if untried := sorted({op.label for op in program.ops if isinstance(op, Builtin) and not _has_kernel(op)}):
            yield (
                f"TFLite Micro may have no kernel for {listing(untried)} as the file uses them, so it was not tried "
                "there. Test it in your firmware, or drop --no-integer-only to get the cut that avoids them."
            )

    def claims(self, path: Path) -> bool:
        return has_micro() and _MARK in path.read_bytes()

    def open_file(self, path: Path) -> Runnable:
        """LiteRT checks the file and describes its inputs."""
        runnable, described = LITERT.open_file(path), open_user_tflite(path)
        interpreter = MicroInterpreter(described.content, list(described.inputs), list(described.outputs))
        return replace(runnable, run=interpreter.run_in_sequence)

    def deploy_file(self, source: SourceModel, planned: Kernels) -> Deployment:
        described = open_source(source)
        interpreter = MicroInterpreter(described.content, list(described.inputs), list(described.outputs))

        def run(feeds: Mapping[str, Array]) -> Tensors:
            return described.dequantize(interpreter.run_in_sequence({**feeds, **described.quantize(feeds)}))

        return Deployment(FunctionRunner(run), micro_name(), planned, None, verified_by="file")

    def _load(self, program: Program, state: State) -> Device | None:
        """None if TFLite Micro is not installed, or cannot run the program's float operators."""
        floats = [op for op in program.ops if isinstance(op, Builtin)]
        if not has_micro() or program.has_front_end or not all(map(_has_kernel, floats)):
            return None
        interpreter = MicroInterpreter(self.tflite(program, state), *program.port_names)
        if floats:
            try:
                interpreter.run({port.name: np.zeros(port.tensor.shape, port.tensor.dtype) for port in program.inputs})
            except RuntimeRefusalError:
                return None
        return Device(program, interpreter)

    def _load_in_float(self, state: State) -> Device | None:
        """The same graph in float, for timing. Recurrent layers have another form there, and would not compare."""
        edges = edge_nodes(state.model.graph)
        nodes = [node for node in state.model.graph if node not in edges]
        is_recurrent = any(kind_of(node) is Kind.RECURRENT for node in nodes)
        if is_recurrent or DeviceOptions.of(state.model).types or float_refusals(state.model, nodes):
            return None
        floats = State(state.model, Plan(dict.fromkeys(map(name_of, nodes), Placement(Mode.FLOAT))))
        return self._load(self.program(floats), floats)


def _has_kernel(op: Builtin) -> bool:
    rank = max(len(tensor.shape) for tensor in (*op.inputs, *op.outputs))
    return op.label in _FLOAT_KERNELS and not op.is_hybrid and rank <= 4 and len(op.inputs) <= _MAX_INPUTS


_TARGET = _MicroTarget(
    "tflite-micro",
    "TFLite Micro, or C with the same bits: int8, or int16 activations with int8 weights",
    (".tflite", ".c", ".cc"),
)
BACKEND = DeviceBackend(TfliteMicro(_TARGET, Tflite()))
