"""Put a front end before a network, as float operators. A device computes its fixed-point form in their place."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from bittrue._graph.core.annotations import Annotation
from bittrue._graph.core.editing import Editor
from bittrue._numerics.front_ends import gain_control
from bittrue._numerics.front_ends.definition import PCM_SCALE, FrontEnd
from bittrue._plan.device.options import mark_edge

FRONT_END = Annotation("front_end", FrontEnd)


def attach_front_end(model: ir.Model, front_end: FrontEnd, name: str, shape: tuple[int, ...]) -> None:
    """The model's only input becomes the result of a new input with this name and shape."""
    (features,), editor, first = model.graph.inputs, Editor(model), model.graph[0]
    signal = ir.Value(name=name, type=ir.TensorType(ir.DataType.FLOAT), shape=ir.Shape(shape))
    prefix = editor.value_names.fresh("front_end")

    def add(op_type: str, *inputs: ir.Value | ArrayLike, **attributes: object) -> ir.Value:
        def value(one: ir.Value | ArrayLike) -> ir.Value:
            if isinstance(one, ir.Value):
                return one
            array = np.asarray(one)
            return editor.constant(f"{prefix}_constant", array.astype(np.float32) if array.dtype.kind == "f" else array)

        first.prepend(node := editor.node(op_type, [*map(value, inputs)], f"{prefix}_{op_type.lower()}", **attributes))
        mark_edge(node)
        return node.outputs[0]

    x, (before, after) = add("Reshape", signal, [1, -1]), front_end.padding
    if front_end.divides_by_peak:
        x = add("Div", x, add("Max", add("ReduceMax", x), PCM_SCALE * front_end.full_scale))
    if before or after:
        x = add("Pad", x, [0, before, 0, after], mode="reflect" if front_end.reflects else "constant")
    unused, start = front_end.fft - len(front_end.window), max(front_end.start, 0)
    end = start + (front_end.frames - 1) * front_end.hop + front_end.fft
    x = add("Unsqueeze", add("Slice", add("Pad", x, [0, 0, 0, unused]), [start], [end], [1]), [2])
    x = add("ReduceSumSquare", add("STFT", x, front_end.hop, np.pad(front_end.window, (0, unused))), [3], keepdims=0)
    x = add("MatMul", x if front_end.power == 2 else add("Sqrt", x), front_end.filterbank())
    if front_end.controls_gain:
        x = _controlled(add, x, front_end)
    if front_end.is_logarithmic:
        x = add("Log", add("Add" if front_end.adds_floor else "Max", x, float(front_end.floor)))
    if front_end.is_logarithmic and front_end.depth is not None:
        x = add("Max", x, add("Sub", add("ReduceMax", x), front_end.depth))
    x = add("Mul", x if front_end.matrix is None else add("MatMul", x, front_end.matrix), float(front_end.gain))
    x = add("Add", x, float(front_end.offset))
    x = add("Reshape", x if front_end.time_first else add("Transpose", x, perm=[0, 2, 1]), front_end.shape)
    x.type, x.shape = features.type, ir.Shape(front_end.shape)
    x.name = editor.value_names.fresh(f"{name}_features") if features.name == name else features.name
    features.replace_all_uses_with(x)
    model.graph.inputs[0] = signal
    FRONT_END.set(model, front_end)


def _controlled(add: Callable[..., ir.Value], powers: ir.Value, front_end: FrontEnd) -> ir.Value:
    step, parity = float(gain_control.amplitude_step(front_end.fft)), np.arange(len(front_end.bands)) % 2.0
    signal = add("Floor", add("Div", add("Sqrt", powers), PCM_SCALE * front_end.full_scale * step))
    filtered = add("MatMul", gain_control.noise_filters(front_end.frames), signal)
    noise = add("ReduceSum", add("Mul", filtered, np.stack([1 - parity, parity])[:, None]), [0])
    kept = add("Floor", add("Max", add("Sub", signal, noise), add("Mul", signal, gain_control.LEAST_KEPT)))
    gain = add("Pow", add("Add", add("Mul", noise, step), gain_control.OFFSET), -gain_control.STRENGTH)
    ratio = add("Mul", add("Mul", kept, step), gain)
    shrunk = add("Add", add("Div", add("Pow", add("Min", ratio, 2.0), 2.0), 4.0), add("Relu", add("Sub", ratio, 2.0)))
    return add("Mul", add("Floor", add("Mul", shrunk, float(gain_control.RESULT_STEPS))), step)
