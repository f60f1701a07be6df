"""Detectors, against COCO's boxes and those of drawn digits. They are decoded here, and scored by pycocotools."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from benchmarks.scoring import open_session
from benchmarks.subjects import CORPUS
from benchmarks.verdicts.case import Case, networks, runs_of
from benchmarks.verdicts.drawn_pictures import SIDE, digit_scenes

_SAMPLES = 100
_COCO = CORPUS / "data/coco"
_YOLOX_CELLS = np.array([(x, y, step) for step in (8, 16, 32) for y in range(416 // step) for x in range(416 // step)])


def _annotation(box: np.ndarray, number: int) -> dict:
    """`box` is the centre and the size."""
    bbox = [*map(float, box[:2] - box[2:] / 2), *map(float, box[2:])]
    return {"bbox": bbox, "area": bbox[2] * bbox[3], "category_id": int(number), "iscrowd": 0}


def _detections(boxes: np.ndarray, scores: np.ndarray) -> Iterator[tuple[int, dict]]:
    """After NMS, each with its row. `scores` is [row, class]."""
    from pycocotools import mask

    best, classes = scores.max(axis=1), scores.argmax(axis=1)
    rows = np.argsort(-best)[: min(np.sum(best > 0.01), 1000)]
    sides = np.hstack([boxes[rows, :2] - boxes[rows, 2:] / 2, boxes[rows, 2:]]).astype(float)
    overlaps, is_free = mask.iou(sides, sides, [0] * len(rows)), np.ones(len(rows), bool)
    for at, row in enumerate(rows):
        if is_free[at]:
            is_free &= (overlaps[at] <= 0.45) | (classes[rows] != classes[row])
            yield row, _annotation(boxes[row], classes[row]) | {"score": float(best[row])}


def _mean_average_precision(truth: Sequence[list[dict]], found: Sequence[list[dict]], kind: str = "bbox") -> float:
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def dataset(pictures: Sequence[list[dict]]) -> COCO:
        rows, made = [one | {"image_id": at} for at, some in enumerate(pictures) for one in some], COCO()
        made.dataset = {
            "images": [{"id": at, "height": SIDE // 2, "width": SIDE // 2} for at in range(len(pictures))],
            "categories": [{"id": number} for number in range(80)],
            "annotations": [one | {"id": at + 1} for at, one in enumerate(rows)],
        }
        made.createIndex()
        return made

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(dataset(truth), dataset(found), kind)
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, 1e10]], [100]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return float(precision[precision >= 0].mean())


def _views(side: int, *, keeps_proportions: bool) -> Iterator[tuple[np.ndarray, list[dict]]]:
    """Each picture as it is and mirrored, at two scales, so that chance moves the mAP less. The pixels are BGR."""
    for file in sorted((_COCO / "images").glob("*.jpg")):
        picture, label = Image.open(file).convert("RGB"), _COCO / "labels" / f"{file.stem}.txt"
        rows = np.array(label.read_text().split() if label.exists() else [], float).reshape(-1, 5)
        for scale, is_mirrored in ((1, False), (1, True), (0.85, False), (0.85, True)):
            shares = np.divide(picture.size, max(picture.size)) if keeps_proportions else np.ones(2)
            size, canvas = np.rint(shares * side * scale).astype(int), Image.new("RGB", (side, side), (114,) * 3)
            resized = picture.resize(size.tolist(), Image.Resampling.BILINEAR)
            canvas.paste(ImageOps.mirror(resized) if is_mirrored else resized)
            boxes = np.abs(rows[:, 1:] - [is_mirrored, 0, 0, 0]) * np.tile(size, 2)
            yield np.asarray(canvas).transpose(2, 0, 1)[::-1], [*map(_annotation, boxes, rows[:, 0])]


def _yolox(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    boxes = np.hstack([rows[:, :2] + _YOLOX_CELLS[:, :2], np.exp(rows[:, 2:4])]) * _YOLOX_CELLS[:, 2:]
    return boxes, rows[:, 4:5] * rows[:, 5:]


def _fastestdet(grid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows, cells = grid.reshape(len(grid), -1).T, np.indices((22, 22)).reshape(2, -1).T[:, ::-1]
    boxes = np.hstack([(np.tanh(rows[:, 1:3]) + cells) * 16, 352 / (1 + np.exp(-rows[:, 3:5]))])
    return boxes, rows[:, :1].clip(0) ** 0.6 * rows[:, 5:].clip(0) ** 0.4


def _on_coco(name: str, folder: Path) -> Case:
    is_yolox = name == "yolox_nano"
    pictures, truth = zip(*_views(416 if is_yolox else 352, keeps_proportions=is_yolox), strict=True)
    options = {"channels": "bgr"} | (
        {"letterbox": 114, "letterbox_align": "top-left"} if is_yolox else {"divisor": 255}
    )

    def score(model: Path) -> float:
        session, decode = open_session(model), _yolox if is_yolox else _fastestdet
        feeds = ({session.get_inputs()[0].name: np.float32(one[None]) / options.get("divisor", 1)} for one in pictures)
        found = [[one for _, one in _detections(*decode(session.run(None, feed)[0][0]))] for feed in feeds]
        return _mean_average_precision(truth, found)

    data, model = sorted((_COCO / "images").glob("*.jpg"))[:_SAMPLES], CORPUS / f"models/onnx/{name}.onnx"
    runs = runs_of("default", "int8 int8", "int8 float", "int6 float")
    return Case(
        "YOLOX-nano" if is_yolox else "FastestDet", model, data, score, "mAP", runs, options, was_fitted=is_yolox
    )


def _training_pairs() -> tuple[np.ndarray, np.ndarray]:
    scenes = digit_scenes("train_6000", 2000)
    targets = np.full((len(scenes), 64, 5 + (SIDE // 2) ** 2), -1, np.float16)
    cells = 8 * np.indices((8, 8)).reshape(2, -1).T[:, ::-1] + 4
    for target, scene in zip(targets, scenes, strict=True):
        for box, number, mask in zip(*scene[1:], strict=True):
            target[(np.abs(cells - box[:2]) <= 5).all(axis=1)] = [*box, number, *mask.ravel()]
    return np.stack([scene.pixels for scene in scenes]), targets


def _with_mask(annotation: dict, mask: np.ndarray) -> dict:
    from pycocotools.mask import encode

    (left, top, width, height), middles = annotation["bbox"], 2 * np.arange(SIDE // 2) + 1
    inside = np.outer((middles >= top) & (middles <= top + height), (middles >= left) & (middles <= left + width))
    return annotation | {"segmentation": encode(np.asfortranarray(mask & inside, np.uint8))}


def _on_digits(folder: Path, *, with_masks: bool) -> Case:
    nets, scenes = networks(), digit_scenes("test_2000", _SAMPLES + 1000)
    title, wrap = f"Small YOLO{' with masks' * with_masks}", partial(nets.YoloExport, with_masks=with_masks)
    model = nets.trained(title, nets.SmallYolo, _training_pairs, 1200, loss=nets.yolo_loss, wrap=wrap)
    truth = [[*map(_with_mask, map(_annotation, one.boxes, one.classes), one.masks)] for one in scenes[_SAMPLES:]]

    def score(path: Path) -> float:
        session, found = open_session(path), []
        for scene in scenes[_SAMPLES:]:
            output, *prototypes = session.run(None, {"x": scene.pixels[None]})
            rows = output[0].T
            found.append(
                [
                    _with_mask(one, np.tensordot(rows[row, 14:], prototypes[0][0], 1) > 0) if with_masks else one
                    for row, one in _detections(rows[:, :4], rows[:, 4:14])
                ]
            )
        return _mean_average_precision(truth, found, "segm" if with_masks else "bbox")

    data, runs = np.stack([one.pixels for one in scenes[:_SAMPLES]]), runs_of("default", "int8 int8", "int4 int8")
    return Case(title, model, data, score, "mask mAP" if with_masks else "mAP", runs, was_fitted=not with_masks)


CASES = {
    "yolox": partial(_on_coco, "yolox_nano"),
    "fastestdet": partial(_on_coco, "fastestdet"),
    "small-yolo": partial(_on_digits, with_masks=False),
    "small-yolo-masks": partial(_on_digits, with_masks=True),
}
