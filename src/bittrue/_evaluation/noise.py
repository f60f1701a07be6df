"""The noise-signal ratio of a candidate graph, against float references that are computed once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._data.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.session import Optimization
from bittrue._execution.streams import Stream
from bittrue._execution.taps import Taps
from bittrue._graph.layers import vocabularies
from bittrue._numerics.channel_groups import spread_mask, weak_channels
from bittrue._support.arrays import Array, Tensors
from bittrue._support.progress import Progress

_KEPT_VALUES = 4096
# A nearly silent sample is measured against this share of the mean energy, or it alone would decide.
_QUIETEST_SHARE = 0.1

_Part = tuple[str, bool]  # a tensor's name, and whether these are its weak channels


@dataclass(frozen=True)
class Stage:
    """What the guard saw of one step. Errors are noise-signal ratios."""

    name: str
    error_before: float
    error_after: float | None  # None if the step found nothing to change
    kept: bool
    seconds: float


@dataclass(frozen=True)
class _Reference:
    shape: tuple[int, ...]
    positions: Array
    values: Array

    @property
    def power(self) -> float:
        return float(np.square(self.values).mean())

    def noise_power(self, array: Array | None) -> float:
        """An output of another shape, or one that is no longer finite, has lost its whole signal."""
        if array is None or array.shape != self.shape:
            return self.power
        actual = array.ravel()[self.positions]
        return float(np.square(actual - self.values).mean()) if np.isfinite(actual).all() else self.power


class NoiseMeter:
    """The ratio is taken for each sample and then averaged.

    A tensor whose channels fall into two unlike magnitudes counts as two, so that the weak ones are not overlooked.
    """

    def __init__(self, model: ir.Model, watched: Sequence[str], samples: Samples, seed: int) -> None:
        self.watched, self._samples = list(watched), samples
        self._vocabularies = vocabularies(model)
        run = self._runner(model, "float")
        first = [run(batch) for batch in samples.few(4).batches()]
        masks = {name: weak_channels([found[name] for found in first if name in found]) for name in watched}

        def remember(batch: Batch) -> tuple[int, dict[_Part, _Reference]]:
            rng = np.random.default_rng([seed, batch.rows[0]])
            return batch.rows[0], dict(_references(run(batch), masks, rng))

        self._references = dict(samples.map(remember, Progress(), ""))
        powers = _gathered([{part: ref.power for part, ref in found.items()} for found in self._references.values()])
        self._floors = {part: _QUIETEST_SHARE * np.mean(values) for part, values in powers.items() if any(values)}

    def measure(self, model: ir.Model, optimization: Optimization = "all") -> Array:
        """One ratio for each watched tensor or part of one. None where the float model gave no signal."""
        run = self._runner(model, optimization)

        def compare(batch: Batch) -> dict[_Part, float]:
            found = run(batch)
            return {
                part: reference.noise_power(found.get(part[0])) / max(reference.power, self._floors[part])
                for part, reference in self._references[batch.rows[0]].items()
                if part in self._floors
            }

        ratios = _gathered(list(self._samples.map(compare, Progress(), "")))
        return np.array([np.mean(ratios[part]) for part in self._floors])

    @property
    def parts(self) -> int:
        return len(self._floors)

    @property
    def has_signal(self) -> bool:
        return bool(self._floors)

    def _runner(self, model: ir.Model, optimization: Optimization) -> Callable[[Batch], Tensors]:
        taps = Taps(model, [*self.watched, *self._samples.links], optimization)
        stream = Stream(
            lambda feeds: {name: found[-1] for name, found in taps.run(feeds).items() if found}, self._samples
        )

        def run(batch: Batch) -> Tensors:
            found = run_batch(stream.runner(batch), batch)
            return {
                name: self._centred(batch.trim(batch.unpadded(found[name])))
                for name in self.watched
                if isinstance(found.get(name), np.ndarray)
            }

        return run

    def _centred(self, array: Array) -> Array:
        """A language model's scores share a large offset, which no softmax sees."""
        scores_words = array.ndim and array.size and array.shape[-1] in self._vocabularies and array.dtype.kind == "f"
        return array - array.mean(axis=-1, keepdims=True) if scores_words else array


def _gathered(samples: Sequence[Mapping[_Part, float]]) -> dict[_Part, list[float]]:
    values = defaultdict(list)
    for sample in samples:
        for part, value in sample.items():
            values[part].append(value)
    return values


def _references(
    tensors: Tensors, masks: Mapping[str, Array | None], rng: np.random.Generator
) -> Iterator[tuple[_Part, _Reference]]:
    for name, array in tensors.items():
        if array.dtype.kind not in "iuf":
            continue
        for weak in (False, True):
            positions = np.flatnonzero(np.isfinite(array) & (spread_mask(masks[name], array) == weak))
            if len(positions) > _KEPT_VALUES:
                positions = rng.choice(positions, _KEPT_VALUES)
            if len(positions):
                yield (name, weak), _Reference(array.shape, positions, array.ravel()[positions].astype(np.float64))
