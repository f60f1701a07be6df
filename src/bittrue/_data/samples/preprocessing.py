"""The user's preprocessing options: resizing, cropping and normalization."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bittrue._data.decoders.own_function import PreprocessOption
from bittrue._data.samples.inputs import ModelInput
from bittrue._support import limits
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, suggest

SizeOption = int | str | Sequence[int] | None
NumbersOption = float | str | Sequence[float] | None

_CHANNEL_ORDERS = ("rgb", "bgr", "gray")
_ALIGNMENTS = ("center", "top-left")


@dataclass(frozen=True)
class Preprocessing:
    """None means not given. `size`, `crop`, `letterbox` and `channels` are for image files only."""

    size: tuple[int, ...] | None = None
    crop: tuple[int, ...] | None = None
    channels: str | None = None
    divisor: float | None = None
    offset: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    letterbox: int | None = None
    letterbox_align: str | None = None
    sample_rate: int | None = None
    preprocess: PreprocessOption = None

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
        letterbox: float | None = None,
        letterbox_align: str | None = None,
        sample_rate: int | None = None,
        preprocess: PreprocessOption = None,
    ) -> Self:
        if sample_rate is not None and sample_rate not in range(1, limits.SAMPLE_RATE + 1):
            raise InputError(f"sample-rate cannot be {sample_rate!r}. Give whole hertz, such as 16000.")
        if preprocess is not None and any(one is not None for one in (size, crop, channels, letterbox, sample_rate)):
            raise InputError(
                "With preprocess, your function decodes the files, so size, crop, channels, letterbox and sample-rate "
                "would do nothing. Leave them out."
            )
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
            *_letterbox(letterbox, letterbox_align, crop),
            sample_rate and int(sample_rate),
            preprocess,
        )

    def to_dict(self) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if value is not None and not callable(value)}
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


def _letterbox(fill: float | None, align: str | None, crop: SizeOption) -> tuple[int | None, str | None]:
    if fill is None:
        if align is not None:
            raise InputError("letterbox-align needs a letterbox. Give its pixel value, as in --letterbox 114.")
        return None, None
    if isinstance(fill, bool) or fill not in range(256):
        raise InputError(f"letterbox cannot be {fill!r}. Give a pixel value from 0 to 255, such as 114.")
    if crop is not None:
        raise InputError("A letterbox keeps the whole image, and a crop does not. Give one of them.")
    name = align and align.lower().replace("centre", "center").replace("_", "-")
    if name not in (None, *_ALIGNMENTS):
        raise InputError(f"letterbox-align cannot be {align!r}. {suggest(str(align), _ALIGNMENTS)}")
    return int(fill), name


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
