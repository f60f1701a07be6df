"""Sensitivity analysis: the output noise that some tensors cause when all others are left in float."""

import math
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import onnx_ir as ir

from bittrue._guard.noise import NoiseMeter, mean_ratios
from bittrue._numerics.metrics import noise_ratio
from bittrue._plan.plan import Origin, Plan, Role, State
from bittrue._support.arrays import Array
from bittrue._support.process.progress import Progress
from bittrue._writers.onnx.probe import probe

_Key = TypeVar("_Key", bound=Hashable)

_NARROWEST_BITS = 8  # narrower formats were chosen for their size, and are noisy everywhere
# The later step `rounding` removes about this much of the weights' noise, as seen on the benchmark's classifiers.
ROUNDING_GAIN_DB = 5.0
# A set is skipped only if its rough noise is this many times under the threshold. With that margin, the MobileNets and
# GTCRN end as they do if every set is measured on all samples.
_ROUGH_MARGIN = 1.2

TensorGroup = tuple[str, ...]  # tensors that share quantization parameters, their owner first


def tensor_groups(plan: Plan, narrowest_bits: int = _NARROWEST_BITS) -> tuple[list[TensorGroup], list[TensorGroup]]:
    """The groups of activations and of weights whose parameters were calibrated, and not trained or fixed."""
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


class SensitivityScan:
    """Measures the output noise of sets of a state's tensors, and caches the results for later steps."""

    def __init__(self, state: State, meter: NoiseMeter) -> None:
        self.state, self.meter = state, meter
        self._known: dict[tuple[frozenset[str], bool], Array] = {}

    def noise(self, groups: Sequence[TensorGroup], *, rough: bool = False) -> Array:
        """One ratio for each of the meter's parts. A `rough` one uses only its first samples."""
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
    """Finds sensitive tensor groups by binary search, at a few runs of the model for each.

    Noise is assumed to be additive, so a second half is measured only where subtraction is too inexact.
    """

    def __init__(
        self, scan: SensitivityScan, groups: Sequence[TensorGroup], at: Collection[str], discount_db: float = 0
    ) -> None:
        """Noise is measured at the tensors `at`, and discounted by `discount_db`."""
        self._scan, self._groups = scan, list(groups)
        self._weights = noise_ratio(discount_db) * np.array([name in at for name, _ in scan.meter.parts])
        self.sensitive: list[TensorGroup] = []

    def remaining(self) -> Array:
        """The noise of the groups that have not been found sensitive."""
        return np.asarray(self._weights * self._scan.noise(self._groups))

    def remove_below(self, least_db: float) -> int:
        """Move the groups that alone give less than this SQNR to `sensitive`, and return their number."""
        limit, exact = noise_ratio(least_db), self.remaining()
        if exact.max() <= limit:
            return 0
        # Corrects rough measurements: the first samples are assumed to be equally untypical for every subset.
        rough = self._scan.noise(self._groups, rough=True)
        gain = np.divide(exact, rough, out=self._weights.copy(), where=rough > 0)
        found = list(self._above(limit, self._groups, exact, gain))
        self.sensitive += found
        self._groups = [group for group in self._groups if group not in found]
        return len(found)

    def _above(self, limit: float, groups: list[TensorGroup], noise: Array, gain: Array) -> Iterator[TensorGroup]:
        if noise.max() * _ROUGH_MARGIN <= limit:
            return
        if len(groups) == 1:
            yield from groups if (self._weights * self._scan.noise(groups)).max() > limit else ()
            return
        first, second = groups[: len(groups) // 2], groups[len(groups) // 2 :]
        ahead = gain * self._scan.noise(first, rough=True)
        yield from self._above(limit, first, ahead, gain)
        behind = noise - ahead
        if ahead.max() > 2 * limit:  # the difference of two large figures says little about a small one
            behind = gain * self._scan.noise(second, rough=True)
        yield from self._above(limit, second, behind, gain)


def worst_sqnr(ratios: Array) -> float:
    """The SQNR of the worst part."""
    return -10 * math.log10(max(float(ratios.max()), 1e-30))
