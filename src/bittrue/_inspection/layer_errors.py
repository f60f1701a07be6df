"""Per-layer errors: the cumulative error at each layer, and the output error with only that layer quantized."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from bittrue._data.samples.samples import Batch, Samples
from bittrue._execution.running import run_batch
from bittrue._execution.taps import Taps
from bittrue._graph.core.access import name_of
from bittrue._graph.patterns.watched_tensors import before_softmax, smooth_outputs
from bittrue._guard.noise import NoiseMeter
from bittrue._guard.sensitivity import scan_each
from bittrue._inspection.pairing import LayerPair, Pairing
from bittrue._numerics.metrics import Energy
from bittrue._support.arrays import Array, Tensors
from bittrue._support.process.progress import Progress

_ROW_VALUES = 1 << 15  # of a tensor in each sample; a larger one is strided
_KEPT_VALUES = 1 << 15  # of each tensor in all, for its histogram
# The sensitivities of all layers together cost about this many passes over the data.
_PASSES, _FEWEST_SAMPLES = 3, 6


@dataclass(frozen=True)
class LayerError:
    pair: LayerPair
    energy: Energy
    cosine: float
    clipped: float | None  # the share of values beyond the quantized range
    own: float | None  # the noise-signal ratio at the outputs
    values: Array  # [(float, quantized), value]: a sample of each


def layer_errors(
    pairing: Pairing, samples: Samples, adapt: Callable[[Tensors], Tensors], progress: Progress
) -> list[LayerError]:
    """`adapt` turns the float graph's feeds into the quantized graph's."""
    pairs = pairing.pairs
    exact = Taps(pairing.reference, [name_of(pair.result) for pair in pairs])
    rounded = Taps(pairing.quantized, [pair.counterpart for pair in pairs], pairing.optimization)

    def compare_batch(batch: Batch) -> dict[str, tuple[Array, Array]]:
        wanted, actual = run_batch(exact.run, batch), run_batch(lambda feeds: rounded.run(adapt(dict(feeds))), batch)
        rng, found = np.random.default_rng(batch.rows[0]), {}
        for pair in pairs:
            ours, theirs = wanted[name_of(pair.result)], actual[pair.counterpart]
            if ours and theirs and ours[0].size == theirs[0].size > 0:
                found[pair.layer.name] = _sums(pair, ours[0], theirs[0], _KEPT_VALUES // len(samples) + 1, rng)
        return found

    sums: dict[str, Array] = {}
    kept: dict[str, list[Array]] = {}
    for found in samples.map(compare_batch, progress, "Comparing"):
        for name, (totals, values) in found.items():
            sums[name] = sums.get(name, 0) + totals
            kept.setdefault(name, []).append(values)
    pairs = [pair for pair in pairs if pair.layer.name in sums]
    gains = {name_of(pair.result): _gains(sums[pair.layer.name]) for pair in pairs if pair.rescaled}
    own = _sensitivities(pairing, pairs, gains, samples, progress)
    errors = []
    for pair in pairs:
        name, gain = pair.layer.name, gains.get(name_of(pair.result))
        errors.append(_error(pair, sums[name], np.concatenate(kept[name], axis=1), gain, own.get(name)))
    return errors


def _sums(pair: LayerPair, wanted: Array, actual: Array, quota: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Per-channel sums of squares and products, and a random sample of (float, quantized, channel)."""
    channels, (low, high) = pair.layer.output_channels, pair.limits
    actual = actual.reshape(wanted.shape)
    if np.isfinite(low).any() or np.isfinite(high).any():  # some tools quantize before the activation
        actual = actual.clip(low, high)
    step = (wanted.size // _ROW_VALUES) | 1
    ours, theirs, is_cut = (
        np.nan_to_num(
            np.moveaxis(array, pair.layer.channel_axis, 0).reshape(channels, -1)[:, ::step].astype(float),
            posinf=0,
            neginf=0,
        )
        for array in (wanted, actual, pair.is_harmlessly_clipped(wanted, actual))
    )
    ours, theirs, counted = ours * (1 - is_cut), theirs * (1 - is_cut), np.flatnonzero(is_cut == 0)
    chosen = rng.choice(counted, min(quota, len(counted)), replace=False)
    values = np.stack([ours.ravel()[chosen], theirs.ravel()[chosen], chosen // ours.shape[1]]).astype(np.float32)
    return np.stack([np.vecdot(ours, ours), np.vecdot(ours, theirs), np.vecdot(theirs, theirs)]), values


def _gains(sums: Array) -> Array:
    return np.asarray(np.sqrt(np.divide(sums[2], sums[0], out=np.ones(sums.shape[1]), where=sums[0] * sums[2] > 0)))


def _error(pair: LayerPair, sums: Array, values: Array, gains: Array | None, own: float | None) -> LayerError:
    """One layer's error, with the float values rescaled by `gains` to match the quantized graph."""
    gains = np.ones(sums.shape[1]) if gains is None else gains
    signal, shared, theirs = (float(part.sum()) for part in (sums[0] * gains**2, sums[1] * gains, sums[2]))
    both, clipped = np.stack([values[0] * gains[values[2].astype(int)], values[1]]), None
    if pair.qparams is not None:
        low, high = pair.qparams.bounds()
        clipped = float(np.mean((both[0] < low - pair.qparams.scale / 2) | (both[0] > high + pair.qparams.scale / 2)))
    cosine = shared / (signal * theirs) ** 0.5 if signal * theirs else float(signal == theirs)
    return LayerError(pair, Energy(signal, max(signal - 2 * shared + theirs, 0)), cosine, clipped, own, both)


def _sensitivities(
    pairing: Pairing, pairs: list[LayerPair], gains: Mapping[str, Array], samples: Samples, progress: Progress
) -> dict[str, float]:
    count = max(_FEWEST_SAMPLES, _PASSES * len(samples) // max(len(pairs), 1))
    some = samples.few(count) if samples.is_stream else samples.select(samples.rows[:: max(1, len(samples) // count)])
    watched = before_softmax(pairing.reference, smooth_outputs(pairing.reference, samples.state_outputs))
    probes = {pair.layer.name: partial(pairing.isolate, pair, gains) for pair in pairs}
    return scan_each(NoiseMeter(pairing.reference, watched, some, 0), probes, progress, "Isolating layers")
