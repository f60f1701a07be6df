"""TFLite's kernels refuse, or overflow on, an output scale that is far smaller than the scales of their inputs."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from bittrue._device.ops.functions import is_table
from bittrue._device.prepare.normalizations import is_rsqrt
from bittrue._graph.core.access import name_of
from bittrue._graph.core.traits import data_inputs, is_op
from bittrue._graph.patterns.layers import as_layer
from bittrue._numerics.formats import QParams, fit_qparams
from bittrue._plan.placement import written_values
from bittrue._plan.plan import Mode, Origin, Plan, State

# Output scale over input scale. LiteRT's default kernels refuse 1 / 256 and less; this leaves a margin.
_MIN_SCALE_RATIO = 1 / 100
_WITHOUT_MULTIPLIER = ("LSTM", "GRU", "RNN", "Gather", "Cast")  # from the input's scale to the output's


def with_minimum_scales(state: State) -> Plan:
    """Raise the output scales that are too small. Only tensors that are zero, or nearly zero, have such scales."""
    plan = state.plan
    owners = {name: plan.owner(name) for name in plan.specs}
    raised: dict[str, QParams] = {}

    def qparams(value: ir.Value, reader: ir.Node) -> QParams:
        override = plan.overrides.get((name_of(value), name_of(reader)))
        return override.fitted if override else raised.get(owners[name_of(value)], plan.specs[name_of(value)].fitted)

    for node in (node for node in state.model.graph if plan.mode(name_of(node)) is Mode.INTEGER):
        if is_table(node) or is_rsqrt(node) or is_op(node, *_WITHOUT_MULTIPLIER):
            continue
        scales = [float(qparams(value, node).scale) for value in data_inputs(node)]
        minimum = math.prod(scales) if is_op(node, "Mul", "MatMul") else max(scales) * _MIN_SCALE_RATIO
        if (layer := as_layer(node)) is not None:
            minimum = scales[0] * float(np.abs(layer.weights).max()) / 127
        for value in written_values(node, plan.nodes[name_of(node)]):
            owner, old = owners[name_of(value)], qparams(value, node)
            if old.scale < minimum and plan.specs[owner].origin is Origin.OBSERVED:
                raised[owner] = fit_qparams(old.format, *old.bounds(), minimum)
    return plan.with_specs(
        {name: replace(plan.specs[name], qparams=raised[owner]) for name, owner in owners.items() if owner in raised}
    )
