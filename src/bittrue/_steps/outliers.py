"""Find outlier samples, whose peaks would inflate the calibrated ranges, and try calibrating without them."""

from itertools import compress

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.splits import Splits, with_loud_rows
from bittrue._fitting.calibration.outliers import above_a_gap, above_a_quantile, sample_peaks
from bittrue._fitting.context import Context
from bittrue._fitting.plan import fit_plan
from bittrue._graph.core.access import name_of, reads
from bittrue._graph.core.traits import Kind, kind_of
from bittrue._graph.patterns.layers import as_layer
from bittrue._plan.plan import Mode, Plan, State
from bittrue._plan.specs import make_plan
from bittrue._steps.step import Step
from bittrue._support.arrays import Array

# Both are heuristic shares of the samples. A recipe may drop only rare outliers, and in a stream, more than that are
# its signal. Otherwise, outliers may be up to half of the samples.
_RARE_SHARE, _LARGEST_SHARE = 0.15, 0.5


def find_loud_samples(model: ir.Model, splits: Splits, context: Context) -> Splits:
    """Mark the outliers in the splits. This uses peaks in the float model only, so no held-out error leaks in."""
    calibration, verification, settings = splits.calibration, splits.fitting_verification, context.recipe.steps.outliers
    if calibration is None or not (tensors := _first_quantized(model, context)):
        return splits
    peaks = [sample_peaks(model, tensors, part) for part in (calibration, verification)[: 1 + splits.held_out]]

    def are_loud(peaks: Array) -> Array:
        if settings.enabled or calibration.is_stream:
            return above_a_gap(peaks, settings.ratio, _RARE_SHARE)
        apart = above_a_gap(peaks, settings.ratio, _LARGEST_SHARE)
        return apart if apart.any() else above_a_quantile(peaks, settings.ratio, _RARE_SHARE)

    loud = are_loud(np.concatenate(peaks))
    if splits.has_own_evaluation:  # which must not decide what is loud among the calibration samples
        loud[: len(calibration)] = are_loud(peaks[0])
    parts = zip((calibration, verification), np.split(loud, [len(calibration)]), strict=True)
    return with_loud_rows(splits, *(list(compress(part.rows, mask)) for part, mask in parts))


def _first_quantized(model: ir.Model, context: Context) -> list[str]:
    """The inputs and outputs of the first integer layers, which come after any scaling that the model does itself.

    The outputs are included because an outlier may lie in a small feature, or in a pattern of them.
    """
    plan = make_plan(model, context.constraints, {})
    first: list[ir.Value] = []
    later: set[ir.Value] = set()
    for node in model.graph:
        layer = as_layer(node) if plan.mode(name_of(node)) is Mode.INTEGER else None
        if layer is not None and layer.input not in later:
            first += layer.input, layer.output
        if layer is not None or (kind_of(node) is not Kind.SHAPE and not later.isdisjoint(reads(node))):
            later.update(node.outputs)
    return list(dict.fromkeys(map(name_of, first)))


def _calibrate_again(state: State, context: Context) -> State:
    return fit_plan(State(state.model, Plan(fallbacks=state.plan.fallbacks)), context)


STEP = Step(
    "outliers",
    "Trying ranges without outliers",
    _calibrate_again,
    ("standard", "max"),
    drops_loud_samples=True,
    once_per_search=True,
)
