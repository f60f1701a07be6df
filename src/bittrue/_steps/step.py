"""The record by which a step tells the effort's loop all that it needs to know."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.splits import Splits
from bittrue._fitting.context import Context
from bittrue._guard.noise import NoiseMeter
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe, StepSettings


@dataclass(frozen=True)
class Step:
    name: str  # of its stage in a summary, and of its table of settings in a recipe
    title: str  # while it runs
    run: Callable[[State, Context], State]  # gives the same state if there is nothing to change
    efforts: tuple[str, ...]  # that run it unless the recipe says otherwise
    applies: Callable[[ir.Model, Context], bool] = lambda model, context: True
    # Whether the recipe wants it, given its settings. None leaves that to the effort.
    switch: Callable[[StepSettings], bool | None] = lambda settings: settings.enabled
    # Fails, before any work is done, if something that it needs is missing.
    check: Callable[[Context], None] = lambda context: None
    # A model with this SQNR need not pay for the step.
    enough_db: Callable[[Context, NoiseMeter], float] = lambda context, meter: np.inf
    # `run` gets a context without the loud samples, and so do the later steps if the guard keeps its result.
    drops_loud_samples: bool = False
    # Gives the state that the effort starts from, before its plan is fitted, and the samples that this needs.
    start: Callable[[State, Splits, Context], tuple[State, Splits]] = lambda state, splits, context: (state, splits)
    second_chance: "SecondChance | None" = None
    keeps_time_budget: bool = False  # the budget is then for this step alone, which spreads it over its work
    once_per_search: bool = False  # `tune` runs it for the start that all trials share, and not again

    def is_chosen(self, recipe: Recipe, effort: str) -> bool:
        wanted = self.switch(getattr(recipe.steps, self.name))
        return effort in self.efforts if wanted is None else wanted


@dataclass(frozen=True)
class SecondChance:
    """A step's result that was rolled back is judged once more, together with a later step."""

    name: str  # of the joint stage
    partner: Step
    # Whether to try, given the present state and the rejected one, each with its error.
    is_promising: Callable[[tuple[State, float], tuple[State, float], NoiseMeter], bool]
