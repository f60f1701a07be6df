"""What each step of the standard effort adds, found by leaving it out."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import bittrue
from benchmarks import scoring
from benchmarks.devices import TINY, tiny_samples
from benchmarks.interpreters import LiteRt
from benchmarks.pages import Row
from benchmarks.preparation import prepare
from benchmarks.subjects import CORPUS

STEPS = (
    "outliers",
    "equalization",
    "dynamic",
    "smoothing",
    "per_token",
    "care",
    "clipping",
    "rounding",
    "bias_correction",
)
VARIANTS = {
    **{step: {step: {"measured": False} if step == "bias_correction" else False} for step in STEPS},
    "with ssd": {"ssd": True},
}
Score = tuple[float, set[str]]  # decibels, and the steps that were kept
MODELS = ["resnet18", "mobilenet-v2", "mobilenet-v1", "fastestdet", "gtcrn", "silero", "distilbert", "dscnn", "cases"]


def gains_by_step(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    written = folder / "model.onnx"
    if name == "cases":
        cases = sorted((CORPUS.parent / "cases").glob("*/model.onnx"))
        gains = [_gains(partial(_case, case, written=written)) for case in cases]
        largest = {column: max(found[column] for found in gains) for column in VARIANTS}
        yield _row(
            f"{len(cases)} hard cases: worst, and largest gain",
            {"standard": min(found["standard"] for found in gains), **largest},
        )
        return
    if name in TINY:
        yield _row(f"{TINY[name][0]} for LiteRT", _gains(partial(_tiny, name, written=folder / "model.tflite")))
        return
    subject = prepare(name)
    wanted = scoring.first_outputs(subject, subject.model)

    def decibels(steps: dict) -> Score:
        kept = _write(
            subject.model, subject.calibration, steps, written, state=subject.state or None, **subject.preprocessing
        )
        return scoring.sqnr_db(wanted, scoring.first_outputs(subject, written)), kept

    yield _row(subject.title, _gains(decibels))


def _write(model: Path, data: object, steps: dict, written: Path, **options: object) -> set[str]:
    """Gives the steps that were kept."""
    result = bittrue.quantize(model, data, recipe={"steps": steps}, **options)
    result.export(written)
    kept = {stage.name for stage in result.summary.stages if stage.kept}
    return kept | ({"equalization", "rounding"} if "equalized_rounding" in kept else set())


def _gains(decibels: Callable[[dict], Score]) -> dict[str, float]:
    """Leaving out a step that was not kept changes nothing."""
    standard, kept = decibels({})
    changes = {
        name: decibels(steps)[0] - standard if name in kept or name not in STEPS else 0
        for name, steps in VARIANTS.items()
    }
    return {"standard": standard} | {name: -change if name in STEPS else change for name, change in changes.items()}


def _row(title: str, gains: dict[str, float]) -> Row:
    cells = {name: f"{round(gains[name], 1) + 0:+.1f}" for name in VARIANTS}
    return {"Model": title, "Standard dB": f"{gains['standard']:.1f}", **cells}


def _tiny(name: str, steps: dict, written: Path) -> Score:
    model, (calibration, samples, _) = CORPUS / f"models/{TINY[name][1]}.tflite", tiny_samples(name)
    kept = _write(model, calibration, steps, written, target="litert")
    return scoring.sqnr_db(*(LiteRt(path).outputs(samples) for path in (model, written))), kept


def _case(model: Path, steps: dict, written: Path) -> Score:
    """The SQNR of the worst output."""
    kept = _write(model, model.with_name("calib.npz"), steps, written)
    data = dict(np.load(model.with_name("eval.npz")))
    count = len(next(iter(data.values())))

    def outputs(path: Path) -> list[np.ndarray]:
        session = scoring.open_session(path)
        rows = [session.run(None, {key: array[row : row + 1] for key, array in data.items()}) for row in range(count)]
        return [np.concatenate([part.ravel() for part in parts]) for parts in zip(*rows, strict=True)]

    return min(map(scoring.sqnr_db, outputs(model), outputs(written))), kept
