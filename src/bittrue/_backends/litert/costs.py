"""The cost model of LiteRT, whose default delegate XNNPACK runs float and int8 operators but no int16 ones."""

from collections.abc import Iterator

from bittrue._backends.cost_model import CostModel, KernelCall
from bittrue._device.float_ops.branches import all_ops
from bittrue._device.float_ops.builder import Builtin
from bittrue._device.program.operation import Op
from bittrue._device.program.program import Program

# Set by whole runs of the benchmark's CNNs, since LiteRT's Python package has no profiler.
COSTS = CostModel(
    per_call=1000,
    by_kind={
        "float layer": (0.12, 0.021),
        "float depthwise": (0.2, 0.06),
        "float arithmetic": (0.22, 0),
        "float movement": (0.3, 0),
        "int8 layer": (0.2, 0.025),
        "int8 depthwise": (0.25, 0.08),
        "int8 arithmetic": (0.1, 0),
        "int8 movement": (0.3, 0),
        "int16 layer": (5, 0.6),
        "int16 depthwise": (5, 3),
        "int16 arithmetic": (5, 0),
        "int16 movement": (1, 0),
        "not delegated": (4, 0),
    },
    dot_product_kinds=frozenset({"int8 layer"}),
    dot_product_gain=3,  # MobileNetV2 runs 0.9 times as fast as float without VNNI, and twice as fast with it
)


def kernel_calls(program: Program) -> Iterator[KernelCall]:
    for op in all_ops(program):
        if op.outputs and any(tensor.codes is None for tensor in op.inputs):  # constants are unpacked once
            values = max(abs(tensor.size) for tensor in (*op.inputs[:1], *op.outputs))
            yield KernelCall(op.name, op.label, _kind(op), values, macs=getattr(op, "macs", 0))


def _kind(op: Op) -> str:
    if op.label in ("PRelu", "HardSwish"):
        return "not delegated"
    size = max(tensor.dtype.itemsize for tensor in (*op.inputs[:1], *op.outputs))
    side = "int8" if isinstance(op, Builtin) and op.is_hybrid else {1: "int8", 2: "int16"}.get(size, "float")
    if not getattr(op, "macs", 0):
        return f"{side} {'arithmetic' if op.computes else 'movement'}"
    return f"{side} {'depthwise' if 'depthwise' in op.label.lower() else 'layer'}"
