"""Score written files with ONNX Runtime alone. No figure here comes from Bittrue's own verification."""

import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.subjects import Subject

_INTEGER_LAYERS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "ConvInteger", "MatMulInteger")
_INTEGER_LAYERS += ("DynamicQuantizeMatMul",)
_FLOAT_LAYERS = ("Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "LSTM", "GRU")


def open_session(path: Path, optimized: str = "") -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.optimized_model_filepath = optimized
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def first_outputs(subject: Subject, path: Path) -> np.ndarray:
    """The first output for every evaluation sample, one row each. A streaming model carries its own state."""
    session, feeds = open_session(path), subject.feeds(subject.evaluation)
    if subject.state:
        rows, state = [], {}
        for feed in feeds:
            first, *carried = session.run([session.get_outputs()[0].name, *subject.state], feed | state)
            rows.append(first.ravel())
            state = dict(zip(subject.state.values(), carried, strict=True))
        return np.stack(rows)
    with ThreadPoolExecutor(2) as pool:
        return np.stack(list(pool.map(lambda feed: session.run(None, feed)[0].ravel(), feeds)))


def sqnr_db(reference: np.ndarray, actual: np.ndarray) -> float:
    wanted = reference.astype(np.float64)
    noise = np.sum((wanted - actual) ** 2)
    return float(10 * np.log10(np.sum(wanted**2) / noise)) if noise else np.inf


def agreement(reference: np.ndarray, actual: np.ndarray) -> float:
    return 100 * float(np.mean(reference.argmax(axis=1) == actual.argmax(axis=1)))


def accuracy_change(reference: np.ndarray, actual: np.ndarray, labels: np.ndarray) -> tuple[float, float, float]:
    """Top-1 in percent, its change against float, and the half-width of the paired 95% interval."""
    before, after = (100.0 * (scores.argmax(axis=1) == labels) for scores in (reference, actual))
    change = after - before
    return after.mean(), change.mean(), 1.96 * change.std(ddof=1) / np.sqrt(len(change))


def integer_layers(path: Path) -> str:
    with tempfile.TemporaryDirectory() as folder:
        open_session(path, f"{folder}/optimized.onnx")
        kernels = _op_types(onnx.load(f"{folder}/optimized.onnx").graph)
    integer = sum(kernel in _INTEGER_LAYERS for kernel in kernels)
    return f"{integer}/{integer + sum(kernel in _FLOAT_LAYERS for kernel in kernels)}"


def _op_types(graph: onnx.GraphProto) -> list[str]:
    bodies = [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    # Bittrue applies a factor for each channel with a convolution of one tap, which is no layer of the model.
    nodes = [node for node in graph.node if not any("_channel_factors" in name for name in node.input)]
    return [node.op_type for node in nodes] + [op_type for body in bodies for op_type in _op_types(body)]


def latencies_ms(subject: Subject, paths: Sequence[Path], seconds: float = 9.0) -> list[float]:
    """Median at batch 1 on one thread. Files take turns in shuffled order, in three sessions each,
    because both the neighbour in the cache and the luck of a session's memory layout are worth a few percent."""
    feed, shuffler = next(subject.feeds(subject.evaluation)), np.random.default_rng(0)
    times: list[list[float]] = [[] for _ in paths]
    for _ in range(3):
        sessions = [open_session(path) for path in paths]
        deadline = time.perf_counter() + seconds / 3
        while time.perf_counter() < deadline:
            for index in shuffler.permutation(len(paths)):
                sessions[index].run(None, feed)
                start = time.perf_counter()
                sessions[index].run(None, feed)
                times[index].append(time.perf_counter() - start)
    return [1000 * float(np.median(record)) for record in times]
