"""Pictures that are drawn from known labels: pages of words, scenes of digits, and stick figures."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.subjects import CORPUS, IMAGES

SIDE = 64  # of scenes and figures


def pages(count: int, lines: int, width: int) -> Iterator[tuple[np.ndarray, str, np.ndarray]]:
    """Words on faded photographs, from -1 to 1; the last line's text; and a mask of the lines' cores."""
    rng, size = np.random.default_rng(0), (width, 48 * lines)
    words = [word for word in (CORPUS / "data/sst2/calib.tsv").read_text(encoding="utf-8").split() if word.isalpha()]
    for background in sorted((IMAGES / "eval").glob("*.jpg"))[:count]:
        photograph, mask = Image.open(background).convert("RGB").resize(size), Image.new("1", size)
        page = Image.blend(Image.new("RGB", size, "white"), photograph, rng.uniform(0, 0.5))
        for line in range(lines):
            font, text = ImageFont.load_default(int(rng.integers(16, 30))), ""
            while font.getlength(longer := f"{text} {rng.choice(words)}".strip()) < width - 12 or not text:
                text = longer
            pen, place = ImageDraw.Draw(page), (6, 48 * line + 24)
            pen.text(place, text, tuple(rng.integers(0, 110, 3).tolist()), font, anchor="lm")
            left, top, right, bottom = pen.textbbox(place, text, font, anchor="lm")
            ImageDraw.Draw(mask).rectangle((left, top + (bottom - top) / 4, right, bottom - (bottom - top) / 4), 1)
        yield np.asarray(page, np.float32).transpose(2, 0, 1) / 127.5 - 1, text, np.asarray(mask)


class Scene(NamedTuple):
    pixels: np.ndarray  # [1, height, width]
    boxes: np.ndarray  # [digit, centre and size]
    classes: np.ndarray
    masks: np.ndarray  # [digit, height, width], at a stride of two


def digit_scenes(part: str, count: int) -> list[Scene]:
    """Three of MNIST's digits in noise."""
    rng, digits, scenes = np.random.default_rng(0), dict(np.load(CORPUS / f"data/mnist/{part}.npz")), []
    for picks in rng.integers(len(digits["y"]), size=(count, 3)):
        layers, boxes = np.zeros((3, SIDE, SIDE), np.float32), []
        for layer, pick, quarter in zip(layers, picks, rng.permutation(4), strict=False):
            top, left = 28 * np.array(divmod(quarter, 2)) + rng.integers(0, 9, 2)
            layer[top : top + 28, left : left + 28] = digits["x"][pick].reshape(28, 28) / 255
            low, high = (extreme(np.argwhere(layer > 0.3), axis=0)[::-1] for extreme in (np.min, np.max))
            boxes.append([*(low + high + 1) / 2, *(high + 1 - low)])
        pixels = layers.max(axis=0, keepdims=True) * rng.uniform(0.5, 1) + rng.normal(0, 0.15, (SIDE, SIDE))
        masks = layers.reshape(3, SIDE // 2, 2, SIDE // 2, 2).max(axis=(2, 4)) > 0.3
        scenes.append(Scene(np.float32(pixels), np.float32(boxes), digits["y"][picks].astype(np.int64), masks))
    return scenes


def stick_figures(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Pictures, and [figure, joint, x and y] of the neck, the hip, the hands and the feet."""
    rng, pictures = np.random.default_rng(seed), []
    pose = np.array([(0, -14), (0, 6), (-17, -6), (17, -6), (-9, 22), (9, 22)])
    figures = SIDE / 2 + pose * rng.uniform(0.7, 1, (count, 1, 1)) + rng.normal(0, 3, (count, 6, 2))
    figures = (figures + rng.uniform(-4, 4, (count, 1, 2))).clip(1, SIDE - 2)
    for joints in figures:
        pen = ImageDraw.Draw(picture := Image.new("L", (SIDE, SIDE)))
        for bone in ([0, 1], [0, 2], [0, 3], [1, 4], [1, 5]):
            pen.line(joints[bone].ravel().tolist(), int(rng.integers(60, 255)), 2)
        pictures.append(np.asarray(picture)[None] / 255 + rng.normal(0, 0.25, (SIDE, SIDE)))
    return np.float32(pictures), np.float32(figures)
