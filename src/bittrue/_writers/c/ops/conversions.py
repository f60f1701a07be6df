"""Float inputs and outputs in C. Nothing else there uses floating point."""

from bittrue._device.program.input_stages import Normalize
from bittrue._device.program.operation import Computation, Op
from bittrue._device.program.unquantized import Dequantize, Quantize
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import Loops, literal, loop, plus, rounds_up, strides_of


def _quantize(kernel: Kernel, op: Quantize) -> str:
    return loop("i", op.output.size, _rounded(kernel, op, "x[i]", "i"))


def _normalize(kernel: Kernel, op: Normalize) -> str:
    offsets, gains = kernel.constant("offsets", op.offsets), kernel.constant("gains", op.gains)
    loops = Loops(op.output.shape, *(strides_of(one.shape) for one in (op.output, op.offsets, op.gains)))
    value = f"const float value = (x[{loops.at(0)}] + {offsets}[{loops.at(1)}]) * {gains}[{loops.at(2)}];"
    return loops.around(f"{value}\n{_rounded(kernel, op, 'value', loops.at(0))}")


def _rounded(kernel: Kernel, op: Computation, value: str, place: str) -> str:
    result = op.output
    low, high = (literal(float(end - result.zero_point)) for end in op.limits)
    code = plus(f"below + ({rounds_up(result.qparams.format.rounding)})", result.zero_point)
    return f"""
        const float exact = {value} / {literal(result.scale)};
        const float steps = !(exact > {low}) ? {low} : exact < {high} ? exact : {high};
        const int32_t below = (int32_t)steps - ((float)(int32_t)steps > steps);
        const float half = (float)below + 0.5f;
        y[{place}] = ({kernel.type})({code});"""


def _dequantize(kernel: Kernel, op: Dequantize) -> str:
    return loop("i", op.output.size, f"y[i] = (float)({kernel.centered(0, 'i')}) * {literal(op.inputs[0].scale)};")


KERNELS: dict[type[Op], KernelWriter] = {Quantize: _quantize, Normalize: _normalize, Dequantize: _dequantize}
