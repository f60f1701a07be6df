"""One model of the verdict's benchmark, and how its runs are measured."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

from benchmarks.pages import Row
from benchmarks.scoring import open_session

DEFAULT_RUN: dict = {}


def formats(weights: str, activations: str, effort: str = "fast") -> dict:
    return {"weights": weights, "activations": activations, "effort": effort}


def runs_of(*names: str) -> tuple[dict, ...]:
    """Each is `default`, or the formats of weights and activations, and the effort unless that is fast."""
    return tuple(DEFAULT_RUN if name == "default" else formats(*name.split()) for name in names)


def outputs(model: Path, inputs: np.ndarray, which: int = 0) -> np.ndarray:
    session = open_session(model)
    return np.concatenate([session.run(None, {session.get_inputs()[0].name: one[None]})[which] for one in inputs])


def networks() -> ModuleType:
    """PyTorch is slow to import, and the list of cases does not need it."""
    return import_module("benchmarks.verdicts.small_networks")


@dataclass(frozen=True)
class Case:
    title: str
    model: Path
    data: object  # about 100 samples, without labels
    score: Callable[[Path], float]  # of a model file against labels, without Bittrue; higher is better
    score_name: str
    runs: tuple[dict, ...]  # the options of each
    options: dict = field(default_factory=dict)  # of all runs
    in_decibels: bool = False
    lower_is_better: bool = False
    was_fitted: bool = False  # whether the estimate's form or constants were chosen on this model
    written: str = "written.onnx"

    def lost(self, before: float, after: float) -> float:
        if self.in_decibels:
            return before - after
        return after / before - 1 if self.lower_is_better else 1 - after / before


def measure(case: Case, folder: Path) -> Iterator[Row]:
    import bittrue

    before = case.score(case.model)
    shown = (lambda loss: f"{loss:.2f} dB") if case.in_decibels else (lambda loss: f"{100 * loss:.1f}%")
    for number, run in enumerate(case.runs):
        result = bittrue.quantize(case.model, case.data, **case.options, **run)
        result.export(path := folder / case.written, force=True)
        after, summary = case.score(path), result.summary
        outputs = [output for output in summary.outputs.values() if output.task]
        worst = outputs[-1]  # of a folder, that is the generated text
        loss, metric = worst.loss, worst.metric
        name = f"{run['weights']} x {run['activations']}, {run['effort']}" if "weights" in run else "default"
        yield {
            "Model": "" if number else case.title + " (fitted)" * case.was_fitted,
            "Task": "" if number else worst.task,
            "Float": "" if number else f"{case.score_name} {before:.3f}",
            "Run": name,
            "Verdict": summary.verdict,
            "Told": shown(loss.value) if loss else f"{metric.name} {metric.value:.3g}" if metric else "",
            "Interval": f"{shown(loss.low)} to {shown(loss.high)}" if loss else "",
            "Lost": shown(case.lost(before, after)),
            "Kept by the search": next((one.change for one in summary.search if one.kept), ""),
        }
