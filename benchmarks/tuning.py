"""The tables for tuning and for the cost of a comparison."""

import time
import timeit
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import bittrue
from benchmarks import scoring
from benchmarks.pages import Row
from benchmarks.preparation import prepare
from benchmarks.subjects import Subject


def to_a_goal(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    """Both tools search on the even evaluation images, and are scored on the odd ones."""
    import nncf

    subject = prepare(name)
    calibration, images = (list(subject.feeds(source)) for source in (subject.calibration, subject.evaluation))
    labels, calls = subject.labels(), [0]

    def validate(model: onnx.ModelProto, items: list) -> tuple[float, list[float]]:
        calls[0] += 1
        session = onnxruntime.InferenceSession(model.SerializeToString())
        hits = [float(session.run(None, feed)[0].argmax() == label) for feed, label in items]
        return float(np.mean(hits)), hits

    def with_nncf(path: Path) -> int:
        judged = nncf.Dataset(list(zip(images[::2], labels[::2], strict=True)), lambda item: item[0])
        model = onnx.load(subject.model)
        onnx.save(
            nncf.quantize_with_accuracy_control(
                model, nncf.Dataset(calibration), judged, validate, max_drop=0.01, drop_type=nncf.DropType.RELATIVE
            ),
            path,
        )
        return calls[0]

    def with_bittrue(path: Path) -> int:
        result = bittrue.tune(subject.model, calibration, images[::2], labels=labels[::2], max_drop="1%")
        result.export(path)
        return result.summary.tuning.metric_calls

    rows, files = [], [folder / "bittrue.onnx", folder / "nncf.onnx"]
    wanted = scoring.first_outputs(subject, subject.model)[1::2]
    for tool, search, path in zip(("Bittrue", "NNCF"), (with_bittrue, with_nncf), files, strict=True):
        started = time.perf_counter()
        row = {"Tool": tool, "Metric calls": str(search(path)), "Seconds": f"{time.perf_counter() - started:.0f}"}
        actual = scoring.first_outputs(subject, path)[1::2]
        top1, change, margin = scoring.accuracy_change(wanted, actual, labels[1::2])
        rows.append(
            row
            | {
                "Top-1 %": f"{top1:.1f} ({change:+.1f} ± {margin:.1f})",
                "SQNR dB": f"{scoring.sqnr_db(wanted, actual):.1f}",
            }
        )
    for row, latency in zip(rows, scoring.latencies_ms(subject, files), strict=True):
        yield row | {"Latency ms": f"{latency:.3g}"}


def float_pass_seconds(subject: Subject) -> float:
    """As a user would make it: load the model, then read and run the calibration samples, on all cores."""

    def one_pass() -> None:
        session = onnxruntime.InferenceSession(subject.model)
        for feed in subject.feeds(subject.calibration):
            session.run(None, feed)

    return min(timeit.repeat(one_pass, number=1, repeat=3))  # a slow pass would flatter what is compared with it


def comparison_cost(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    subject = prepare(name)
    bittrue.quantize(subject.model, subject.calibration, effort="fast", **subject.preprocessing).export(
        path := folder / "model.onnx"
    )
    one_pass, started = float_pass_seconds(subject), time.perf_counter()
    bittrue.compare(subject.model, path, subject.calibration, **subject.preprocessing)
    seconds = time.perf_counter() - started
    yield {
        "Model": subject.title,
        "Float pass s": f"{one_pass:.1f}",
        "Compare s": f"{seconds:.1f}",
        "Passes": f"{seconds / one_pass:.1f}",
    }
