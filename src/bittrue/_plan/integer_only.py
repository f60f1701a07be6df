"""Placement for targets that have no float: every operator computes in integer, or the model is refused."""

from collections.abc import Collection, Mapping
from itertools import takewhile

import onnx_ir as ir

from bittrue._graph.access import name_of, sole_reader
from bittrue._graph.clamps import clamps_after
from bittrue._graph.traits import Trait, has
from bittrue._plan.plan import Fallback, Mode, Placement
from bittrue._plan.rules import NodeSettings
from bittrue._plan.target import Target
from bittrue._support.errors import InputError


def behind_cast(port: ir.Value) -> ir.Value:
    """Integers take the place of an input's or output's own type, so a Cast at the edge is not needed."""
    cast = sole_reader(port) if port.is_graph_input() else port.producer()
    if (
        cast is None
        or not has(cast, Trait.CASTS)
        or (inner := cast.outputs[0] if port.is_graph_input() else cast.inputs[0]) is None
    ):
        return port
    return inner if inner.dtype == ir.DataType.FLOAT else port


def place_all(
    model: ir.Model,
    by_node: Mapping[str, NodeSettings],
    target: Target,
    fallbacks: Mapping[str, Fallback],
    given: Collection[str],
) -> dict[str, Placement]:
    """A clamp does not fuse across a `given` quantizer."""
    for name, fallback in fallbacks.items():
        raise InputError(
            f"{target.name} computes only in integer, but the tensor {name!r} cannot be: {fallback.reason}. "
            "Give samples that suit the model, or cut that part off."
        )
    placements, absorbed = {}, edge_casts(model.graph)
    for node in model.graph:
        settings = by_node[name_of(node)]
        if settings.skip or settings.activations.bits is None:
            raise InputError(
                f"{target.name} computes only in integer, so {node.name} cannot stay float or be dynamic. Drop "
                "--skip and those formats; a recipe can give it int16 activations instead."
            )
        if node not in absorbed:
            clamps = clamps_after(node.outputs[0]) if len(node.outputs) == 1 else []
            fused = list(takewhile(lambda clamp: name_of(clamp.inputs[0] or clamp) not in given, clamps))
            absorbed.update(fused)
            placements[name_of(node)] = Placement(Mode.INTEGER, fused=tuple(map(name_of, fused)))
    return placements


def edge_casts(graph: ir.Graph) -> set[ir.Node | None]:
    ports = [port for port in (*graph.inputs, *graph.outputs) if behind_cast(port) is not port]
    return {port.producer() or sole_reader(port) for port in ports}
