"""The option `features`: named settings or a TOML file, and the front end that they give for a model's input."""

import math
import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from bittrue._numerics.front_ends.definition import FrontEnd, bands_of
from bittrue._numerics.front_ends.fixed_point import LARGEST_RADIX, radices_of
from bittrue._plan.settings_table import SettingsTable, explain_error
from bittrue._support import limits
from bittrue._support.arrays import Array, shape_text
from bittrue._support.errors import InputError, one_line, suggest
from bittrue._support.files.reading import read_text

FeaturesOption = str | os.PathLike[str] | Mapping[str, Any] | None
_Length = Annotated[int, Field(ge=8, le=8192)]
_MICRO_FFT_SIZES = [1 << bits for bits in range(6, 14)]
_LOG_GAINS = {"none": 1.0, "ln": 1.0, "log10": 1 / math.log(10), "db": 10 / math.log(10)}

_TENSORFLOW = {"frame": 480, "hop": 320, "fft": 512, "power": 1, "mel": "tensorflow", "bands": 40, "dct": "tensorflow"}
_TENSORFLOW |= {"low": 20, "high": 4000}
_DECIBELS = {"log": "db", "floor": 1e-10, "floor_mode": "max", "top_db": 80, "bands": 128}
_MICRO = {"frame": 480, "hop": 320, "window": "midpoint-hann", "mel": "tensorflow", "low": 125, "high": 7500}
PRESETS: dict[str, dict[str, Any]] = {
    "tensorflow": _TENSORFLOW,
    "mlperf-kws": _TENSORFLOW | {"coefficients": 10, "normalize": "peak", "samples": 16000},
    "tflite-micro": _MICRO | {"pcan": True, "floor": 1, "floor_mode": "max", "std": 0.4},
    "librosa": _DECIBELS | {"rate": 22050, "frame": 2048, "hop": 512, "center": "zeros", "mel": "slaney"},
    "torchaudio": _DECIBELS | {"frame": 400, "hop": 200, "center": "reflect", "mel": "htk"},
    "spectrum": {"frame": 256, "hop": 128},
}


class FeatureSettings(SettingsTable):
    """docs/reference/features.md describes each key."""

    rate: PositiveInt = 16000
    samples: Annotated[int, Field(ge=8, le=1 << 22)] | None = None
    full_scale: PositiveFloat = 1.0
    normalize: Literal["none", "peak"] = "none"
    frame: _Length
    hop: _Length
    fft: _Length | None = None
    window: Literal["hann", "midpoint-hann", "hamming", "rectangular"] = "hann"
    center: Literal["none", "zeros", "reflect"] = "none"
    power: Literal[1, 2] = 2
    mel: Literal["none", "tensorflow", "htk", "slaney"] = "none"
    bands: Annotated[int, Field(ge=1, le=512)] = 40
    low: Annotated[float, Field(ge=0)] = 0
    high: PositiveFloat | None = None
    pcan: bool = False
    log: Literal["none", "ln", "log10", "db"] = "ln"
    floor: PositiveFloat = 1e-6
    floor_mode: Literal["add", "max"] = "add"
    top_db: Annotated[float, Field(ge=0)] = 0
    coefficients: Annotated[int, Field(ge=0)] = 0
    dct: Literal["ortho", "tensorflow"] = "ortho"
    mean: float = 0
    std: PositiveFloat = 1
    time_first: bool | None = None


def read_features(option: FeaturesOption) -> FeatureSettings:
    where, table = "features", {"like": option} if isinstance(option, str) else option
    if isinstance(option, os.PathLike) or str(option).lower().endswith(".toml"):
        try:
            table = tomllib.loads(read_text(Path(where := str(option)), "a front end", limits.RECIPE_BYTES))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{where} is not valid TOML: {one_line(error)}. Correct that line.") from error
    assert isinstance(table, Mapping)
    given = {key.lower(): one.lower() if isinstance(one, str) else one for key, one in table.items()}
    if (like := str(given.pop("like", "spectrum"))) not in PRESETS:
        raise InputError(f"There is no front end {like!r}. {suggest(like, PRESETS)} Or give a .toml file.")
    try:
        return FeatureSettings.model_validate(PRESETS[like] | ({"fft": None} if "frame" in given else {}) | given)
    except ValidationError as error:
        raise InputError(f"In {where}, {explain_error(FeatureSettings, error)}") from error


def front_end_for(settings: FeatureSettings, shape: Sequence[int]) -> FrontEnd:
    """`shape` is that of the network's input, which tells the number of frames."""
    frame, hop = settings.frame, settings.hop
    fft = settings.fft or (1 << (frame - 1).bit_length() if settings.mel == "tensorflow" else frame)
    if fft < frame or radices_of(fft) is None:
        raise InputError(
            f"The front end cannot have an FFT of {fft} for frames of {frame}. Give fft an even size of at least that, "
            f"with no prime factor over {LARGEST_RADIX}."
        )
    filterbank = _filterbank(settings, fft)
    bands, is_logarithmic = filterbank.shape[1], settings.log != "none"
    if settings.coefficients > bands * is_logarithmic:
        raise InputError(f"{settings.coefficients} coefficients need a logarithm, and as many bands. Give fewer.")
    frames, time_first = _arrangement(shape, settings.coefficients or bands, settings.time_first)
    is_centred = settings.center != "none"
    least = (frames - 1) * hop + frame * (not is_centred)
    if not max(least, fft * is_centred) <= (samples := settings.samples or least) < least + hop:
        raise InputError(
            f"The model takes {frames} frames, which {samples:,} samples at a hop of {hop} do not give. "
            f"Correct hop, or set samples to between {least:,} and {least + hop - 1:,}."
        )
    is_plain = is_logarithmic and settings.power == 2 and settings.normalize == "none" and not settings.top_db
    if settings.pcan and not (is_plain and fft in _MICRO_FFT_SIZES):
        raise InputError("pcan needs power 2, a logarithm, an FFT of 64, 128 and so on, and no normalize or top_db.")
    taper = {"hamming": 0.46, "rectangular": 0.0}.get(settings.window, 0.5)
    places = np.arange(frame) + 0.5 * (settings.window == "midpoint-hann")
    return FrontEnd(
        samples,
        ((fft - frame) // 2 - fft // 2) * is_centred,
        frames,
        hop,
        (1 - taper - taper * np.cos(2 * np.pi * places / frame)).tolist(),
        fft,
        bands_of(filterbank),
        list(shape),
        time_first=time_first,
        reflects=settings.center == "reflect",
        power=settings.power,
        full_scale=settings.full_scale,
        divides_by_peak=settings.normalize == "peak",
        controls_gain=settings.pcan,
        is_logarithmic=is_logarithmic,
        floor=settings.floor,
        adds_floor=settings.floor_mode == "add",
        depth=settings.top_db / _LOG_GAINS["db"] * settings.power / 2 or None,
        gain=_LOG_GAINS[settings.log] * (2 / settings.power if settings.log == "db" else 1) / settings.std,
        matrix=_dct(settings, bands).tolist() if settings.coefficients else None,
        offset=-settings.mean / settings.std,
    )


def _arrangement(shape: Sequence[int], features: int, time_first: bool | None) -> tuple[int, bool]:
    """The number of frames, and whether they are the outer axis."""
    sizes = [size for size in shape if size > 1] or [1]
    if len(sizes) > 2 or (sizes[0] % features if len(sizes) == 1 else features not in sizes):
        raise InputError(
            f"The front end gives {features} values for each frame, which do not fit the model's input of "
            f"{shape_text(shape)}. Correct bands or coefficients."
        )
    if time_first is None and sizes == [features, features]:
        raise InputError("The model's input is square. Say with time_first whether its first axis is the frames.")
    return math.prod(sizes) // features, len(sizes) == 1 or sizes[1] == features if time_first is None else time_first


def _filterbank(settings: FeatureSettings, fft: int) -> Array:
    """[bin, band]"""
    hertz, high = np.arange(fft // 2 + 1) * settings.rate / fft, settings.high or settings.rate / 2
    kept = (settings.low <= hertz) & (hertz <= high)
    if high > settings.rate / 2 or kept.sum() < 2:
        raise InputError(f"The front end needs low < high <= {settings.rate / 2:g}, which is half of its rate.")
    if settings.mel == "none":
        return np.eye(len(hertz))[:, kept]
    to_mels, to_hertz = (_slaney_mels, _slaney_hertz) if settings.mel == "slaney" else (_htk_mels, _htk_hertz)
    edges = np.linspace(to_mels(np.array(settings.low)), to_mels(np.array(high)), settings.bands + 2)
    # TensorFlow's triangles are straight in mels, and the others in hertz.
    places, edges = (to_mels(hertz), edges) if settings.mel == "tensorflow" else (hertz, to_hertz(edges))
    slopes = (places[:, None] - edges[:-1]) / np.diff(edges)
    triangles = np.maximum(np.minimum(slopes[:, :-1], 1 - slopes[:, 1:]), 0)
    return np.asarray(triangles * 2 / (edges[2:] - edges[:-2]) if settings.mel == "slaney" else triangles)


def _htk_mels(hertz: Array) -> Array:
    return np.asarray(np.log1p(hertz / 700))


def _htk_hertz(mels: Array) -> Array:
    return np.asarray(700 * np.expm1(mels))


def _slaney_mels(hertz: Array) -> Array:
    return np.where(hertz < 1000, hertz * 0.015, 15 + 27 * np.log(np.maximum(hertz, 1) / 1000) / np.log(6.4))


def _slaney_hertz(mels: Array) -> Array:
    return np.where(mels < 15, mels / 0.015, 1000 * 6.4 ** ((mels - 15) / 27))


def _dct(settings: FeatureSettings, bands: int) -> Array:
    """Of type II, as [band, coefficient]. TensorFlow does not scale the first coefficient apart."""
    matrix = np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(settings.coefficients)))
    matrix[:, 0] /= math.sqrt(2) if settings.dct == "ortho" else 1
    return np.asarray(matrix * math.sqrt(2 / bands))
