"""The samples of each model of a folder, from the user's data and the folder's own configuration."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import soundfile

from bittrue._data.decoders.audio import AUDIO_SUFFIXES
from bittrue._data.labels.annotations import Transcripts
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.samples.samples import Samples, open_samples
from bittrue._data.samples.splits import split_samples
from bittrue._data.sources.calls import RecordedCalls
from bittrue._data.sources.tables import Table
from bittrue._data.streams.decoder_feeds import CACHE_SWITCH
from bittrue._execution.running import run_batch
from bittrue._hub.capture import Capture
from bittrue._hub.folder import configuration
from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._hub.generation.greedy import Generation, Generator, Interfaces, Roles, find_roles
from bittrue._hub.samples.piper import spoken_calls, voice_settings
from bittrue._hub.samples.processors import stated_extractor
from bittrue._hub.samples.reader import SOUND_INPUTS, FolderReader
from bittrue._pipeline.inputs.opening import DataOptions, sample_reader
from bittrue._support.errors import InputError, counted
from bittrue._support.process.progress import Progress

_MOST_GENERATED, _MOST_GENERATED_TO_VERIFY = 48, 16  # samples; each gives a decoder up to five calls
_MOST_JUDGED = 128  # samples, by their text


@dataclass(frozen=True)
class ModelData:
    """The arguments of `quantize` that give one model its samples."""

    data: Table | RecordedCalls | None
    evaluation: Table | RecordedCalls | None
    options: DataOptions
    lack: str = ""  # why there are none, although the user gave some
    processor: str = ""  # the class of the folder's own that made them


@dataclass(frozen=True)
class FloatGeneration:
    """What the float models generate from some of the samples."""

    samples: Samples
    runs: list[Generation]
    sound_seconds: float | None = None  # if the samples are sound files


@dataclass(frozen=True)
class FloatTexts:
    roles: Roles
    verification: FloatGeneration
    calibration: FloatGeneration | None
    held_out: bool


def feed_models(
    folder: ModelFolder,
    interfaces: Interfaces,
    sources: tuple[Any, ...],
    options: DataOptions,
    seed: int,
    progress: Progress,
) -> tuple[dict[str, ModelData], FloatTexts | None]:
    """Each model's samples, and the float generation if any. `sources` are data and eval data for some model."""
    roles = None if any(isinstance(source, Capture) for source in sources) else find_roles(interfaces)
    generates = roles is not None and any(source is not None for source in sources)
    direct = {
        name: inputs for name, inputs in interfaces.items() if not (generates and roles and name in roles.decoders)
    }
    if roles and generates and roles.encoder is None:
        direct[roles.fed_by_samples] = [one for one in interfaces[roles.fed_by_samples] if one.name != CACHE_SWITCH]
    if len(direct) > 1:
        sources = tuple(list(source) if isinstance(source, Iterator) else source for source in sources)
    data_by_model, refusals, references = {}, {}, None
    if roles and generates and roles.encoder:  # the labels are then texts, for the models together
        references, options = options.get("labels"), options | {"labels": None}
    for name, inputs in direct.items():
        try:
            data_by_model[name] = _fed_directly(folder, name, [*inputs], sources, options)
        except InputError as error:
            refusals[name], data_by_model[name] = error, ModelData(None, None, {}, str(error))
    if len(refusals) == len(direct) or (roles and roles.fed_by_samples in refusals):
        raise refusals[roles.fed_by_samples] if roles else next(iter(refusals.values()))
    if not roles or not generates:
        return data_by_model, None
    opened = _opened([*direct[roles.fed_by_samples]], data_by_model[roles.fed_by_samples])
    table = data_by_model[roles.fed_by_samples].evaluation or data_by_model[roles.fed_by_samples].data
    files = table.files if isinstance(table, Table) else ()
    if references is not None and (labelled := opened[1] or opened[0]):
        labelled.labels = Transcripts(references, None).read(files, len(labelled))
    if roles.encoder:
        data_by_model[roles.encoder] = _without_labels(data_by_model[roles.encoder])
    generated, reference = _fed_by_generation(folder, interfaces, roles, opened, seed, progress)
    if files and files[0].suffix.lower() in AUDIO_SUFFIXES:
        most = stated_extractor(folder).get("chunk_length") or math.inf
        seconds = sum(min(soundfile.info(files[row]).duration, most) for row in reference.verification.samples.rows)
        reference = replace(reference, verification=replace(reference.verification, sound_seconds=seconds))
    return data_by_model | generated, reference


def _without_labels(fed: ModelData) -> ModelData:
    data, evaluation = (
        replace(one, labels=None) if isinstance(one, Table) else one for one in (fed.data, fed.evaluation)
    )
    return replace(fed, data=data, evaluation=evaluation)


def _fed_directly(
    folder: ModelFolder, model: str, inputs: list[ModelInput], sources: tuple[Any, ...], options: DataOptions
) -> ModelData:
    given = cast(DataOptions, {key: value for key, value in options.items() if value is not None})
    reader, voice = FolderReader(folder, inputs, given), voice_settings(folder, model)

    def read(source: Any, where: str) -> Table | RecordedCalls | None:
        if source is None or isinstance(source, Capture):
            return None if source is None else source[folder.path(model)]
        calls = spoken_calls(voice, model, source) if voice else None
        return reader.read(source, where) if calls is None else calls

    if rate := voice.get("audio", {}).get("sample_rate"):
        given.setdefault("sample_rate", rate)
    data, evaluation = read(sources[0], "the data"), read(sources[1], "the eval data")
    model_data = ModelData(
        data, evaluation, reader.remaining_options(), processor=reader.used.name if reader.used else ""
    )
    _opened(inputs, model_data)  # which tells whether every input is fed
    return model_data


def _opened(inputs: list[ModelInput], model_data: ModelData) -> list[Samples | None]:
    reader = sample_reader(inputs, (), {**model_data.options, "tokenizer": None})
    sources = {"the data": model_data.data, "the eval data": model_data.evaluation}
    return [None if source is None else open_samples(source, reader, where) for where, source in sources.items()]


def _fed_by_generation(
    folder: ModelFolder,
    interfaces: Interfaces,
    roles: Roles,
    opened: list[Samples | None],
    seed: int,
    progress: Progress,
) -> tuple[dict[str, ModelData], FloatTexts]:
    """Record the decoders' calls. Samples are split first, since the calls of one sample are much alike."""
    splits = split_samples(opened[0], opened[1], seed, lambda samples: samples)
    assert splits is not None
    calibration, verification = splits.calibration, splits.verification
    if not splits.held_out and calibration is not None:
        verification = calibration.select(calibration.rows[1:][-2:])
        calibration = calibration.without(verification.rows)
    files = {name: folder.model_file(name) for name in interfaces}
    generator = Generator(roles, files, interfaces, configuration.generation_settings(folder))

    def record(samples: Samples, most: int) -> tuple[FloatGeneration, dict[str, RecordedCalls]]:
        calls, runs = {name: RecordedCalls(name) for name in roles.decoders}, list[Generation]()
        title = f"Generating from {counted(len(samples), 'sample')}"
        for run in samples.map(partial(run_batch, generator.generate), progress, title):
            runs.append(replace(run, context={}, caches={}))
            for name, recorded in calls.items() if len(runs) <= most else ():
                for feeds in generator.calls(run, name):
                    recorded.add(feeds)
        return FloatGeneration(samples, runs), calls

    is_speech = any(one.name in SOUND_INPUTS for one in interfaces[roles.fed_by_samples])
    most = _MOST_GENERATED // (1 + is_speech)  # its encoder gives a hundred times as many tokens
    fitted, data = record(calibration.few(most), most) if calibration else (None, {})
    judged = verification.few(_MOST_JUDGED if roles.encoder else _MOST_GENERATED_TO_VERIFY)
    verified, evaluation = record(judged, _MOST_GENERATED_TO_VERIFY)
    texts = FloatTexts(roles, verified, fitted, splits.held_out and not splits.shared)
    return {name: ModelData(data.get(name), evaluation.get(name), {}) for name in roles.decoders}, texts
