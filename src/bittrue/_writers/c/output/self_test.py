"""The self-test that comes with the C."""

from collections.abc import Sequence

import numpy as np

from bittrue._device.program.executor import Executor
from bittrue._device.program.operation import Tensor
from bittrue._device.program.program import Program
from bittrue._device.program.unquantized import is_quantized
from bittrue._support.arrays import Array, Tensors
from bittrue._writers.c.output.interface import Interface
from bittrue._writers.c.syntax import array_definition, indented, loop, type_name

_AMPLITUDES = (1 / 2, 1 / 8, 1 / 64)  # of the range. Noise over all of it saturates the layers of many models
_VECTOR_BYTES = 64_000  # so that the self-test fits a small device's flash


def synthetic_inputs(program: Program) -> list[Tensors]:
    """Test vectors that hold none of the user's samples: noise of several amplitudes around zero."""
    rng, size = np.random.default_rng(1), sum(port.tensor.nbytes for port in (*program.inputs, *program.outputs))

    def damped(tensor: Tensor, amplitude: float) -> Array:
        noise = noise_for(tensor, rng)
        if tensor.dtype.kind == "f":
            return np.asarray(noise * amplitude, tensor.dtype)
        if not is_quantized(tensor):  # indices
            return rng.integers(0, int(128 * amplitude), tensor.shape).astype(tensor.dtype)
        return np.round(tensor.zero_point + amplitude * (noise - np.float64(tensor.zero_point))).astype(tensor.dtype)

    amplitudes = _AMPLITUDES[: _VECTOR_BYTES // size]
    return [{port.name: damped(port.tensor, amplitude) for port in program.inputs} for amplitude in amplitudes]


def self_test(interface: Interface, examples: Sequence[Tensors], *, has_main: bool) -> list[str]:
    rng, prefix, name, program = np.random.default_rng(0), interface.prefix, interface.name, interface.program
    noise = {port.name: noise_for(port.tensor, rng) for port in program.inputs}
    executor = Executor(program)  # the cases form one sequence
    cases = [feeds | executor.run(feeds) for feeds in (*examples, noise)]
    vectors = [
        array_definition(f"{label}_vectors", np.stack([case[port.name] for case in cases]))
        for label, port in interface.ports.items()
    ]
    sizes = {label: f"{prefix}_{label.upper()}_SIZE" for label in interface.ports}
    arguments = [*(f"{label}_vectors + test * {sizes[label]}" for label in interface.inputs), *interface.outputs]
    buffers = "\n".join(
        f"static {type_name(port.tensor.dtype)} {label}[{sizes[label]}];" for label, port in interface.outputs.items()
    )
    checks = "\n".join(
        loop("i", sizes[label], f"wrong += {label}[i] != {label}_vectors[test * {sizes[label]} + i];")
        for label in interface.outputs
    )
    test = f"""
        long {name}_self_test(void) {{
        static {prefix}_DEFINE_ARENA(arena);
        {buffers}
        long wrong = 0;
        {f"{name}_reset(arena);" if program.variables else ""}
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
    guard = f"#ifndef {prefix}_NO_MAIN" if has_main else f"#ifdef {prefix}_MAIN"
    return [interface.include, *vectors, indented(test), f"{guard}\n#include <stdio.h>\n\n{indented(main)}\n#endif"]


def noise_for(tensor: Tensor, rng: np.random.Generator) -> Array:
    if tensor.dtype.kind == "f":
        return rng.normal(size=tensor.shape).astype(tensor.dtype)
    form = tensor.qparams.format
    return rng.integers(form.lowest, form.highest, tensor.shape, endpoint=True).astype(tensor.dtype)
