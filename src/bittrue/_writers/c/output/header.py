"""The header: sizes, quantization parameters, entry points, and helpers that convert inputs and outputs."""

from collections.abc import Sequence

from bittrue._device.program.arena import ALIGNMENT, Arena
from bittrue._device.program.program import Port
from bittrue._device.program.unquantized import FLOAT, is_quantized
from bittrue._support.arrays import shape_text
from bittrue._writers.c.output.entry_points import EntryPoints
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.syntax import Loops, comment, indented, literal, rounds_up, strides_of, string, type_name

_SCRATCH_ARENA = (
    "/* Scratch memory for one call. It needs no initial values, and nothing in it is kept between calls. */"
)
_STATEFUL_ARENA = (
    "/* Scratch memory, and the model's state. Pass the same arena to every call, and leave it unchanged in between. */"
)
_OVERLAP = """\
/* No two of the arrays may overlap, except that any input or output may be at its own place in the arena. An input
   there is overwritten, and an output there lasts until the next input is written. */"""


def header(
    interface: Interface, arena: Arena, layers: int, class_names: Sequence[str], extras: EntryPoints
) -> list[str]:
    program, prefix = interface.program, interface.prefix
    rule = "real value = (integer - ZERO_POINT) * SCALE."
    for tensor in [port.tensor for port in program.inputs if is_quantized(port.tensor)][:1]:
        rounding = tensor.qparams.format.rounding
        rule += f"\n   To make an input: divide by SCALE, round {rounding}, add ZERO_POINT and saturate."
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
        f"/* {rule} */",
        *(
            _macros(
                f"{prefix}_{label.upper()}", port, arena, is_placed=arena.holds_inputs or label in interface.outputs
            )
            for label, port in interface.ports.items()
        ),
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
    functions += map(indented, extras.declarations)
    functions.append(
        f"/* In the file of the self-test: the number of output values that differ from Bittrue's own. */\n"
        f"long {interface.name}_self_test(void);"
    )
    helpers = [
        text
        for label, port in interface.ports.items()
        if is_quantized(port.tensor) and port.tensor.dtype.kind in "iu"
        for text in (_readers if label in interface.outputs else _quantizer)(interface, label, port)
    ]
    helpers += [_converter(interface, label, port) for label, port in interface.ports.items() if _converts(port)]
    return [*parts, opening, *functions, closing, *map(indented, helpers), "#endif"]


def _macros(start: str, port: Port, arena: Arena, *, is_placed: bool) -> str:
    tensor = port.tensor
    place = f"(({type_name(tensor.dtype)}*)(void*)((char*)(arena) + {arena.offsets[tensor]}))"
    lines = [f"SIZE {tensor.size}", f"SCALE {tensor.scale:.9e}f", f"ZERO_POINT {tensor.zero_point}"]
    lines += [f"IN(arena) {place}"] * is_placed
    notes = [comment(f"{port.name}: {shape_text(tensor.shape)}")]
    if port.is_transposed:
        axes = ", ".join(map(str, port.order))
        notes.append(comment(f"The float model has {shape_text(port.shape)}. The order of its axes here is {axes}."))
    elif sum(size > 1 for size in port.shape) > 1:
        notes.append(comment("The order of the axes is that of the float model."))
    return "\n".join([*notes, *(f"#define {start}_{line}" for line in lines)])


def _converts(port: Port) -> bool:
    """Indices have no real values, and raw pixels are not the float model's."""
    return port.encoding is None and (is_quantized(port.tensor) or port.tensor.qparams is FLOAT)


def _converter(interface: Interface, label: str, port: Port) -> str:
    tensor, name, is_input = port.tensor, interface.name, label in interface.inputs
    loops = Loops(tensor.shape, strides_of(tensor.shape), [strides_of(port.shape)[axis] for axis in port.order])
    code, real, kind = f"codes[{loops.at(0)}]", f"values[{loops.at(1)}]", type_name(tensor.dtype)
    convert = f"{name}_{'' if is_input else 'de'}quantize_{label}" * is_quantized(tensor)
    if is_input:
        signature, statement = f"const float values[], {kind} codes[]", f"{code} = {convert}({real});"
    else:
        signature, statement = f"const {kind} codes[], float values[]", f"{real} = {convert}({code});"
    return f"""
        /* The whole {label}. `values` are real, and in the order of the float model. */
        static inline void {name}_convert_{label}({signature}) {{
        {loops.around(statement)}
        }}"""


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
