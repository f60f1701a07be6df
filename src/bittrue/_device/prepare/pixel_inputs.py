"""Let a device take raw pixels, by folding the caller's normalization into the first layer."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import attribute, constant, name_of, sole_reader, static_shape
from bittrue._graph.core.editing import Editor, prune
from bittrue._graph.core.shapes import infer_shapes
from bittrue._graph.core.traits import is_op
from bittrue._graph.patterns.layers import Layer, as_layer
from bittrue._graph.patterns.windows import window_of
from bittrue._plan.device.options import mark_edge
from bittrue._support.arrays import Array


def take_pixels(model: ir.Model, port: ir.Value, gain: Array, offset: Array) -> tuple[float, int, list[str]]:
    """Let the device take raw pixels. The graph still takes `gain * pixel + offset`, which its edge nodes undo.

    Returns the scale and zero point at which a pixel quantizes to itself, and the tensors that must have them.
    """
    editor, (layer, axis) = Editor(model), _first_layer(port)
    gray = -offset / gain  # the pixel that becomes zero, and so is what a convolution pads with

    def apply(value: ir.Value, op_type: str, operand: Array, *, edge: bool) -> ir.Value:
        node = editor.append_to(
            value, op_type, editor.constant(f"{port.name}_normalization", np.asarray(operand, np.float32))
        )
        if edge:
            mark_edge(node)
        return node.outputs[0]

    if np.ptp(gain) == np.ptp(gray) == 0 and gain.min() > 0 and 0 <= gray.min() <= 255:
        scale, zero_point = float(gain.min()), round(float(gray.min()))
        rest = np.asarray(scale * (zero_point - gray.min()))  # at most half a step
        held = [apply(port, "Add", -rest, edge=True)]
        if layer is not None:
            _fold(editor, layer, np.ones(layer.input_channels), np.full(layer.input_channels, rest))
    else:
        scale, zero_point = 1.0, 0
        held = [apply(apply(port, "Add", -offset, edge=True), "Mul", 1 / gain, edge=True)]
        layer = layer and as_layer(layer.node)
        spans_channels = all(one.size == 1 or one.ndim == -axis for one in (gain, offset))
        if layer is None or not spans_channels or not np.all((gray >= 0) & (gray <= 255)):
            apply(apply(held[0], "Mul", gain, edge=False), "Add", offset, edge=False)
        else:
            gains, offsets = (np.broadcast_to(one.ravel(), layer.input_channels) for one in (gain, offset))
            held += _pad_with(editor, layer, np.rint(-offsets / gains))
            _fold(editor, layer, gains, offsets)
    prune(model.graph)
    infer_shapes(model)
    return scale, zero_point, list(map(name_of, held))


def _first_layer(port: ir.Value) -> tuple[Layer | None, int]:
    """The convolution that alone reads the input, and the input's axis of channels, counted from the end."""
    reader, axis = sole_reader(port), 1
    if reader is not None and is_op(reader, "Identity"):
        reader = sole_reader(reader.outputs[0])
    if reader is not None and is_op(reader, "Transpose") and (order := attribute(reader, "perm")):
        reader, axis = sole_reader(reader.outputs[0]), order[1]
    layer = as_layer(reader) if is_op(reader, "Conv") else None
    return layer if layer is not None and layer.weights.ndim == 4 else None, axis - len(static_shape(port))


def _fold(editor: Editor, layer: Layer, gains: Array, offsets: Array) -> None:
    shift = layer.to_matrix(layer.scale_inputs(offsets)).sum(axis=-1).ravel()
    editor.set_input(layer.node, 2, (constant(layer.bias) + shift).astype(np.float32), f"{layer.name}_bias")
    editor.set_input(layer.node, 1, layer.scale_inputs(gains), f"{layer.name}_weight")


def _pad_with(editor: Editor, layer: Layer, colour: Array) -> list[ir.Value]:
    """Pad with a colour by concatenation, since kernels pad all channels with one value. Returns the new tensors."""
    window, image, added = window_of(layer.node), layer.input, []
    shape = list(static_shape(layer.input))
    for axis, sides in enumerate(zip(window.before, window.after, strict=True), start=2):
        if any(sides):
            strips = [
                np.broadcast_to(colour[:, None, None], (*shape[:axis], size, *shape[axis + 1 :])) for size in sides
            ]
            before, after = (
                [editor.constant(f"{layer.name}_border", one.astype(np.float32))] if one.size else [] for one in strips
            )
            image = editor.before(layer.node, "Concat", [*before, image, *after], f"{layer.name}_bordered", axis=axis)
            shape[axis] += sum(sides)
            added += [*before, *after, image]
    layer.node.replace_input_with(0, image)
    for name in ("pads", "auto_pad"):
        layer.node.attributes.pop(name, None)
    return added
