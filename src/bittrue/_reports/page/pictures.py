"""The worst samples as pictures: the float model's boxes, mask, points or sound beside the quantized model's."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import numpy as np
import soundfile

from bittrue._data.samples.samples import Batch
from bittrue._support.arrays import Array
from bittrue._support.files.private_paths import without_folders
from bittrue._tasks.common.drawing import Panel
from bittrue._tasks.common.evidence import find_image_input
from bittrue._tasks.task import Task
from bittrue._verification.scoring import metric_text
from bittrue._verification.task_judge import Run

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.2, 10  # of a sound that is played


@dataclass(frozen=True)
class Side:
    """A `Panel`, encoded for the page."""

    png: str | None  # in base 64
    text: str | None = None
    wav: str | None = None  # in base 64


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
    """Draw each task's worst batches. Only the first sample of a batch is shown."""
    for task, runs in worst:
        if not task.is_drawable:
            continue
        pairs = []
        for _, (batch, *outputs) in (item for item in runs if item[0] > 0):
            with np.errstate(all="ignore"):
                wanted, actual = (task.decode(found, batch) for found in outputs)
                value = metric_text(task.metric, float(task.value(task.tally(wanted, actual))))
                sides = [
                    _encoded(task.draw(_in_rgb(batch) if bgr else batch, one, other, wanted))
                    for one, other in ((wanted, actual), (actual, wanted))
                ]
            sides = [replace(side, wav=_wav(task.sound(found))) for side, found in zip(sides, outputs, strict=True)]
            name = without_folders(batch.name)
            pairs.append(PicturePair(name, f"{PurePath(name).name}: {task.metric} {value}", sides))
        if pairs:
            yield Gallery(task.name, task.legend, pairs)


def _in_rgb(batch: Batch) -> Batch:
    if (frame := find_image_input(batch.feeds)) is None:
        return batch
    return replace(batch, feeds={frame.name: np.flip(batch.feeds[frame.name], 3 if frame.channels_last else 1)})


def _encoded(panel: Panel) -> Side:
    if panel.picture is None:
        return Side(None, panel.text)
    panel.picture.save(stream := io.BytesIO(), "PNG")
    return Side(base64.b64encode(stream.getvalue()).decode(), panel.text)


def _wav(sound: tuple[Array, int] | None) -> str | None:
    if sound is None or len(sound[0]) < sound[1] * _SHORTEST_SECONDS:
        return None
    wave, rate = sound[0][: sound[1] * _LONGEST_SECONDS], sound[1]
    wave = wave.astype(np.int16) if wave.dtype.kind != "f" else wave.astype(np.float32).clip(-1, 1)
    soundfile.write(stream := io.BytesIO(), wave, rate, "PCM_16", format="WAV")
    return base64.b64encode(stream.getvalue()).decode()
