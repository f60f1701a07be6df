"""Limit a tensor's calibrated range to where the activation function after it is not saturated."""

from functools import cached_property

import numpy as np

from bittrue._graph.core.access import name_of, sole_reader, values_by_name
from bittrue._graph.core.traits import Trait, has
from bittrue._graph.patterns.activations import Interval, distinguishable_range
from bittrue._graph.patterns.clamps import is_rectifier
from bittrue._graph.patterns.coupled_channels import channel_axes
from bittrue._numerics.statistics import TensorStatistics
from bittrue._plan.plan import State
from bittrue._support.arrays import Array

# Weights of the clipping errors of an operand of a sum that a ReLU follows. Clipped peaks share their sign, so pooling
# does not average them out. They gain 1.5 dB on ResNet-50 and 0.7 on ResNet-18, as do values 3 times as far from 1.
_TROUGH_COST, _PEAK_COST = 0.2, 3.0
_LEAST_ACTIVITY = 0.02  # floor for the share of values that the ReLU passes; heuristic


class Saturation:
    def __init__(self, state: State) -> None:
        self._state, self._values = state, values_by_name(state.model)

    def statistics(self, tensor: str) -> TensorStatistics:
        seen, limits = self._state.statistics.tensors[tensor], self.limits(tensor)
        return seen if limits is None else seen.clipped(*limits)

    def limits(self, tensor: str) -> Interval | None:
        """The limits, per tensor or per channel. None unless the tensor has an `mse` range and exceeds them."""
        specs, seen = self._state.plan.specs, self._state.statistics.tensors.get(tensor)
        if seen is None or tensor not in specs or specs[self._state.plan.owner(tensor)].method.name != "mse":
            return None
        low, high = distinguishable_range(
            self._values[tensor], lambda value: specs[name_of(value)].format.bits if value.name in specs else None
        )
        low = low.ravel() if self._is_by_channel(low, tensor) else low.min()
        high = high.ravel() if self._is_by_channel(high, tensor) else high.max()
        # Values that all lie in one tail give small results, which get a fine scale of their own.
        lowest, highest = seen.extremes
        low, high = low + min(highest, 0), high + max(lowest, 0)
        # The zero point is rounded, and the last code must not fall short of the end.
        step = (min(highest, high.max()) - max(lowest, low.min())) / 2 ** specs[tensor].format.bits
        low, high = np.asarray(low - step), np.asarray(high + step)
        return (low, high) if (seen.low < low).any() or (seen.high > high).any() else None

    def clipping_costs(self, tensor: str) -> tuple[float, float]:
        """The weights of clipping at the bottom and the top. A ReLU after a residual sum passes mainly peaks."""
        adder = sole_reader(self._values[tensor])
        rectifier = sole_reader(adder.outputs[0]) if adder is not None and has(adder, Trait.ADDS) else None
        if rectifier is None or not is_rectifier(rectifier):
            return 1, 1
        if (seen := self._state.statistics.tensors.get(name_of(rectifier.outputs[0]))) is None:
            return 1, 1
        passed = int(seen.histogram.counts.sum())
        return _TROUGH_COST, _PEAK_COST / max(passed / max(passed + seen.histogram.zeros, 1), _LEAST_ACTIVITY)

    def _is_by_channel(self, end: Array, tensor: str) -> bool:
        if not 1 < end.size == len(self._state.statistics.tensors[tensor].low):
            return False
        axis = self._axes.get(tensor)
        return axis is not None and end.ndim >= -axis and end.shape[axis] == end.size

    @cached_property
    def _axes(self) -> dict[str, int]:
        return channel_axes(self._state.model)
