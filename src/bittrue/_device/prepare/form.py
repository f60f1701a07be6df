"""Rewrite a graph into the device form: static shapes, and a small set of operators."""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import onnx_ir as ir

from bittrue._device.prepare import normalizations
from bittrue._device.prepare.broadcasts import broadcast_late, mask_by_arithmetic, repeat_by_concat
from bittrue._device.prepare.decomposition import Decomposer
from bittrue._device.prepare.rare_operators import rewrite_rare_operators
from bittrue._device.prepare.static_shapes import fix_shapes
from bittrue._graph.canonical.constants import fold_constants
from bittrue._graph.canonical.rewrites import simplify, standardize_layer
from bittrue._graph.core.access import (
    attribute,
    constant,
    holds_indices,
    input_at,
    is_static,
    name_of,
    sole_reader,
    static_shape,
)
from bittrue._graph.core.editing import become, prune, retype
from bittrue._graph.core.insertion import Inserter
from bittrue._graph.core.shapes import infer_shapes
from bittrue._graph.core.traits import Trait, data_inputs_by_position, has, is_op
from bittrue._graph.patterns.clamps import clamp_limits, clamps_after
from bittrue._graph.patterns.indirect_weights import mark_indirect_weights
from bittrue._graph.patterns.layers import as_layer
from bittrue._graph.patterns.quantizers import PresetQuantizer, strip_quantizers
from bittrue._graph.patterns.windows import stated_padding, window_of
from bittrue._plan.device.wide_values import mark_wide


def to_device_form(
    canonical: ir.Model, sample: Mapping[str, tuple[int, ...]], *, hard_swish: bool, native: Collection[str] = ()
) -> tuple[ir.Model, dict[str, PresetQuantizer]]:
    """Return the rewritten graph, and the quantizers that the model came with.

    `hard_swish` says whether the target has that operator. Operators in `native` are not decomposed.
    """
    model = canonical.clone()
    fix_shapes(model, sample)
    if rewrite_rare_operators(model):
        prune(model.graph)
        fix_shapes(model, sample)
    mark_indirect_weights(model, lambda *_: False)
    broadcast_late(model)
    fold_constants(model)
    prune(model.graph)
    rewriter = _Rewriter(model, hard_swish=hard_swish)
    for node in _static_nodes(model):
        if node.op_type not in native:
            rewriter.decompose(node)
    fold_constants(model)
    prune(model.graph)
    infer_shapes(model)
    simplify(model)
    quantizers = strip_quantizers(model)
    rewriter = _Rewriter(model, hard_swish=hard_swish)
    for node in _static_nodes(model):
        rewriter.prepare(node, quantizers)
    prune(model.graph)
    infer_shapes(model)
    normalizations.span_reciprocals(model.graph, quantizers)
    normalizations.widen_normalizations(model.graph, quantizers)
    return model, {
        **quantizers,
        **{copy: quantizers[name] for copy, name in rewriter.copies.items() if name in quantizers},
    }


def _static_nodes(model: ir.Model) -> list[ir.Node]:
    """The nodes with static shapes. The others are refused later, by name."""
    return [
        node
        for node in model.graph
        if node.domain == "" and all(is_static(value) for value in (*node.inputs[:1], *node.outputs[:1]) if value)
    ]


class _Rewriter(Decomposer):
    def __init__(self, model: ir.Model, *, hard_swish: bool) -> None:
        super().__init__(model)
        self._has_hard_swish = hard_swish
        self.copies: dict[str, str] = {}

    def decompose(self, node: ir.Node) -> None:
        if is_op(node, "Where", "Add"):
            mask_by_arithmetic(Inserter(self.editor, node), node)
        elif self._has_hard_swish and (argument := _hard_swish_argument(node)) is not None:
            become(node, "HardSwish", argument)
        elif node.op_type in _DECOMPOSITIONS and (is_op(node, "Gather") or not holds_indices(node.outputs[0])):
            _DECOMPOSITIONS[node.op_type](self, node)

    def prepare(self, node: ir.Node, quantized: Collection[str]) -> None:
        if node.op_type in _PREPARATIONS:
            _PREPARATIONS[node.op_type](self, node, quantized)
        standardize_layer(self.editor, node)
        parameters = enumerate(node.inputs) if as_layer(node) else data_inputs_by_position(node).items()
        for index, value in parameters:  # each use gets a format of its own
            if value is not None and (array := constant(value)) is not None:
                self.editor.set_input(node, index, array, name_of(value))
                self.copies[name_of(node.inputs[index] or value)] = name_of(value)

    def _hard_sigmoid(self, node: ir.Node) -> None:
        if not (self._has_hard_swish and _only_gates_its_input(node)):
            shifted = self._affine(node, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5))
            become(node, "Clip", shifted, *self.numbers(node, 0, 1))

    def _hard_swish(self, node: ir.Node) -> None:
        if not self._has_hard_swish:
            gate = self.before(node, "Clip", self._affine(node, 1 / 6, 0.5), *self.numbers(node, 0, 1))
            become(node, "Mul", node.inputs[0], gate)

    def _negate_by_mul(self, node: ir.Node) -> None:
        become(node, "Mul", node.inputs[0], *self.numbers(node, -1))

    def _sum_by_add(self, node: ir.Node) -> None:
        if len(node.inputs) == 2:
            retype(node, "Add")

    def _prepare_pool(self, node: ir.Node, quantized: Collection[str]) -> None:
        if len(static_shape(node.inputs[0])) > 4:
            return
        window = window_of(node)
        if window.stops == (1, 1) and window.kernel == window.area and not any(window.before):
            if node.outputs[0].name not in quantized:  # a mean may have a finer scale than its input; a pool may not
                become(node, "GlobalAveragePool", node.inputs[0])
        elif attribute(node, "count_include_pad") and window.named_padding != "VALID":
            rank = len(static_shape(node.inputs[0])) - 2
            sides = stated_padding(node, np.array([window.before[-rank:], window.after[-rank:]]))
            pads = self.editor.constant(f"{node.name}_pads", np.pad(sides, ((0, 0), (2, 0))).ravel().astype(np.int64))
            node.replace_input_with(0, self.editor.before(node, "Pad", [node.inputs[0], pads], f"{node.name}_padded"))
            for name in ("pads", "auto_pad", "count_include_pad"):
                node.attributes.pop(name, None)

    def _flatten_product(self, node: ir.Node, quantized: Collection[str]) -> None:
        layer = as_layer(node)
        if layer is None or len(static_shape(node.inputs[0])) == 2:
            return
        shape, adder = static_shape(layer.output), layer.output.producer()
        rows = self.editor.before(
            node, "Reshape", [layer.input, self.sizes(node, -1, layer.input_channels)], f"{node.name}_rows"
        )
        if adder is None or adder is node or node.outputs[0].name in quantized:
            become(node, "Gemm", rows, layer.weight)
            self.editor.append_to(flat := node.outputs[0], "Reshape", self.sizes(node, *shape))
        else:
            become(node, "Gemm", rows, layer.weight, layer.bias)
            become(adder, "Reshape", flat := node.outputs[0], self.sizes(node, *shape))
        flat.shape = None

    def _widen_cell(self, node: ir.Node, _: Collection[str]) -> None:
        cells = [value for value in (input_at(node, 6), *node.outputs[2:]) if value is not None]
        for value in (*cells, *(clamp.outputs[0] for cell in cells for clamp in clamps_after(cell))):
            mark_wide(value)

    def _normalize_by_layer(self, node: ir.Node) -> None:
        """Rewrite as a depthwise convolution, which keeps each channel's gain exactly where a Mul would round it."""
        vectors = [vector for value in node.inputs[1:] if (vector := constant(value)) is not None]
        if len(vectors) != 4 or len(node.outputs) > 1:
            return
        gain, shift, mean, variance = vectors
        factors, rank = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5)), len(static_shape(node.inputs[0]))
        if rank == 2:
            scaled = self.before(node, "Mul", node.inputs[0], *self.numbers(node, factors))
            become(node, "Add", scaled, *self.numbers(node, shift - mean * factors))
            return
        parameters = self.numbers(node, factors.reshape(-1, *[1] * (rank - 1)), shift - mean * factors)
        become(node, "Conv", node.inputs[0], *parameters)
        node.attributes.add(ir.AttrInt64("group", len(factors)))

    def _simplify_transposed(self, node: ir.Node) -> None:
        """Its kernels have no groups or dilation. Without strides it is a Conv; else zeros fill its weights."""
        weights, groups = constant(node.inputs[1]), attribute(node, "group", 1)
        if weights is None or max(groups, *(dilations := attribute(node, "dilations", [1] * (weights.ndim - 2)))) == 1:
            return
        blocks, reach = weights.reshape(groups, -1, *weights.shape[1:]), (np.array(weights.shape[2:]) - 1) * dilations
        pads = np.tile(reach, 2) - attribute(node, "pads", 0)
        grown = np.subtract(static_shape(node.outputs[0]), static_shape(node.inputs[0]))[2:]
        is_plain = max(attribute(node, "strides", [1])) == 1 and (pads.reshape(2, -1).sum(0) - reach == grown).all()
        if is_plain and pads.min() >= 0:
            flipped = np.flip(blocks.swapaxes(1, 2), tuple(range(3, blocks.ndim)))
            become(node, "Conv", *node.inputs)
            self.editor.set_input(node, 1, flipped.reshape(-1, *flipped.shape[2:]).copy(), f"{node.name}_weight")
            for name, numbers in (("dilations", dilations), ("pads", pads.tolist())):
                node.attributes.add(ir.AttrInt64s(name, numbers))
            node.attributes.add(ir.AttrInt64("group", groups))
            return
        dense = np.zeros((len(weights), groups * weights.shape[1], *(reach + 1)), weights.dtype)
        taps = dense[tuple(slice(None, None, step) for step in (1, 1, *dilations))]
        taps[...] = np.einsum("gio...,gh->giho...", blocks, np.eye(groups)).reshape(taps.shape)
        for name in ("group", "dilations", "kernel_shape"):
            node.attributes.pop(name, None)
        self.editor.set_input(node, 1, dense, f"{node.name}_weight")

    def _repeat(self, node: ir.Node) -> None:
        repeat_by_concat(Inserter(self.editor, node), node)

    def _look_up_before_reshaping(self, node: ir.Node) -> None:
        """Indices keep the shape that they came with, since only values can be reshaped in integer."""
        indices = node.inputs[1]
        while indices is not None and (maker := indices.producer()) is not None and has(maker, Trait.RESHAPES):
            indices = maker.inputs[0]
        if indices is not node.inputs[1] and indices is not None and indices.is_graph_input():
            rows = self.before(node, "Gather", node.inputs[0], indices, axis=attribute(node, "axis", 0))
            become(node, "Reshape", rows, self.sizes(node, *static_shape(node.outputs[0])))

    def _reduce_by_pool(self, node: ir.Node) -> None:
        axes = constant(input_at(node, 1))
        if axes is not None and sorted(axes % 4) == [2, 3] and len(static_shape(node.inputs[0])) == 4:
            pooled = self.before(node, "GlobalMaxPool", node.inputs[0])
            become(node, "Reshape", pooled, self.sizes(node, *static_shape(node.outputs[0])))

    def _gather_by_slice(self, node: ir.Node) -> None:
        indices = constant(node.inputs[1])
        if indices is None:
            self._look_up_before_reshaping(node)
        if indices is None or indices.ndim > 1 or not indices.size:
            return
        axis, shape = attribute(node, "axis", 0), static_shape(node.outputs[0])
        places = np.ravel(indices) % static_shape(node.inputs[0])[axis]
        steps = set(np.diff(places).tolist()) or {1}
        if len(steps) == 1 and min(steps) > 0:
            bounds = [self.sizes(node, number) for number in (places[0], places[-1] + 1, axis, min(steps))]
            part = self.editor.before(node, "Slice", [node.inputs[0], *bounds], f"{node.name}_part")
            become(node, "Reshape", part, self.sizes(node, *shape))

    def _affine(self, node: ir.Node, factor: float, offset: float) -> ir.Value:
        scaled = self.before(node, "Mul", node.inputs[0], *self.numbers(node, factor))
        return self.before(node, "Add", scaled, *self.numbers(node, offset))


# Each leaves a node as it is if the operands do not allow the rewrite.
_DECOMPOSITIONS: dict[str, Callable[[_Rewriter, ir.Node], None]] = {
    "HardSigmoid": _Rewriter._hard_sigmoid,
    "HardSwish": _Rewriter._hard_swish,
    **normalizations.DECOMPOSITIONS,
    "Neg": _Rewriter._negate_by_mul,
    "Sum": _Rewriter._sum_by_add,
    "ConvTranspose": _Rewriter._simplify_transposed,
    **dict.fromkeys(("Expand", "Tile"), _Rewriter._repeat),
    "BatchNormalization": _Rewriter._normalize_by_layer,
    "Gather": _Rewriter._gather_by_slice,
    "ReduceMax": _Rewriter._reduce_by_pool,
}
# These come later, because they must know which tensors the model came quantized with.
_PREPARATIONS: dict[str, Callable[[_Rewriter, ir.Node, Collection[str]], None]] = {
    "AveragePool": _Rewriter._prepare_pool,
    "MatMul": _Rewriter._flatten_product,
    "LSTM": _Rewriter._widen_cell,
}
REWRITTEN_OPS = frozenset({*_DECOMPOSITIONS, *_PREPARATIONS})


def _hard_swish_argument(node: ir.Node) -> ir.Value | None:
    """x, if the node gives x * HardSigmoid(x), or x * Clip(x + 3, 0, 6) / 6."""
    divided = _operand_beside(node, "Div", 6) or _operand_beside(node, "Mul", 1 / 6)
    product = divided.producer() if divided is not None else node
    if product is None or not is_op(product, "Mul") or (divided is not None and sole_reader(divided) is None):
        return None
    for argument, gate in (product.inputs, product.inputs[::-1]):
        maker = gate.producer() if gate is not None else None
        if maker is None:
            continue
        if divided is None and _only_gates_its_input(maker):
            return argument
        if divided is not None and is_op(maker, "Clip") and np.array_equal(clamp_limits(maker) or (), (0, 6)):
            adder = maker.inputs[0].producer() if maker.inputs[0] is not None else None
            if adder is not None and _operand_beside(adder, "Add", 3) is argument:
                return argument
    return None


def _only_gates_its_input(node: ir.Node) -> bool:
    if not is_op(node, "HardSigmoid") or (product := sole_reader(node.outputs[0])) is None:
        return False
    usual = np.allclose([attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)], [1 / 6, 0.5], rtol=1e-5)
    return usual and is_op(product, "Mul") and node.inputs[0] in product.inputs


def _operand_beside(node: ir.Node, op_type: str, number: float) -> ir.Value | None:
    for index in (1, 0)[: 1 if op_type == "Div" else 2] if is_op(node, op_type) else ():
        array = constant(node.inputs[index])
        if array is not None and array.size == 1 and np.allclose(array, number, rtol=1e-5):
            return node.inputs[1 - index]
    return None
