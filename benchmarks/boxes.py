"""Decode and match detections, without Bittrue."""

from functools import partial

import numpy as np

_YOLOX_CELLS = [(x, y, stride) for stride in (8, 16, 32) for y in range(416 // stride) for x in range(416 // stride)]


def _overlap(first: tuple, second: tuple) -> float:
    """Of two (class, score, x, y, width, height)."""
    common = 1.0
    for centre, size in ((2, 4), (3, 5)):
        ends = [(box[centre] - box[size] / 2, box[centre] + box[size] / 2) for box in (first, second)]
        common *= max(0, min(end for _, end in ends) - max(start for start, _ in ends))
    return (first[0] == second[0]) * common / (first[4] * first[5] + second[4] * second[5] - common + 1e-12)


def suppressed(boxes: list[tuple]) -> list[tuple]:
    kept = []
    for box in sorted(boxes, key=lambda box: -box[1])[:300]:
        kept += [box] * all(_overlap(box, better) <= 0.45 for better in kept)
    return kept


def yolox_boxes(output: np.ndarray) -> list[tuple]:
    rows, boxes = output.reshape(len(_YOLOX_CELLS), -1), []
    for at in np.flatnonzero(rows[:, 4] * rows[:, 5:].max(axis=1) > 0.25):
        row, (x, y, stride) = rows[at], _YOLOX_CELLS[at]
        box = np.array([row[0] + x, row[1] + y, *np.exp(row[2:4])]) * stride / 416
        boxes.append((row[5:].argmax(), row[4] * row[5:].max(), *box))
    return suppressed(boxes)


def box_f1(wanted: list, actual: list) -> float:
    hits = 0
    for ours, theirs in zip(wanted, map(list, actual), strict=True):
        for box in ours:
            if theirs and _overlap(box, best := max(theirs, key=partial(_overlap, box))) >= 0.5:
                theirs.remove(best)
                hits += 1
    return 2 * hits / sum(map(len, wanted + actual))
