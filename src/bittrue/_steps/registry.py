"""The steps, in the order in which they run."""

from bittrue._plan.recipe import Recipe
from bittrue._plan.target import Target
from bittrue._steps import (
    bias_correction,
    clipping,
    dynamic,
    mixed_precision,
    mixed_widths,
    outliers,
    per_token,
    rounding,
    type_mix,
    wide_ranges,
)
from bittrue._steps.equalization import cross_layer, smoothing, ssd
from bittrue._steps.reconstruction import step as reconstruction
from bittrue._steps.step import Step

EFFORTS = ("fast", "standard", "max")

# Steps that change the samples, the graph or the placement come first, because the plan is fitted again after them.
STEPS = (
    outliers.STEP,
    wide_ranges.STEP,
    cross_layer.STEP,
    ssd.STEP,
    dynamic.STEP,
    smoothing.STEP,
    per_token.STEP,
    mixed_precision.STEP,
    clipping.STEP,
    type_mix.STEP,
    rounding.STEP,
    mixed_widths.STEP,
    bias_correction.STEP,
    reconstruction.STEP,
)


def chosen_steps(target: Target, recipe: Recipe, effort: str) -> list[Step]:
    """Those that the target allows, and that the recipe or else the effort turns on."""
    allowed = [step for step in STEPS if target.only_steps is None or step.name in target.only_steps]
    return [step for step in allowed if step.is_chosen(recipe, effort)]
