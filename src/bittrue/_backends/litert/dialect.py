"""A LiteRT plan as a QDQ graph, on which the steps measure it."""

from collections.abc import Iterable

import onnx_ir as ir

from bittrue._graph.core.editing import set_constant
from bittrue._plan.plan import Mode, Placement, Plan
from bittrue._writers.onnx.qdq import QdqLowering


class LiteRtDialect(QdqLowering):
    """Simulates a dynamic layer with quantized weights only. The rounding of its input is ignored."""

    def _lower_inputs(self, node: ir.Node, placement: Placement) -> None:
        super()._lower_inputs(node, placement)
        if placement.mode is Mode.DYNAMIC:
            self._store_weight(node, 1)

    def update(self, constants: Iterable[str], plan: Plan) -> None:
        names = list(constants)
        blockwise = [name for name in names if name in self._scales and plan.specs[name].format.block]
        super().update([name for name in names if name not in blockwise], plan)
        for name in blockwise:
            qparams, codes = plan.specs[name].fitted, self._integers(name)
            set_constant(self._stored[name], codes)
            set_constant(self._scales[name], qparams.format.spread(qparams.scale, codes.shape))
