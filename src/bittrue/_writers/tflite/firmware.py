"""A TFLite file as C++ for TFLite Micro: an aligned array, and a header with its operator resolver and arena size."""

import re
from pathlib import Path
from typing import NamedTuple

from bittrue._device.program.program import Port, Program
from bittrue._device.program.unquantized import is_quantized
from bittrue._support.arrays import shape_text
from bittrue._support.errors import InputError, listing
from bittrue._tflite.micro_operators import RESOLVER_METHODS
from bittrue._tflite.objects import code_kind, unpack
from bittrue._writers.c.output.banner import write_generated
from bittrue._writers.c.syntax import comment

_BYTES_PER_LINE = 24


class ArenaSize(NamedTuple):
    bytes: int
    measured: bool  # on TFLite Micro itself; else it is an estimate
    refusal: str = ""  # what TFLite Micro said, if it would not run the file


def write_firmware(content: bytes, program: Program, arena: ArenaSize, path: Path) -> None:
    name = re.sub(r"[^A-Za-z0-9_]", "_", path.stem)
    name = name if name[0].isalpha() else f"model_{name}"
    lines = (content[at : at + _BYTES_PER_LINE] for at in range(0, len(content), _BYTES_PER_LINE))
    numbers = "".join(f"    0x{line.hex(',').replace(',', ',0x')},\n" for line in lines)
    source = [
        f'#include "{path.stem}.h"',
        f"alignas(16) const unsigned char {name}_tflite[{name.upper()}_TFLITE_BYTES] = {{\n{numbers}}};",
    ]
    for file, parts in ((path, source), (path.with_suffix(".h"), _header(name, content, program, arena))):
        write_generated(file, parts)


def _header(name: str, content: bytes, program: Program, arena: ArenaSize) -> list[str]:
    prefix, methods = name.upper(), _resolver_methods(content)
    if arena.refusal:
        raise InputError(
            f"TFLite Micro does not run this model: {arena.refusal}. Quantize with --integer-only for the cut that "
            "avoids its float operators."
        )
    how = "Measured on TFLite Micro's host build" if arena.measured else "Estimated"
    checks = "".join(f"    if (resolver.{method}() != kTfLiteOk) return kTfLiteError;\n" for method in methods)
    sides = {"INPUT": program.inputs, "OUTPUT": program.outputs}
    return [
        f"#ifndef {prefix}_H\n#define {prefix}_H",
        '#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"',
        f"#define {prefix}_TFLITE_BYTES {len(content)}\n"
        f"extern const unsigned char {name}_tflite[{prefix}_TFLITE_BYTES];",
        f"/* {how}, with room for CMSIS-NN's scratch buffers. arena_used_bytes() gives the\n"
        "   exact need on your device. */\n"
        f"#define {prefix}_ARENA_BYTES {arena.bytes}\n#define {prefix}_ARENA_ALIGNMENT 16",
        "/* If this is not zero, pass MicroResourceVariables::Create(allocator, COUNT) to the interpreter. */\n"
        f"#define {prefix}_VARIABLE_COUNT {_variable_count(content)}",
        "/* real value = (integer - ZERO_POINT) * SCALE. Images have their channels last. */",
        *(
            _port_macros(f"{prefix}_{side}{at if len(ports) > 1 else ''}", port)
            for side, ports in sides.items()
            for at, port in enumerate(ports)
        ),
        f"typedef tflite::MicroMutableOpResolver<{len(methods)}> {name}_resolver;",
        f"inline TfLiteStatus {name}_add_operators({name}_resolver &resolver) {{\n{checks}    return kTfLiteOk;\n}}",
        "#endif",
    ]


def _port_macros(start: str, port: Port) -> str:
    tensor = port.tensor
    macros = [f"SIZE {tensor.size}"]
    macros += [f"SCALE {tensor.scale:.9e}f", f"ZERO_POINT {tensor.zero_point}"] if is_quantized(tensor) else []
    title = comment(f"{port.name}: {shape_text(tensor.shape)}, {tensor.dtype.name}")
    return "\n".join([title, *(f"#define {start}_{macro}" for macro in macros)])


def _resolver_methods(content: bytes) -> list[str]:
    kinds = set(map(code_kind, unpack(content).operatorCodes))
    if missing := sorted(kinds - RESOLVER_METHODS.keys()):
        raise InputError(
            f"TFLite Micro has no kernel for {listing(missing)}. Quantize with --integer-only for the cut that avoids "
            "that, or write a .tflite file and register a kernel of your own."
        )
    return sorted(RESOLVER_METHODS[kind] for kind in kinds)


def _variable_count(content: bytes) -> int:
    options = (operator.builtinOptions for graph in unpack(content).subgraphs for operator in graph.operators)
    return len({one.sharedName for one in options if hasattr(one, "sharedName")})
