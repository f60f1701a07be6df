"""A plan for LiteRT as an ONNX graph, on which the steps measure it."""

from collections.abc import Iterable

import onnx_ir as ir

from bittrue._graph.access import name_of
from bittrue._graph.editing import set_constant
from bittrue._plan.plan import Mode, Placement, Plan
from bittrue._writers.qdq import Lowering


class LiteRtDialect(Lowering):
    """A dynamic layer gets the floats that its weights stand for. The rounding of its input is left out."""

    def _lower_inputs(self, node: ir.Node, placement: Placement) -> None:
        super()._lower_inputs(node, placement)
        if placement.mode is Mode.DYNAMIC and (weight := node.inputs[1]) is not None:
            self.update([name_of(weight)], self._plan)

    def update(self, constants: Iterable[str], plan: Plan) -> None:
        super().update(constants := list(constants), plan)
        for name in constants:
            if name not in self._stored and (spec := plan.specs.get(name)) is not None and spec.codes is not None:
                set_constant(self.model.graph.initializers[name], spec.fitted.dequantize(spec.codes))
