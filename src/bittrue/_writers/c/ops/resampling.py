"""Resizing in C."""

from bittrue._device.ops.resampling import Resize
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter
from bittrue._writers.c.syntax import loop


def _resize(kernel: Kernel, op: Resize) -> str:
    _, height, width, channels = op.inputs[0].shape
    rows, columns = (
        kernel.constant(what, taps if op.linear else taps[:, 0])
        for what, taps in (("rows", op.rows), ("columns", op.columns))
    )

    def pixel(row: str, column: str) -> str:
        return f"{kernel.inputs[0]}[((n * {height} + {row}) * {width} + {column}) * {channels} + c]"

    if not op.linear:
        return kernel.over_pixels(loop("c", channels, f"*y++ = {pixel(f'{rows}[oy]', f'{columns}[ox]')};"))
    lines = [
        f"const int64_t {name} = {pixel(f'row[{at}]', 'column[0]')} * (INT64_C(1024) - column[2])\n"
        f"+ {pixel(f'row[{at}]', 'column[1]')} * (int64_t)column[2];"
        for at, name in enumerate(("upper", "lower"))
    ]
    lines.append("const int64_t blend = upper * (1024 - row[2]) + lower * row[2];")
    lines.append(f"*y++ = ({kernel.type})shift_half_up(blend - (blend < 0), 20);")
    return kernel.over_pixels(
        f"const int32_t *row = {rows} + 3 * oy, *column = {columns} + 3 * ox;\n" + loop("c", channels, "\n".join(lines))
    )


KERNELS: dict[type[Op], KernelWriter] = {Resize: _resize}
