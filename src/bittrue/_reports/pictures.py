"""The worst samples as pictures: the float model's boxes, mask, points or sound beside the quantized model's."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
from PIL import Image as Pillow
from PIL import ImageDraw

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._support.files.private_paths import without_folders
from bittrue._tasks.audio import Audio
from bittrue._tasks.boxes import Boxes
from bittrue._tasks.classification import Classification
from bittrue._tasks.detection import Detection, matched
from bittrue._tasks.evidence import frame_of
from bittrue._tasks.image import Image
from bittrue._tasks.keypoints import Keypoints, Points
from bittrue._tasks.segmentation import Segmentation
from bittrue._tasks.task import Task
from bittrue._tasks.transcription import Transcription
from bittrue._verification.judging import Run
from bittrue._verification.scoring import metric_text

_SIDE, _FONT_SIZE = 320, 15
_SHARED, _ALONE = (40, 220, 110), (255, 70, 70)
_SPECTRUM_DB = 60
_MOST_SHOWN = 40  # boxes, or symbols of a text
_MASK_COLOURS = np.array([(230, 60, 60), (50, 130, 255), (60, 200, 90), (255, 190, 30), (190, 80, 230), (30, 210, 210)])
_SPECTRUM_COLOURS = np.array([(0, 0, 4), (81, 18, 124), (183, 55, 121), (252, 137, 97), (252, 253, 191)])


@dataclass(frozen=True)
class Side:
    png: str | None  # in base 64
    text: str | None = None


@dataclass(frozen=True)
class PicturePair:
    sample: str
    caption: str
    sides: list[Side]  # float, then quantized


@dataclass(frozen=True)
class Gallery:
    task: str
    legend: str
    pairs: list[PicturePair]


def worst_pictures(worst: Sequence[tuple[Task[Any], Sequence[tuple[float, Run]]]], *, bgr: bool) -> Iterator[Gallery]:
    """Of a fixed batch, the first sample is shown."""
    for task, runs in worst:
        if type(task) not in _DRAWINGS or (isinstance(task, Detection) and not (task.head and task.head.is_placed)):
            continue
        (draw, legend), pairs = _DRAWINGS[type(task)], []
        for _, (batch, *outputs) in (item for item in runs if item[0] > 0):
            with np.errstate(all="ignore"):
                wanted, actual = (task.decode(found, batch) for found in outputs)
                value = metric_text(task.metric, float(task.value(task.tally(wanted, actual))))
                sides = [
                    draw(_in_rgb(batch) if bgr else batch, one, other, wanted)
                    for one, other in ((wanted, actual), (actual, wanted))
                ]
            name = without_folders(batch.name)
            pairs.append(PicturePair(name, f"{PurePath(name).name}: {task.metric} {value}", sides))
        if pairs:
            yield Gallery(task.name, legend, pairs)


def _in_rgb(batch: Batch) -> Batch:
    if (frame := frame_of(batch.feeds)) is None:
        return batch
    return replace(batch, feeds={frame.name: np.flip(batch.feeds[frame.name], 3 if frame.channels_last else 1)})


def _encoded(picture: Pillow.Image | None, text: str | None = None) -> Side:
    if picture is None:
        return Side(None, text)
    picture.save(stream := io.BytesIO(), "PNG")
    return Side(base64.b64encode(stream.getvalue()).decode(), text)


def _picture(pixels: Array) -> Pillow.Image:
    """From [channel, height, width] between 0 and 1."""
    colours = np.repeat(pixels[:1], 3, axis=0) if len(pixels) < 3 else pixels[:3]
    picture = Pillow.fromarray(np.moveaxis(np.nan_to_num(colours).clip(0, 1) * 255, 0, -1).astype(np.uint8))
    scale = _SIDE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    return picture.resize(size, Pillow.Resampling.NEAREST if scale > 2 else Pillow.Resampling.BILINEAR)


def _input_picture(batch: Batch) -> Pillow.Image | None:
    """As the model gets it, stretched from its darkest value to its brightest."""
    if (frame := frame_of(batch.feeds)) is None:
        return None
    pixels = batch.feeds[frame.name][0].astype(np.float32)
    pixels = np.moveaxis(pixels, -1, 0) if frame.channels_last else pixels
    return _picture((pixels - pixels.min()) / (np.ptp(pixels) or 1))


def _canvas(batch: Batch) -> Pillow.Image:
    return _input_picture(batch) or Pillow.new("RGB", (_SIDE, _SIDE))


def _boxes(batch: Batch, own: list[Boxes], other: list[Boxes], _: object) -> Side:
    picture, boxes, frame = _canvas(batch), own[0], frame_of(batch.feeds)
    reach = max(float(one[0].corners.max(initial=1)) for one in (own, other))
    # Boxes far beyond the input are in the pixels of another picture.
    side = max(frame.width, frame.height) if frame and reach < 2 * max(frame.width, frame.height) else reach
    pen, shared = ImageDraw.Draw(picture), matched(boxes, other[0])
    for at in sorted(range(min(len(boxes), _MOST_SHOWN)), key=lambda at: not shared[at]):
        corners = np.sort((boxes.corners[at] * _SIDE / side).clip(0, _SIDE - 1).reshape(2, 2), axis=0).ravel().tolist()
        colour = _SHARED if shared[at] else _ALONE
        pen.rectangle(corners, outline=colour, width=2)
        label = f"{boxes.classes[at]}: {boxes.scores[at]:.2f}"
        left, top, right, bottom = pen.textbbox((corners[0] + 3, corners[1]), label, font_size=_FONT_SIZE)
        pen.rectangle((left - 3, top - 3, right + 2, bottom + 2), colour)
        pen.text((corners[0] + 3, corners[1]), label, (0, 0, 0), font_size=_FONT_SIZE)
    return _encoded(picture)


def _mask(batch: Batch, own: Array, _: Array, wanted: Array) -> Side:
    """The class that covers most of the float model's mask stays clear."""
    picture, slices = _canvas(batch), own[0].reshape(-1, *own.shape[-2:])
    mask = slices[len(slices) // 2]  # of a volume
    colours = np.dstack(
        [_MASK_COLOURS[mask % len(_MASK_COLOURS)], 150 * (mask != np.bincount(wanted[0].ravel()).argmax())]
    )
    overlay = Pillow.fromarray(colours.astype(np.uint8)).resize(picture.size, Pillow.Resampling.NEAREST)
    picture.paste(overlay, mask=overlay)
    return _encoded(picture)


def _points(batch: Batch, own: Points, _: Points, wanted: Points) -> Side:
    picture, frame = _canvas(batch), frame_of(batch.feeds)
    in_pixels = (frame.width, frame.height) if frame else (wanted.positions.max(),) * 2
    extent = own.extent or (in_pixels if wanted.positions.max() > 2 else (1, 1))
    pen = ImageDraw.Draw(picture)
    for (x, y), is_near in zip(
        (own.positions[0] / extent * picture.size).clip(0, _SIDE)[wanted.visible[0]],
        Keypoints.near(wanted, own)[0][wanted.visible[0]],
        strict=True,
    ):
        pen.ellipse((x - 3, y - 3, x + 3, y + 3), _SHARED if is_near else _ALONE, (0, 0, 0))
    return _encoded(picture)


def _spectrogram(batch: Batch, own: Array, _: Array, wanted: Array) -> Side:
    levels = (1 + 20 * np.log10(own[0].T[::-1] / (wanted.max() or 1) + 1e-9) / _SPECTRUM_DB).clip(0, 1)
    stops = np.linspace(0, 1, len(_SPECTRUM_COLOURS))
    pixels = np.dstack([np.interp(levels, stops, channel) for channel in _SPECTRUM_COLOURS.T])
    return _encoded(Pillow.fromarray(pixels.astype(np.uint8)).resize((_SIDE, _SIDE // 2), Pillow.Resampling.BILINEAR))


def _symbols(batch: Batch, own: Sequence[Array], *_: object) -> Side:
    decision = np.flatnonzero(own[0]) if own[0].dtype == bool and len(own[0]) > 1 else own[0]
    return _encoded(_input_picture(batch), " ".join(map(str, decision.tolist()[:_MOST_SHOWN])) or "nothing")


_DRAWINGS: dict[type, tuple[Callable[..., Side], str]] = {
    Detection: (_boxes, "Each box has its class and score. Green boxes are in both models, and red ones in only one."),
    Segmentation: (_mask, "Each class has a colour, except the largest."),
    Keypoints: (_points, "Red points lie too far from the float model's."),
    Audio: (_spectrogram, f"Mel spectrograms, over {_SPECTRUM_DB} dB."),
    Image: (lambda batch, own, *_: _encoded(_picture(own[0])), "The two models' outputs."),
    Classification: (_symbols, "Samples on which the two models choose different classes."),
    Transcription: (_symbols, "The numbers of the symbols that each model reads."),
}
