"""Apply a factor to each channel of an equalization group. The float function stays the same."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import constant, name_of
from bittrue._graph.core.editing import Editor, become, remember, remove, retype, set_constant
from bittrue._graph.core.traits import is_op, traits_of
from bittrue._graph.patterns.activations import SelfGate, gate_factors
from bittrue._graph.patterns.clamps import clamp_limits
from bittrue._graph.patterns.coupled_channels import EqualizationGroup
from bittrue._support.arrays import Array


class Rescaled(NamedTuple):
    """What had to be added to the graph."""

    equalizers: list[str]  # the constants of the Mul nodes at open ends, which must stay float to be of use
    # For each new tensor inside a gate: the activation's input, and the tensor as a function of that before scaling.
    gated: dict[ir.Value, tuple[ir.Value, Callable[[Array], Array]]]


def rescale(editor: Editor, group: EqualizationGroup, factors: Array) -> Rescaled:
    """Edit the graph in place. Open ends, caps and gates whose factors are all one are left as they are."""
    own: dict[ir.Value, Array] = {value: factors[places].astype(np.float32) for value, places in group.places.items()}
    moved = {value for value, found in own.items() if (found != 1).any()}

    def along(value: ir.Value, numbers: Array) -> Array:
        return numbers.reshape(-1, *[1] * (-1 - group.axes[value]))

    for layer in group.sources:
        set_constant(layer.weight, layer.scale_outputs(own[layer.output]))
        if layer.bias is not None:
            set_constant(layer.bias, constant(layer.bias) * own[layer.output])
    for layer in group.sinks:
        inverse = 1 / own[layer.input]
        set_constant(layer.weight, layer.scale_inputs(np.repeat(inverse, layer.input_channels // len(inverse))))
    for node, index in group.scaled_up:
        if (result := node.outputs[0]) in moved:
            spread = own[result] if traits_of(node).gain else along(result, own[result])
            editor.set_input(node, index, constant(node.inputs[index]) * spread, f"{node.name}_gain")

    added = Rescaled([], {})
    for value in [value for value in (*group.open_sinks, *group.open_sources) if value in moved]:
        entering = value in group.open_sources
        vector = editor.constant(f"{value.name}_equalizer", along(value, own[value] if entering else 1 / own[value]))
        inner = [use for use in value.uses() if tuple(use) in group.inner_uses]
        if entering:
            node = editor.node("Mul", [value, vector], f"{value.name}_equalized")
            editor.place_after(value, node)
            node.outputs[0].type, node.outputs[0].shape = value.type, value.shape
        else:
            editor.append_to(value, "Mul", vector)
        for reader, index in inner:
            reader.replace_input_with(index, node.outputs[0] if entering else value)
        added.equalizers.append(name_of(vector))
    for node in group.caps:
        if (result := node.outputs[0]) in moved:
            _scale_cap(editor, group, node, along(result, own[result]))
    for gated in group.gates:
        if (argument := gated.argument) in moved:
            inside = _restore_gate(editor, gated, along(argument, 1 / own[argument]))
            added.gated.update({value: (argument, function) for value, function in inside.items()})
    return added


def _restore_gate(editor: Editor, gated: SelfGate, inverse: Array) -> dict[ir.Value, Callable[[Array], Array]]:
    """Undo the factors on the gate's input with a Mul. A HardSwish is decomposed for that."""
    product, (first, index) = gated.product, gated.entry
    scaled = first.inputs[index]  # the argument, or the Mul by which that enters the group
    assert scaled is not None

    def apply(op_type: str, source: ir.Value, *operands: Array | float) -> ir.Value:
        numbers = [editor.constant(f"{product.name}_gate", np.asarray(one, np.float32)) for one in operands]
        result = editor.before(first, op_type, [source, *numbers], f"{product.name}_gate_{op_type.lower()}")
        result.type, result.shape = scaled.type, scaled.shape
        remember(result.producer() or first, first)  # so that the rules for the gate cover it
        return result

    if (earlier := gate_factors(gated)) is not None and earlier.shape == inverse.shape:
        if np.allclose(earlier * inverse, 1, rtol=1e-5):
            first.outputs[0].replace_all_uses_with(scaled)
            remove(first)
        else:
            editor.set_input(first, 1 - index, (earlier * inverse).astype(np.float32), f"{product.name}_gate")
        return {}
    if gated.gate:
        first.replace_input_with(index, restored := apply("Mul", scaled, inverse))
        return {restored: lambda x: x}
    sixth = apply("Mul", scaled, inverse / 6)
    become(product, "Mul", scaled, gate := apply("Clip", apply("Add", sixth, 0.5), 0, 1))
    return {sixth: lambda x: x / 6, gate: lambda x: np.clip(x / 6 + 0.5, 0, 1)}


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
            group.places[rectified] = group.places[node.outputs[0]]
            group.inner_uses.add((rectifier, 0))
        retype(node, "Min")
        node.resize_inputs(1)
    editor.set_input(node, 1, high * factors, f"{node.name}_cap")
