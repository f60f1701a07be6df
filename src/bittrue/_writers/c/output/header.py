"""The header: sizes, quantization parameters, entry points, and helpers that convert inputs and outputs."""

from collections.abc import Sequence

from bittrue._device.program.arena import ALIGNMENT, Arena
from bittrue._device.program.program import Port
from bittrue._device.program.unquantized import is_quantized
from bittrue._support.arrays import shape_text
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.syntax import comment, indented, literal, rounds_up, string, type_name

_SCRATCH_ARENA = (
    "/* Scratch memory for one call. It needs no initial values, and nothing in it is kept between calls. */"
)
_STATEFUL_ARENA = (
    "/* Scratch memory, and the model's state. Pass the same arena to every call, and leave it unchanged in between. */"
)
_OVERLAP = """\
/* No two of the arrays may overlap, except that any input or output may be at its own place in the arena. An input
   there is overwritten, and an output there lasts until the next input is written. */"""


def header(interface: Interface, arena: Arena, layers: int, class_names: Sequence[str]) -> list[str]:
    program, prefix = interface.program, interface.prefix
    rounding = program.inputs[0].tensor.qparams.format.rounding
    parts = [
        f"#ifndef {prefix}_H\n#define {prefix}_H",
        "#include <stdint.h>",
        f"/* The name of your own header, which may define {prefix}_WEIGHTS_SECTION, {prefix}_ARENA_SECTION,\n"
        f"   {prefix}_BEFORE_LAYER(index, name), {prefix}_AFTER_LAYER(index, name) and {prefix}_PORTABLE. */\n"
        f"#ifdef {prefix}_CONFIG\n#include {prefix}_CONFIG\n#endif",
        f"{_STATEFUL_ARENA if program.variables else _SCRATCH_ARENA}\n"
        f"#define {prefix}_ARENA_BYTES {arena.size}\n#define {prefix}_ARENA_ALIGNMENT {ALIGNMENT}\n"
        f"#ifndef {prefix}_ARENA_SECTION\n#define {prefix}_ARENA_SECTION\n#endif\n"
        f"#define {prefix}_DEFINE_ARENA(name) {prefix}_ARENA_SECTION uint64_t name[{prefix}_ARENA_BYTES / 8]",
        f"#define {prefix}_LAYER_COUNT {layers}",
        "/* real value = (integer - ZERO_POINT) * SCALE. Images have their channels last.\n"
        f"   To make an input: divide by SCALE, round {rounding}, add ZERO_POINT and saturate. */",
        *(_macros(f"{prefix}_{label.upper()}", port, arena) for label, port in interface.ports.items()),
    ]
    if class_names:
        names = ", \\\n    ".join(map(string, class_names))
        parts.append(
            f"/* To initialize an array of strings. */\n#define {prefix}_CLASS_COUNT {len(class_names)}\n"
            f"#define {prefix}_CLASS_NAMES {{ \\\n    {names} \\\n}}"
        )
    opening, closing = (f"#ifdef __cplusplus\n{line}\n#endif" for line in ('extern "C" {', "}"))
    functions = [f"{_OVERLAP}\n{interface.run_signature};"]
    if program.variables:
        functions.append(
            f"/* Call this before the first run, and before each new sequence. */\n{interface.reset_signature};"
        )
    helpers = [
        text
        for label, port in interface.ports.items()
        if is_quantized(port.tensor) and port.tensor.dtype.kind in "iu"
        for text in (_readers if label in interface.outputs else _quantizer)(interface, label, port)
    ]
    return [*parts, opening, *functions, closing, *map(indented, helpers), "#endif"]


def _macros(start: str, port: Port, arena: Arena) -> str:
    tensor = port.tensor
    place = f"(({type_name(tensor.dtype)}*)(void*)((char*)(arena) + {arena.offsets[tensor]}))"
    lines = [
        f"SIZE {tensor.size}",
        f"SCALE {tensor.scale:.9e}f",
        f"ZERO_POINT {tensor.zero_point}",
        f"IN(arena) {place}",
    ]
    return "\n".join(
        [comment(f"{port.name}: {shape_text(tensor.shape)}"), *(f"#define {start}_{line}" for line in lines)]
    )


def _quantizer(interface: Interface, label: str, port: Port) -> list[str]:
    tensor, start = port.tensor, f"{interface.prefix}_{label.upper()}"
    form, kind = tensor.qparams.format, type_name(tensor.dtype)
    return [
        f"""
        /* The code of a real value. */
        static inline {kind} {interface.name}_quantize_{label}(float value) {{
        const float steps = value / {start}_SCALE;
        if (!(steps > {form.lowest - tensor.zero_point}.0f)) return {literal(form.lowest)};
        if (steps >= {form.highest - tensor.zero_point}.0f) return {form.highest};
        const int32_t below = (int32_t)steps - ((float)(int32_t)steps > steps);
        const float half = (float)below + 0.5f;
        return ({kind})(below + ({rounds_up(form.rounding)}) + {start}_ZERO_POINT);
        }}"""
    ]


def _readers(interface: Interface, label: str, port: Port) -> list[str]:
    start, kind = f"{interface.prefix}_{label.upper()}", type_name(port.tensor.dtype)
    return [
        f"""
        /* The real value of a code. */
        static inline float {interface.name}_dequantize_{label}({kind} code) {{
        return ((float)code - {start}_ZERO_POINT) * {start}_SCALE;
        }}""",
        f"""
        /* Where the first of the largest values is. */
        static inline int32_t {interface.name}_argmax_{label}(const {kind} codes[]) {{
        int32_t best = 0;
        for (int32_t i = 1; i < {start}_SIZE; ++i) {{
        best = codes[i] > codes[best] ? i : best;
        }}
        return best;
        }}""",
    ]
