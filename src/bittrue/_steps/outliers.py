"""Pick out the samples that would stretch every range for themselves."""

from dataclasses import replace

import onnx_ir as ir

from bittrue._calibration.outliers import ordinary_limits, outlier_rows, sample_peaks
from bittrue._data.splits import Splits
from bittrue._graph.access import name_of, reads
from bittrue._graph.layers import as_layer
from bittrue._graph.traits import Kind, kind_of
from bittrue._plan.plan import Mode, Plan, State
from bittrue._plan.specs import make_plan
from bittrue._steps.context import Context
from bittrue._steps.fitting import fit_plan
from bittrue._steps.step import Step

_OUTLIER = "values far beyond those of all other samples"


def find_outliers(model: ir.Model, splits: Splits, context: Context) -> tuple[dict[int, str], Splits]:
    """The outliers among the calibration samples, and splits whose verification samples have none.

    Verification samples are held to the calibration samples' limits. Those of --eval are the user's choice, and stay.
    """
    calibration, ratio = splits.calibration, context.recipe.steps.outliers.ratio
    assert calibration is not None
    if not (tensors := _first_quantized(model, context)):
        return {}, splits
    peaks = sample_peaks(model, tensors, calibration)
    limits = ordinary_limits(peaks, ratio)
    if splits.held_out and splits.verification.columns is calibration.columns:
        verification = splits.verification
        rows = outlier_rows(verification, sample_peaks(model, tensors, verification), limits, ratio)
        names = dict.fromkeys(map(verification.name, rows), _OUTLIER)
        splits = replace(splits, verification=verification.without(rows), left_out=splits.left_out | names)
    return dict.fromkeys(outlier_rows(calibration, peaks, limits, ratio), _OUTLIER), splits


def _first_quantized(model: ir.Model, context: Context) -> list[str]:
    """Where samples enter the integer part. That is after any scaling that the model does itself."""
    plan = make_plan(model, context.terms, {})
    first: list[ir.Value] = []
    later: set[ir.Value] = set()
    for node in model.graph:
        layer = as_layer(node) if plan.mode(name_of(node)) is Mode.INTEGER else None
        if layer is not None and layer.input not in later:
            first.append(layer.input)
        if layer is not None or (kind_of(node) is not Kind.SHAPE and not later.isdisjoint(reads(node))):
            later.update(node.outputs)
    return list(dict.fromkeys(map(name_of, first)))


def _calibrate_again(state: State, context: Context) -> State:
    return fit_plan(State(state.model, Plan()), context)


STEP = Step(
    "outliers",
    "Leaving out outliers",
    _calibrate_again,
    ("standard", "max"),
    screen=find_outliers,
    once_per_search=True,
)
