"""Search strategies. Each is deterministic given the trials' results, so a search resumes by replay."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

import numpy as np

from bittrue._pipeline.search.bisection import Drops, bisect_path
from bittrue._pipeline.search.space import Space
from bittrue._reports.summary import Trial
from bittrue._support.extras import require
from bittrue._support.process.shared_change import SharedChange
from bittrue._tuning.goal import Goal

Choice = frozenset[int]
Candidate = tuple[Choice, str | None]  # with a range method

_REFINEMENTS = {"latency": 2, "size": 5}  # rounds of bisection, by objective
_SINGLE_UPGRADES = 6  # upgrades that the samplers switch one by one; the rest go in quarters
_BUDGETS = 24  # noise budgets of the strategy milp, from all of the noise to a thousandth
_MOST_DRAWS = 400  # ends a sampler that keeps drawing known trials


@dataclass(frozen=True)
class Search:
    space: Space
    goal: Goal
    allowed_drop: float | None
    first: Trial  # with the user's recipe as it is
    run: Callable[[Sequence[Candidate]], list[Trial]]
    width: int  # trials at once
    seed: int

    def costs(self) -> list[float]:
        return self.space.costs(sized=self.goal.objective == "size")

    def ranked(self) -> list[int]:
        return self.space.ranked(sized=self.goal.objective == "size")

    def is_accurate(self, trial: Trial) -> bool:
        return self.allowed_drop is None or trial.drop <= self.allowed_drop

    def fits(self, size: float) -> bool:
        return self.goal.max_bytes is None or size <= self.goal.max_bytes


def by_sensitivity(search: Search) -> None:
    order = search.ranked()
    _bisect(search, [frozenset(order[:count]) for count in range(len(order) + 1)])


def by_allocation(search: Search) -> None:
    """Bisect over the cheapest choices for a series of noise budgets, each found by an integer program."""
    optimize, space = require("scipy.optimize", "tune", "The strategy milp"), search.space
    noises = np.array([upgrade.noise for upgrade in space.upgrades])
    shares, path = noises / (noises.sum() or 1), {frozenset[int](), space.unchanged, frozenset(range(len(noises)))}
    for left in np.geomspace(1, 1e-3, _BUDGETS) if noises.any() else ():
        enough = optimize.LinearConstraint(shares, 1 - left)
        solved = optimize.milp(
            search.costs(), constraints=enough, integrality=np.ones(len(shares)), bounds=optimize.Bounds(0, 1)
        )
        path |= {frozenset(np.flatnonzero(solved.x > 0.5).tolist())} if solved.success else set()
    _bisect(search, sorted(path, key=lambda choice: (-space.noise(choice), len(choice))))


def _bisect(search: Search, path: list[Choice]) -> None:
    """`path` leads from cheap to precise. What exceeds the size budget is cut off."""
    space = search.space
    path = [choice for choice in path if search.fits(search.first.bytes + space.added_bytes(choice))] or path[:1]
    noises = np.array([space.noise(choice) for choice in path])

    def run(places: Sequence[int]) -> dict[int, Trial]:
        return dict(zip(places, search.run([(path[at], None) for at in places]), strict=True))

    start = path.index(space.unchanged) if space.unchanged in path else len(path) - 1
    trials = {start: search.first} if path[start] == space.unchanged and not space.ranges[0] else run([start])
    while not search.fits(trials[start].bytes) and start:  # the estimate was too low
        start -= 1
        trials = run([start])
    if search.allowed_drop is not None:
        bisect_path(
            noises,
            _drops(trials),
            lambda places: _drops(run(places)),
            search.allowed_drop,
            refinements=_REFINEMENTS[search.goal.objective],
            width=search.width,
            may_go_back=search.goal.objective == "size",
        )


def _drops(trials: dict[int, Trial]) -> Drops:
    return {at: trial.drop for at, trial in trials.items()}


def _groups(search: Search) -> list[list[int]]:
    upgrades = search.space.upgrades
    noisiest = sorted(range(len(upgrades)), key=lambda at: -upgrades[at].noise)[:_SINGLE_UPGRADES]
    rest = [at for at in search.ranked() if at not in noisiest]
    return [*([at] for at in noisiest), *(part.tolist() for part in np.array_split(rest, 4) if len(part))]


def _run_in_batches(search: Search, candidates: Iterator[Candidate]) -> None:
    while batch := list(islice(candidates, search.width)):
        search.run(batch)


def exhaustively(search: Search) -> None:
    """Try every combination, the fewest changes first."""
    groups = _groups(search)
    choices = (
        frozenset(at for group in chosen for at in group)
        for count in range(len(groups) + 1)
        for chosen in combinations(groups, count)
    )
    _run_in_batches(
        search, ((choice ^ search.space.unchanged, method) for choice in choices for method in search.space.ranges)
    )


def at_random(search: Search) -> None:
    groups, rng = _groups(search), np.random.default_rng(search.seed)

    def draw() -> Candidate:
        share = rng.random()
        return frozenset(at for group in groups if rng.random() < share for at in group), str(
            rng.choice(search.space.ranges)
        )

    _run_in_batches(search, (draw() for _ in range(_MOST_DRAWS)))


@contextmanager
def _quiet_optuna() -> Iterator[None]:
    level = (logger := logging.getLogger("optuna")).level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


_QUIET_OPTUNA = SharedChange(_quiet_optuna)


def _with_optuna(sampler: str, search: Search) -> None:
    optuna, groups, costs = require("optuna", "tune", "This strategy"), _groups(search), search.costs()

    def candidate(asked: Any) -> Candidate:
        choice = frozenset(
            at for number, group in enumerate(groups) if asked.suggest_int(f"group {number}", 0, 1) for at in group
        )
        return choice, asked.suggest_categorical("range", search.space.ranges)

    with _QUIET_OPTUNA:
        study = optuna.create_study(sampler=getattr(optuna.samplers, sampler)(seed=search.seed, n_startup_trials=5))
        for _ in range(_MOST_DRAWS // search.width):
            asked = [study.ask() for _ in range(search.width)]
            candidates = list(map(candidate, asked))
            for one, (choice, _), trial in zip(asked, candidates, search.run(candidates), strict=True):
                # Any miss is worse than any cost, and a near one better than a far one.
                excess = 0 if search.is_accurate(trial) else 2 - (search.allowed_drop or 0) / trial.drop
                study.tell(
                    one,
                    sum(costs[at] for at in choice) / (sum(costs) or 1) + excess + 2 * (not search.fits(trial.bytes)),
                )
            if len({tuple(one.params.values()) for one in study.trials}) * 4 < len(study.trials):
                return  # it only repeats itself


STRATEGIES: dict[str, Callable[[Search], None]] = {
    "sensitivity": by_sensitivity,
    "milp": by_allocation,
    "tpe": lambda search: _with_optuna("TPESampler", search),
    "gp": lambda search: _with_optuna("GPSampler", search),
    "random": at_random,
    "exhaustive": exhaustively,
}
NEEDS = {
    "milp": [("scipy", "tune")],
    "tpe": [("optuna", "tune")],
    "gp": [("optuna", "tune"), ("scipy", "tune"), ("torch", "torch")],
}
