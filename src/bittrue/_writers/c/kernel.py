"""The context that an operation's C writer gets. Sizes are literals, so that compilers can unroll.

A body reads `x` (or `x0`, `x1` and so on) and writes `y` (or `y0`, `y1` and so on). It may also write to the inputs
that are variables. It may call the kernels in the C files of `kernels/`, which have paths for Cortex-M's extensions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bittrue._device.program.operation import Computation, Op, Shape
from bittrue._graph.patterns.windows import Window
from bittrue._numerics.fixed_point import Scaling
from bittrue._support.arrays import Array
from bittrue._writers.c.syntax import Loops, index, literal, loop, plus, strides_of, type_name


class Kernel:
    def __init__(self, op: Op, name: str, *, unpacks_once: bool = False) -> None:
        """`unpacks_once` spends scratch memory on all of a layer's 4-bit weights, which saves time."""
        self.op, self.name, self.unpacks_once = op, name, unpacks_once
        self.functions: list[str] = []  # of its own, which stand before its body
        self.parts: list[KernelCall] = []  # the other operations whose functions its body calls
        self.is_slow = False  # whether it is a layer that only the general loops can compute
        self.constants: dict[str, Array] = {}
        self.helium_constants: dict[str, Array] = {}
        self.includes: list[str] = []
        self.scratch_bytes = 0
        self.lead: int | None = None  # as in `MemoryNeeds`
        self.inputs = [
            ("x" if len(op.inputs) == 1 else f"x{at}")
            if tensor.codes is None
            else self.constant(f"operand{at}", tensor.codes)
            for at, tensor in enumerate(op.inputs)
        ]
        self.outputs = ["y" if len(op.outputs) == 1 else f"y{at}" for at in range(len(op.outputs))]

    @property
    def type(self) -> str:
        """The C type of the only output."""
        return type_name(self.op.output.dtype)

    def constant(self, what: str, array: Array, with_helium: Array | None = None) -> str:
        """Put an array in flash, and return its name."""
        name = f"{self.name}_{what}"
        self.constants[name] = array
        if with_helium is not None:
            self.helium_constants[name] = with_helium
        return name

    def include(self, file: str) -> None:
        """Include a file of `kernels/`."""
        self.includes.append(file)

    def scratch(self, size: int) -> str:
        """Reserve scratch memory for this operation, and return the name of an aligned `int8_t *` to it."""
        self.scratch_bytes = size
        return "scratch"

    def scaled(self, scaling: Scaling, value: str, channel: str = "") -> str:
        multiplier, shift = scaling.multiplier, scaling.left - scaling.right if scaling.twice else scaling.right
        if scaling.twice and scaling.left.any() and scaling.right.any() and multiplier.size == 1:
            value, shift = f"({value}) * {1 << int(scaling.left.item())}", -scaling.right
        if multiplier.size == 1:
            numbers = f"{literal(multiplier.item())}, {shift.item()}"
        else:
            compact = np.min_scalar_type(multiplier.max()) if multiplier.max() < 1 << 16 else np.dtype(np.int32)
            tables = (
                self.constant("multipliers", multiplier.astype(compact)),
                self.constant("shifts", shift.astype(np.int8)),
            )
            numbers = ", ".join(f"{table}[{channel}]" for table in tables)
        return f"scale_{'twice' if scaling.twice else 'once'}({value}, {numbers})"

    def clamped(self, value: str, *, centered: bool = True) -> str:
        """An expression that clamps `value` to the output's limits. If it is `centered`, the zero point is added."""
        assert isinstance(self.op, Computation)
        zero_point = self.op.output.zero_point * centered
        low, high = (literal(end - zero_point) for end in self.op.limits)
        return f"({self.type})({plus(f'clamp({value}, {low}, {high})', zero_point)})"

    def centered(self, at: int, place: str) -> str:
        """A value of input `at`, minus its zero point."""
        return plus(f"{self.inputs[at]}[{place}]", -self.op.inputs[at].zero_point)

    def broadcast(self) -> Loops:
        """Loops that broadcast the inputs over the output. Array 0 is the output, and the inputs follow."""
        return Loops(self.op.output.shape, *(strides_of(tensor.shape) for tensor in (self.op.output, *self.op.inputs)))

    def over_pixels(self, body: str) -> str:
        batch, rows, columns, _ = _as_image(self.op.output.shape)
        return loop("n", batch, loop("oy", rows, loop("ox", columns, body)))

    def over_taps(self, window: Window, body: str, *, transposed: bool = False) -> str:
        """Loop over a window's taps. `body` runs for each `pixel` that is not padding."""
        source = self.op.inputs[0]
        _, rows, columns, channels = _as_image(source.shape)
        offset = f"((n * {rows} + iy) * {columns} + ix) * {channels}"
        body = f"const {type_name(source.dtype)} *pixel = {self.inputs[0]} + {offset};\n{body}"
        for axis, name, size in ((1, "x", columns), (0, "y", rows)):
            stride, before = window.strides[axis], window.before[axis]
            if transposed:
                place = f"const int32_t t{name} = {plus(f'o{name} - k{name}', before)}, i{name} = t{name} / {stride};"
                place += f"\nif (t{name} < 0 || t{name} % {stride} || i{name} >= {size}) continue;"
            else:
                reached = index((f"o{name}", f"k{name}"), (stride, window.dilations[axis]), -before)
                place = f"const int32_t i{name} = {reached};"
                if before or window.after[axis]:
                    place += f"\nif (i{name} < 0 || i{name} >= {size}) continue;"
            body = loop(f"k{name}", window.kernel[axis], f"{place}\n{body}")
        return body


@dataclass(frozen=True)
class KernelCall:
    op: Op
    kernel: Kernel
    body: str

    def with_parts(self) -> list["KernelCall"]:
        return [*self.kernel.parts, self]

    def statement(self, pointers: Sequence[str], scratch: str) -> str:
        """A call of a part. `pointers` are for its outputs and its inputs that are no constants, of any type."""
        tensors = [tensor for tensor in (*self.op.inputs, *self.op.outputs) if tensor.codes is None]
        typed = [f"({type_name(one.dtype)} *)(void *)({at})" for one, at in zip(tensors, pointers, strict=True)]
        return f"{self.kernel.name}({', '.join([*typed, *[scratch] * bool(self.kernel.scratch_bytes)])});"


# Takes an operation of the class that it is registered for, and returns the body of its function.
KernelWriter = Callable[[Kernel, Any], str]


def _as_image(shape: Shape) -> Shape:
    return shape if len(shape) == 4 else (shape[0], 1, 1, shape[1])


def interpolated(table: str, offset: str, shift: int) -> str:
    if not shift:
        return f"{table}[{offset}]"
    return f"between({table}[{offset} >> {shift}], {table}[({offset} >> {shift}) + 1], {offset}, {shift})"
