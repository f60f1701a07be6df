"""The description of a step: its function, and when and how an effort runs it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from bittrue._data.samples.splits import Splits
from bittrue._fitting.context import Context
from bittrue._guard.noise import NoiseMeter
from bittrue._plan.plan import State
from bittrue._plan.recipe import Recipe
from bittrue._plan.step_settings import StepSettings


@dataclass(frozen=True)
class Step:
    name: str  # in summaries, and as the key of its settings in a recipe
    title: str  # shown as progress
    run: Callable[[State, Context], State]  # returns the same state if there is nothing to change
    efforts: tuple[str, ...]  # those that run it by default
    applies: Callable[[ir.Model, Context], bool] = lambda model, context: True
    # Whether its settings turn it on or off. None leaves that to the effort.
    switch: Callable[[StepSettings], bool | None] = lambda settings: settings.enabled
    check: Callable[[Context], None] = lambda context: None  # raises, before any work, if a dependency is missing
    enough_db: Callable[[Context, NoiseMeter], float] = lambda context, meter: np.inf  # it is skipped above this SQNR
    drops_loud_samples: bool = False  # it calibrates without the outlier samples, as do later steps if it is kept
    # Adjusts the effort's initial state and samples, before the first plan is fitted.
    start: Callable[[State, Splits, Context], tuple[State, Splits]] = lambda state, splits, context: (state, splits)
    second_chance: "SecondChance | None" = None
    keeps_time_budget: bool = False  # the time budget applies to this step alone, which schedules its work by it
    scans: bool = False  # it runs the model dozens of times, for a sensitivity analysis
    once_per_search: bool = False  # `tune` runs it once for all trials

    def is_chosen(self, recipe: Recipe, effort: str) -> bool:
        wanted = self.switch(getattr(recipe.steps, self.name))
        return effort in self.efforts if wanted is None else wanted


@dataclass(frozen=True)
class SecondChance:
    """Retry a rolled-back result together with a later step, which may make up for its loss."""

    name: str  # of the joint stage
    partner: Step
    # Whether to try, given the present state and the rejected one, each with its error.
    is_promising: Callable[[tuple[State, float], tuple[State, float], NoiseMeter], bool]
