"""The rules that the CPU runtimes for ONNX files share."""

import onnx_ir as ir

from bittrue._graph.core.access import attribute
from bittrue._graph.core.traits import is_op
from bittrue._plan.target import Target


class OnnxCpuTarget(Target):
    def has_integer_kernel(self, node: ir.Node) -> bool:
        return super().has_integer_kernel(node) and _kernel_takes_attributes(node)


def _kernel_takes_attributes(node: ir.Node) -> bool:
    if is_op(node, "Resize"):
        is_plain = "axes" not in node.attributes and not attribute(node, "extrapolation_value")
        return bool(attribute(node, "mode", "nearest") == "nearest" and is_plain)
    if is_op(node, "MaxPool"):
        return len(node.outputs) == 1
    if is_op(node, "AveragePool"):
        # The integer kernel has no dilations, and counts the overhang of ceil_mode as padding.
        overhang_counts = attribute(node, "ceil_mode") and attribute(node, "count_include_pad")
        return "dilations" not in node.attributes and not overhang_counts
    return True
