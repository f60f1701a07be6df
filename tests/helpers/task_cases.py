"""Outputs with known contents, as real models of each kind lay them out, and a way to recognise and score them."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
from support import build, normal

from bittrue._data.samples.samples import Batch
from bittrue._tasks.common.choices import TaskChoices
from bittrue._tasks.registry import recognise
from bittrue._verification.judging import judges_for
from bittrue._verification.scoring import score
from bittrue._verification.task_judge import Run

SIDE, CLASSES = 64, 3
STRIDES = (8, 16, 32)
# Class, score, centre and size, in pixels.
OBJECTS = np.array([[0, 0.9, 20, 12, 24, 16], [2, 0.8, 44, 45, 20, 30], [1, 0.7, 12, 52, 14, 12]])
CORNERS = np.hstack([OBJECTS[:, 2:4] - OBJECTS[:, 4:] / 2, OBJECTS[:, 2:4] + OBJECTS[:, 4:] / 2])


def tiny_detector():
    """Rows of a box, a score and a class. The scores follow the picture's brightness."""
    text = """(float[1,3,16,16] x) => (float[1,2,6] y) {
        f = Flatten(x) g = Gemm(f, w) s = Sigmoid(g) u = Unsqueeze(s, last) y = Concat<axis=2>(boxes, u, classes)
    }"""
    boxes, classes = np.array([[[1, 4, 7.5, 8], [8, 6, 15, 11.5]]]), np.array([[[0.0], [1]]])
    return build(text, w=np.full((768, 2), [0.004, 0.002]), last=np.array([2]), boxes=boxes, classes=classes)


def batch_of(row=0, feeds=None):
    return Batch((row,), f"sample {row}", feeds or {"x": normal(1, 3, SIDE, SIDE, seed=row)}, None, 0)


def as_outputs(arrays):
    return {name: one.astype(np.float32) if one.dtype.kind == "f" else one for name, one in arrays.items()}


def tasks_of(samples, model=None, chosen=None, feeds=None, **for_boxes):
    """`samples` has the outputs of each sample. Without a model, the graph tells nothing."""
    graph = ir.from_proto(model or build("(float[N] x) => (float[N] y) { y = Abs(x) }"))
    batches = [batch_of(row, feeds) for row in range(len(samples))]
    return recognise(graph, batches, [*map(as_outputs, samples)], TaskChoices(chosen or {}, **for_boxes))


def value_of(task, wanted, actual, feeds=None):
    runs = [
        (batch_of(at, feeds), as_outputs(one), as_outputs(other))
        for at, (one, other) in enumerate(zip(wanted, actual, strict=True))
    ]
    return score(task, runs)


def logit(probability):
    return np.log(probability / (1 - probability))


def _cells(objects, strides=STRIDES):
    """For each cell: its column, row and stride; a box in pixels; an objectness; class probabilities."""
    rng = np.random.default_rng(0)
    grid = np.array([(x, y, step) for step in strides for y in range(SIDE // step) for x in range(SIDE // step)], float)
    centres = (grid[:, :2] + 0.5 + rng.uniform(-0.7, 0.7, (len(grid), 2))) * grid[:, 2:]
    boxes = np.hstack([centres, rng.uniform(1.6, 3, (len(grid), 2)) * grid[:, 2:]])
    objectness, classes = rng.uniform(0.001, 0.005, len(grid)), rng.uniform(0.1, 0.4, (len(grid), CLASSES))
    for number, confidence, *box in objects:
        at = int(box[1] // strides[0] * (SIDE // strides[0]) + box[0] // strides[0])
        boxes[at], objectness[at], classes[at] = box, confidence / 0.99, 0.005
        classes[at, int(number)] = 0.99
    return grid, boxes, objectness[:, None], classes


def _levels(rows, strides=STRIDES):
    """[cell, channel] as a map for each stride."""
    parts = np.split(rows, np.cumsum([(SIDE // step) ** 2 for step in strides])[:-1])
    return [part.T.reshape(1, -1, SIDE // step, SIDE // step) for part, step in zip(parts, strides, strict=True)]


def _yolox(objects):
    grid, boxes, objectness, classes = _cells(objects)
    return np.hstack(
        [boxes[:, :2] / grid[:, 2:] - grid[:, :2], np.log(boxes[:, 2:] / grid[:, 2:]), objectness, classes]
    )


def _distances(objects):
    grid, boxes, objectness, classes = _cells(objects)
    centres, halves = boxes[:, :2] / grid[:, 2:] - grid[:, :2] - 0.5, boxes[:, 2:] / grid[:, 2:] / 2
    return np.hstack([halves - centres, halves + centres]), objectness * classes


def _bins(objects, count):
    distances, scores = _distances(objects)
    shares = np.maximum(0, 1 - np.abs(distances[..., None] - np.arange(count)))
    return np.log(shares + 1e-7).reshape(len(scores), -1) + 16, scores


def _fastestdet(objects):
    grid, boxes, objectness, classes = _cells(objects, (16,))
    offsets = np.arctanh((boxes[:, :2] / 16 - grid[:, :2]).clip(-0.99, 0.99))
    rows = np.hstack([objectness, offsets, logit(boxes[:, 2:] / SIDE), classes / classes.sum(axis=1, keepdims=True)])
    return {"y": _levels(rows, (16,))[0]}


def _anchored(objects):
    _, _, objectness, classes = _cells(objects)
    rng = np.random.default_rng(1)
    scores = [np.hstack([objectness if anchor == 0 else objectness * 0 + 0.002, classes]) for anchor in range(3)]
    return np.hstack([np.hstack([rng.normal(0, 0.5, (len(classes), 4)), logit(one)]) for one in scores])


def _decoded(objects, *, objectness):
    _, boxes, objects_, classes = _cells(objects)
    return np.hstack([boxes, objects_, classes] if objectness else [boxes, objects_ * classes])


def _ssd(objects):
    _, _, objectness, classes = _cells(objects)
    scores = objectness * classes
    offsets = np.random.default_rng(1).normal(size=(1, len(scores), 4))
    return {"loc": offsets, "conf": np.log(np.hstack([1 - scores.sum(axis=1, keepdims=True), scores]))[None] + 5}


def _blazeface(objects):
    """Offsets and sizes in pixels, and a keypoint, for more anchors than any list has rows."""
    rng, scores = np.random.default_rng(1), np.full((1, 400, 1), -9.5)
    scores[0, objects[:, 2].astype(int) + objects[:, 0].astype(int), 0] = 3
    parts = rng.normal(size=(400, 2)), rng.uniform(20, 40, (400, 2)), rng.normal(size=(400, 2))
    return {"a": np.hstack(parts)[None], "b": scores}


def _detr(objects):
    _, boxes, objectness, classes = _cells(objects)
    scores = objectness * classes
    logits = np.log(np.hstack([scores, 1 - scores.sum(axis=1, keepdims=True)])) + 5
    return {"logits": logits[None], "pred_boxes": boxes[None] / SIDE}


def _corners(objects):
    return np.hstack([objects[:, 2:4] - objects[:, 4:] / 2, objects[:, 2:4] + objects[:, 4:] / 2])


def _padded(rows):
    return np.pad(rows, [(0, 10 - len(rows)), *[(0, 0)] * (rows.ndim - 1)])[None]


def _named(arrays):
    return {f"y{at}": array for at, array in enumerate(arrays)}


# Each gives a detector's outputs for these objects.
PLACED_HEADS = {
    "YOLOX": lambda objects: {"y": _yolox(objects)[None]},
    "YOLOX by level": lambda objects: _named(_levels(_yolox(objects))),
    "YOLOX in nine parts": lambda objects: _named(
        [level for part in np.split(_yolox(objects), [4, 5], axis=1) for level in _levels(part)]
    ),
    "YOLOv8 bins by level": lambda objects: _named(
        _levels(np.hstack([(parts := _bins(objects, 16))[0], logit(parts[1])]))
    ),
    "YOLOv8 bins apart": lambda objects: _named(
        [level for part in _bins(objects, 16)[::-1] for level in _levels(part)]
    ),
    "NanoDet": lambda objects: {"y": np.hstack(_bins(objects, 8)[::-1])[None]},
    "FCOS": lambda objects: _named([level for part in _distances(objects) for level in _levels(part)]),
    "FastestDet": _fastestdet,
    "YOLOv5 decoded": lambda objects: {"y": _decoded(objects, objectness=True)[None]},
    "YOLOv8 decoded": lambda objects: {"y": _decoded(objects, objectness=False).T[None]},
    "boxes beside scores": lambda objects: _named(np.split(_decoded(objects, objectness=False)[None], [4], axis=2)),
    "DETR": _detr,
    "rows of six": lambda objects: {"y": _padded(np.hstack([_corners(objects), objects[:, [1, 0]]]))},
    "YOLOv7": lambda objects: {"y": np.hstack([0 * objects[:, :1], _corners(objects), objects[:, :2]])},
    "Paddle": lambda objects: {"y": np.hstack([objects[:, :2], _corners(objects)]), "count": np.array([len(objects)])},
    "MMDetection": lambda objects: {
        "y0": _padded(np.hstack([_corners(objects), objects[:, 1:2]])),
        "y1": _padded(objects[:, 0].astype(np.int64)),
    },
    "torchvision": lambda objects: _named([_corners(objects), objects[:, 0].astype(np.int64), objects[:, 1]]),
    "TFLite": lambda objects: _named(
        [*map(_padded, (_corners(objects) / SIDE, objects[:, 0], objects[:, 1])), np.array([3.0])]
    ),
}
ANCHORED_HEADS = {
    "YOLOv5 by level": lambda objects: _named(_levels(_anchored(objects))),
    "YOLOv5 in five axes": lambda objects: _named(
        level.reshape(1, 3, 8, *level.shape[2:]).transpose(0, 1, 3, 4, 2) for level in _levels(_anchored(objects))
    ),
    "SSD": _ssd,
    "BlazeFace": _blazeface,
}


def judged(wanted, actual, feeds=None, labels=None, task=None, model=None, **for_boxes):
    """The one task's judge over these outputs. `feeds` are those of all samples, or a list with each one's."""
    feeds = feeds if isinstance(feeds, list) else [feeds] * len(wanted)
    runs = [
        Run(
            replace(batch_of(at, feeds[at]), labels=None if labels is None else labels[at : at + 1]),
            *map(as_outputs, pair),
        )
        for at, pair in enumerate(zip(wanted, actual, strict=True))
    ]
    graph = ir.from_proto(model or build("(float[N] x) => (float[N] y) { y = Abs(x) }"))
    choices = TaskChoices({"": task} if task else {}, **for_boxes)
    tasks = recognise(graph, [run.batch for run in runs[:16]], [run.wanted for run in runs[:16]], choices)
    (judge,) = judges_for(tasks, runs[0], frames=False)
    for run in runs:
        judge.verify(run)
    return judge
