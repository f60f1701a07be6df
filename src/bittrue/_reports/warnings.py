"""Plain warnings about a result, each with what to do about it."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator

import numpy as np

from bittrue._data.samples import Samples
from bittrue._data.splits import Splits
from bittrue._evaluation.verification import Comparison, Verification
from bittrue._graph.access import all_nodes, name_of
from bittrue._graph.layers import weight_inputs
from bittrue._plan.plan import Mode, State
from bittrue._reports.figures import output_qualities
from bittrue._reports.summary import SampleCounts, Size, Speed
from bittrue._support.errors import counted, listing

_INACCURATE_DB = 15.0
_SMALL_CHANNELS_DB = 6.0
# Rounding differs between kernels, and deep networks amplify that; saturation costs far more.
_KERNEL_LOSS_DB = 3.0
_CLOSE_ENOUGH_DB = 50.0
_SHARE_AGREEING = 0.9
_RANGE_RATIO = 16
_SLOWER = 0.97
_WORTHWHILE_SPEEDUP = 1.05
_WORTHWHILE_SHRINKING = 1.3


def sample_warnings(samples: SampleCounts) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in samples.left_out.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"Left out {counted(len(names), 'sample')} for {reason}: {listing(names, 5)}."
    if samples.calibration and not samples.held_out:
        yield (
            f"Too few samples to hold any out ({samples.calibration}), so the figures come from the calibration "
            "samples and are optimistic. Give about 100, or add --eval."
        )


def preprocessing_warnings(splits: Splits) -> Iterator[str]:
    # A stretch of a stream can well be silent.
    if splits.calibration is None or splits.calibration.links:
        return
    verified = _typical_magnitudes(splits.verification)
    for name, typical in _typical_magnitudes(splits.calibration).items():
        if typical and verified[name] and not 1 / _RANGE_RATIO < typical / verified[name] < _RANGE_RATIO:
            yield (
                f"Input {name!r} typically reaches {typical:.3g} in calibration but {verified[name]:.3g} in "
                "verification. Preprocess both in the same way."
            )


def _typical_magnitudes(samples: Samples) -> dict[str, float]:
    some = samples.select(samples.rows[:: max(1, len(samples) // 9)])
    peaks = defaultdict(list)
    for batch in some.batches():
        for name, array in batch.feeds.items():
            peaks[name].append(float(np.abs(array).max(initial=0)) if array.dtype.kind in "fu" else 0.0)
    return {name: float(np.median(values)) for name, values in peaks.items()}


def verification_warnings(
    state: State, verification: Verification, carried: Collection[str], *, integer_only: bool
) -> Iterator[str]:
    """The error of `carried` state outputs matters only where it shows in the others."""
    if verification.comparison is not None:
        yield from _accuracy_warnings(verification.comparison, carried, integer_only=integer_only)
    yield from kernel_loss_warnings(verification)
    planned = sum(
        state.plan.mode(name_of(node)) in (Mode.INTEGER, Mode.DYNAMIC) and bool(weight_inputs(node))
        for node in all_nodes(state.model.graph)
    )
    if (missing := planned - verification.kernels.integer_layers) > 0:
        yield (
            f"{counted(missing, 'quantized layer')} ran on float kernels. The runtime has integer kernels only "
            "for weights and activations of up to 8 bits."
        )


def kernel_loss_warnings(verification: Verification) -> Iterator[str]:
    for name, (fused, unfused) in verification.fused_and_unfused.items():
        if abs(fused - unfused) > _KERNEL_LOSS_DB and min(fused, unfused) < _CLOSE_ENOUGH_DB:
            yield (
                f"The result differs from its own unfused graph: output {name!r} has {fused:.1f} dB on the "
                f"runtime's fused kernels and {unfused:.1f} dB without them. The first figure holds only on this CPU."
            )
            return


def benefit_warnings(size: Size, speed: Speed | None, *, computes_in_integer: bool) -> Iterator[str]:
    if speed is None or speed.speedup > _WORTHWHILE_SPEEDUP:
        return
    slower = speed.speedup < _SLOWER
    times = f"{speed.quantized_ms:.3g} ms against {speed.float_ms:.3g} ms"
    verdict = f"The result is {'slower' if slower else 'no faster'} than float here: {times}."
    if size.float_bytes < _WORTHWHILE_SHRINKING * size.quantized_bytes:
        yield f"{verdict} It is not much smaller either, so quantization cannot help this model. Keep the float one."
    elif slower and not computes_in_integer:
        yield f"{verdict} Its weights are unpacked as it runs, so it gains only size. For speed: --activations dynamic."
    elif computes_in_integer:
        yield (
            f"{verdict} Integer kernels cannot help this model on this CPU, and it gains only size; "
            "--activations float gives that size at float's speed, with less error."
        )


def _accuracy_warnings(comparison: Comparison, carried: Collection[str], *, integer_only: bool) -> Iterator[str]:
    wider = "use --activations int16" if integer_only else "keep sensitive layers in float with --skip"
    remedy = f"Check the preprocessing, give more typical samples, or {wider}."
    faults = []
    for name, quality in output_qualities(comparison).items():
        if name in carried:
            continue
        decisions = comparison.decisions[name]
        error_margin = 2 * math.sqrt(_SHARE_AGREEING * (1 - _SHARE_AGREEING) / max(decisions, 1))
        if quality.sqnr_db < _INACCURATE_DB:
            faults.append(f"output {name!r} has only {quality.sqnr_db:.1f} dB")
        elif (weak := comparison.weak_energy[name].sqnr_db) < _SMALL_CHANNELS_DB:
            faults.append(
                f"the small channels of output {name!r} have only {weak:.1f} dB, and need an output of their own"
            )
        elif quality.top1_agreement is not None and quality.top1_agreement < _SHARE_AGREEING - error_margin:
            faults.append(f"output {name!r} has only {quality.top1_agreement:.0%} top-1 agreement with float")
    drop = comparison.lost - comparison.gained
    if drop > max(0.01 * comparison.labelled, 2 * math.sqrt(comparison.lost + comparison.gained)):
        faults.append(f"accuracy falls by {100 * drop / comparison.labelled:.1f} points")
    if faults:
        yield f"The result is inaccurate: {listing(faults)}. {remedy}"
    if comparison.labelled:
        chance = 1 / comparison.classes
        spread = math.sqrt(chance * (1 - chance) / comparison.labelled)
        accuracy = comparison.float_correct / comparison.labelled
        if accuracy <= min(chance + max(2 * spread, 0.05), (1 + 2 * chance) / 3):
            yield (
                f"The float model scores {accuracy:.1%}, which is near chance. "
                "Check the labels, their order (--classes) and the preprocessing."
            )
