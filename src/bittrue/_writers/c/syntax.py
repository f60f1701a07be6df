"""Build C text: literals, comments, loops and indentation."""

import re
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from bittrue._numerics.rounding import Rounding
from bittrue._support.arrays import Array

_WIDTH = 120
_MAX_COMMENT_LENGTH = 160
_ROUNDS_UP = {
    Rounding.HALF_EVEN: "below % 2 ? steps >= half : steps > half",
    Rounding.HALF_UP: "steps >= half",
    Rounding.HALF_DOWN: "steps > half",
    Rounding.HALF_TOWARD_ZERO: "below < 0 ? steps >= half : steps > half",
    Rounding.HALF_AWAY_FROM_ZERO: "below < 0 ? steps > half : steps >= half",
    Rounding.CEILING: "steps > half - 0.5f",
}


def type_name(dtype: np.dtype[np.generic]) -> str:
    return "float" if dtype == np.float32 else f"{dtype.name}_t"


def comment(name: str) -> str:
    """A C comment. Names come from the model, so `*`, `?` and backslashes, which could end it, are replaced."""
    return f"/* {re.sub(r'[^A-Za-z0-9_ ./:,()-]', '_', name)[:_MAX_COMMENT_LENGTH]} */"


def string(text: str) -> str:
    """A UTF-8 string literal, with octal escapes for all that could end it, start a comment or form a trigraph."""
    escaped = re.sub(rb"[^A-Za-z0-9_ .:,()'+-]", lambda found: rb"\%03o" % found[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def structure(kind: str, name: str, fields: Mapping[str, int | str]) -> str:
    """A struct definition. Fields given as text are expressions, which need not be constant."""
    texts = {
        field: value if isinstance(value, str) else literal(int(value)) for field, value in fields.items() if value
    }
    lines = textwrap.fill(" ".join(f".{field}={text}," for field, text in texts.items()), _WIDTH - 30)
    storage = "" if any(isinstance(value, str) for value in fields.values()) else "static "
    return f"{storage}const {kind} {name} = {{\n{lines.replace('=', ' = ')}\n}};"


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def rounds_up(rounding: Rounding) -> str:
    """A C condition for rounding the float `steps` up from its floor `below`, given their midpoint `half`."""
    return _ROUNDS_UP[rounding]


def literal(number: float) -> str:
    if isinstance(number, float):
        return f"{number:.9e}f"
    return "INT32_MIN" if number == -(1 << 31) else str(number)


def plus(expression: str, number: int) -> str:
    return f"{expression} {'+-'[number < 0]} {abs(number)}" if number else expression


def index(counters: Sequence[str], strides: Sequence[int], start: int = 0) -> str:
    terms = [
        name if stride == 1 else f"{name} * {stride}" for name, stride in zip(counters, strides, strict=True) if stride
    ]
    return plus(" + ".join(terms), start) if terms else str(start)


def strides_of(shape: Sequence[int]) -> list[int]:
    """Row-major strides, with zero on axes of length one so that they broadcast."""
    return [int(np.prod(shape[axis + 1 :])) * (size > 1) for axis, size in enumerate(shape)]


class Loops:
    """Nested loops that index several arrays at once. Axes that are contiguous in all of them share a loop."""

    def __init__(self, shape: Sequence[int], *strides: Sequence[int], counter: str = "i") -> None:
        self._axes: list[tuple[int, list[int]]] = []
        for size, *steps in (axis for axis in zip(shape, *strides, strict=True) if axis[0] > 1):
            if self._axes and self._axes[-1][1] == [step * size for step in steps]:
                size *= self._axes.pop()[0]
            self._axes.append((size, steps))
        self._counters = [f"{counter}{depth}" for depth in range(len(self._axes))]

    def at(self, array: int, start: int = 0) -> str:
        return index(self._counters, [steps[array] for _, steps in self._axes], start)

    @property
    def last_size(self) -> int:
        return self._axes[-1][0] if self._axes else 1

    def last_step(self, array: int) -> int:
        return self._axes[-1][1][array]

    def around(self, body: str, step: int = 1) -> str:
        """Wrap `body` in the loops. `step` is the increment of the innermost one."""
        for name, (size, _) in zip(self._counters[::-1], self._axes[::-1], strict=True):
            body, step = loop(name, size, body, step), 1
        return body


def loop(counter: str, size: int | str, body: str, step: int = 1) -> str:
    advance = f"++{counter}" if step == 1 else f"{counter} += {step}"
    return f"for (int32_t {counter} = 0; {counter} < {size}; {advance}) {{\n{body}\n}}"


def indented(code: str) -> str:
    """Indent code by its braces, so that templates need not."""
    lines, depth = [], 0
    for line in filter(None, map(str.strip, code.splitlines())):
        depth -= line.startswith("}")
        lines.append(line if line.startswith("#") else "    " * depth + line)
        depth += line.endswith("{")
    return "\n".join(lines)


def array_definition(name: str, array: Array) -> str:
    numbers = list(map(literal, array.ravel().tolist()))
    each = (_WIDTH - 4) // (max(map(len, numbers)) + 2)
    rows = "\n".join(", ".join(numbers[start : start + each]) + "," for start in range(0, len(numbers), each))
    return f"static const {type_name(array.dtype)} {name}[{array.size}] = {{\n{textwrap.indent(rows, '    ')}\n}};"
