"""Pooling and reductions in C."""

import math
from collections.abc import Callable

import numpy as np

from bittrue._device.ops.pooling import Mean, Pool
from bittrue._device.program.operation import Op, Tensor
from bittrue._writers.c.fast_paths.overlap import overlap_lead
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import Loops, index, literal, loop, plus, strides_of, type_name

_SUMS_AT_ONCE = 8  # as in bt_window_sums


def _has_kernel(source: Tensor, window_size: int) -> bool:
    return source.dtype in (np.int8, np.int16) and window_size << 8 * source.dtype.itemsize < 1 << 31


def _over_channels(channels: int, block: int, body: Callable[[int], str]) -> str:
    """Loop over the channels in blocks. `body` handles one block, which starts at channel `c`."""
    whole, rest = channels - channels % block, channels % block
    last = f"{{\nconst int32_t c = {whole};\n{body(rest)}\n}}" if rest else ""
    return f"{loop('c', whole, body(block), block) if whole else ''}\n{last}"


def _from_sums(channels: int, result: str) -> str:
    """`result` is an expression of `sum`."""

    def block(count: int) -> str:
        call = f"int32_t sums[{count}];\nbt_window_sums(window, sums, (const int8_t *)(corner + c), {count});"
        return f"{call}\nBT_ROLLED " + loop("i", count, f"const int32_t sum = sums[i];\n*y++ = {result};")

    return _over_channels(channels, _SUMS_AT_ONCE, block)


def _pool(kernel: Kernel, op: Pool) -> str:
    (source,), window = op.inputs, op.window
    if not _has_kernel(source, math.prod(window.kernel)):
        return _general_pool(kernel, op)
    kernel.include("pooling.h")
    kernel.lead = overlap_lead(op, window, np.arange(math.prod(window.stops)), 1, copies_input=False)
    (_, rows, columns, channels), size, lines = source.shape, source.dtype.itemsize, []
    for axis, (counter, first, count) in enumerate((("oy", "top", "rows"), ("ox", "left", "columns"))):
        start, length = index([counter], [window.strides[axis]], -window.before[axis]), window.kernel[axis]
        if window.before[axis] or window.after[axis]:
            end = f"BT_MIN({plus(start, length)}, {window.area[axis]})"
            lines.append(f"const int32_t {first} = BT_MAX({start}, 0), {count} = {end} - {first};")
        else:
            lines.append(f"const int32_t {first} = {start}, {count} = {length};")
    lines += [
        f"const bt_window window = {{{size}, rows, columns, {columns * channels}, {channels}}};",
        f"const {kernel.type} *corner = {kernel.inputs[0]} + ((n * {rows} + top) * {columns} + left) * {channels};",
    ]
    if op.average:
        lines += ["const int32_t count = rows * columns;", _from_sums(channels, _average(kernel))]
    else:
        peaks = "bt_window_peaks(window, (int8_t *)(y + c), (const int8_t *)(corner + c), {});".format
        lines += [_over_channels(channels, 16 // size, peaks), f"y += {channels};"]
    return kernel.over_pixels("\n".join(lines))


def _average(kernel: Kernel) -> str:
    return f"({kernel.type})((sum + (sum < 0 ? -count : count) / 2) / count)"


def _general_pool(kernel: Kernel, op: Pool) -> str:
    container = np.iinfo(op.output.dtype)
    if op.average:
        total = "int32_t" if math.prod(op.window.kernel) << container.bits < 1 << 31 else "int64_t"
        start, step = f"{total} sum = 0, count = 0;", "sum += pixel[c];\n++count;"
        result = _average(kernel)
    else:
        start, step, result = (
            f"{kernel.type} peak = {literal(container.min)};",
            "peak = pixel[c] > peak ? pixel[c] : peak;",
            "peak",
        )
    return kernel.over_pixels(
        loop("c", op.output.shape[3], f"{start}\n{kernel.over_taps(op.window, step)}\n*y++ = {result};")
    )


def _mean(kernel: Kernel, op: Mean) -> str:
    (source,) = op.inputs
    count, first, last = source.size // op.output.size, min(op.axes, default=0), max(op.axes, default=0)
    if not _has_kernel(source, count) or math.prod(source.shape[first : last + 1]) != count:
        return _general_mean(kernel, op)
    kernel.include("pooling.h")
    channels = math.prod(source.shape[last + 1 :])
    lines = [
        f"const bt_window window = {{{source.dtype.itemsize}, 1, {count}, 0, {channels}}};",
        f"const {type_name(source.dtype)} *corner = {kernel.inputs[0]} + n * {count * channels};",
        _from_sums(channels, kernel.clamped(kernel.scaled(op.scaling, plus("sum", -count * source.zero_point)))),
    ]
    return loop("n", op.output.size // channels, "\n".join(lines))


def _general_mean(kernel: Kernel, op: Mean) -> str:
    shape, kind = op.inputs[0].shape, "int32_t" if op.scaling.twice else "int64_t"
    outer = Loops(op.output.shape, strides_of(op.output.shape), strides_of(shape))
    inner = Loops([size if axis in op.axes else 1 for axis, size in enumerate(shape)], strides_of(shape), counter="j")
    summing = inner.around(f"sum += {kernel.centered(0, f'{outer.at(1)} + {inner.at(0)}')};")
    return outer.around(
        f"{kind} sum = 0;\n{summing}\ny[{outer.at(0)}] = {kernel.clamped(kernel.scaled(op.scaling, 'sum'))};"
    )


KERNELS: dict[type[Op], KernelWriter] = {Pool: _pool, Mean: _mean}
