"""Float inputs and outputs in C. Nothing else there uses floating point."""

from bittrue._device.program.operation import Op
from bittrue._device.program.unquantized import Dequantize, Quantize
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import literal, loop, plus, rounds_up


def _quantize(kernel: Kernel, op: Quantize) -> str:
    result = op.output
    low, high = (literal(float(end - result.zero_point)) for end in op.limits)
    body = f"""
        const float exact = x[i] / {literal(result.scale)};
        const float steps = !(exact > {low}) ? {low} : exact < {high} ? exact : {high};
        const int32_t below = (int32_t)steps - ((float)(int32_t)steps > steps);
        const float half = (float)below + 0.5f;
        y[i] = ({kernel.type})({plus(f"below + ({rounds_up(result.qparams.format.rounding)})", result.zero_point)});"""
    return loop("i", result.size, body)


def _dequantize(kernel: Kernel, op: Dequantize) -> str:
    return loop("i", op.output.size, f"y[i] = (float)({kernel.centered(0, 'i')}) * {literal(op.inputs[0].scale)};")


KERNELS: dict[type[Op], KernelWriter] = {Quantize: _quantize, Dequantize: _dequantize}
