"""The source file: kernels, constants, a function for each step, and the entry points."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from bittrue._device.program.arena import Arena
from bittrue._device.program.operation import Tensor
from bittrue._writers.c.constants import first_uses
from bittrue._writers.c.kernel import Kernel, KernelCall
from bittrue._writers.c.library import helpers, kernel_files
from bittrue._writers.c.output.entry_points import EntryPoints
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.syntax import array_definition, comment, indented, loop, string, type_name

_MAX_NAME_LENGTH = 160
_PRELUDE = """\
#ifndef NET_WEIGHTS_SECTION
#define NET_WEIGHTS_SECTION
#endif
#ifndef NET_BEFORE_LAYER
#define NET_BEFORE_LAYER(index, name) (void)0
#endif
#ifndef NET_AFTER_LAYER
#define NET_AFTER_LAYER(index, name) (void)0
#endif
#ifdef NET_PORTABLE
#define BT_PORTABLE
#endif
#if defined(__GNUC__) && !defined(__OPTIMIZE__)
#pragma message("Without optimization this model runs many times slower. Compile this file with -O2.")
#endif

/* Kernels load constants by words. A step that is not inlined has all the registers, and shows in a profile. */
#ifdef __GNUC__
#define BT_CONSTANT NET_WEIGHTS_SECTION __attribute__((aligned(4)))
#if defined(__thumb2__) && !defined(__ARM_FEATURE_UNALIGNED) && !defined(__clang__)
/* GCC turns a copying loop into a call of memcpy, and newlib's makes unaligned accesses whatever this file's flags. */
#define BT_STEP static __attribute__((noinline, optimize("no-tree-loop-distribute-patterns")))
#else
#define BT_STEP static __attribute__((noinline))
#endif
#else
#define BT_CONSTANT NET_WEIGHTS_SECTION
#define BT_STEP static
#endif

typedef char right_shift_must_keep_the_sign[(-2 >> 1) == -1 ? 1 : -1];"""


def source(interface: Interface, steps: Sequence[KernelCall], arena: Arena, extras: EntryPoints) -> list[str]:
    parts, calls, prefix = list[str](), list[str](), interface.prefix
    labels = {port.tensor: label for label, port in interface.ports.items()}
    defined_as = {name: first for _, name, first in first_uses(steps)}

    def pointer(tensor: Tensor) -> str:
        if tensor in arena.ports:
            return labels[arena.ports[tensor]]
        return f"({type_name(tensor.dtype)} *)(void *)(memory + {arena.offsets[tensor]})"

    functions: dict[Hashable, str] = {}
    twins = Counter(map(_sharing_key, steps))
    for number, step in enumerate(steps):
        op, kernel, body = step.op, step.kernel, step.body
        inputs = [tensor for tensor in op.inputs if tensor.codes is None]
        parameters = _parameters(step, apart=all(_apart(arena, one, other) for one in inputs for other in op.outputs))
        pointers = [*map(pointer, (*inputs, *op.outputs))]
        pointers += [f"(int8_t *)(memory + {arena.scratch[op]})"] if op in arena.scratch else []
        if twins[likeness := _sharing_key(step)] > 1:
            parameters, body = _with_constants_as_parameters(step)
            pointers += kernel.constants
        for part in kernel.parts:
            parts += [*_constants(part.kernel, defined_as), _function(part, _parameters(part, apart=False), part.body)]
        parts += [*_constants(kernel, defined_as), *map(indented, kernel.functions)]
        if (name := functions.setdefault(likeness, kernel.name)) == kernel.name:
            parts.append(_function(step, parameters, body))
        hook = f"LAYER({number}, {string(_title(step))});"
        calls.append(f"{prefix}_BEFORE_{hook}\n{name}({', '.join(pointers)});\n{prefix}_AFTER_{hook}")

    def entry_point(signature: str, *statements: str) -> str:
        return indented("\n".join([f"{signature} {{", "char *const memory = (char *)arena;", *statements, "}"]))

    read = {arena.ports.get(tensor) for step in steps for tensor in step.op.inputs}
    unused = ["memory", *(label for label, port in interface.inputs.items() if port.tensor not in read)]
    parts.append(entry_point(interface.run_signature, *(f"(void){name};" for name in unused), *calls))
    variables = interface.program.variables
    if fills := [loop("i", tensor.size, f"({pointer(tensor)})[i] = {tensor.zero_point};") for tensor in variables]:
        parts.append(entry_point(interface.reset_signature, *fills))
    parts += map(indented, extras.definitions)
    parts += [entry_point(*extras.resuming, *calls[1:])] if extras.resuming else []
    every = [part for step in steps for part in step.with_parts()]
    kernels = kernel_files(file for step in every for file in step.kernel.includes)
    small = helpers("".join(step.body for step in every))
    return [interface.include, _PRELUDE.replace("NET_", f"{prefix}_"), *small, *kernels, *parts]


def _title(step: KernelCall) -> str:
    return f"{step.op.label} {step.op.name}"[:_MAX_NAME_LENGTH]


def _function(step: KernelCall, parameters: Sequence[str], body: str) -> str:
    signature = f"BT_STEP void {step.kernel.name}({', '.join(parameters)})"
    return f"{comment(_title(step))}\n" + indented(f"{signature} {{\n{body}\n}}")


def _parameters(step: KernelCall, *, apart: bool) -> list[str]:
    op, kernel, restrict = step.op, step.kernel, "restrict " * apart
    inputs = [(name, tensor) for name, tensor in zip(kernel.inputs, op.inputs, strict=True) if tensor.codes is None]
    parameters = [
        f"{'' if tensor.variable or tensor in op.outputs else 'const '}{type_name(tensor.dtype)} *{restrict}{name}"
        for name, tensor in (*inputs, *zip(kernel.outputs, op.outputs, strict=True))
    ]
    return [*parameters, "int8_t *scratch"] if kernel.scratch_bytes else parameters


def _with_constants_as_parameters(step: KernelCall) -> tuple[list[str], str]:
    """The step's parameters and body, with its constants passed as arguments."""
    constants = [f"const {type_name(array.dtype)} *{name}" for name, array in step.kernel.constants.items()]
    *constants, body = (text.replace(f"{step.kernel.name}_", "own_") for text in (*constants, step.body))
    return [*_parameters(step, apart=False), *constants], body


def _sharing_key(step: KernelCall) -> Hashable:
    """A key that is equal for steps that can share a function: they differ only in their constants' values."""
    parameters, body = _with_constants_as_parameters(step)
    return step.kernel.name if "sizeof" in body else (*parameters, body)


def _apart(arena: Arena, one: Tensor, other: Tensor) -> bool:
    return not -one.nbytes < arena.offsets[one] - arena.offsets[other] < other.nbytes


def _constants(kernel: Kernel, defined_as: Mapping[str, str]) -> Iterator[str]:
    for name, array in kernel.constants.items():
        definition = f"BT_CONSTANT {array_definition(name, array)}"
        if defined_as[name] != name:
            yield f"#define {name} {defined_as[name]}"
        elif (helium := kernel.helium_constants.get(name)) is not None:
            yield f"#if BT_HELIUM\nBT_CONSTANT {array_definition(name, helium)}\n#else\n{definition}\n#endif"
        else:
            yield definition
