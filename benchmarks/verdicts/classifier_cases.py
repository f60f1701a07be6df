"""Classifiers of pictures, sound and text, against their data sets' labels."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.preparation import prepare
from benchmarks.scoring import open_session
from benchmarks.subjects import CORPUS
from benchmarks.verdicts.case import DEFAULT_RUN, Case, formats

_SAMPLES = 100
_INT8, _INT6, _INT5, _INT4 = (formats(f"int{bits}", "int8") for bits in (8, 6, 5, 4))


def _accuracy(feeds: Callable[[], Iterable[dict]], labels: np.ndarray, model: Path) -> float:
    session = open_session(model)
    return float(np.mean([session.run(None, feed)[0].argmax() for feed in feeds()] == labels))


def _subject(name: str, runs: tuple[dict, ...], folder: Path) -> Case:
    subject = prepare(name)
    data = subject.calibration
    if data.is_file():
        data = {key: array[:_SAMPLES] for key, array in np.load(data).items() if key != "y"}
    score = partial(_accuracy, partial(subject.feeds, subject.evaluation), subject.labels())
    return Case(subject.title, subject.model, data, score, "top-1", runs, subject.preprocessing)


def _tflite(title: str, model: Path, data: np.ndarray, x: np.ndarray, y: np.ndarray, runs: tuple[dict, ...]) -> Case:
    def score(path: Path) -> float:
        if path.suffix == ".onnx":
            name = open_session(path).get_inputs()[0].name
            return _accuracy(lambda: ({name: one[None]} for one in x), y, path)
        from ai_edge_litert.interpreter import Interpreter

        run = Interpreter(str(path))
        run.allocate_tensors()
        (source,), (result,), answers = run.get_input_details(), run.get_output_details(), []
        for one in x:
            run.set_tensor(source["index"], one[None])
            run.invoke()
            answers.append(run.get_tensor(result["index"]).argmax())
        return float(np.mean(answers == y))

    return Case(title, model, data, score, "top-1", runs)


def _resnet8(folder: Path) -> Case:
    train, test = (np.load(CORPUS / f"data/cifar10/{name}.npz") for name in ("train_500", "test_1000"))
    runs = DEFAULT_RUN, _INT8, _INT5, formats("int4", "float")
    samples = train["x"][:_SAMPLES].astype(np.float32), test["x"].astype(np.float32)
    return _tflite("ResNet-8", CORPUS / "models/cifar10/resnet8_float.tflite", *samples, test["y"], runs)


def _dscnn(folder: Path) -> Case:
    clips = np.load(CORPUS / "data/speech_commands/wav_mfcc.npz")
    order = np.random.default_rng(0).permutation(len(clips["y"]))
    x, y = clips["x"][order].astype(np.float32), clips["y"][order]
    model, runs = CORPUS / "models/kws/dscnn_float.tflite", (DEFAULT_RUN, _INT4, formats("int3", "int8"))
    return _tflite("DS-CNN", model, x[:_SAMPLES], x[_SAMPLES:], y[_SAMPLES:], runs)


CASES = {
    "mnist": partial(_subject, "mnist", (DEFAULT_RUN, _INT4, formats("int2", "int8"))),
    "mobilenet-v1": partial(_subject, "mobilenet-v1", (DEFAULT_RUN, _INT8, _INT6)),
    "mobilenet-v2": partial(_subject, "mobilenet-v2", (DEFAULT_RUN, _INT8, _INT5)),
    "resnet8": _resnet8,
    "dscnn": _dscnn,
    "resnet18": partial(_subject, "resnet18", (_INT8, _INT4)),
    "distilbert": partial(_subject, "distilbert", (DEFAULT_RUN, formats("int3", "float"))),
}
