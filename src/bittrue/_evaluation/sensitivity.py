"""Find the few tensors that cause most of the noise, by measuring what they alone cost."""

import math
from collections.abc import Iterator

import numpy as np

from bittrue._evaluation.noise import NoiseMeter
from bittrue._plan.plan import Origin, Plan, Role, State
from bittrue._support.arrays import Array
from bittrue._writers.probe import probe

# Narrower formats were chosen for their size, and are noisy everywhere.
_NARROWEST_BITS = 8
# Compensated rounding comes later, and takes about this much from the noise of weights.
WEIGHT_RELIEF_DB = 5.0

Suspect = tuple[str, ...]  # tensors that share a grid, its owner first


def suspects_of(plan: Plan, narrowest_bits: int = _NARROWEST_BITS) -> tuple[tuple[Suspect, ...], tuple[Suspect, ...]]:
    """Activations and weights. Trained quantizers are beyond suspicion."""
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
        tuple(tuple(group) for name, group in groups.items() if name not in weights),
        tuple((name,) for name in groups if name in weights),
    )


class Search:
    """Halve a set until it is harmless or a single suspect. A few fragile tensors cost a few runs each."""

    def __init__(self, state: State, meter: NoiseMeter, suspects: tuple[Suspect, ...], relief_db: float) -> None:
        self._state, self._meter, self._suspects, self._share = state, meter, suspects, 10 ** (-relief_db / 10)
        self._known: dict[tuple[Suspect, ...], Array] = {(): np.zeros(1)}
        self.fragile: list[Suspect] = []

    def remaining(self) -> Array:
        return self._noise(self._suspects)

    def remove_below(self, least_db: float) -> int:
        found = list(self._below(least_db, self._suspects))
        self.fragile += found
        return len(found)

    def _below(self, least_db: float, suspects: tuple[Suspect, ...]) -> Iterator[Suspect]:
        if decibels(self._noise(suspects)) >= least_db:
            return
        if len(suspects) == 1:
            yield suspects[0]
            return
        yield from self._below(least_db, suspects[: len(suspects) // 2])
        yield from self._below(least_db, suspects[len(suspects) // 2 :])

    def _noise(self, suspects: tuple[Suspect, ...]) -> Array:
        suspects = tuple(suspect for suspect in suspects if suspect not in self.fragile)
        if suspects not in self._known:
            model = probe(self._state, [name for suspect in suspects for name in suspect])
            self._known[suspects] = self._share * self._meter.measure(model, "float")
        return self._known[suspects]


def decibels(ratios: Array) -> float:
    """Of the worst output."""
    return -10 * math.log10(max(float(ratios.max()), 1e-30))
