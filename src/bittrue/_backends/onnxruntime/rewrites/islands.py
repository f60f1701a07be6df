"""Rewrite operators without an integer kernel, which would be float islands, as convolutions that have one."""

import numpy as np
import onnx_ir as ir

from bittrue._graph.canonical.folding import batch_norm_as_affine, per_channel
from bittrue._graph.core.access import all_nodes, attribute, constant, name_of, rank_of, reads, sole_reader
from bittrue._graph.core.editing import Editor, absorb, become, prune, remember
from bittrue._graph.core.traits import Trait, has, is_op
from bittrue._graph.patterns.channel_routes import size_along
from bittrue._graph.patterns.layers import as_layer
from bittrue._plan.recipe import Recipe
from bittrue._plan.rules import resolve_rules
from bittrue._support.arrays import Array

_FEWEST_CHANNELS = 8  # with fewer, the depthwise kernel is slower than the float operator
_LARGEST_DENSIFIED = 1 << 14  # weights of a grouped convolution, with the zeros; it bounds what the file grows by


def without_float_islands(canonical: ir.Model, recipe: Recipe, kernel_bits: int) -> ir.Model:
    """Only operators of pictures between two convolutions change, and only where the recipe wants integers."""
    has_islands = any(is_op(node, *_REWRITES) for node in _between_convolutions(canonical.graph))
    if not has_islands or recipe.steps.ssd.enabled:  # that step needs plain pairs of layers
        return canonical
    model = canonical.clone()
    editor, settings = Editor(model), resolve_rules(model, recipe)
    for node in _between_convolutions(model.graph):
        if node.graph is None:  # absorbed by an earlier one
            continue
        own, source = settings[name_of(node)], node.inputs[0]
        is_integer = not own.skip and 0 < (own.activations.bits or 0) <= kernel_bits and own.weights.bits == kernel_bits
        is_picture = source is not None and rank_of(source) == 4 and source.dtype == ir.DataType.FLOAT
        channels = size_along(source, -3) or 0 if is_picture else 0
        if is_op(node, *_REWRITES) and is_integer and channels >= _FEWEST_CHANNELS:
            _REWRITES[node.op_type](editor, node, channels)
    prune(model.graph)
    return model


def _between_convolutions(graph: ir.Graph) -> list[ir.Node]:
    """None in a model that was trained with quantizers, which keeps the ones that it has."""
    layers = {node for node in graph if has(node, Trait.CONVOLVES) and as_layer(node)}
    after, before = set[ir.Value](), set[ir.Value]()
    for node in graph:
        after.update(node.outputs if node in layers or not after.isdisjoint(reads(node)) else ())
    for node in reversed(graph):
        before.update(reads(node) if node in layers or not before.isdisjoint(node.outputs) else ())
    if any(has(node, Trait.DEQUANTIZES) for node in all_nodes(graph)):
        return []
    return [node for node in graph if node.inputs and node.inputs[0] in after and not before.isdisjoint(node.outputs)]


def _batch_norm(editor: Editor, node: ir.Node, channels: int) -> None:
    if (affine := batch_norm_as_affine(node, channels)) is not None and np.isfinite(affine).all():
        become(node, "Conv", node.inputs[0], *_one_tap(editor, node, *affine))
        node.attributes.add(ir.AttrInt64("group", channels))


def _prelu(editor: Editor, node: ir.Node, channels: int) -> None:
    """As x + relu((slope - 1) x). A slope over 1 needs x + (1 - slope) relu(-x)."""
    source, slopes = node.inputs[0], per_channel(constant(node.inputs[1]), 4, 1, channels)
    if source is None or slopes is None or not np.isfinite(slopes).all():
        return
    if (slopes == slopes[0]).all():
        become(node, "LeakyRelu", source)
        node.attributes.add(ir.AttrFloat32("alpha", float(slopes[0])))
        return

    def scaled(value: ir.Value, factors: Array) -> ir.Value:
        return _insert(editor, node, "Conv", value, *_one_tap(editor, node, factors, 0 * factors), group=channels)

    rest = _insert(editor, node, "Relu", scaled(source, -np.abs(slopes - 1)))
    become(node, "Add", source, rest if (slopes <= 1).all() else scaled(rest, np.sign(1 - slopes)))


def _channel_shuffle(editor: Editor, split: ir.Node, channels: int) -> None:
    """Fold Reshape, Transpose and Reshape into the convolution before them, which then has one group."""
    source, swap = split.inputs[0], sole_reader(split.outputs[0])
    join = sole_reader(swap.outputs[0]) if swap and [*attribute(swap, "perm", ())] == [0, 2, 1, 3, 4] else None
    if source is None or swap is None or join is None or not is_op(join, "Reshape") or sole_reader(source) is None:
        return
    before, parts, after = (tuple(value.shape or ())[1:] for value in (source, split.outputs[0], join.outputs[0]))
    rectifier = source.producer() if is_op(source.producer(), "Relu") else None
    written = rectifier.inputs[0] if rectifier else source
    layer = as_layer(written.producer()) if written is not None and sole_reader(written) else None
    if layer is None or layer.is_transposed or not all(isinstance(size, int) for size in (*before, *parts)):
        return
    is_large = layer.groups > 1 and layer.weights.size * layer.groups > _LARGEST_DENSIFIED
    if is_large or layer.is_depthwise or before != after or parts[2:] != before[1:]:
        return
    order = np.arange(channels).reshape(np.array(parts[:2])).T.ravel()
    blocks = layer.weights.reshape(layer.groups, -1, *layer.weights.shape[1:])
    dense = np.einsum("goi...,gh->gohi...", blocks, np.eye(layer.groups, dtype=np.float32))
    editor.set_input(layer.node, 1, dense.reshape(channels, -1, *blocks.shape[3:])[order], f"{layer.name}_weight")
    editor.set_input(layer.node, 2, np.asarray(constant(layer.bias))[order], f"{layer.name}_bias")
    layer.node.attributes.pop("group", None)
    for node in (split, swap, join):
        absorb(rectifier or layer.node, node)


def _one_tap(editor: Editor, node: ir.Node, factors: Array, offsets: Array) -> list[ir.Value]:
    arrays = {"weight": factors.reshape(-1, 1, 1, 1), "bias": offsets}
    return [editor.constant(f"{node.name}_{name}", array.astype(np.float32)) for name, array in arrays.items()]


def _insert(editor: Editor, anchor: ir.Node, op_type: str, *inputs: ir.Value, **attributes: object) -> ir.Value:
    """A part of `anchor`, which a recipe can select by that name."""
    anchor.prepend(node := editor.node(op_type, inputs, f"{anchor.name}_{op_type.lower()}", **attributes))
    remember(node, anchor)
    node.outputs[0].type, node.outputs[0].shape = inputs[0].type, inputs[0].shape
    return node.outputs[0]


_REWRITES = {"BatchNormalization": _batch_norm, "PRelu": _prelu, "Reshape": _channel_shuffle}
