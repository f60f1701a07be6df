"""The formats that each operation of an integer program works in."""

import math
from typing import Any

import numpy as np

from bittrue._device.ops.linear import LinearOp
from bittrue._device.program.operation import Op, Reshape, Tensor
from bittrue._device.program.program import Program
from bittrue._numerics.fixed_point import Scaling
from bittrue._support.arrays import span_text

COLUMNS = ("name", "operator", "input", "output", "weights", "bias", "multiplier", "accumulator")


def layer_formats(program: Program, *, q_formats: bool) -> list[dict[str, Any]]:
    return [_row(op, q_formats) for op in program.ops if not isinstance(op, Reshape)]


def _row(op: Op, q_formats: bool) -> dict[str, Any]:
    def described(*tensors: Tensor) -> str:
        found = (tensor.qparams for tensor in tensors)
        return ", ".join(dict.fromkeys(_format(one.format.bits, one.scale, one.zero_point, q_formats) for one in found))

    row = dict.fromkeys(COLUMNS) | {"name": op.name, "operator": op.label, "output": described(*op.outputs)}
    row["input"] = described(*op.inputs)
    if isinstance(scaling := getattr(op, "scaling", None), Scaling):
        row["multiplier"] = _multiplier(scaling)
    if isinstance(op, LinearOp):
        row |= {"weights": described(op.weights), "bias": described(op.bias)}
        scale = op.inputs[0].scale * op.weights.qparams.scale
        row["accumulator"] = (
            _format(op.accumulator_bits, scale, np.zeros(()), True) if q_formats else f"int{op.accumulator_bits}"
        )
    return row


def _format(bits: int, scale: np.ndarray, zero_point: np.ndarray, q_format: bool) -> str:
    if q_format:
        fraction_bits = -round(math.log2(scale.item()))
        return f"Q{bits - fraction_bits}.{fraction_bits}"
    offset = f" zero {span_text(zero_point)}" if zero_point.any() else ""
    return f"int{bits} x{span_text(scale)}{offset}"


def _multiplier(scaling: Scaling) -> str:
    shifts = span_text(scaling.right - scaling.left)
    if scaling.twice:
        return f"Q0.31 >> {shifts}" if scaling.right.any() else f"Q0.31 << {span_text(scaling.left)}"
    return f">> {shifts}" if (scaling.multiplier == 1).all() else f"{span_text(scaling.multiplier)} >> {shifts}"
