"""Analytic bias correction: cancel the mean error that rounding a layer's weights causes."""

from dataclasses import replace

import numpy as np

from bittrue._fitting.weights import ACCUMULATOR_LIMIT
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.layers import Layer
from bittrue._numerics.statistics import Statistics
from bittrue._plan.plan import Plan
from bittrue._support.arrays import Array
from bittrue._support.files.mapping import release


def with_estimated_bias(plan: Plan, layer: Layer, statistics: Statistics, input_error: Array | None = None) -> Plan:
    """Correct a bias by the weights' rounding error times the mean input patch. This needs no pass over the data.

    `input_error` is the float graph's mean patch minus the quantized graph's.
    """
    spec, patch = plan.specs[name_of(layer.weight)], statistics.patches.get(layer.name)
    if layer.bias is None or spec.codes is None or patch is None:
        return plan
    rounded = spec.fitted.dequantize(spec.codes)
    shift = layer.to_matrix(layer.weights - rounded) @ patch.value.astype(np.float32)[..., None]
    if input_error is not None:
        shift += layer.to_matrix(rounded) @ input_error[..., None]
    release(layer.weights)
    return with_correction(plan, layer, shift.ravel())


def with_correction(plan: Plan, layer: Layer, shift: Array) -> Plan:
    """Set the correction of a layer's bias, limited to what the accumulator has room for."""
    assert layer.bias is not None
    if (bias := plan.specs.get(name_of(layer.bias))) is not None:
        room = bias.fitted.scale.astype(np.float64) * ACCUMULATOR_LIMIT / 2
        shift = np.clip(shift, -room, room)
    return replace(plan, corrections={**plan.corrections, name_of(layer.bias): shift.astype(np.float32)})
