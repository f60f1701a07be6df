"""Convolutions and fully connected layers in C."""

import math

from bittrue._device.ops.linear import LinearOp
from bittrue._device.program.operation import Op
from bittrue._writers.c.fast_paths.layer_kernels import call_layer_kernel
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import loop, plus, type_name

# Their sums stay in registers, and each input value is loaded once for all. Tried on ResNet-8 and DS-CNN on a
# Cortex-M4: 2 takes 17 to 22% more instructions, and 8 takes 6 to 8% fewer but 2 to 4 kB more flash.
_FILTERS_AT_ONCE = 4
# Of a depthwise convolution; the inner loop over them can be vectorized. Tried on DS-CNN on a Cortex-M4: 4 to 32 stay
# within 6% of this one's instructions.
_CHANNELS_AT_ONCE = 16


def _layer(kernel: Kernel, op: LinearOp) -> str:
    return call_layer_kernel(kernel, op) or _general_loops(kernel, op)


def _general_loops(kernel: Kernel, op: LinearOp) -> str:
    """Plain loops, for transposed convolutions, wide weights or accumulators, and mixed widths."""
    kernel.is_slow = True
    total, bias = f"int{op.accumulator_bits}_t", kernel.constant("bias", op.bias.values)
    factor = f" * (INT64_C(1) << {op.bias_shift})" if op.bias_shift else ""
    source, weights, filters = op.inputs[0], op.weights, op.weights.shape[0]
    # Narrow factors let the compiler use its 16-bit multiply-add.
    operand = "int64_t" if max(source.dtype.itemsize, weights.dtype.itemsize) > 2 else "int16_t"
    tap, kind = f"(ky * {op.window.kernel[1]} + kx)", type_name(weights.dtype)
    if op.kind == "DepthwiseConv":
        block, name = (
            math.gcd(filters, _CHANNELS_AT_ONCE),
            kernel.constant("weights", weights.values.transpose(1, 2, 0, 3)),
        )
        channel = "f + c" if filters == op.groups else f"(f + c) / {filters // op.groups}"
        start = f"{total} sums[{block}];\n" + loop("c", block, f"sums[c] = ({total})({bias}[f + c]{factor});")
        products = f"const {kind} *w = {name} + {tap} * {filters} + f;\n" + loop(
            "c", block, f"sums[c] += ({operand})({plus(f'pixel[{channel}]', -source.zero_point)}) * w[c];"
        )
        finish = loop("c", block, f"*y++ = {kernel.clamped(kernel.scaled(op.scaling, 'sums[c]', 'f + c'))};")
    else:
        block, name = math.gcd(filters // op.groups, _FILTERS_AT_ONCE), kernel.constant("weights", weights.values)
        depth, size, each = weights.shape[3], weights.size // filters, range(block)
        channel = "c" if op.groups == 1 else f"f / {filters // op.groups} * {depth} + c"
        start = "\n".join(f"{total} sum{at} = ({total})({bias}[{plus('f', at)}]{factor});" for at in each)
        steps = [f"const {operand} value = ({operand})({plus(f'pixel[{channel}]', -source.zero_point)});"]
        steps += [f"sum{at} += value * w[{plus('c', at * size)}];" for at in each]
        products = f"const {kind} *w = {name} + f * {size} + {tap} * {depth};\n" + loop("c", depth, "\n".join(steps))
        finish = "\n".join(
            f"*y++ = {kernel.clamped(kernel.scaled(op.scaling, f'sum{at}', plus('f', at)))};" for at in each
        )
    taps = kernel.over_taps(op.window, products, transposed=op.kind == "TransposedConv")
    return kernel.over_pixels(loop("f", filters, f"{start}\n{taps}\n{finish}", block))


KERNELS: dict[type[Op], KernelWriter] = {LinearOp: _layer}
