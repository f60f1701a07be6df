"""Arithmetic with broadcasting, rectifiers and requantization in C."""

from bittrue._device.ops.elementwise import Add, Minimum, Mul, Rectify
from bittrue._device.program.operation import Op, Requantize
from bittrue._writers.c.fast_paths.affine import AffineForm, find_affine_form, real_factor
from bittrue._writers.c.fast_paths.vectors import scaled_vector, with_vectors
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import loop, structure


def _affine(kernel: Kernel, form: AffineForm) -> str:
    kernel.include("affine.h")
    call = f"bt_affine(&form, y, {kernel.inputs[0]}, {kernel.inputs[-1]}, {kernel.op.output.size});"
    return f"{structure('bt_affine_form', 'form', form._asdict())}\n{call}"


def _add(kernel: Kernel, op: Add) -> str:
    left, right = (real_factor(operand) * real_factor(op.scaling) for operand in op.operands)
    if form := find_affine_form(op, (left, -right if op.subtract else right)):
        return _affine(kernel, form)
    loops, kind = kernel.broadcast(), "int32_t" if op.scaling.twice else "int64_t"
    first, second = (kernel.scaled(op.operands[at], kernel.centered(at, loops.at(at + 1))) for at in (0, 1))
    result = kernel.clamped(kernel.scaled(op.scaling, f"a {'-' if op.subtract else '+'} b"))
    plain = loops.around(f"const {kind} a = {first};\nconst {kind} b = {second};\ny[{loops.at(0)}] = {result};")
    operands = ", ".join(map(scaled_vector, op.operands, "ab"))
    vector = scaled_vector(op.scaling, f"v{'sub' if op.subtract else 'add'}q_s32({operands})")
    return with_vectors(kernel, (*op.operands, op.scaling), vector, plain)


def _mul(kernel: Kernel, op: Mul) -> str:
    loops, kind = kernel.broadcast(), "int32_t" if op.scaling.twice else "int64_t"
    product = f"({kind})({kernel.centered(0, loops.at(1))}) * ({kernel.centered(1, loops.at(2))})"
    plain = loops.around(f"y[{loops.at(0)}] = {kernel.clamped(kernel.scaled(op.scaling, product))};")
    return with_vectors(kernel, [op.scaling], scaled_vector(op.scaling, "vmulq_s32(a, b)"), plain)


def _requantize(kernel: Kernel, op: Requantize) -> str:
    if form := find_affine_form(op, (real_factor(op.scaling),)):
        return _affine(kernel, form)
    plain = loop("i", op.output.size, f"y[i] = {kernel.clamped(kernel.scaled(op.scaling, kernel.centered(0, 'i')))};")
    return with_vectors(kernel, [op.scaling], scaled_vector(op.scaling, "a"), plain)


def _rectify(kernel: Kernel, op: Rectify) -> str:
    loops, kind = kernel.broadcast(), "int32_t" if op.scaling.twice else "int64_t"
    leaked = kernel.scaled(op.negative, f"a * ({kernel.centered(1, loops.at(2))})" if len(op.inputs) == 2 else "a")
    result = kernel.clamped(f"a < 0 ? {leaked} : {kernel.scaled(op.scaling, 'a')}")
    plain = loops.around(f"const {kind} a = {kernel.centered(0, loops.at(1))};\ny[{loops.at(0)}] = {result};")
    negative = scaled_vector(op.negative, "vmulq_s32(a, b)" if len(op.inputs) == 2 else "a")
    vector = f"vpselq_s32({negative}, {scaled_vector(op.scaling, 'a')}, vcmpltq_n_s32(a, 0))"
    return with_vectors(kernel, [op.scaling, op.negative], vector, plain)


def _minimum(kernel: Kernel, op: Minimum) -> str:
    loops = kernel.broadcast()
    value, cap = (f"{kernel.inputs[at]}[{loops.at(at + 1)}]" for at in (0, 1))
    return loops.around(f"y[{loops.at(0)}] = {value} < {cap} ? {value} : {cap};")


KERNELS: dict[type[Op], KernelWriter] = {
    Add: _add,
    Mul: _mul,
    Requantize: _requantize,
    Rectify: _rectify,
    Minimum: _minimum,
}
