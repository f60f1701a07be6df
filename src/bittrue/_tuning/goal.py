"""The goal of a search, and the ranking of trials by it."""

import math
from dataclasses import dataclass, replace
from typing import Self

from bittrue._reports.summary import Trial
from bittrue._support.errors import InputError, suggest
from bittrue._support.sizes import parse_bytes
from bittrue._tuning.metrics import LOSS, TuningMetric
from bittrue._verification.max_drop import MaxDrop

OBJECTIVES = ("latency", "size")


@dataclass(frozen=True)
class Goal:
    drop: MaxDrop | None
    max_bytes: int | None
    objective: str
    is_stated: bool = True

    @classmethod
    def parse(cls, max_drop: str | float | None, max_size: str | int | None, objective: str) -> Self:
        """By default the goal is a good verdict, or a drop of 1% if the metric is not the task's own."""
        if objective not in OBJECTIVES:
            raise InputError(f"There is no objective {objective!r}. {suggest(objective, OBJECTIVES)}")
        size = None
        if max_size is not None:
            try:
                size = parse_bytes(max_size)
            except ValueError as error:
                raise InputError(f"The size cannot be {max_size!r}. Give bytes, as in 500000 or 500kB.") from error
        return cls(
            None if size and max_drop is None else MaxDrop.parse(max_drop), size, objective, max_drop is not None
        )

    @property
    def max_drop(self) -> MaxDrop:
        return self.drop or MaxDrop()

    def allowed_drop(self, baseline: float, metric: TuningMetric) -> float | None:
        """The absolute drop to allow. A task's own metric is already relative, and the loss a multiple of the drop."""
        if self.drop is None:
            return None
        if metric.name == LOSS:
            return 1.0
        if metric.good_drop is not None:
            return self.drop.number if self.is_stated else metric.good_drop
        return self.drop.number * (abs(baseline) if self.drop.form == "relative" else 1)

    def judged(self, trial: Trial, allowed_drop: float | None) -> Trial:
        """The trial, with `meets_goal` set."""
        accurate = allowed_drop is None or trial.drop <= allowed_drop
        return replace(trial, meets_goal=accurate and trial.bytes <= (self.max_bytes or math.inf))

    def rank(self, trial: Trial, allowed_drop: float | None) -> tuple[float, ...]:
        """A sort key for judged trials: the cheapest that meets the goal first, and else the nearest."""
        if not trial.meets_goal or allowed_drop is None:
            excess = max(trial.bytes - (self.max_bytes or math.inf), 0)
            return not trial.meets_goal, excess, trial.drop, -(trial.sqnr_db or 0)
        # A simulated device has no measured latency, so the number of changes stands in.
        changes = len(trial.recipe.get("rule", ())) + ("steps" in trial.recipe)
        cost = trial.bytes if self.objective == "size" else trial.latency_ms or changes
        return 0, cost, trial.drop, -(trial.sqnr_db or 0)
