"""The goal of a search, and the ranking of trials by it."""

import math
import re
from dataclasses import dataclass, replace
from typing import Self

from bittrue._reports.summary import Trial
from bittrue._support.errors import InputError, suggest
from bittrue._support.sizes import parse_bytes

OBJECTIVES = ("latency", "size")
_NUMBER = r"\s*([0-9]*\.?[0-9]+(?:e[-+]?[0-9]+)?)\s*"


@dataclass(frozen=True)
class Goal:
    drop: float | None
    relative: bool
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
        if max_drop is None:
            return cls(None if size else 0.01, True, size, objective, is_stated=False)
        if (found := re.fullmatch(f"{_NUMBER}(%|db|)", str(max_drop).lower().strip())) is None:
            raise InputError(
                f"The drop cannot be {max_drop!r}. Give a relative one such as 1%, or an absolute one such as 0.01."
            )
        number = float(found[1])
        return cls(
            {"%": number / 100, "db": 10 ** (-number / 10), "": number}[found[2]], found[2] == "%", size, objective
        )

    def allowed_drop(self, baseline: float, good_drop: float | None) -> float | None:
        """The absolute drop to allow. `good_drop` is given for a task's own metric, which is already relative."""
        if self.drop is None:
            return None
        if good_drop is not None:
            return self.drop if self.is_stated else good_drop
        return self.drop * (abs(baseline) if self.relative else 1)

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
