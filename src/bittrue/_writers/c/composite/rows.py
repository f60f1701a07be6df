"""Layers that run by rows, in C: a loop over a table of actions."""

from itertools import accumulate

import numpy as np

from bittrue._device.program.operation import Tensor
from bittrue._writers.c.composite.row_schedule import Rows, Schedule, for_one_row, row_bytes
from bittrue._writers.c.kernel import Kernel, KernelCall
from bittrue._writers.c.ops import write_call
from bittrue._writers.c.syntax import round_up, type_name

# The scratch memory starts with this. It is read where the input is a null pointer.
_READER = "typedef struct {\nvoid (*read)(void *context, int32_t row, %s pixels[]);\nvoid *context;\n} bt_row_reader;"
_READER_BYTES = 16


def write_rows(op: Rows, name: str) -> KernelCall | None:
    """None if a buffer would be too tall."""
    kernel, schedule, source = Kernel(op, name), Schedule(op), op.inputs[0]
    if not schedule.fits_bytes:
        return None
    parts = {one.output: write_call(for_one_row(one), f"{name}part{number}") for number, one in enumerate(op.chain)}
    writers = {one.output: one for one in op.chain}
    sizes = [round_up(height * row_bytes(tensor), 8) for tensor, height in schedule.heights.items()]
    *starts, end = accumulate(sizes, initial=_READER_BYTES)
    offsets = dict(zip(schedule.heights, starts, strict=True))
    scratch = kernel.scratch(end + max(part.kernel.scratch_bytes for part in parts.values()))
    kernel.parts, kernel.lead = list(parts.values()), schedule.lead
    kernel.include("copy.h")

    def place(tensor: Tensor, row: str) -> str:
        return f"{scratch} + {offsets[tensor]} + {row} * {row_bytes(tensor)}"

    def statements(kind: str, tensor: Tensor) -> str:
        size = row_bytes(tensor)
        if kind == "pad":
            return f"bt_fill({place(tensor, 'action[1]')}, {tensor.zero_point}, {size});"
        if kind == "shift":
            copy = f"bt_copy({place(tensor, 'i')}, {place(tensor, '(action[1] + i)')}, {size});"
            return f"for (int32_t i = 0; i < action[2]; ++i) {copy}"
        if tensor is source:
            to = place(tensor, "action[1]")
            return f"""if (x) bt_copy({to}, (const int8_t *)x + row * {size}, {size});
                else reader->read(reader->context, row, (void *)({to}));
                ++row;"""
        inputs = [one for one in writers[tensor].inputs if one.codes is None]
        pointers = [place(one, f"action[{2 + at}]") for at, one in enumerate(inputs)]
        if tensor is not op.output:
            return parts[tensor].statement([*pointers, place(tensor, "action[1]")], f"{scratch} + {end}")
        return (
            f"{parts[tensor].statement([*pointers, 'y'], f'{scratch} + {end}')}\ny += {size // tensor.dtype.itemsize};"
        )

    kinds = list(dict.fromkeys(action[:2] for action in schedule.actions))
    rows = [(kinds.index(action[:2]), action.place, *action.sources, 0, 0)[:4] for action in schedule.actions]
    table = kernel.constant("actions", np.array(rows, np.uint8))
    cases = "\n".join(f"case {number}: {{\n{statements(*kind)}\nbreak;\n}}" for number, kind in enumerate(kinds))
    body = f"""const bt_row_reader *const reader = (const bt_row_reader *)(void *){scratch};
        int32_t row = 0;
        for (const uint8_t *action = {table}; action != {table} + {4 * len(rows)}; action += 4) {{
        switch (action[0]) {{
        {cases}
        }}
        }}"""
    kernel.functions.append(_READER % type_name(source.dtype))
    return KernelCall(op, kernel, body)
