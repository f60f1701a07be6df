"""Sensitivity analysis: what some tensors alone cost at the outputs, with all others left in float."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from bittrue._guard.noise import NoiseMeter, mean_ratios
from bittrue._plan.plan import Origin, Plan, Role, State
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress
from bittrue._writers.onnx.probe import probe

_Key = TypeVar("_Key", bound=Hashable)

# Narrower formats were chosen for their size, and are noisy everywhere.
_NARROWEST_BITS = 8
# Compensated rounding comes later, and takes about this much from the noise of weights (the benchmark's classifiers).
WEIGHT_RELIEF_DB = 5.0
# A set is passed over only if a rough figure clears it by this much. Tried on the MobileNets and GTCRN, which end as
# they do if every set is measured on all samples.
_ROUGH_MARGIN = 1.2

TensorGroup = tuple[str, ...]  # tensors that share quantization parameters, their owner first


def tensor_groups(plan: Plan, narrowest_bits: int = _NARROWEST_BITS) -> tuple[list[TensorGroup], list[TensorGroup]]:
    """Activations and weights. Trained quantizers are not ours to question."""
    groups = {
        name: [name]
        for name, spec in plan.specs.items()
        if spec.origin is Origin.OBSERVED and spec.format.bits >= narrowest_bits
    }
    for name, spec in plan.specs.items():
        if spec.origin is Origin.SHARED and spec.sources[0] in groups:
            groups[spec.sources[0]].append(name)
    weights = {name for name in groups if plan.specs[name].role is Role.WEIGHT}
    return (
        [tuple(group) for name, group in groups.items() if name not in weights],
        [(name,) for name in groups if name in weights],
    )


def scan_each(
    meter: NoiseMeter, probes: Mapping[_Key, Callable[[], ir.Model | None]], progress: Progress, title: str
) -> dict[_Key, float]:
    """The mean noise-signal ratio of each probe: a float graph with one thing quantized, or None for no change."""
    found = {}
    for key, build in progress.track(probes.items(), title, len(probes)) if meter.has_signal else ():
        model = build()
        found[key] = 0.0 if model is None else float(meter.measure(model, "float").mean())
    return found


class Scan:
    """Measures sets of a state's tensors, and remembers each result for the steps that ask next."""

    def __init__(self, state: State, meter: NoiseMeter) -> None:
        self.state, self.meter = state, meter
        self._known: dict[tuple[frozenset[str], bool], Array] = {}

    def noise(self, groups: Sequence[TensorGroup], *, rough: bool = False) -> Array:
        """One ratio for each of the meter's parts. A `rough` one is taken on its first samples only."""
        tensors = [name for group in groups for name in group]
        if not tensors:
            return np.zeros(len(self.meter.parts))
        rough = rough and self.meter.can_be_rough
        if (key := frozenset(tensors), rough) not in self._known:
            ratios = self.meter.by_sample(probe(self.state, tensors), "float", rough=rough)
            self._known[key, True] = mean_ratios(ratios[: self.meter.rough_count])
            self._known[key, rough] = mean_ratios(ratios)
        return self._known[key, rough]


class Bisection:
    """Halve a set until it is harmless or a single group. A few sensitive tensors cost a few runs each.

    Noise is taken to add up, so a second half is measured only where the rest of the whole's might matter.
    """

    def __init__(self, scan: Scan, groups: Sequence[TensorGroup], at: Collection[str], relief_db: float = 0) -> None:
        """Noise counts in the tensors `at`, and less by `relief_db`."""
        self._scan, self._groups = scan, list(groups)
        self._weights = 10 ** (-relief_db / 10) * np.array([name in at for name, _ in scan.meter.parts])
        self.sensitive: list[TensorGroup] = []

    def remaining(self) -> Array:
        """The noise of all that has not been found sensitive."""
        return np.asarray(self._weights * self._scan.noise(self._groups))

    def remove_below(self, least_db: float) -> int:
        """Find the groups that alone leave less than this SQNR, and say how many."""
        bar, exact = 10 ** (-least_db / 10), self.remaining()
        if exact.max() <= bar:
            return 0
        # The first samples may be easier or harder than the rest, and are so for every subset alike.
        rough = self._scan.noise(self._groups, rough=True)
        gain = np.divide(exact, rough, out=self._weights.copy(), where=rough > 0)
        found = list(self._above(bar, self._groups, exact, gain))
        self.sensitive += found
        self._groups = [group for group in self._groups if group not in found]
        return len(found)

    def _above(self, bar: float, groups: list[TensorGroup], noise: Array, gain: Array) -> Iterator[TensorGroup]:
        if noise.max() * _ROUGH_MARGIN <= bar:
            return
        if len(groups) == 1:
            yield from groups if (self._weights * self._scan.noise(groups)).max() > bar else ()
            return
        first, second = groups[: len(groups) // 2], groups[len(groups) // 2 :]
        ahead = gain * self._scan.noise(first, rough=True)
        yield from self._above(bar, first, ahead, gain)
        behind = noise - ahead
        if ahead.max() > 2 * bar:  # the difference of two large figures says little about a small one
            behind = gain * self._scan.noise(second, rough=True)
        yield from self._above(bar, second, behind, gain)


def decibels(ratios: Array) -> float:
    """Of the worst output."""
    return -10 * math.log10(max(float(ratios.max()), 1e-30))
