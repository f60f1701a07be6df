"""The source file: kernels, constants, a function for each step, and the entry points."""

from collections import Counter
from collections.abc import Hashable, Sequence

from bittrue._device.program.arena import Arena
from bittrue._device.program.operation import Tensor
from bittrue._support.arrays import Array
from bittrue._writers.c.library import helpers, kernel_files
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.steps import KernelCall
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


def source(interface: Interface, steps: Sequence[KernelCall], arena: Arena) -> list[str]:
    parts, calls, prefix = [], [], interface.prefix
    labels = {port.tensor: label for label, port in interface.ports.items()}

    def pointer(tensor: Tensor) -> str:
        if tensor in arena.ports:
            return labels[arena.ports[tensor]]
        return f"({type_name(tensor.dtype)} *)(void *)(memory + {arena.offsets[tensor]})"

    functions: dict[Hashable, str] = {}
    twins = Counter(_sharing_key(step, arena) for step in steps)
    for number, step in enumerate(steps):
        op, kernel, title = step.op, step.kernel, f"{step.op.label} {step.op.name}"[:_MAX_NAME_LENGTH]
        parameters, body = _parameters(step, arena), step.body
        pointers = [pointer(tensor) for tensor in (*op.inputs, *op.outputs) if tensor.codes is None]
        pointers += [f"(int8_t *)(memory + {arena.scratch[op]})"] if op in arena.scratch else []
        if twins[likeness := _sharing_key(step, arena)] > 1:
            parameters, body = _with_constants_as_parameters(step, arena)
            pointers += kernel.constants
        parts += _constants(step)
        if (name := functions.setdefault(likeness, kernel.name)) == kernel.name:
            parts.append(
                f"{comment(title)}\n" + indented(f"BT_STEP void {name}({', '.join(parameters)}) {{\n{body}\n}}")
            )
        calls += [
            f"{prefix}_BEFORE_LAYER({number}, {string(title)});",
            f"{name}({', '.join(pointers)});",
            f"{prefix}_AFTER_LAYER({number}, {string(title)});",
        ]
    start = "char *const memory = (char *)arena;"
    read = {arena.ports.get(tensor) for step in steps for tensor in step.op.inputs}
    unused = ["memory", *(label for label, port in interface.inputs.items() if port.tensor not in read)]
    calls[:0] = [f"(void){name};" for name in unused]
    parts.append(indented("\n".join([f"{interface.run_signature} {{", start, *calls, "}"])))
    if fills := [
        loop("i", tensor.size, f"({pointer(tensor)})[i] = {tensor.zero_point};")
        for tensor in interface.program.variables
    ]:
        parts.append(indented("\n".join([f"{interface.reset_signature} {{", start, *fills, "}"])))
    kernels = kernel_files(file for step in steps for file in step.kernel.includes)
    small = helpers("".join(step.body for step in steps))
    return [interface.include, _PRELUDE.replace("NET_", f"{prefix}_"), *small, *kernels, *parts]


def _parameters(step: KernelCall, arena: Arena) -> list[str]:
    op, kernel = step.op, step.kernel
    inputs = [(name, tensor) for name, tensor in zip(kernel.inputs, op.inputs, strict=True) if tensor.codes is None]
    apart = "restrict " * all(_apart(arena, tensor, result) for _, tensor in inputs for result in op.outputs)
    parameters = [
        f"{'' if tensor.variable or tensor in op.outputs else 'const '}{type_name(tensor.dtype)} *{apart}{name}"
        for name, tensor in (*inputs, *zip(kernel.outputs, op.outputs, strict=True))
    ]
    return [*parameters, "int8_t *scratch"] if op in arena.scratch else parameters


def _with_constants_as_parameters(step: KernelCall, arena: Arena) -> tuple[list[str], str]:
    """The step's parameters and body, with its constants passed as arguments."""
    constants = [f"const {type_name(array.dtype)} *{name}" for name, array in step.kernel.constants.items()]
    *constants, body = (text.replace(f"{step.kernel.name}_", "own_") for text in (*constants, step.body))
    return [*(one.replace("restrict ", "") for one in _parameters(step, arena)), *constants], body


def _sharing_key(step: KernelCall, arena: Arena) -> Hashable:
    """A key that is equal for steps that can share a function: they differ only in their constants' values."""
    parameters, body = _with_constants_as_parameters(step, arena)
    return step.kernel.name if "sizeof" in body else (*parameters, body)


def _apart(arena: Arena, one: Tensor, other: Tensor) -> bool:
    return not -one.nbytes < arena.offsets[one] - arena.offsets[other] < other.nbytes


def _constants(step: KernelCall) -> list[str]:
    def definitions(arrays: dict[str, Array]) -> str:
        return "\n".join(f"BT_CONSTANT {array_definition(name, array)}" for name, array in arrays.items())

    constants, helium = step.kernel.constants, step.kernel.helium_constants
    parts = [definitions({name: array}) for name, array in constants.items() if name not in helium]
    if helium:
        others = definitions({name: constants[name] for name in helium})
        parts.append(f"#if BT_HELIUM\n{definitions(helium)}\n#else\n{others}\n#endif")
    return parts
