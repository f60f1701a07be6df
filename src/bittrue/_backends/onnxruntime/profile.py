"""Profile one run: the kernels that ONNX Runtime calls, with their sizes and times."""

import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from bittrue._backends.cost_model import CostModel, KernelCall
from bittrue._backends.onnxruntime.audit import CONVERSIONS
from bittrue._execution.session import Session
from bittrue._graph.core import serial
from bittrue._graph.core.access import all_nodes, attribute, name_of
from bittrue._support.arrays import Tensors

_FREE = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Shape", "Identity", "If", "Loop", "Scan"}  # or in their bodies
# Fitted to the kernels of the benchmark's CNNs, in float and quantized. Its table `cost-model` checks the sums.
COSTS = CostModel(
    per_call=2000,
    by_kind={
        "free": (0, 0),
        "float convolution": (0.2, 0.021),
        "float depthwise": (0.2, 0.035),
        "float product": (0.2, 0.02),
        "float vector product": (0, 0.2),
        "float other": (0.17, 0),
        "integer convolution": (0.22, 0.011),
        "integer odd convolution": (0.4, 0.024),
        "integer depthwise": (0.3, 0.044),
        "integer odd depthwise": (1.1, 0.37),
        "integer product": (0.2, 0.012),
        "integer vector product": (5, 0.06),
        "integer other": (0.1, 0),
        "ConvTranspose": (1.3, 0.025),
        "PRelu": (2.1, 0),
        "QuickGelu": (0.5, 0),
        "Softmax": (0.6, 0),
        "Resize": (0.42, 0),
        "Transpose": (0.2, 0),
        "QuantizeLinear": (0.33, 0),
        "DequantizeLinear": (0.13, 0),
        "QLinearAdd": (0.12, 0),
        "QLinearMul": (0.29, 0),
        "QLinearSigmoid": (0.33, 0),
        "QLinearAveragePool": (0.77, 0),
    },
    dot_product_kinds=frozenset({"integer convolution", "integer odd convolution", "integer product"}),
    dot_product_gain=2,  # ResNet-18 runs 1.9 times as fast as float without VNNI, and 3.5 times with it
)


def profile(model: ir.Model | Path, feeds: Tensors, runs: int = 1) -> list[KernelCall]:
    """Each call has the least of its times."""
    with tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True) as folder:
        session = Session(model, optimized_copy=Path(folder, "optimized.onnx"), profile=Path(folder, "profile"))
        for _ in range(runs):
            session.run(feeds)
        events = json.loads(session.end_profile().read_text(encoding="utf-8"))
        nodes = {name_of(node): node for node in all_nodes(serial.load(Path(folder, "optimized.onnx")).graph)}
    by_node = defaultdict(list)
    for event in (event for event in events if event["name"].endswith("_kernel_time")):
        by_node[event["name"].removesuffix("_kernel_time")].append(event)
    calls = []
    for name, seen in by_node.items():
        calls += [_call(name, nodes.get(name), min(seen, key=lambda event: event["dur"]))] * (len(seen) // runs)
    return calls


def _call(name: str, node: ir.Node | None, event: Mapping[str, Any]) -> KernelCall:
    details = event["args"]
    operator, inputs, outputs = details["op_name"], details["input_type_shape"], details["output_type_shape"]
    if operator in _FREE or not inputs or not outputs:
        return KernelCall(name, operator, "free", 0)
    ((dtype, read),), (written,) = inputs[0].items(), outputs[0].values()
    is_float = dtype == "float" and not any(word in operator for word in ("Quantize", "QLinear", "NBits"))
    kind, values, macs = _work(operator, node, read, math.prod(written), "float" if is_float else "integer")
    return KernelCall(name, operator, kind, values, macs, 1e-6 * event["dur"], is_float or operator in CONVERSIONS)


def _work(operator: str, node: ir.Node | None, read: list[int], values: int, side: str) -> tuple[str, int, int]:
    """The kind, the values and the multiplications. A profile lacks the shape of weights that a kernel has packed."""
    weights = [value.shape for value in node.inputs if value and len(value.shape or ()) > 2] if node else []
    if "Conv" in operator and node is not None and weights and (shape := weights[-1]) and shape.is_static():
        channels, *taps = shape.numpy()
        if operator == "ConvTranspose":
            return operator, values, math.prod(read) * math.prod(taps)
        is_depthwise = taps[0] == 1 and attribute(node, "group", 1) > 1
        is_fast = side == "float" or (channels % 16 == 0 if is_depthwise else channels % 8 == taps[0] % 4 == 0)
        kind = f"{side} {'' if is_fast else 'odd '}{'depthwise' if is_depthwise else 'convolution'}"
        return kind, values, values * math.prod(taps)
    if ("MatMul" in operator or "Gemm" in operator) and read:
        return f"{side} {'' if math.prod(read[:-1]) > 1 else 'vector '}product", values, values * read[-1]
    values = max(values, math.prod(read) * ("Pool" in operator or "Reduce" in operator))
    return operator if operator in COSTS.by_kind else f"{side} other", values, 0
