"""Choose a layer's optimized kernel from `kernels/`, and write the call to it."""

import math
from dataclasses import replace

import numpy as np

from bittrue._device.ops.linear import LinearOp
from bittrue._graph.patterns.windows import Window
from bittrue._writers.c.fast_paths import layer_tables
from bittrue._writers.c.fast_paths.layer_tables import Requantization
from bittrue._writers.c.fast_paths.overlap import overlap_lead
from bittrue._writers.c.kernel import Kernel
from bittrue._writers.c.syntax import loop, round_up, structure

_PIXELS = 4  # of a convolution's panel
# A product costs this much more in the dense kernel than in the convolution's, on a Cortex-M4 and an M55 alike.
_DENSE_COST = 1.25
_DENSE_FILTERS = 8  # their sums fill the registers
_DEPTHWISE_PIXELS = range(1, 6)  # with more, the sums and a row of weights do not fit in the registers
_DEPTHWISE_BLOCK_COST = 1.5  # of starting a block, in pixels; tried on DS-CNN on a Cortex-M4


def call_layer_kernel(kernel: Kernel, op: LinearOp) -> str | None:
    """The C that calls the kernel. None if only the general loops can compute the layer."""
    op = layer_tables.without_dead_channels(op)
    source, window, factors = op.inputs[0], _window(op), layer_tables.normalized_factors(op)
    size = source.dtype.itemsize
    has_zero_points = source.zero_point or op.output.zero_point
    if (
        factors is None
        or op.kind == "TransposedConv"
        or op.weights.dtype != np.int8
        or source.dtype != op.output.dtype
        or source.dtype.name not in ("int8", "int16")
        or (size > 1 and has_zero_points)
    ):
        return None
    if op.kind == "DepthwiseConv":
        return _depthwise(kernel, op, window, factors) if window.before[1] < window.span[1] else None
    pixels = math.prod(window.stops)
    if pixels < _PIXELS or round_up(pixels, _PIXELS) > _DENSE_COST * pixels:
        return _dense(kernel, op, window, factors)
    return _convolution(kernel, op, window, factors)


def _window(op: LinearOp) -> Window:
    """A fully connected layer or a pointwise convolution is treated as one row of pixels."""
    window = op.window
    if window.kernel == window.strides == (1, 1) and window.area == window.stops and not any(window.before):
        row = (1, op.output.size // op.output.shape[-1])
        return replace(window, area=row, stops=row)
    return window


def _convolution(kernel: Kernel, op: LinearOp, window: Window, factors: Requantization) -> str:
    size, depth, pixels = op.output.dtype.itemsize, op.weights.values[0].size, math.prod(window.stops)
    padded, nibbles = round_up(depth, 16), layer_tables.has_nibbles(op)
    once = nibbles and kernel.unpacks_once and op.groups == 1
    unpacked, sums = 2 * padded * (nibbles and not once), 4 * _PIXELS * round_up(len(op.bias.values) // op.groups, 8)
    # The panel, and after it first a patch and then the sums and the unpacked weights.
    helium = _PIXELS * padded * size + max(padded * size, sums + unpacked)
    own = max(helium, _PIXELS * 2 * round_up(depth, 4) + max(padded * size, unpacked))
    scratch = kernel.scratch(own + once * (8 + padded * round_up(len(op.bias.values), 2)))
    starts = np.minimum(np.arange(0, pixels, _PIXELS), pixels - _PIXELS)
    kernel.lead = overlap_lead(op, window, starts, _PIXELS, copies_input=True) if op.groups == 1 else None
    whole = f"{scratch} + {round_up(own, 8)}" if once else None
    return _over_groups(kernel, op, window, factors, "convolution", 2, scratch, 128 * (size == 1), whole)


def _dense(kernel: Kernel, op: LinearOp, window: Window, factors: Requantization) -> str:
    size, depth, nibbles = op.output.dtype.itemsize, op.weights.values[0].size, layer_tables.has_nibbles(op)
    (rows, columns), block = window.kernel, 2 if nibbles else _DENSE_FILTERS
    in_one_run = (columns == 1 or window.dilations[1] == 1) and (
        rows == 1 or (window.dilations[0] == 1 and columns == window.area[1])
    )
    scattered = not in_one_run or any(window.before + window.after) or (op.groups > 1 and rows * columns > 1)
    sums = 4 * round_up(len(op.bias.values) // op.groups, 8)
    scratch = kernel.scratch(round_up(depth * size, 8) * scattered + sums + block * round_up(depth, 16) * nibbles)
    return _over_groups(kernel, op, window, factors, "dense", block, f"{scratch}, {int(scattered)}")


def call_dense_sums(kernel: Kernel, op: LinearOp, what: str, block: int, vector: str, number: str) -> str:
    """Statements that accumulate block `number` of a dense layer's filters into `{what}_sums`."""
    depth, biases = (
        op.weights.shape[-1],
        kernel.constant(f"{what}_biases", layer_tables.folded_bias(op).astype(np.int32)),
    )
    weights = kernel.constant(
        f"{what}_weights", *(layer_tables.filter_weights(op, block, helium=on) for on in (False, True))
    )
    sizes = {"size": 1, "kernel_rows": 1, "kernel_columns": 1, "depth": depth, "filters": len(op.bias.values)}
    layer = structure("bt_layer", f"{what}_layer", sizes | {"paired": layer_tables.can_pair(op)})
    tables = f"{weights} + {number} * {block} * BT_PADDED(&{what}_layer), {biases} + {number} * {block}"
    kernel.include("dense.h")
    return f"{layer}\nint32_t {what}_sums[8];\nbt_dense_sums(&{what}_layer, {what}_sums, {vector}, {tables}, {block});"


def _over_groups(
    kernel: Kernel,
    op: LinearOp,
    window: Window,
    factors: Requantization,
    name: str,
    block: int,
    rest: str,
    added: int = 0,
    unpacked: str | None = None,
) -> str:
    """`unpacked` is where to put all of the weights first."""
    weights = kernel.constant("weights", *(layer_tables.filter_weights(op, block, helium=on) for on in (False, True)))
    channels = kernel.constant(
        "channels",
        layer_tables.channel_entries(op, factors, op.groups, added),
        layer_tables.helium_entries(op, factors, op.groups),
    )
    if op.groups > 1:
        weights, channels = (
            f"{table} + g * (sizeof {table} / sizeof *{table} / {op.groups})" for table in (weights, channels)
        )
    arguments = f"{unpacked or weights}, {channels}, {rest}"
    call = _call(kernel, op, window, factors, name, block, op.groups, arguments, is_packed=unpacked is None)
    return f"bt_unpack({unpacked}, {weights}, 2 * sizeof {weights});\n{call}" if unpacked else call


def _depthwise(kernel: Kernel, op: LinearOp, window: Window, factors: Requantization) -> str:
    (rows, columns), pixel_bytes = window.stops, op.output.shape[-1] * op.output.dtype.itemsize
    block = min(
        (pixels for pixels in _DEPTHWISE_PIXELS if pixels <= columns),
        key=lambda pixels: -(-columns // pixels) * (pixels + _DEPTHWISE_BLOCK_COST),
    )
    tables = [layer_tables.depthwise_weights(op, helium=on) for on in (False, True)]
    weights, nibbles = kernel.constant("weights", *tables), layer_tables.has_nibbles(op)
    channels = kernel.constant(
        "channels",
        layer_tables.channel_entries(op, factors, 1),
        layer_tables.helium_entries(op, factors, 1, adds_pairs=op.output.dtype == np.int8),
    )
    unpacked = 2 * max(table.size for table in tables) * nibbles
    scratch = kernel.scratch(unpacked + window.kernel[0] * window.span[1] * pixel_bytes + 16)
    kernel.lead = overlap_lead(op, window, np.arange(rows) * columns, columns, copies_input=True)
    if not nibbles:
        return _call(kernel, op, window, factors, "depthwise", block, 1, f"{weights}, {channels}, {scratch}")
    call = _call(kernel, op, window, factors, "depthwise", block, 1, f"{scratch}, {channels}, {scratch} + {unpacked}")
    return f"bt_unpack({scratch}, {weights}, 2 * sizeof {weights});\n{call}"


def _call(
    kernel: Kernel,
    op: LinearOp,
    window: Window,
    factors: Requantization,
    name: str,
    block: int,
    groups: int,
    rest: str,
    *,
    is_packed: bool = True,
) -> str:
    source, result, (low, high) = op.inputs[0], op.output, op.limits
    depth, filters = source.shape[-1] // groups, result.shape[-1] // groups
    fields: dict[str, int | str] = {
        "size": result.dtype.itemsize,
        **dict(zip(("rows", "columns", "out_rows", "out_columns"), window.area + window.stops, strict=True)),
        "in_channels": source.shape[-1],
        "in_zero_point": source.zero_point,
        "out_channels": result.shape[-1],
        "out_zero_point": result.zero_point,
        "depth": depth,
        "filters": filters,
        **dict(
            zip(("kernel_rows", "kernel_columns", "stride_y", "stride_x"), window.kernel + window.strides, strict=True)
        ),
        **dict(zip(("dilation_y", "dilation_x", "pad_top", "pad_left"), window.dilations + window.before, strict=True)),
        "block": block,
        "nibbles": is_packed and layer_tables.has_nibbles(op),
        "paired": name != "depthwise" and layer_tables.can_pair(op),
        "twice": op.scaling.twice,
        "away": op.scaling.twice and low < result.zero_point,
        "per_channel": factors.per_channel,
        "low": low,
        "high": high,
    }
    if not factors.per_channel:  # in a table, so that layers which differ in nothing else can share their code
        table = kernel.constant("factor", np.concatenate([factors.multipliers, factors.shifts]).astype(np.int32))
        fields |= {"multiplier": f"{table}[0]", "shift": f"{table}[1]"}
    kernel.include(f"{name}.h")
    images = result.size // result.shape[-1] // math.prod(window.stops)
    x, y = (
        pointer + f" + n * {tensor.size // images}" * (images > 1) + f" + g * {channels}" * (groups > 1)
        for pointer, tensor, channels in ((kernel.inputs[0], source, depth), ("y", result, filters))
    )
    if result.dtype.itemsize > 1:
        x, y = f"(const int8_t *)({x})", f"(int8_t *)({y})"
    call = f"bt_{name}(&layer, {x}, {y}, {rest});"
    for counter, count in (("g", groups), ("n", images)):
        call = loop(counter, count, call) if count > 1 else call
    return f"{structure('bt_layer', 'layer', fields)}\n{call}"
