"""The rules of TFLite's integer kernels."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._backends.device_common.formats import lowered_operators
from bittrue._backends.litert.minimum_scales import with_minimum_scales
from bittrue._device.ops.functions import is_table
from bittrue._device.ops.reductions import LOG_SOFTMAX_SCALE, LOG_SOFTMAX_ZERO_POINT
from bittrue._graph.core.traits import Kind, is_op, kind_of
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.rounding import Rounding
from bittrue._plan.device.wide_values import is_inside_table
from bittrue._plan.plan import Mode, Placement, Plan, State
from bittrue._plan.target import FullIntegerTarget

_BLOCK_MULTIPLE = 32
# LiteRT has kernels for these at 8 and 16 bits. TFLite Micro has none.
LITERT_FUNCTIONS = frozenset({"Exp", "Gelu", "Log", "Sqrt"})


class TfliteTarget(FullIntegerTarget):
    def __init__(self, name: str, description: str, suffixes: tuple[str, ...]) -> None:
        super().__init__(
            name,
            description,
            suffixes,
            integer_ops=lowered_operators(suffixes),
            modes=frozenset({Mode.INTEGER}),
            widest_bits=16,
            widest_weight_bits=8,
            kernel_bits=16,
            demands={
                "activations.rounding": Rounding.HALF_AWAY_FROM_ZERO,
                "weights.symmetric": True,
                "weights.narrow": True,
            },
        )

    def output_qparams(self, node: ir.Node, form: Format) -> QParams | None:
        if is_op(node, "LogSoftmax") and form.bits <= 8:
            form = replace(form, bits=8, narrow=False, symmetric=False, power_of_two=False)
            return QParams(form, np.asarray(LOG_SOFTMAX_SCALE, np.float32), np.asarray(LOG_SOFTMAX_ZERO_POINT, np.int8))
        if not is_op(node, "Softmax", "Sigmoid", "Tanh"):
            return None
        bits = 8 if form.bits <= 8 else 16
        unsigned = bits == 8 and not is_op(node, "Tanh")
        form = replace(form, bits=bits, narrow=False, symmetric=not unsigned, power_of_two=False)
        scale = np.asarray(2.0 ** (1 - bits - unsigned), np.float32)
        return QParams(form, scale, np.asarray(-128 * unsigned, form.dtype))

    def is_byte_only(self, node: ir.Node) -> bool:
        return is_op(node, "PRelu", "HardSwish", "LogSoftmax") or (
            is_table(node) and not is_op(node, *LITERT_FUNCTIONS)
        )

    def reads_type_of_output(self, node: ir.Node) -> bool:
        spanned = is_table(node) and is_inside_table(node.inputs[0])
        return not (spanned or kind_of(node) is Kind.RECURRENT or is_op(node, "Gather"))

    def weight_layout(self, form: Format, layer: Layer, placement: Placement, block: int) -> Format:
        """Only the dynamic dense kernel takes blocks: whole ones, of a multiple of 32 weights with 4 bits."""
        fits = block and block % _BLOCK_MULTIPLE == 0 and layer.input_channels % block == 0 and form.bits == 4
        if fits and placement.mode is Mode.DYNAMIC and not layer.is_convolution and form.axis is not None:
            return replace(form, axis=1 - form.axis, block=block)
        return form

    def legalize_scales(self, state: State) -> Plan:
        return with_minimum_scales(state)
