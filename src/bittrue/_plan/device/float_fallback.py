"""Which operators stay float on a device that has float kernels too."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from bittrue._graph.core.access import name_of
from bittrue._graph.core.traits import Kind, Trait, copies_values, has, kind_of
from bittrue._graph.patterns.clamps import clamps_after
from bittrue._graph.patterns.layers import as_layer, is_embedding, weight_values
from bittrue._plan.device.options import float_reason, stays_integer
from bittrue._plan.placement import SKIPPED, is_finite
from bittrue._plan.plan import Fallback, Mode, Placement
from bittrue._plan.rules import NodeSettings
from bittrue._plan.target import WEIGHTS_ONLY

_BESIDE_FLOAT = "beside a float operator, outside the layers"


def float_placements(
    nodes: list[ir.Node], by_node: Mapping[str, NodeSettings], fallbacks: Mapping[str, Fallback], given: Collection[str]
) -> dict[ir.Node, Placement]:
    """The placements of the nodes that do not compute in integer. `given` are the tensors that came quantized."""
    free = [node for node in nodes if not stays_integer(node)]
    reasons = {node: why for node in free if (why := _reason(node, by_node[name_of(node)], fallbacks)) is not None}
    if reasons:
        _spread(nodes, reasons, given)
    return {node: _placement(node, why, by_node[name_of(node)], fallbacks) for node, why in reasons.items()}


def _reason(node: ir.Node, settings: NodeSettings, fallbacks: Mapping[str, Fallback]) -> str | None:
    if settings.skip or (settings.weights.bits is None and weight_values(node)):
        return SKIPPED
    if settings.activations.bits is None:
        return WEIGHTS_ONLY if weight_values(node) and not is_embedding(node) else ""
    if (reason := float_reason(node)) is not None:
        return reason
    results = [value for one in (node, *clamps_after(node.outputs[0])) for value in one.outputs]
    found = (fallbacks.get(name_of(value)) for value in (*node.inputs, *results) if value is not None)
    return next((fallback.reason for fallback in found if fallback and not fallback.wide), None)


def _spread(nodes: list[ir.Node], reasons: dict[ir.Node, str], given: Collection[str]) -> None:
    """Also keep in float what lies between a float operator and an input, an output or another float operator."""

    def producers(node: ir.Node) -> list[ir.Node | None]:
        return [value.producer() for value in node.inputs if value is not None]

    def readers(node: ir.Node) -> list[ir.Node | None]:
        return [reader for value in node.outputs for reader in value.consumers()]

    for order, behind, ahead in ((nodes, producers, readers), (nodes[::-1], readers, producers)):
        anchored: set[ir.Node | None] = set()
        for node in reversed(order):
            is_layer = kind_of(node) in (Kind.LINEAR, Kind.RECURRENT) or weight_values(node)
            if node not in reasons and (is_layer or not anchored.isdisjoint(ahead(node))):
                anchored.add(node)
        for node in order:
            beside = [one in reasons for one in behind(node)]
            is_last = behind is readers and all(beside) and _is_pointwise(node)
            is_bound = stays_integer(node) or all(
                value.name in given for value in (*node.inputs[:1], *node.outputs) if value
            )
            if any(beside) and (node not in anchored or is_last) and not is_bound:
                reasons.setdefault(node, "" if copies_values(node) else _BESIDE_FLOAT)


def _is_pointwise(node: ir.Node) -> bool:
    """Whether it is elementwise, and so can run after the following dequantization, where it rounds nothing."""
    computed = [value for value in node.inputs if value is not None and not value.is_initializer()]
    keeps_shape = len(computed) == 1 and computed[0].shape == node.outputs[0].shape
    return keeps_shape and kind_of(node) in (Kind.ARITHMETIC, Kind.OTHER) and not has(node, Trait.POOLS)


def _placement(node: ir.Node, reason: str, settings: NodeSettings, fallbacks: Mapping[str, Fallback]) -> Placement:
    weights = weight_values(node)
    if reason == SKIPPED or not weights or any(one.name in fallbacks or not is_finite(one) for one in weights):
        return Placement(Mode.FLOAT, reason)
    layer = as_layer(node)
    if settings.activations.format == "dynamic" and layer is not None:
        plain_image = layer.weights.ndim <= 4 and layer.groups == 1 and not layer.is_transposed
        if plain_image and not has(node, Trait.NO_BIAS_INPUT):
            return Placement(Mode.DYNAMIC, by_row=not layer.is_convolution)
        reason = "dynamic ranges serve only dense layers and plain convolutions"
    return Placement(Mode.WEIGHTS, reason)
