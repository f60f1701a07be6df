"""Measure a candidate graph's noise-to-signal ratio against float references that are computed once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.session import FunctionRunner, Optimization, Runner
from bittrue._execution.streams import Stream
from bittrue._execution.taps import Taps
from bittrue._graph.patterns.layers import vocabularies
from bittrue._graph.patterns.watched_tensors import picked_row_counts
from bittrue._guard.row_matching import in_float_order, listed_rows
from bittrue._numerics.channel_groups import spread_mask, weak_channels
from bittrue._support.arrays import Array, Tensors
from bittrue._support.process.threads import parallel_map

_Value = TypeVar("_Value")

_KEPT_VALUES = 4096  # of a tensor in each sample, which gives its noise within about 0.1 dB
_MASK_SAMPLES = 4  # on which channel groups of different magnitude are told apart
_ROUGH_SHARE = 3  # a rough measurement runs one batch in this many
# A nearly silent sample is measured against this share of the mean energy, or it alone would decide. Heuristic.
_QUIETEST_SHARE = 0.1
_RESHAPED = -1.0  # stands for the ratio of an output whose shape changed
_MOST_RESHAPED = 0.75  # if more of the samples change shape, the signal counts as lost; heuristic

_Part = tuple[str, bool]  # a tensor's name, and whether these are its weak channels


@dataclass(frozen=True)
class Stage:
    """The guard's record of one step. Errors are noise-to-signal ratios."""

    name: str
    error_before: float
    error_after: float | None  # None if the step found nothing to change
    kept: bool
    seconds: float
    out_of_time: bool = False  # the time budget ended before the step did
    judged_by: str = "noise"  # or the name of the task's metric that decided
    samples: int = 0  # on which it was judged


class OutputHook(NamedTuple):
    """A callback that gets these outputs of each batch that a meter runs. It may be called from any thread."""

    outputs: Sequence[str]
    call: Callable[[Batch, Tensors], None]


@dataclass(frozen=True)
class _FloatOutput:
    shape: tuple[int, ...]
    positions: Array
    values: Array

    @property
    def power(self) -> float:
        return float(np.square(self.values).mean())

    def ratio(self, array: Array | None, floor: float) -> float:
        """The noise-to-signal ratio of `array`. One that is missing or not finite counts as a total loss."""
        if array is not None and array.shape != self.shape:
            return _RESHAPED
        actual = np.full(1, np.nan) if array is None else array.ravel()[self.positions]
        noise = float(np.square(actual - self.values).mean()) if np.isfinite(actual).all() else self.power
        return noise / max(self.power, floor)


class NoiseMeter:
    """Measures the noise-to-signal ratio of the watched tensors for each batch, at seeded positions.

    A tensor with two channel groups of different magnitude counts as two parts, so that the weak one is not overlooked.
    """

    def __init__(
        self, model: ir.Model, watched: Sequence[str], samples: Samples, seed: int, hook: OutputHook | None = None
    ) -> None:
        self.model, self.watched, self._samples = model, list(watched), samples
        self._vocabularies = vocabularies(model)
        self._listed: dict[int, Tensors] = {}  # the float tensors whose rows can change places
        row_counts = picked_row_counts(model)
        taps = self._taps(model, "float", hook)
        first = dict(self._map(taps, samples.few(_MASK_SAMPLES), lambda batch, found: (batch.rows, found), hook))
        masks = {name: weak_channels([found[name] for found in first.values() if name in found]) for name in watched}

        def remember(batch: Batch, found: Tensors) -> tuple[int, dict[_Part, _FloatOutput]]:
            self._listed[batch.rows[0]] = listed_rows(found, row_counts)
            rng = np.random.default_rng([seed, batch.rows[0]])
            return batch.rows[0], dict(_references(found, masks, rng))

        self._references = dict(self._map(taps, samples, remember, hook, {} if samples.is_stream else first))
        powers = _by_part([{part: ref.power for part, ref in found.items()} for found in self._references.values()])
        self._floors = {part: _QUIETEST_SHARE * np.mean(values) for part, values in powers.items() if any(values)}
        # A stream's error comes in rare bursts, so every frame is needed.
        self.rough_count = len(self._references) if samples.is_stream else -(-len(self._references) // _ROUGH_SHARE)

    def measure(self, model: ir.Model, optimization: Optimization = "all") -> Array:
        """The mean ratio of each of `parts`."""
        return mean_ratios(self.by_sample(model, optimization))

    def by_sample(
        self,
        model: ir.Model | Runner,
        optimization: Optimization,
        *,
        rough: bool = False,
        hook: OutputHook | None = None,
    ) -> Array:
        """Ratios as [batch, part], NaN where a batch lacks a part. `rough` takes the first `rough_count` batches."""

        def compare(batch: Batch, found: Tensors) -> list[float]:
            references, found = self._references[batch.rows[0]], in_float_order(found, self._listed[batch.rows[0]])
            return [
                references[part].ratio(found.get(part[0]), floor) if part in references else np.nan
                for part, floor in self._floors.items()
            ]

        samples = next(self._samples.shards(self.rough_count)) if rough else self._samples
        ratios = np.array(list(self._map(self._taps(model, optimization, hook), samples, compare, hook)))
        # A predicted length, such as a phoneme's, can round differently. A few such samples are skipped.
        reshaped = ratios == _RESHAPED
        return np.where(reshaped, np.where(reshaped.mean(axis=0) > _MOST_RESHAPED, 1.0, np.nan), ratios)

    @property
    def parts(self) -> list[_Part]:
        """The parts that are not always zero in the float model."""
        return list(self._floors)

    @property
    def can_be_rough(self) -> bool:
        return self.rough_count < len(self._references)

    @property
    def has_signal(self) -> bool:
        return bool(self._floors)

    def _taps(self, model: ir.Model | Runner, optimization: Optimization, hook: OutputHook | None) -> Runner:
        """A runner that returns the watched tensors. A given runner must do so already."""
        if not isinstance(model, ir.Model):
            return model
        taps = Taps(model, [*self.watched, *self._samples.state_outputs, *(hook.outputs if hook else ())], optimization)
        return FunctionRunner(lambda feeds: {name: found[-1] for name, found in taps.run(feeds).items() if found})

    def _map(
        self,
        taps: Runner,
        samples: Samples,
        work: Callable[[Batch, Tensors], _Value],
        hook: OutputHook | None,
        known: Mapping[tuple[int, ...], Tensors] | None = None,
    ) -> Iterator[_Value]:
        """Call `work` on each batch's watched tensors. Those of the `known` batches are not computed again."""

        def watch(stream: Stream, batch: Batch) -> Tensors:
            if known and batch.rows in known:
                return known[batch.rows]
            found = run_batch(stream.runner(batch), batch)
            if hook is not None:
                hook.call(batch, {name: found[name] for name in hook.outputs if name in found})
            return {
                name: self._centred(batch.trim(batch.unpadded(found[name])))
                for name in self.watched
                if isinstance(found.get(name), np.ndarray)
            }

        def over(stretch: Samples) -> list[_Value]:
            stream = Stream(taps.run, stretch)
            return [work(batch, watch(stream, batch)) for batch in stretch.batches()]

        return chain.from_iterable(parallel_map(over, samples.stretches()))

    def _centred(self, array: Array) -> Array:
        """Subtract the mean from a language model's logits, since softmax ignores their large common offset."""
        is_logits = array.ndim and array.size and array.shape[-1] in self._vocabularies and array.dtype.kind == "f"
        return array - array.mean(axis=-1, keepdims=True) if is_logits else array


def mean_ratios(by_sample: Array) -> Array:
    return np.asarray(np.nansum(by_sample, axis=0) / np.maximum(np.count_nonzero(~np.isnan(by_sample), axis=0), 1))


def _by_part(samples: Sequence[Mapping[_Part, float]]) -> dict[_Part, list[float]]:
    values = defaultdict(list)
    for sample in samples:
        for part, value in sample.items():
            values[part].append(value)
    return values


def _references(
    tensors: Tensors, masks: Mapping[str, Array | None], rng: np.random.Generator
) -> Iterator[tuple[_Part, _FloatOutput]]:
    for name, array in tensors.items():
        if array.dtype.kind not in "iuf":
            continue
        for weak in (False, True):
            positions = np.flatnonzero(np.isfinite(array) & (spread_mask(masks[name], array) == weak))
            if len(positions) > _KEPT_VALUES:
                positions = rng.choice(positions, _KEPT_VALUES)
            if len(positions):
                yield (name, weak), _FloatOutput(array.shape, positions, array.ravel()[positions].astype(np.float64))
