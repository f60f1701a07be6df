"""WAV files, as samples in [-1, 1) whatever their bit depth."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bittrue._data.columns import Column
from bittrue._data.inputs import ModelInput
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, one_line

AUDIO_SUFFIXES = (".wav",)


def audio_column(paths: Sequence[Path], model_input: ModelInput, *, in_frames: bool) -> Column:
    """`in_frames` cuts each clip into consecutive frames of the input's length, for a streaming model."""
    import soundfile

    first_of_rate: dict[int, Path] = {}
    durations = []
    for path in paths:
        with _blaming(path):
            info = soundfile.info(path)
        first_of_rate.setdefault(info.samplerate, path)
        durations.append(info.frames)
    if len(first_of_rate) > 1:
        found = " and ".join(f"{path} at {rate} Hz" for rate, path in list(first_of_rate.items())[:2])
        raise InputError(f"The clips differ in sample rate: {found}. Resample them to the model's rate.")

    sizes = model_input.sizes if len(model_input.sizes) == 1 else model_input.sizes[1:] or (None,)
    time_axis = max(range(len(sizes)), key=lambda axis: math.inf if sizes[axis] is None else sizes[axis] or 0)
    length, channels = (sizes[time_axis], math.prod(size or 1 for axis, size in enumerate(sizes) if axis != time_axis))
    if channels > 8:
        raise InputError(
            f"{paths[0]} is a waveform, but the model's {model_input} looks like features such as a spectrogram. "
            "Compute those as in training, and give them as arrays."
        )

    if in_frames and length is None:
        raise InputError(
            f"The model's {model_input} does not say how long a frame is. Cut {paths[0]} into frames, and give "
            "them as an array."
        )
    pieces = [
        (path, start)
        for path, duration in zip(paths, durations, strict=True)
        for start in (range(0, max(duration, 1), length) if in_frames and length else (0,))
    ]

    def name(index: int) -> str:
        path, start = pieces[index]
        return f"{path} from sample {start}" if in_frames else str(path)

    def read(index: int) -> Array:
        path, start = pieces[index]
        with _blaming(path):
            clip = soundfile.read(path, frames=length or -1, start=start, dtype="float32", always_2d=True)[0]
        if not len(clip):
            raise InputError(f"The clip {path} holds no sound. Replace or remove it.")
        if clip.shape[1] != channels:
            clip = np.repeat(clip.mean(axis=1, keepdims=True), channels, axis=1)
        clip = np.pad(clip, ((0, (length or len(clip)) - len(clip)), (0, 0)))
        if model_input.real_dtype.kind == "i":  # the model takes raw PCM
            limits = np.iinfo(model_input.dtype.name)
            clip = np.rint(clip.astype(np.float64) * -limits.min).clip(limits.min, limits.max)
        shape = [len(clip) if axis == time_axis else size or 1 for axis, size in enumerate(sizes)]
        return np.reshape(clip if time_axis == 0 else clip.T, shape)

    starts = frozenset(index for index, (_, start) in enumerate(pieces) if in_frames and not start)
    return Column(len(pieces), read, name, starts=starts, sample_rate=next(iter(first_of_rate)), decodes=True)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot read {path} as a WAV file: {one_line(error)}. Replace or remove it.") from error
