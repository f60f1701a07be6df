"""Simulate block types on ONNX Runtime. Weights become floats only where they are read, a slice at a time."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from bittrue._graph.core.access import name_of
from bittrue._graph.core.editing import become, set_constant
from bittrue._graph.patterns.layers import is_embedding, weight_inputs
from bittrue._plan.plan import Plan, Spec
from bittrue._support.arrays import Array
from bittrue._writers.onnx.qdq import QdqLowering

_SLICE_VALUES = 1 << 23  # of the output head


class BlockLowering(QdqLowering):
    def update(self, constants: Iterable[str], plan: Plan) -> None:
        for name in constants:
            for value, array in zip(self._blocks[name], _arrays(plan.specs[name]), strict=True):
                set_constant(value, array)

    def _lower_nodes(self) -> None:
        """By tensor and not by placement: a table that one of its readers stores as blocks is that for both."""
        self._blocks: dict[str, list[ir.Value]] = {}
        for node in self.nodes.values():
            for index in weight_inputs(node):
                if (weight := node.inputs[index]) is not None and (spec := self._plan.specs.get(name_of(weight))):
                    if is_embedding(node):
                        self._look_up(node, spec)
                    elif index == 0:
                        self._multiply_by_slices(node, spec)
                    else:
                        self._blocks[name_of(weight)] = stored = self._constants(node, _arrays(spec))
                        node.replace_input_with(index, self._dequantized(node, stored, [-1, _arrays(spec)[0].shape[2]]))

    def _constants(self, node: ir.Node, arrays: Iterable[Array]) -> list[ir.Value]:
        return [self._editor.constant(f"{node.name}_blocks", array) for array in arrays]

    def _dequantized(self, node: ir.Node, stored: list[ir.Value], shape: list[int]) -> ir.Value:
        name, before = f"{node.name}_dq", self._editor.before
        values = before(node, "Cast", stored[:1], name, to=ir.DataType.FLOAT)
        for op_type, operand in zip(("Mul", "Sub"), stored[1:], strict=False):
            values = before(node, op_type, [values, operand], name)
        return before(node, "Reshape", [values, self._editor.constant(f"{name}_shape", np.array(shape))], name)

    def _look_up(self, node: ir.Node, spec: Spec) -> None:
        tables = self._constants(node, arrays := _arrays(spec))
        rows = [self._editor.before(node, "Gather", [one, node.inputs[1]], f"{node.name}_rows") for one in tables]
        become(node, "Identity", self._dequantized(node, rows, [0, 0, arrays[0][0].size]))

    def _multiply_by_slices(self, node: ir.Node, spec: Spec) -> None:
        arrays, products = _arrays(spec), []
        width = arrays[0][0].size
        for start in range(0, len(arrays[0]), step := max(1, _SLICE_VALUES // width)):
            stored = self._constants(node, (array[start : start + step] for array in arrays))
            operands = [self._dequantized(node, stored, [-1, width]), node.inputs[1]]
            products.append(self._editor.before(node, "MatMul", operands, f"{node.name}_slice"))
        become(node, "Concat", *products)
        node.attributes.add(ir.AttrInt64("axis", 0))


def _arrays(spec: Spec) -> list[Array]:
    """The levels, the scales and any offsets, with an axis for the weights of a block."""
    form, qparams = spec.format, spec.fitted
    assert spec.codes is not None
    assert form.axis is not None
    numbers = [np.expand_dims(one, form.axis + 1) for one in (qparams.scale, qparams.zero_point)]
    shape = [*numbers[0].shape]
    shape[form.axis + 1] = -1
    return [spec.codes.reshape(shape), *numbers[: 1 if form.symmetric else 2]]
