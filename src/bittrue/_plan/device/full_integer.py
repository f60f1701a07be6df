"""Placement for full-integer targets: every operator computes in integer, unless float fallback is on."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import takewhile

import onnx_ir as ir

from bittrue._graph.core.access import all_nodes, name_of, sole_reader
from bittrue._graph.core.traits import Kind, Trait, has, kind_of
from bittrue._graph.patterns.clamps import clamps_after
from bittrue._plan.device.float_fallback import float_placements
from bittrue._plan.device.options import DeviceOptions, is_edge
from bittrue._plan.plan import Fallback, Mode, Placement
from bittrue._plan.rules import NodeSettings
from bittrue._plan.target import Target
from bittrue._support.errors import InputError


def behind_cast(port: ir.Value) -> ir.Value:
    """The float tensor behind an input's or output's Cast or edge nodes, or else the port itself.

    The quantized type replaces the port's own type, so the device computes neither the Cast nor those nodes.
    """
    if any(map(is_edge, port.consumers())):
        while edges := [node for node in port.consumers() if is_edge(node)]:
            port = edges[0].outputs[0]
        return port
    cast = sole_reader(port)
    cast = cast if port.is_graph_input() else port.producer()
    if (
        cast is None
        or not has(cast, Trait.CASTS)
        or (inner := cast.outputs[0] if port.is_graph_input() else cast.inputs[0]) is None
    ):
        return port
    return inner if inner.dtype == ir.DataType.FLOAT else port


def place_full_integer(
    model: ir.Model,
    by_node: Mapping[str, NodeSettings],
    target: Target,
    fallbacks: Mapping[str, Fallback],
    given: Collection[str],
) -> dict[str, Placement]:
    """Place every node. A clamp is not fused across a `given` quantizer."""
    absorbed = edge_nodes(model.graph)
    nodes, floats = [node for node in all_nodes(model.graph) if node not in absorbed], dict[ir.Node, Placement]()
    if DeviceOptions.of(model).float_fallback:
        floats = float_placements(nodes, by_node, fallbacks, given)
    else:
        _refuse_float(model, by_node, target, fallbacks)
    placements = {}
    for node in nodes:
        if node in floats:
            placements[name_of(node)] = floats[node]
        elif node not in absorbed:
            clamps = clamps_after(node.outputs[0]) if len(node.outputs) == 1 else []
            fused = list(
                takewhile(lambda one: one not in floats and name_of(one.inputs[0] or one) not in given, clamps)
            )
            absorbed.update(fused)
            placements[name_of(node)] = Placement(Mode.INTEGER, fused=tuple(map(name_of, fused)))
    return placements


def _refuse_float(
    model: ir.Model, by_node: Mapping[str, NodeSettings], target: Target, fallbacks: Mapping[str, Fallback]
) -> None:
    for name, fallback in fallbacks.items():
        if not fallback.wide:
            raise InputError(
                f"{target.name} computes only in integer, but the tensor {name!r} cannot be: {fallback.reason}. "
                "Give samples that suit the model, or cut that part off with --start-at or --stop-at."
            )
    for node in model.graph:
        if (settings := by_node[name_of(node)]).skip or settings.activations.bits is None:
            raise InputError(
                f"{target.name} computes only in integer, so {node.name} cannot stay float or be dynamic. Drop "
                "--skip and those formats; a recipe can give it int16 activations instead."
            )


def widened(
    model: ir.Model, by_node: Mapping[str, NodeSettings], fallbacks: Mapping[str, Fallback]
) -> tuple[dict[str, NodeSettings], set[ir.Node]]:
    """Give int16 activations to the producers of `wide` tensors. Returns the settings, and the joins among them."""
    wide = {name for name, fallback in fallbacks.items() if fallback.wide}
    writers, settings = [node for node in model.graph if wide.intersection(map(name_of, node.outputs))], dict(by_node)
    for name in map(name_of, writers):
        activations = settings[name].activations.model_copy(update={"format": "int16", "min_qsnr": None})
        settings[name] = replace(settings[name], activations=activations)
    return settings, {node for node in writers if kind_of(node) is Kind.JOIN}


def edge_nodes(graph: ir.Graph) -> set[ir.Node | None]:
    ports = [port for port in (*graph.inputs, *graph.outputs) if behind_cast(port) is not port]
    return {port.producer() or sole_reader(port) for port in ports}.union(filter(is_edge, graph))
