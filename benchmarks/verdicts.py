"""The verdict's metric beside a scoring without Bittrue, and beside the loss against labels."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.boxes import box_f1, suppressed, yolox_boxes
from benchmarks.pages import Row
from benchmarks.preparation import prepare
from benchmarks.scoring import open_session
from benchmarks.subjects import CORPUS, IMAGES, MINUS_ONE_TO_ONE

_YOLOX, _FASTESTDET = (CORPUS / f"models/onnx/{name}.onnx" for name in ("yolox_nano", "fastestdet"))
_CALIBRATION, _EVALUATION = 48, 125
_FORMATS = ("int8 int8", "int8 float", "int6 float", "int2 float")  # of the weights and the activations


@dataclass(frozen=True)
class Case:
    title: str
    model: Path
    calibration: object
    evaluation: object
    labels: object
    options: dict
    formats: tuple[str, ...]
    outputs: Callable[[Path], list]  # of a file, decoded without Bittrue
    metric: Callable[[list, list], float]
    wrong: dict = field(default_factory=dict)  # options that ruin the preprocessing


def _run(model: Path, inputs: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
    session = open_session(model)
    return (session.run(None, {session.get_inputs()[0].name: one[None]})[0][0] for one in inputs)


def _pixels(image: Image.Image, side: int | None = None) -> np.ndarray:
    image = image.convert("RGB").resize((side, side) if side else image.size, Image.Resampling.BILINEAR)
    return np.asarray(image, np.float32).transpose(2, 0, 1)


def _yolox_boxes(files: list[Path], model: Path) -> list[list[tuple]]:
    return [yolox_boxes(rows) for rows in _run(model, (_pixels(Image.open(file), 416)[::-1] for file in files))]


def _fastestdet_boxes(files: list[Path], model: Path) -> list[list[tuple]]:
    def decode(grid: np.ndarray) -> Iterator[tuple]:
        scores = grid[0].clip(0) ** 0.6 * grid[5:].max(axis=0).clip(0) ** 0.4
        for y, x in zip(*np.nonzero(scores > 0.65), strict=True):
            cell = grid[:, y, x]
            yield (
                cell[5:].argmax(),
                scores[y, x],
                *(np.tanh(cell[1:3]) + np.array([x, y])) / 22,
                *1 / (1 + np.exp(-cell[3:5])),
            )

    inputs = (_pixels(Image.open(file), 352)[::-1] / 255 for file in files)
    return [suppressed([*decode(grid)]) for grid in _run(model, inputs)]


def _detector(name: str, folder: Path) -> Case:
    """The corpus has no boxes, so each detector is labelled by the other's float model."""
    calibration = sorted((IMAGES / "calib").glob("*.jpg"))[::2][:_CALIBRATION]
    files = sorted((IMAGES / "eval").glob("*.jpg"))[::4][:_EVALUATION]
    labels = _fastestdet_boxes(files, _FASTESTDET) if name == "yolox" else _yolox_boxes(files, _YOLOX)
    for file, boxes in zip(files, labels, strict=True):
        lines = [" ".join(map(str, [box[0], *np.clip(box[2:], 0, 1)])) for box in boxes]
        (folder / f"{file.stem}.txt").write_text("\n".join(lines))
    shared, formats = (calibration, files, folder), _FORMATS
    if name == "yolox":
        options = {"channels": "bgr", "letterbox": 114, "letterbox_align": "top-left"}
        outputs = partial(_yolox_boxes, files)
        return Case("YOLOX-nano", _YOLOX, *shared, options, formats, outputs, box_f1, {"divisor": 255})
    options, outputs = {"channels": "bgr", "divisor": 255}, partial(_fastestdet_boxes, files)
    return Case("FastestDet", _FASTESTDET, *shared, options, formats, outputs, box_f1, {"divisor": None})


def _pages(folder: Path, lines: int, count: int) -> Iterator[tuple[Path, str]]:
    """Words on faded photographs, each with its text, and in `masks` the cores of its lines."""
    rng, width, height = np.random.default_rng(0), 320, 48 * lines + 16 * (lines > 1)
    words = [word for word in (CORPUS / "data/sst2/calib.tsv").read_text(encoding="utf-8").split() if word.isalpha()]
    (folder / "masks").mkdir()
    for number, background in enumerate(sorted((IMAGES / "eval").glob("*.jpg"))[:count]):
        paper, mask = Image.new("RGB", (width, height), "white"), Image.new("L", (width, height))
        page = Image.blend(paper, Image.open(background).convert("RGB").resize(paper.size), rng.uniform(0, 0.5))
        for line in range(lines):
            font, text = ImageFont.load_default(int(rng.integers(16, 34))), ""
            while font.getlength(longer := f"{text} {rng.choice(words)}".strip()) < width - 20 or not text:
                text = longer
            place, pen = (8, 48 * line + 24), ImageDraw.Draw(page)
            pen.text(place, text, tuple(rng.integers(0, 110, 3).tolist()), font, anchor="lm")
            left, top, right, bottom = pen.textbbox(place, text, font, anchor="lm")
            ImageDraw.Draw(mask).rectangle((left, top + (bottom - top) / 4, right, bottom - (bottom - top) / 4), 1)
        page.save(path := folder / f"{number}.png")
        mask.save(folder / "masks" / path.name)
        yield path, text


def _error_rate(wanted: list, actual: list) -> float:
    errors = 0
    for ours, theirs in zip(wanted, actual, strict=True):
        costs = list(range(len(theirs) + 1))
        for symbol in ours:
            before, costs = costs, [costs[0] + 1]
            for at, other in enumerate(theirs):
                costs.append(min(costs[-1] + 1, before[at + 1] + 1, before[at] + (symbol != other)))
        errors += costs[-1]
    return errors / sum(map(len, wanted))


def _mean_iou(wanted: list, actual: list) -> float:
    ours, theirs = np.array(wanted), np.array(actual)
    return float(np.mean([(a & b).sum() / (a | b).sum() for a, b in ((ours, theirs), (~ours, ~theirs))]))


def _ocr(name: str, folder: Path) -> Case:
    reads, subject = name == "ocr-recognition", prepare(name)
    files, texts = zip(*_pages(folder, 1 if reads else 3, _CALIBRATION + (100 if reads else 40)), strict=True)

    def outputs(model: Path) -> list:
        found = _run(model, (_pixels(Image.open(file)) / 127.5 - 1 for file in files[_CALIBRATION:]))
        if not reads:
            return [scores > 0.5 for scores in found]
        return [[symbol for symbol, _ in itertools.groupby(scores.argmax(axis=1)) if symbol] for scores in found]

    labels, metric = (list(texts[_CALIBRATION:]), _error_rate) if reads else (folder / "masks", _mean_iou)
    sources, wrong = (list(files[:_CALIBRATION]), list(files[_CALIBRATION:])), {"divisor": None, "offset": None}
    formats = _FORMATS
    return Case(subject.title, subject.model, *sources, labels, MINUS_ONE_TO_ONE, formats, outputs, metric, wrong)


def _classifier(name: str, folder: Path) -> Case:
    subject = prepare(name)

    def outputs(model: Path) -> list:
        return [
            scores.argmax()
            for scores in _run(model, (next(iter(feed.values()))[0] for feed in subject.feeds(subject.evaluation)))
        ]

    def agreement(wanted: list, actual: list) -> float:
        return float(np.mean(np.equal(wanted, actual)))

    sources = subject.calibration, subject.evaluation, subject.labels()
    formats = ("int8 int8", "int4 int8", "int3 int8", "int2 int8") if name == "mnist" else _FORMATS[:3]
    return Case(subject.title, subject.model, *sources, subject.preprocessing, formats, outputs, agreement)


MODELS = {
    "yolox": _detector,
    "fastestdet": _detector,
    "ocr-recognition": _ocr,
    "ocr-detection": _ocr,
    "mnist": _classifier,
    "mobilenet-v1": _classifier,
}


def beside_labels(name: str, folder: Path, repeats: int) -> Iterator[Row]:
    import bittrue

    case = MODELS[name](name, folder)
    wanted = case.outputs(case.model)
    for formats, wrong in [*((one, {}) for one in case.formats), *[(_FORMATS[0], case.wrong)] * bool(case.wrong)]:
        options = {"effort": "fast", "labels": case.labels, **case.options, **wrong}
        options["weights"], options["activations"] = formats.split()
        result = bittrue.quantize(case.model, case.calibration, eval=case.evaluation, **options)
        result.export(path := folder / "written.onnx")
        (output,) = result.summary.outputs.values()
        score = output.score
        yield {
            "Model": case.title if formats == case.formats[0] and not wrong else "",
            "Run": "wrong divisor" if wrong else formats.replace(" ", " x "),
            "Verdict": result.summary.verdict,
            "Metric": f"{output.metric.name} {output.metric.value:.3f}" if output.metric else "",
            "Without Bittrue": "" if wrong else f"{case.metric(wanted, case.outputs(path)):.3f}",
            "With labels": f"{score.name} {score.float_value:.3f} to {score.quantized_value:.3f}" if score else "",
        }
