"""One model of the verdict's benchmark, and how its runs are measured."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.pages import Row

DEFAULT_RUN: dict = {}


def formats(weights: str, activations: str, effort: str = "fast") -> dict:
    return {"weights": weights, "activations": activations, "effort": effort}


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
    was_fitted: bool = False  # whether the estimate's form or constants were chosen on this model
    written: str = "written.onnx"


def measure(case: Case, folder: Path) -> Iterator[Row]:
    import bittrue

    before = case.score(case.model)
    shown = (lambda loss: f"{loss:.2f} dB") if case.in_decibels else (lambda loss: f"{100 * loss:.1f}%")
    for number, run in enumerate(case.runs):
        result = bittrue.quantize(case.model, case.data, **case.options, **run)
        result.export(path := folder / case.written, force=True)
        after, summary = case.score(path), result.summary
        outputs = [output for output in summary.outputs.values() if output.task]
        worst = max(outputs, key=lambda output: output.loss.value if output.loss else -1)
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
            "Lost": shown(before - after if case.in_decibels else 1 - after / before),
        }
