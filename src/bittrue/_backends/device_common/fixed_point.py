"""The rules that the symmetric fixed-point schemes share."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.traits import is_op
from bittrue._numerics.formats import Format, QParams
from bittrue._numerics.rounding import Rounding
from bittrue._plan.target import FullIntegerTarget

DEMANDS = {"activations.rounding": Rounding.HALF_UP, "activations.symmetric": True, "weights.symmetric": True}
DEFAULTS = {"weights.rounding": Rounding.HALF_UP}


class FixedPointTarget(FullIntegerTarget):
    """A softmax reads a power-of-two scale, and writes Q1.15."""

    def input_format(self, form: Format, reader: ir.Node) -> Format:
        return replace(form, power_of_two=True) if is_op(reader, "Softmax") else form

    def output_qparams(self, node: ir.Node, form: Format) -> QParams | None:
        if not is_op(node, "Softmax"):
            return None
        form = replace(form, bits=16, narrow=False, symmetric=True, power_of_two=False)
        return QParams(form, np.asarray(2.0**-15, np.float32), np.zeros((), form.dtype))
