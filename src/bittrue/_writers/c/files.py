"""The source, the header and the self-test."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from bittrue._integer.arena import ALIGNMENT, plan_arena
from bittrue._integer.executor import Executor
from bittrue._integer.operation import Op, Reshape, Tensor
from bittrue._integer.program import Port, Program
from bittrue._support.arrays import Tensors, shape_text
from bittrue._support.errors import InputError
from bittrue._writers.c.kernel import Kernel
from bittrue._writers.c.ops import KERNELS
from bittrue._writers.c.syntax import array_definition, comment, indented, loop, type_name

_BANNER = "/* Written by Bittrue. Change the model or the recipe rather than this file. */"
_SCRATCH_ARENA = (
    "/* Scratch memory for one call. It needs no initial values, and nothing in it is kept between calls. */"
)
_STATEFUL_ARENA = (
    "/* Scratch memory, and the model's state. Pass the same arena to every call, and leave it unchanged in between. */"
)


@dataclass(frozen=True)
class Footprint:
    """Of the model as C."""

    flash_bytes: int  # weights, biases and tables; the code comes on top
    arena_bytes: int
    ram_bytes: int  # with the inputs and outputs
    macs: int


def footprint(program: Program) -> Footprint:
    arena = plan_arena(program).size
    flash = sum(array.nbytes for op in program.ops for array in _written(op, "")[0].constants.values())
    ports = sum(port.tensor.nbytes for port in (*program.inputs, *program.outputs))
    return Footprint(flash, arena, arena + ports, sum(layer.macs for layer in program.layers))


def c_side_files(path: Path) -> tuple[Path, Path]:
    """The header and the self-test."""
    return path.with_suffix(".h"), path.with_name(f"{path.stem}_test.c")


def check_c_name(path: Path) -> None:
    if not re.fullmatch(r"[\w .+-]+", path.stem):
        raise InputError(f"Cannot write {path}: C cannot include a header of that name. Use letters, digits and _.")


def write_c(program: Program, examples: Sequence[Tensors], path: Path) -> None:
    """`examples` are inputs for the self-test, as the program takes them."""
    check_c_name(path)
    files = _Files(program, path.stem)
    for file, parts in zip(
        (path, *c_side_files(path)), (files.source(), files.header(), files.self_test(examples)), strict=True
    ):
        file.write_bytes("\n\n".join([_BANNER, *parts]).encode() + b"\n")


class _Files:
    def __init__(self, program: Program, stem: str) -> None:
        self._program, self._arena, self._include = program, plan_arena(program), f'#include "{stem}.h"'
        name = re.sub(r"[^A-Za-z0-9_]", "_", stem)
        self._name = name if name[0].isalpha() else f"model_{name}"
        self._prefix = self._name.upper()
        self._inputs, self._outputs = _labelled("input", program.inputs), _labelled("output", program.outputs)
        parameters = [f"const {type_name(port.tensor.dtype)} *{label}" for label, port in self._inputs.items()]
        parameters += [f"{type_name(port.tensor.dtype)} *{label}" for label, port in self._outputs.items()]
        self._signature = f"void {self._name}_run({', '.join(parameters)}, void *arena)"
        self._reset_signature = f"void {self._name}_reset(void *arena)"

    def header(self) -> list[str]:
        prefix, rounding = self._prefix, self._program.inputs[0].tensor.qparams.format.rounding
        parts = [
            f"#ifndef {prefix}_H\n#define {prefix}_H",
            "#include <stdint.h>",
            f"{_STATEFUL_ARENA if self._program.variables else _SCRATCH_ARENA}\n"
            f"#define {prefix}_ARENA_BYTES {self._arena.size}\n#define {prefix}_ARENA_ALIGNMENT {ALIGNMENT}",
            "/* real value = (integer - ZERO_POINT) * SCALE. Images have their channels last.\n"
            f"   To make an input: divide by SCALE, round {rounding}, add ZERO_POINT and saturate. */",
        ]
        for label, port in (self._inputs | self._outputs).items():
            tensor, start = port.tensor, f"#define {prefix}_{label.upper()}"
            lines = [comment(f"{port.name}: {shape_text(tensor.shape)}"), f"{start}_SIZE {tensor.size}"]
            parts.append(
                "\n".join([*lines, f"{start}_SCALE {tensor.scale:.9e}f", f"{start}_ZERO_POINT {tensor.zero_point}"])
            )
        opening, closing = (f"#ifdef __cplusplus\n{line}\n#endif" for line in ('extern "C" {', "}"))
        functions = [f"/* No two of the arrays may overlap. */\n{self._signature};"]
        if self._program.variables:
            functions.append(
                f"/* Call this before the first run, and before each new sequence. */\n{self._reset_signature};"
            )
        return [*parts, opening, *functions, closing, "#endif"]

    def source(self) -> list[str]:
        parts, calls, places = [], [], self._arena.places
        for number, op in enumerate(self._program.ops):
            if isinstance(op, Reshape) and places[op.output] == places[op.inputs[0]]:
                continue
            kernel, body = _written(op, f"step{number}")
            inputs = [
                (name, tensor) for name, tensor in zip(kernel.inputs, op.inputs, strict=True) if tensor.codes is None
            ]
            arguments = [*inputs, *zip(kernel.outputs, op.outputs, strict=True)]
            apart = "restrict " * all(places[tensor] != places[result] for _, tensor in inputs for result in op.outputs)
            parameters = [
                f"{'' if tensor.variable or tensor in op.outputs else 'const '}{type_name(tensor.dtype)} *{apart}{name}"
                for name, tensor in arguments
            ]
            parts += [array_definition(name, array) for name, array in kernel.constants.items()]
            function = indented(f"static void {kernel.name}({', '.join(parameters)}) {{\n{body}\n}}")
            parts.append(f"{comment(f'{op.label} {op.name}')}\n{function}")
            calls.append(f"{kernel.name}({', '.join(self._pointer(tensor) for _, tensor in arguments)});")
        start = "char *const memory = (char *)arena;" if any("memory" in call for call in calls) else "(void)arena;"
        entry = indented("\n".join([f"{self._signature} {{", start, *calls, "}"]))
        checks = "typedef char right_shift_must_keep_the_sign[(-2 >> 1) == -1 ? 1 : -1];"
        code = "".join(part for part in parts if not part.startswith("static const"))
        return [self._include, checks, *_helpers(code), *parts, entry, *self._reset()]

    def _reset(self) -> list[str]:
        fills = [
            loop("i", tensor.size, f"({self._pointer(tensor)})[i] = {tensor.zero_point};")
            for tensor in self._program.variables
        ]
        lines = [f"{self._reset_signature} {{", "char *const memory = (char *)arena;", *fills, "}"]
        return [indented("\n".join(lines))] if fills else []

    def self_test(self, examples: Sequence[Tensors]) -> list[str]:
        rng, prefix, name = np.random.default_rng(0), self._prefix, self._name
        noise = {port.name: _noise(port.tensor, rng) for port in self._program.inputs}
        executor = Executor(self._program)  # the cases form one sequence
        cases = [feeds | executor.run(feeds) for feeds in (*examples, noise)]
        vectors = [
            array_definition(f"{label}_vectors", np.stack([case[port.name] for case in cases]))
            for label, port in (self._inputs | self._outputs).items()
        ]
        sizes = {label: f"{prefix}_{label.upper()}_SIZE" for label in self._inputs | self._outputs}
        arguments = [*(f"{label}_vectors + test * {sizes[label]}" for label in self._inputs), *self._outputs]
        buffers = "\n".join(
            f"static {type_name(port.tensor.dtype)} {label}[{sizes[label]}];" for label, port in self._outputs.items()
        )
        checks = "\n".join(
            loop("i", sizes[label], f"wrong += {label}[i] != {label}_vectors[test * {sizes[label]} + i];")
            for label in self._outputs
        )
        test = f"""
            long {name}_self_test(void) {{
            static uint64_t arena[{prefix}_ARENA_BYTES / 8];
            {buffers}
            long wrong = 0;
            {f"{name}_reset(arena);" if self._program.variables else ""}
            for (int32_t test = 0; test < {len(cases)}; ++test) {{
            {name}_run({", ".join(arguments)}, arena);
            {checks}
            }}
            return wrong;
            }}"""
        main = f"""
            int main(void) {{
            const long wrong = {name}_self_test();
            printf("{name}: %s, %ld values differ\\n", wrong ? "FAILED" : "passed", wrong);
            return wrong != 0;
            }}"""
        return [
            self._include,
            *vectors,
            f"/* The number of output values that differ from Bittrue's own. */\nlong {name}_self_test(void);",
            indented(test),
            f"#ifndef {prefix}_NO_MAIN\n#include <stdio.h>\n\n{indented(main)}\n#endif",
        ]

    def _pointer(self, tensor: Tensor) -> str:
        place = self._arena.places[tensor]
        if isinstance(place, int):
            return f"({type_name(tensor.dtype)} *)(void *)(memory + {place})"
        return next(label for label, port in (self._inputs | self._outputs).items() if port.tensor is place)


def _written(op: Op, name: str) -> tuple[Kernel, str]:
    """The kernel with its constants, and the body of its function."""
    kernel = Kernel(op, name)
    return kernel, KERNELS[type(op)](kernel, op)


def _labelled(side: str, ports: Sequence[Port]) -> dict[str, Port]:
    return {side if len(ports) == 1 else f"{side}{at}": port for at, port in enumerate(ports)}


def _noise(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    form = tensor.qparams.format
    return rng.integers(form.lowest, form.highest, tensor.shape, endpoint=True).astype(tensor.dtype)


def _helpers(code: str) -> list[str]:
    """Only those in use, since some compilers warn of the others."""
    used: list[str] = []
    for helper in reversed(
        (resources.files(__package__) / "helpers.h").read_text(encoding="utf-8").strip().split("\n\n")
    ):
        if re.findall(r"inline \w+ (\w+\()", helper)[0] in code:
            used.insert(0, helper)
            code += helper
    return used
