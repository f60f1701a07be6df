"""The user's preprocessing options: resizing, cropping and normalization."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from bittrue._data.inputs import ModelInput
from bittrue._support import limits
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, suggest

SizeOption = int | str | Sequence[int] | None
NumbersOption = float | str | Sequence[float] | None

_CHANNEL_ORDERS = ("rgb", "bgr", "gray")


@dataclass(frozen=True)
class Preprocessing:
    """None means not given. `size`, `crop` and `channels` are for image files only."""

    size: tuple[int, ...] | None = None
    crop: tuple[int, ...] | None = None
    channels: str | None = None
    divisor: float | None = None
    offset: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None

    @classmethod
    def parse(
        cls,
        size: SizeOption = None,
        crop: SizeOption = None,
        channels: str | None = None,
        divisor: float | None = None,
        offset: float | None = None,
        mean: NumbersOption = None,
        std: NumbersOption = None,
    ) -> Self:
        if channels is not None and channels.lower() not in _CHANNEL_ORDERS:
            raise InputError(f"channels cannot be {channels!r}. {suggest(channels, _CHANNEL_ORDERS)}")
        divisors, offsets, deviations = (_numbers(divisor, "divisor"), _numbers(offset, "offset"), _numbers(std, "std"))
        for name, values in (("divisor", divisors), ("std", deviations)):
            if values is not None and 0 in values:
                raise InputError(f"{name} is zero, and samples are divided by it. Use 1 to leave them as they are.")
        return cls(
            _size(size, "size"),
            _size(crop, "crop"),
            channels and channels.lower(),
            divisors[0] if divisors else None,
            offsets[0] if offsets else None,
            _numbers(mean, "mean"),
            deviations,
        )

    def to_dict(self) -> dict[str, Any]:
        given = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in given.items()}

    @property
    def normalizes(self) -> bool:
        return any(option is not None for option in (self.divisor, self.offset, self.mean, self.std))

    def normalize(self, batch: Array, model_input: ModelInput) -> Array:
        """(x / divisor + offset - mean) / std."""
        with np.errstate(over="ignore", invalid="ignore"):
            values = batch.astype(np.result_type(model_input.dtype, np.float32), order="C")
            if self.divisor is not None:
                values /= self.divisor
            if self.offset is not None:
                values += self.offset
            if self.mean is not None:
                values -= _along_channels(self.mean, "mean", values, model_input)
            if self.std is not None:
                values /= _along_channels(self.std, "std", values, model_input)
        return values


def resize_image(image: Image.Image, area: Sequence[int | None], options: Preprocessing, path: Path) -> Image.Image:
    """`area` is the height and width of the model's input, which serve if neither size nor crop is given."""
    size, crop = options.size, options.crop
    height, width = image.height, image.width
    if size is not None and len(size) == 1 and crop is not None:
        shorter = min(height, width)
        height, width = height * size[0] // shorter, width * size[0] // shorter
    elif size is not None:
        height, width = size[0], size[-1]
    elif crop is None and area:
        # Where the model fixes only one side, the other follows the image's proportions.
        ratio = area[0] / height if area[0] else area[1] / width if area[1] else 1
        height, width = area[0] or max(1, round(height * ratio)), area[1] or max(1, round(width * ratio))
    image = image.resize((width, height), Image.Resampling.BILINEAR)
    if crop is None:
        return image
    if crop[0] > height or crop[-1] > width:
        raise InputError(
            f"The image {path} is {height}x{width}, too small for a crop of {crop[0]}x{crop[-1]}. "
            "Give a size of at least the crop."
        )
    top, left = (height - crop[0]) // 2, (width - crop[-1]) // 2
    return image.crop((left, top, left + crop[-1], top + crop[0]))


def _along_channels(numbers: tuple[float, ...], name: str, batch: Array, model_input: ModelInput) -> Array:
    vector = np.asarray(numbers, batch.dtype)
    if len(numbers) == 1:
        return vector.reshape(())
    for axis in (model_input.colour_axis, 1 - batch.ndim, -1):
        if axis is not None and -batch.ndim <= axis < 0 and batch.shape[axis] == len(numbers):
            return vector.reshape(-1, *[1] * (-1 - axis))
    raise InputError(
        f"{name} has {len(numbers)} values, but the model's {model_input} has no such number of channels. "
        "Give one value, or one for each channel."
    )


def _numbers(option: NumbersOption, name: str) -> tuple[float, ...] | None:
    if option is None:
        return None
    parts: Any = re.split(r"[,;\s]+", option.strip(" []()")) if isinstance(option, str) else np.ravel(option)
    try:
        numbers = tuple(float(part) for part in parts)
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not np.isfinite(numbers).all():
        raise InputError(f"{name} cannot be {option!r}. Give finite numbers, with commas between several.")
    return numbers


def _size(option: SizeOption, name: str) -> tuple[int, ...] | None:
    if option is None:
        return None
    parts = re.split(r"[xX,\s]+", option.strip()) if isinstance(option, str) else list(map(str, np.ravel(option)))
    if len(parts) not in (1, 2) or not all(part.isdecimal() and int(part) > 0 for part in parts):
        raise InputError(f"{name} cannot be {option!r}. Give one side, as in 224, or height and width: 240x320.")
    if max(map(int, parts)) > limits.IMAGE_SIDE:
        raise InputError(f"{name} cannot be {option!r}. The longest side is {limits.IMAGE_SIDE}.")
    return tuple(map(int, parts))
