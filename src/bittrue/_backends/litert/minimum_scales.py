"""TFLite's kernels refuse, or overflow on, an output step that is far finer than what their inputs can produce."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._graph.access import name_of
from bittrue._graph.layers import as_layer
from bittrue._graph.traits import data_inputs, is_op
from bittrue._numerics.formats import QParams, fit_qparams
from bittrue._plan.placement import written_values
from bittrue._plan.plan import Origin, Plan, State

_FINEST_SHARE = 1 / 100  # of an input's scale. LiteRT's default kernels refuse a ratio of 256 or more


def with_minimum_scales(state: State) -> Plan:
    """This touches tensors that are dead or nearly so."""
    plan = state.plan
    owners = {name: plan.owner(name) for name in plan.specs}
    raised: dict[str, QParams] = {}

    def qparams(value: ir.Value, reader: ir.Node) -> QParams:
        override = plan.overrides.get((name_of(value), name_of(reader)))
        return override.fitted if override else raised.get(owners[name_of(value)], plan.specs[name_of(value)].fitted)

    for node in (node for node in state.model.graph if node.name in plan.nodes):
        scales = [float(qparams(value, node).scale) for value in data_inputs(node)]
        floor = math.prod(scales) if is_op(node, "Mul") else max(scales) * _FINEST_SHARE
        if (layer := as_layer(node)) is not None:
            floor = scales[0] * float(np.abs(layer.weights).max()) / 127
        for value in written_values(node, plan.nodes[name_of(node)]):
            owner, old = owners[name_of(value)], qparams(value, node)
            if old.scale < floor and plan.specs[owner].origin is Origin.OBSERVED:
                raised[owner] = fit_qparams(old.format, *old.bounds(), floor)
    return plan.with_specs(
        {name: replace(plan.specs[name], qparams=raised[owner]) for name, owner in owners.items() if owner in raised}
    )
