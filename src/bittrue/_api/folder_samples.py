"""The samples of each model of a folder, from the user's data and the folder's own configuration."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from bittrue._api.capture import Capture
from bittrue._api.inputs import DataOptions, sample_reader
from bittrue._data.audio import AUDIO_SUFFIXES
from bittrue._data.calls import RecordedCalls
from bittrue._data.decoder_feeds import CACHE_SWITCH, token_input
from bittrue._data.finding import find_files
from bittrue._data.images import IMAGE_SUFFIXES
from bittrue._data.inputs import ModelInput
from bittrue._data.samples import Samples, open_samples
from bittrue._data.splits import split_samples
from bittrue._data.tables import Table
from bittrue._data.text import TEXT_SUFFIXES
from bittrue._execution.running import run_batch
from bittrue._folders import configuration
from bittrue._folders.folder import ModelFolder
from bittrue._folders.generation import Generation, Generator, Interfaces, Roles, find_roles
from bittrue._folders.sound import sound_features
from bittrue._support.errors import InputError, counted
from bittrue._support.progress import Progress

_MOST_GENERATED, _MOST_GENERATED_TO_VERIFY = 48, 16  # samples; each gives a decoder up to five calls
_SOUND_INPUTS = ("input_features", "input_values")


@dataclass(frozen=True)
class Feeding:
    """The arguments of `quantize` that give one model its samples."""

    data: Table | RecordedCalls | None
    evaluation: Table | RecordedCalls | None
    options: DataOptions
    lack: str = ""  # why there are none, although the user gave some


@dataclass(frozen=True)
class FloatGeneration:
    """What the float models generate from the verification samples."""

    roles: Roles
    samples: Samples
    runs: list[Generation]
    held_out: bool


def feed_models(
    folder: ModelFolder,
    interfaces: Interfaces,
    sources: tuple[Any, ...],
    options: DataOptions,
    seed: int,
    progress: Progress,
) -> tuple[dict[str, Feeding], FloatGeneration | None]:
    """`sources` are the data and the eval data. It is enough if they suit one of the models."""
    roles = None if any(isinstance(source, Capture) for source in sources) else find_roles(interfaces)
    generates = roles is not None and any(source is not None for source in sources)
    direct = {
        name: inputs for name, inputs in interfaces.items() if not (generates and roles and name in roles.decoders)
    }
    if roles and generates and roles.encoder is None:
        direct[roles.fed_by_samples] = [one for one in interfaces[roles.fed_by_samples] if one.name != CACHE_SWITCH]
    if len(direct) > 1:
        sources = tuple(list(source) if isinstance(source, Iterator) else source for source in sources)
    feedings, refusals = {}, {}
    for name, inputs in direct.items():
        try:
            feedings[name] = _fed_directly(folder, name, [*inputs], sources, options)
        except InputError as error:
            refusals[name], feedings[name] = error, Feeding(None, None, {}, str(error))
    if len(refusals) == len(direct) or (roles and roles.fed_by_samples in refusals):
        raise refusals[roles.fed_by_samples] if roles else next(iter(refusals.values()))
    if not roles or not generates:
        return feedings, None
    opened = _opened([*direct[roles.fed_by_samples]], feedings[roles.fed_by_samples])
    generated, reference = _fed_by_generation(folder, interfaces, roles, opened, seed, progress)
    return feedings | generated, reference


def _fed_directly(
    folder: ModelFolder, model: str, inputs: list[ModelInput], sources: tuple[Any, ...], options: DataOptions
) -> Feeding:
    suffixes = {_suffix(source, texts=token_input(inputs) is not None) for source in sources}
    found: dict[str, Any] = {}
    if not suffixes.isdisjoint(TEXT_SUFFIXES) and configuration.has_tokenizer(folder):
        found = {"tokenizer": folder.root}
    elif not suffixes.isdisjoint(IMAGE_SUFFIXES) and not options.get("preprocess"):
        found = configuration.image_options(folder)
    options = cast(DataOptions, found | {key: value for key, value in options.items() if value is not None})

    def read(source: Any, where: str) -> Table | RecordedCalls | None:
        if source is None or isinstance(source, Capture):
            return None if source is None else source[folder.root / model]
        listener = next((one for one in inputs if one.name in _SOUND_INPUTS), None)
        if listener and _suffix(source, texts=False) in AUDIO_SUFFIXES and not options.get("preprocess"):
            return _sound_table(folder, source, listener, inputs, options)
        reader = replace(sample_reader(inputs, (), options), most_tokens=configuration.most_tokens(folder))
        return reader.read(source, where)

    feeding = Feeding(read(sources[0], "the data"), read(sources[1], "the eval data"), options)
    _opened(inputs, feeding)  # which tells whether every input is fed
    return feeding


def _suffix(source: Any, *, texts: bool) -> str | None:
    """Of the files that it names, unless it gives arrays or a source for each input."""
    paths = list(source) if isinstance(source, list | tuple) else [source]
    named = all(
        isinstance(path, str | os.PathLike) and ("=" not in str(path) or os.path.lexists(path)) for path in paths
    )
    return find_files(paths, texts=texts).files[0].suffix.lower() if paths and named else None


def _sound_table(
    folder: ModelFolder, source: Any, listener: ModelInput, inputs: list[ModelInput], options: DataOptions
) -> Table:
    if (settings := configuration.sound_settings(folder)) is None:
        raise InputError(
            f"The feature extractor of {folder.name} is neither Whisper's nor Wav2Vec2's, so Bittrue cannot compute "
            "its features. Record your own pipeline's inputs with bittrue.capture()."
        )
    wave = ModelInput(listener.name, np.dtype(np.float32), (1, None))
    table = sample_reader([wave], (), {"sample_rate": settings.rate, **options}).read(source, "the data")
    clips = table.columns[wave.name]
    features = replace(clips, read=lambda row: sound_features(clips.read(row), settings))
    mask = replace(clips, read=lambda row: np.ones(features.read(row).shape[-1], np.int64))
    return replace(table, columns={wave.name: features} | {one.name: mask for one in inputs if one.is_mask})


def _opened(inputs: list[ModelInput], feeding: Feeding) -> list[Samples | None]:
    reader = sample_reader(inputs, (), {**feeding.options, "tokenizer": None})
    sources = {"the data": feeding.data, "the eval data": feeding.evaluation}
    return [None if source is None else open_samples(source, reader, where) for where, source in sources.items()]


def _fed_by_generation(
    folder: ModelFolder,
    interfaces: Interfaces,
    roles: Roles,
    opened: list[Samples | None],
    seed: int,
    progress: Progress,
) -> tuple[dict[str, Feeding], FloatGeneration]:
    """The samples are split before their calls are made, since the calls of one sample are much alike."""
    splits = split_samples(opened[0], opened[1], seed, lambda samples: samples)
    assert splits is not None
    calibration, verification = splits.calibration, splits.verification
    if not splits.held_out and calibration is not None:
        verification = calibration.select(calibration.rows[1:][-2:])
        calibration = calibration.without(verification.rows)
    files = {name: folder.model_file(name) for name in interfaces}
    generator = Generator(roles, files, interfaces, configuration.generation_settings(folder))

    def record(samples: Samples | None, runs: list[Generation]) -> dict[str, RecordedCalls]:
        if not samples:
            return {}
        calls = {name: RecordedCalls(name) for name in roles.decoders}
        title = f"Generating from {counted(len(samples), 'sample')}"
        for run in samples.map(partial(run_batch, generator.generate), progress, title):
            runs.append(Generation(run.tokens, run.prompt, {}))
            for name, recorded in calls.items():
                for feeds in generator.calls(run, name):
                    recorded.add(feeds)
        return calls

    judged = FloatGeneration(roles, verification.few(_MOST_GENERATED_TO_VERIFY), [], splits.held_out)
    data, evaluation = record(calibration and calibration.few(_MOST_GENERATED), []), record(judged.samples, judged.runs)
    return {name: Feeding(data.get(name), evaluation.get(name), {}) for name in roles.decoders}, judged
