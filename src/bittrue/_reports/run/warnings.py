"""Plain warnings about a result, each with what to do about it."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bittrue._data.samples.samples import Samples
from bittrue._data.samples.splits import Splits
from bittrue._graph.core.access import all_nodes, name_of
from bittrue._graph.patterns.layers import is_embedding, weight_inputs
from bittrue._plan.plan import Mode, Role, State
from bittrue._reports.run.verdict import Verdict
from bittrue._reports.summary import SampleCounts, Size, Speed
from bittrue._support.errors import counted, listing
from bittrue._verification.judging import Judgement
from bittrue._verification.verdict import Finding
from bittrue._verification.verification import Verification

# Rounding differs between kernels, and deep networks amplify that; saturation costs far more.
_KERNEL_LOSS_DB = 3.0
_CLOSE_ENOUGH_DB = 50.0  # an error of 0.3% in amplitude, under which differences between kernels do not matter
_RANGE_RATIO = 16  # the geometric middle between 1, for equal preprocessing, and 255, for a missing divisor
_SLOWER = 0.97  # speedups from here to _WORTHWHILE_SPEEDUP are reported as no change
_WORTHWHILE_SPEEDUP = 1.05
_WORTHWHILE_SHRINKING = 1.3  # of the file's size


def sample_warnings(samples: SampleCounts) -> Iterator[str]:
    by_reason = defaultdict(list)
    for name, reason in samples.left_out.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        yield f"Left out {counted(len(names), 'sample')} for {reason}: {listing(names, 5)}."
    if samples.loud:
        yield (
            f"{counted(len(samples.loud), 'sample')} with values far beyond those of the others: "
            f"{listing(samples.loud, 5)}. The result has to serve both kinds, which can cost speed or accuracy. If "
            "they are faults, remove them, or give a recipe with `outliers = true` under [steps]."
        )
    if samples.shared:
        yield (
            f"{samples.shared:,} of the {counted(samples.verification, 'sample')} of --eval are also in --data, so "
            "they were not held out, and the figures are optimistic. Give other samples, or leave --eval out."
        )
    elif samples.calibration and not samples.held_out:
        yield (
            f"Too few samples to hold any out ({samples.calibration}), so the figures come from the calibration "
            "samples and are optimistic. Give about 100, or add --eval."
        )


def preprocessing_warnings(splits: Splits) -> Iterator[str]:
    # A stretch of a stream can well be silent.
    if splits.calibration is None or splits.calibration.is_stream:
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


def verification_warnings(state: State, verification: Verification) -> Iterator[str]:
    if verification.judgement is not None:
        yield from float_model_warnings(verification.judgement)
    if state.plan.specs:  # else the file is the user's own model, kernel for kernel
        yield from kernel_loss_warnings(verification)
    planned = sum(
        state.plan.mode(name_of(node)) in (Mode.INTEGER, Mode.DYNAMIC)
        and bool(weight_inputs(node))
        and not is_embedding(node)
        for node in all_nodes(state.model.graph)
    )
    if (missing := planned - verification.kernels.integer_layers) > 0:
        is_wide = any(spec.format.bits > 8 and spec.role is not Role.BIAS for spec in state.plan.specs.values())
        cause = "has integer kernels only for weights and activations of up to 8 bits" if is_wide else "chose those"
        yield f"{counted(missing, 'quantized layer')} ran on float kernels. The runtime {cause}."


def kernel_loss_warnings(verification: Verification) -> Iterator[str]:
    for name, (fused, unfused) in verification.fused_and_unfused.items():
        if abs(fused - unfused) > _KERNEL_LOSS_DB and min(fused, unfused) < _CLOSE_ENOUGH_DB:
            yield (
                f"The result differs from its own unfused graph: output {name!r} has {fused:.1f} dB on the "
                f"runtime's fused kernels and {unfused:.1f} dB without them. The first figure holds only on this CPU."
            )
            return


def benefit_warnings(size: Size, speed: Speed | None, *, computes_in_integer: bool) -> Iterator[str]:
    if speed is None or max(speed.speedup, (speed.decoding or speed).speedup) > _WORTHWHILE_SPEEDUP:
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
            f"{verdict} With these formats it gains only size on this CPU; --activations float gives that size at "
            "float's speed, with less error."
        )


def verdict_warnings(finding: Finding, verdict: Verdict) -> Iterator[str]:
    """Repeat a bad verdict as a warning, which shows even without the summary. Too few samples have their own."""
    if verdict.grade in ("degraded", "broken"):
        yield f"The result is inaccurate: {finding.text.removesuffix(finding.threshold)}."
    elif finding.grade == "unknown" and not finding.needs_samples:
        yield f"The result was not judged: {finding.text}."


def float_model_warnings(judgement: Judgement) -> Iterator[str]:
    """Warn of signs that the samples or labels are wrong for the float model itself."""
    first, labelled = judgement.first[0], judgement.labelled
    if labelled is None and first.batch.labels is not None and first.batch.labels.dtype.hasobject:
        yield (
            "The labels were not used, since they fit no output that could be decoded. "
            "Check --task. Boxes also need a model that applies its own anchors."
        )
    outputs = [run.wanted for run in judgement.first]
    for judge in judgement.judges:
        if warning := judge.task.float_model_warning(first.batch, outputs, judge.labelled):
            yield warning
