"""Insert the nodes into which an operator is decomposed."""

from typing import Any

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.editing import Editor, remember
from bittrue._support.arrays import Array


class Decomposer:
    """The original node always becomes the last of its replacements, so that its name and output stay."""

    def __init__(self, model: ir.Model) -> None:
        self.editor = Editor(model)

    def before(self, node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        value = self.editor.before(node, op_type, inputs, f"{node.name}_{op_type.lower()}", **attributes)
        remember(value.producer() or node, node)
        return value

    def numbers(self, node: ir.Node, *arrays: Array | float) -> list[ir.Value]:
        return [self.editor.constant(f"{node.name}_constant", np.asarray(array, np.float32)) for array in arrays]

    def sizes(self, node: ir.Node, *sizes: int) -> ir.Value:
        return self.editor.constant(f"{node.name}_sizes", np.array(sizes, np.int64))
