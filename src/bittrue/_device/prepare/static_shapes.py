"""Give every tensor a fixed shape, as a device without a heap needs."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from bittrue._device.prepare.control_flow import flatten_control_flow
from bittrue._graph.canonical.constants import fold_constants, replace_by_constants
from bittrue._graph.core.access import all_nodes, attribute, is_static, name_of, static_shape
from bittrue._graph.core.editing import Editor, prune
from bittrue._graph.core.shapes import forget_shapes, infer_shapes
from bittrue._graph.core.traits import is_op
from bittrue._support.arrays import shape_text
from bittrue._support.errors import InputError


def fix_shapes(model: ir.Model, sample: Mapping[str, tuple[int, ...]]) -> None:
    """Dynamic axes take their length in the sample; without one, a dynamic first axis becomes one."""
    for value in model.graph.inputs:
        if name_of(value) in sample:
            value.shape = ir.Shape(sample[name_of(value)])
        elif value.shape is not None and len(value.shape) > 1 and not is_static(value):
            value.shape = ir.Shape([1, *value.shape[1:]])
        if not is_static(value):
            shape = "unknown" if value.shape is None else shape_text(list(value.shape))
            raise InputError(
                f"The shape of input {value.name!r} is {shape}, and must be fixed. Give samples with --data."
            )
    while True:
        outputs = list(model.graph.outputs)
        model.graph.outputs.clear()  # inference leaves the interface alone
        forget_shapes(model)
        infer_shapes(model)
        model.graph.outputs.extend(outputs)
        count, editor = len(all_nodes(model.graph)), Editor(model)
        for node in all_nodes(model.graph):
            if is_op(node, "Shape", "Size") and node.inputs[0] is not None and is_static(node.inputs[0]):
                sizes = np.array(
                    static_shape(node.inputs[0])[attribute(node, "start") : attribute(node, "end")], np.int64
                )
                replace_by_constants(editor, node, [sizes if is_op(node, "Shape") else np.array(sizes.prod())])
        fold_constants(model)
        prune(model.graph)
        if not flatten_control_flow(model) and len(all_nodes(model.graph)) == count:
            return
