"""Decode sound files to samples in [-1, 1), whatever their bit depth."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from bittrue._data.samples.inputs import ModelInput
from bittrue._data.sources.columns import Column
from bittrue._support import limits
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, as_input_error, counted

AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus")
_MOST_CHANNELS = 8  # as in 7.1 surround. An input with more is taken for features
_USUAL_RATE = 16000  # of nearly all models for speech and sound events
_SHORTEST_CLIP = _USUAL_RATE // 10  # a shorter input is a frame, whose length says nothing of the rate
_LENGTH_TOLERANCE = 0.05  # of a clip's length from the input's: YAMNet takes 0.975 s of clips of 1 s
_FILTER_SECONDS = 0.25  # read beyond the cut, so that the resampler's filter sees the true sound there


def audio_column(
    paths: Sequence[Path], model_input: ModelInput, sample_rate: int | None, *, in_frames: bool
) -> tuple[Column, tuple[str, ...]]:
    """The clips as a column, and warnings. `in_frames` cuts them to the input's length, for a streaming model."""
    seconds, rate = _durations(paths, sample_rate)
    sizes = model_input.sizes if len(model_input.sizes) == 1 else model_input.sizes[1:] or (None,)
    time_axis = max(range(len(sizes)), key=lambda axis: math.inf if sizes[axis] is None else sizes[axis] or 0)
    length, channels = (sizes[time_axis], math.prod(size or 1 for axis, size in enumerate(sizes) if axis != time_axis))
    if channels > _MOST_CHANNELS:
        raise InputError(
            f"{paths[0]} is a waveform, but the model's {model_input} looks like features such as a spectrogram. "
            "Compute those as in training: with --preprocess FILE.py:FUNCTION, or give them as arrays."
        )
    if in_frames and length is None:
        raise InputError(
            f"The model's {model_input} does not say how long a frame is. Cut {paths[0]} into frames, and give "
            "them as an array."
        )
    if sample_rate is None and not in_frames and length and length >= _SHORTEST_CLIP:
        _refuse_doubtful_rate(paths, seconds, rate, length)
    durations = [round(one * rate) for one in seconds]
    notes = _cut_warnings(paths, durations, length, rate) if not in_frames and length else ()
    pieces = [
        (path, start)
        for path, duration in zip(paths, durations, strict=True)
        for start in (range(0, max(duration, 1), length) if in_frames and length else (0,))
    ]
    # Frames are read in order, and neither a compressed file nor a resampler can start just anywhere.
    decode = functools.lru_cache(int(in_frames))(
        functools.partial(_decode, rate=rate, most=None if in_frames else length)
    )

    def name(index: int) -> str:
        path, start = pieces[index]
        return f"{path} from sample {start}" if in_frames else str(path)

    def read(index: int) -> Array:
        path, start = pieces[index]
        clip = decode(path)[start:][:length]
        if clip.shape[1] != channels:
            clip = np.repeat(clip.mean(axis=1, keepdims=True), channels, axis=1)
        clip = np.pad(clip, ((0, (length or len(clip)) - len(clip)), (0, 0)))
        if model_input.real_dtype.kind == "i":  # the model takes raw PCM
            ends = np.iinfo(model_input.dtype.name)
            clip = np.rint(clip.astype(np.float64) * -ends.min).clip(ends.min, ends.max)
        shape = [len(clip) if axis == time_axis else size or 1 for axis, size in enumerate(sizes)]
        return np.reshape(clip if time_axis == 0 else clip.T, shape)

    starts = frozenset(index for index, (_, start) in enumerate(pieces) if in_frames and not start)
    column = Column(len(pieces), read, name, starts=starts, sample_rate=rate, decodes=True)
    return column, tuple(notes)


def _durations(paths: Sequence[Path], sample_rate: int | None) -> tuple[list[float], int]:
    """Each clip's length in seconds, and the sample rate: the given one, or else the clips' own."""
    import soundfile

    first_of_rate: dict[int, Path] = {}
    durations = []
    for path in paths:
        with _reading(path):
            info = soundfile.info(path)
        first_of_rate.setdefault(info.samplerate, path)
        durations.append(info.frames / info.samplerate)
    if len(first_of_rate) > 1 and sample_rate is None:
        found = " and ".join(f"{path} at {rate} Hz" for rate, path in list(first_of_rate.items())[:2])
        raise InputError(f"The clips differ in sample rate: {found}. Give the model's rate with --sample-rate.")
    return durations, sample_rate or next(iter(first_of_rate))


def _refuse_doubtful_rate(paths: Sequence[Path], seconds: Sequence[float], rate: int, length: int) -> None:
    """Refuse clips whose length fits the model's input so badly that the model probably has another rate."""
    longest, typical = max(seconds), float(np.median(seconds))

    def fill(at_rate: int) -> bool:
        return any(abs(one * at_rate / length - 1) <= _LENGTH_TOLERANCE for one in (longest, typical))

    if fill(_USUAL_RATE) and not fill(rate):
        raise InputError(
            f"{paths[0]} is at {rate} Hz, but the clips would fill the model's {length:,} samples at {_USUAL_RATE} Hz. "
            f"Give the model's rate: --sample-rate {_USUAL_RATE} resamples them, and {rate} cuts or pads them."
        )
    if rate > _USUAL_RATE and typical * rate > (1 + _LENGTH_TOLERANCE) * length:
        raise InputError(
            f"{paths[seconds.index(longest)]} lasts {longest:.3g} s at {rate} Hz, and the model's {length:,} samples "
            f"would hold only {length / rate:.3g} s of it. Give the model's rate with --sample-rate, such as "
            f"{_USUAL_RATE}; or {rate} to cut the clips."
        )


def _decode(path: Path, rate: int, most: int | None) -> Array:
    """[time, channel]. With `most`, at least that many samples, if the clip has them."""
    import soundfile
    import soxr

    with _reading(path):
        info = soundfile.info(path)
        frames = min(info.frames, math.ceil((most / rate + _FILTER_SECONDS) * info.samplerate) if most else info.frames)
        if frames * info.channels * max(1, rate / info.samplerate) > limits.INPUT_VALUES:
            raise InputError(
                f"The clip {path} has over {limits.INPUT_VALUES:,} samples at {rate} Hz. Give a part of it."
            )
        clip: Array = soundfile.read(path, frames, dtype="float32", always_2d=True)[0]
    clip = clip if info.samplerate == rate or not len(clip) else soxr.resample(clip, info.samplerate, rate)
    if not len(clip):
        raise InputError(f"The clip {path} holds no sound. Replace or remove it.")
    return clip


def _cut_warnings(paths: Sequence[Path], durations: Sequence[int], length: int, rate: int) -> Iterator[str]:
    clips = zip(paths, durations, strict=True)
    if cut := [(path, duration) for path, duration in clips if duration > (1 + _LENGTH_TOLERANCE) * length]:
        yield (
            f"The end is cut from {counted(len(cut), 'clip')}: the model takes {length:,} samples, and "
            f"{cut[0][0]} has {cut[0][1]:,} at {rate} Hz. If the model expects a lower rate, give it with "
            "--sample-rate; else cut the clips to their typical parts."
        )


def _reading(path: Path) -> AbstractContextManager[None]:
    return as_input_error(f"Cannot read {path} as a {path.suffix[1:].upper()} file", "Replace or remove it")
