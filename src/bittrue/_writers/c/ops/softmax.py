"""Softmax in C."""

from bittrue._device.ops.softmax import DISTANCE_SHIFT, MAX_DISTANCE, Softmax
from bittrue._device.program.operation import Op
from bittrue._writers.c.kernel import Kernel, KernelWriter, interpolated
from bittrue._writers.c.syntax import loop, type_name


def _softmax(kernel: Kernel, op: Softmax) -> str:
    depth, tables = op.output.shape[-1], [kernel.constant(f"table{at}", table) for at, table in enumerate(op.tables)]
    if op.method == "newton":
        power, term = f"const int32_t power = {tables[0]}[peak - row[c]];", "shift_half_away(power, 12)"
        prepare = """const int length = bit_length(sum);
            const int32_t share = reciprocal((int32_t)((sum << (32 - length)) & INT32_MAX));"""
        result = "shift_half_up(high_product(share, power), length + 3)"
    elif op.method == "tables":
        offset = f"clamp({kernel.scaled(op.scaling, 'row[c] - peak')} + 65535, 0, 65535)"
        power = _power(tables[0], offset, 7)
        prepare = f"""const int length = bit_length(sum);
            const uint32_t rest = (uint32_t)clamp(shift_half_up(sum << (31 - length), 14) - 65536, 0, 65535);
            const int32_t share = {interpolated(tables[1], "rest", 7)};"""
        term, result = "power", "shift_half_up(power * share, length - 1)"
    else:
        offset = f"clamp({kernel.scaled(op.scaling, '(int64_t)peak - row[c]')}, 0, {MAX_DISTANCE})"
        power = _power(tables[0], offset, DISTANCE_SHIFT)
        term, prepare, result = "power", "", "((uint32_t)power * 32768u + sum / 2) / sum"
    lines = [
        f"const {type_name(op.inputs[0].dtype)} *row = {kernel.inputs[0]} + r * {depth};",
        "int32_t peak = row[0];\nuint32_t sum = 0;",
        loop("c", depth, "peak = row[c] > peak ? row[c] : peak;"),
        loop("c", depth, f"{power}\nsum += (uint32_t){term};"),
        prepare,
        loop("c", depth, f"{power}\n*y++ = {kernel.clamped(result)};"),
    ]
    return loop("r", op.output.size // depth, "\n".join(lines))


def _power(table: str, offset: str, shift: int) -> str:
    return f"const uint32_t at = (uint32_t){offset};\nconst int32_t power = {interpolated(table, 'at', shift)};"


KERNELS: dict[type[Op], KernelWriter] = {Softmax: _softmax}
