"""Apply a factor to each channel of an equalization group. The float function stays the same."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.access import constant, name_of
from bittrue._graph.clamps import clamp_limits
from bittrue._graph.editing import Editor, retype, set_constant
from bittrue._graph.equalization_groups import EqualizationGroup
from bittrue._graph.traits import is_op, traits_of
from bittrue._support.arrays import Array


def rescale(editor: Editor, group: EqualizationGroup, factors: Array) -> list[str]:
    """Returns the constants of the Mul nodes that open ends needed. Those must stay float to be of use."""
    factors = factors.astype(np.float32)

    def along(value: ir.Value, numbers: Array) -> Array:
        return numbers.reshape(-1, *[1] * (-1 - group.axes[value]))

    for layer in group.sources:
        set_constant(layer.weight, layer.scale_outputs(factors))
        if layer.bias is not None:
            set_constant(layer.bias, constant(layer.bias) * factors)
    for layer in group.sinks:
        set_constant(layer.weight, layer.scale_inputs(np.repeat(1 / factors, layer.input_channels // len(factors))))
    for node, index in group.scaled_up:
        spread = factors if traits_of(node).gain else along(node.outputs[0], factors)
        editor.set_input(node, index, constant(node.inputs[index]) * spread, f"{node.name}_gain")

    added = []
    for value in [*group.open_sinks, *group.open_sources]:
        entering = value in group.open_sources
        vector = editor.constant(f"{value.name}_equalizer", along(value, factors if entering else 1 / factors))
        inner = [use for use in value.uses() if tuple(use) in group.inner_uses]
        if entering:
            node = editor.node("Mul", [value, vector], f"{value.name}_equalized")
            editor.place_after(value, node)
            node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
        else:
            editor.append_to(value, "Mul", vector)
        for reader, index in inner:
            reader.replace_input_with(index, node.outputs[0] if entering else value)
        added.append(name_of(vector))
    for node in group.caps:
        _scale_cap(editor, group, node, along(node.outputs[0], factors))
    return added


def _scale_cap(editor: Editor, group: EqualizationGroup, node: ir.Node, factors: Array) -> None:
    """ReLU6 becomes ReLU and a cap for each channel. Dropping the cap would change the float model."""
    limits = clamp_limits(node)
    assert limits is not None
    low, high = limits
    if not np.isfinite(high).any():
        return
    if is_op(node, "Clip"):
        if low == 0:
            source = node.inputs[0]
            assert source is not None
            rectifier = editor.node("Relu", [source], f"{node.name}_rectified")
            node.prepend(rectifier)
            rectified = rectifier.outputs[0]
            rectified.type, rectified.shape = source.type, source.shape
            node.replace_input_with(0, rectified)
            group.axes[rectified] = group.axes[source]  # the group may be rescaled again
            group.inner_uses.add((rectifier, 0))
        retype(node, "Min")
        node.resize_inputs(1)
    editor.set_input(node, 1, high * factors, f"{node.name}_cap")
