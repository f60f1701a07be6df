"""QDQ in the patterns that ONNX Runtime fuses, and its own operators where QDQ has no fast kernel."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from bittrue._backends.onnxruntime.lowering.elementwise import use_faster_kernel
from bittrue._backends.onnxruntime.lowering.fences import fence_off_clamp, fence_off_input, fenced_off_indices
from bittrue._backends.onnxruntime.lowering.lookups import look_up_in_head, tied_heads
from bittrue._backends.onnxruntime.lowering.prequantized import unsign_saturating_weights
from bittrue._backends.onnxruntime.lowering.products import block_product, dynamic_product, packed_blocks
from bittrue._graph.core.access import name_of, sole_reader
from bittrue._graph.core.traits import Kind, data_inputs, is_op, kind_of
from bittrue._graph.patterns.layers import as_layer, weight_values
from bittrue._numerics.formats import QParams
from bittrue._plan.plan import Mode, Placement, State
from bittrue._support.arrays import Array
from bittrue._writers.onnx.qdq import QdqLowering


class OnnxRuntimeLowering(QdqLowering):
    def __init__(self, state: State, watched: Sequence[str] = ()) -> None:
        self._tied_heads = tied_heads(state)
        super().__init__(state, watched)

    def _lower_nodes(self) -> None:
        super()._lower_nodes()
        for name, node in self.nodes.items() if self._codes else ():
            if node.graph is not None and self._plan.mode(name) is not Mode.INTEGER:
                fence_off_input(self._editor, node)

    def _lower_inputs(self, node: ir.Node, placement: Placement) -> None:
        if placement.padding:
            self._read_padded(node, placement.padding)
        elif placement.mode is Mode.INTEGER:
            _keep_bias_apart(node)
            if placement.float_output:
                fence_off_clamp(self._editor, node)
            shapes = [value.shape for value in data_inputs(node) if not value.is_initializer()]
            self._read_integers(node)
            use_faster_kernel(self._editor, node, next(iter(shapes), None))
        elif placement.mode is Mode.DYNAMIC:
            self._compute_dynamically(node, placement)
        elif placement.mode is Mode.PREQUANTIZED:
            unsign_saturating_weights(self._editor, node)
        elif kind_of(node) is Kind.LINEAR:
            self._keep_layer_float(node)
        else:
            super()._lower_inputs(node, placement)

    def _quantize(
        self, anchor: ir.Node, value: ir.Value, name: str, qparams: QParams, low: Array, high: Array
    ) -> ir.Value:
        return super()._quantize(anchor, fenced_off_indices(self._editor, anchor, value), name, qparams, low, high)

    def _store_weight(self, node: ir.Node, index: int) -> None:
        name = name_of(node.inputs[index] or node)
        if node.name in self._tied_heads:
            head, factors = self._tied_heads[name_of(node)]
            qparams = self._plan.specs[name := name_of(head.weight)].fitted
            codes = (
                self._blocks(name)
                if qparams.format.block
                else self._stored_codes(node, name, np.dtype(qparams.format.dtype))
            )
            look_up_in_head(self._editor, node, head, codes, qparams, factors)
        elif self._plan.specs[name].format.block:
            self._multiply_blocks(node, name)
        else:
            super()._store_weight(node, index)

    def _read_padded(self, node: ir.Node, channels: int) -> None:
        sides, name = ((0, 0), (0, channels), (0, 0), (0, 0)), name_of(node)
        self._packers[name_of(weight_values(node)[0])] = partial(np.pad, pad_width=sides)
        self._read_integers(node)
        restore = node.inputs[0].producer() if node.inputs[0] is not None else None
        assert restore is not None
        pads = self._editor.constant(f"{name}_pads", np.array(sides, np.int64).T.ravel())
        codes = self._editor.before(node, "Pad", [restore.inputs[0], pads], f"{name}_padded")
        node.replace_input_with(
            0, self._editor.before(node, "DequantizeLinear", [codes, *restore.inputs[1:]], f"{name}_padded_dq")
        )

    def _compute_dynamically(self, node: ir.Node, placement: Placement) -> None:
        layer = as_layer(node)
        assert layer is not None
        name = name_of(layer.weight)
        if self._plan.specs[name].format.block:
            self._multiply_blocks(node, name)
            return
        weights, qparams = self._stored_codes(node, name, np.dtype(np.int8)), self._plan.specs[name].fitted
        first, self._scales[name] = dynamic_product(self._editor, layer, weights, qparams, by_row=placement.by_row)
        self.nodes[layer.name] = first

    def _blocks(self, name: str) -> ir.Value:
        if name not in self._stored:
            self._packers[name] = partial(packed_blocks, self._plan.specs[name].format)
            self._stored[name] = self._editor.constant(f"{name}_q", self._integers(name))
        return self._stored[name]

    def _multiply_blocks(self, node: ir.Node, name: str) -> None:
        layer = as_layer(node)
        assert layer is not None
        block_product(
            self._editor,
            layer,
            self._blocks(name),
            self._plan.specs[name].fitted,
            dynamic=self._plan.mode(layer.name) is Mode.DYNAMIC,
        )

    def _keep_layer_float(self, layer: ir.Node) -> None:
        """Keep a float layer float.

        The runtime quantizes, per tensor and without the pair bound, any layer that reads a DequantizeLinear,
        also through operators that only move data. It does not recognise the same arithmetic spelt out.
        """
        reader, source = layer, layer.inputs[0]
        while source is not None and source.name not in self._codes:
            producer = source.producer()
            if producer is None or kind_of(producer) is not Kind.MOVE:
                return
            reader, source = producer, producer.inputs[0]
        if source is not None:
            name = name_of(source)
            steps = self._editor.before(reader, "Cast", [self._codes[name]], f"{name}_cast", to=ir.DataType.FLOAT)
            reader.replace_input_with(0, self._rescale(reader, steps, name, self._plan.specs[name].fitted, ()))


def _has_dynamic_length(value: ir.Value) -> bool:
    """Whether two sizes are unknown. The runtime then keeps a MatMul, and fuses its bias with what follows."""
    return value.shape is not None and sum(not isinstance(size, int) for size in value.shape) > 1


def _keep_bias_apart(node: ir.Node) -> None:
    """Stop the runtime from merging a static MatMul and its Add into a Gemm, which it would run in float."""
    adder = sole_reader(node.outputs[0]) if is_op(node, "MatMul") else None
    if adder is not None and is_op(adder, "Add") and not _has_dynamic_length(adder.outputs[0]):
        adder.op_type = "Sum"
