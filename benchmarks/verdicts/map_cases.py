"""Segmentation and keypoints, on drawn pictures."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.preparation import prepare
from benchmarks.verdicts.case import Case, networks, outputs, runs_of
from benchmarks.verdicts.drawn_pictures import SIDE, digit_scenes, pages, stick_figures

_SAMPLES = 100
_OKS_FALLOFF = 0.134  # the mean of COCO's


def _mean_iou(truth: np.ndarray, found: np.ndarray) -> float:
    from sklearn.metrics import jaccard_score

    return jaccard_score(truth.ravel(), found.ravel(), average="macro")


def _text_lines(folder: Path) -> Case:
    pixels, _, masks = map(np.stack, zip(*pages(2 * _SAMPLES, 2, 192), strict=True))

    def score(model: Path) -> float:
        return _mean_iou(masks[_SAMPLES:], outputs(model, pixels[_SAMPLES:]) > 0.5)

    runs = runs_of("default", "int8 int8", "int4 float")
    return Case("PP-OCRv4 detection", prepare("ocr-detection").model, pixels[:_SAMPLES], score, "mIoU", runs)


def _class_maps(part: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    scenes = digit_scenes(part, count)
    maps = [(scene.masks * (scene.classes[:, None, None] + 1)).max(axis=0) for scene in scenes]
    return np.stack([scene.pixels for scene in scenes]), np.stack(maps)


def _digit_maps(folder: Path) -> Case:
    nets, (pixels, maps) = networks(), _class_maps("test_2000", _SAMPLES + 1000)
    pairs, loss = partial(_class_maps, "train_6000", 2000), nets.nn.functional.cross_entropy
    model = nets.trained("digit-maps", partial(nets.map_network, 11), pairs, 1200, loss=loss)

    def score(path: Path) -> float:
        return _mean_iou(maps[_SAMPLES:], outputs(path, pixels[_SAMPLES:]).argmax(axis=1))

    runs = runs_of("default", "int6 int8", "int4 int8")
    return Case("Small segmenter", model, pixels[:_SAMPLES], score, "mIoU", runs)


def _figures(folder: Path, *, as_maps: bool) -> Case:
    nets, (pixels, joints) = networks(), stick_figures(_SAMPLES + 1000, 1)
    middles = 2 * np.indices((SIDE // 2,) * 2).reshape(2, -1).T[:, ::-1] + 1

    def pairs() -> tuple[np.ndarray, np.ndarray]:
        pictures, points = stick_figures(3000, 0)
        if not as_maps:
            return pictures, points / SIDE
        maps = np.exp(-np.square(points[:, :, None] - np.float32(middles)).sum(axis=3) / 18)
        return pictures, maps.reshape(*points.shape[:2], SIDE // 2, -1)

    def score(path: Path) -> float:
        found, truth = outputs(path, pixels[_SAMPLES:]), joints[_SAMPLES:]
        found = middles[found.reshape(*found.shape[:2], -1).argmax(axis=2)] if as_maps else found * SIDE
        areas = 0.53 * np.ptp(truth, axis=1).prod(axis=1, keepdims=True)
        return float(np.exp(-np.square(found - truth).sum(axis=2) / (2 * areas * _OKS_FALLOFF**2)).mean())

    title = f"Small pose net, {'heat maps' if as_maps else 'coordinates'}"
    model = nets.trained(title, partial(nets.map_network if as_maps else nets.point_network, 6), pairs, 1000)
    return Case(title, model, pixels[:_SAMPLES], score, "OKS", runs_of("default", "int5 int8", "int3 int8"))


CASES = {
    "ocr-detection": _text_lines,
    "digit-maps": _digit_maps,
    "pose-maps": partial(_figures, as_maps=True),
    "pose-points": partial(_figures, as_maps=False),
}
