"""Insert the nodes that replace another, with arrays and numbers as operands."""

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from bittrue._graph.core.editing import Editor, hand_over, remember

Operand = ir.Value | ArrayLike | None


class Inserter:
    """New nodes come just before `anchor`, and a recipe can select them by its name."""

    def __init__(self, editor: Editor, anchor: ir.Node) -> None:
        self._editor, self._anchor = editor, anchor

    def __call__(self, op_type: str, *inputs: Operand, **attributes: object) -> ir.Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, *inputs: Operand, **attributes: object) -> list[ir.Value]:
        name = f"{self._anchor.name}_{op_type.lower()}"
        node = self._editor.node(
            op_type, [None if one is None else self.value(one) for one in inputs], name, **attributes
        )
        node.resize_outputs(count)
        for value in node.outputs[1:]:
            value.name = self._editor.value_names.fresh(name)
        self._anchor.prepend(node)
        remember(node, self._anchor)
        return [*node.outputs]

    def value(self, one: ir.Value | ArrayLike) -> ir.Value:
        """Floats become float32."""
        if isinstance(one, ir.Value):
            return one
        array = np.asarray(one)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        return self._editor.constant(f"{self._anchor.name}_constant", array)

    def replace_by(self, *results: ir.Value) -> None:
        """Give the anchor's readers these values. The anchor is left for `prune`."""
        for value, result in zip(self._anchor.outputs, results, strict=False):
            if value.name:
                hand_over(value, self("Identity", result))
                value.name = self._editor.value_names.fresh(f"{value.name}_replaced")
