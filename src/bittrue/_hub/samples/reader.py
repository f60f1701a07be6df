"""Read the user's data for one model of a folder, with the folder's own tokenizer and processors."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, cast

import numpy as np

from bittrue._data.decoders.audio import AUDIO_SUFFIXES
from bittrue._data.decoders.image_files import IMAGE_SUFFIXES
from bittrue._data.decoders.text import TEXT_SUFFIXES
from bittrue._data.decoders.tokenizer import has_vocabulary
from bittrue._data.labels.annotations import holds_annotations
from bittrue._data.samples.inputs import ModelInput
from bittrue._data.sources.finding import find_files, paths_in
from bittrue._data.sources.reader import SourceReader
from bittrue._data.sources.tables import Table
from bittrue._data.streams.decoder_feeds import token_input
from bittrue._hub.folder import configuration
from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._hub.samples.label_placement import placing_options
from bittrue._hub.samples.processors import Processor, feature_extractor, image_processor, stated_extractor
from bittrue._pipeline.inputs.opening import DataOptions, preprocessing_of, sample_reader
from bittrue._support.errors import InputError

SOUND_INPUTS = ("input_features", "input_values")
_UNNAMED = ""  # the key of the sources that are not given as NAME=SOURCE


@dataclass
class FolderReader:
    folder: ModelFolder
    inputs: Sequence[ModelInput]
    options: DataOptions  # the user's
    used: Processor | None = None  # once one has read files; of two, the image processor
    _read_other_samples: bool = False

    def read(self, source: Any, where: str) -> Table:
        parts, tables, options = _by_input(source, self.inputs), [], self.options
        for name, part in list(parts.items()) if not options.get("preprocess") else ():
            suffix = _suffix(part, texts=name == _UNNAMED and token_input(self.inputs) is not None)
            if suffix in TEXT_SUFFIXES and not options.get("tokenizer") and has_vocabulary(self.folder.root):
                options = options | {"tokenizer": self.folder.root}
            others = [one for one in self.inputs if one.name == name or one.name not in parts]
            if (processor := self._processor(suffix)) and (main := _main_input(processor, name, others)):
                tables.append(self._processed(processor, parts.pop(name), main, others, where))
        if not tables:
            self._read_other_samples = True
        elif not parts:
            return _joined(tables)
        elif isinstance(source, Mapping):
            source = parts
        else:
            source = [f"{name}={path}" if name else path for name, paths in parts.items() for path in paths]
        unfed = [one for one in self.inputs if not any(one.name in table.columns for table in tables)]
        reader = replace(sample_reader(unfed, (), options), most_tokens=configuration.most_tokens(self.folder))
        return _joined([*tables, reader.read(source, where)])

    def remaining_options(self) -> DataOptions:
        """The options still to apply: without those that the image processor has applied, and with its geometry."""
        if self.used is None or self.used.reads_sound:
            return self.options
        normalizes = getattr(self.used.instance, "do_normalize", False)
        applied = {"divisor", "offset", "mean", "std"} if normalizes else {"divisor"}
        if self._read_other_samples and (given := sorted(applied & self.options.keys())):
            raise InputError(
                f"--{given[0]} changes the folder's image processor, and some samples are no image files. "
                "Give the data and the eval data in one form."
            )
        decoding = replace(self.used.decoding, divisor=None).to_dict()
        resizes_itself = decoding.keys().isdisjoint(("size", "crop", "letterbox"))
        placing = placing_options(self.used, self._channels) if resizes_itself else {}
        if placing is None and holds_annotations(self.options.get("labels")):
            raise InputError(
                f"Bittrue cannot tell where the folder's {self.used.name} puts a picture's boxes and masks. "
                "Leave out --labels, or say how pictures are resized with --size, --crop or --letterbox."
            )
        kept = {key: value for key, value in self.options.items() if key not in applied}
        return cast(DataOptions, kept | decoding | (placing or {}))

    @cached_property
    def _image_processor(self) -> Processor | None:
        return image_processor(self.folder, preprocessing_of(self.options))

    @cached_property
    def _feature_extractor(self) -> Processor | None:
        if not stated_extractor(self.folder) and not any(one.name in SOUND_INPUTS for one in self.inputs):
            return None
        with_mask = any(one.name == "attention_mask" for one in self.inputs)
        return feature_extractor(self.folder, preprocessing_of(self.options), with_mask=with_mask)

    @property
    def _channels(self) -> int:
        counts = [one.sizes[one.colour_axis] for one in self.inputs if one.colour_axis and len(one.sizes) == 4]
        return counts[0] if counts and counts[0] in (1, 4) else 3

    def _processor(self, suffix: str | None) -> Processor | None:
        if suffix in IMAGE_SUFFIXES:
            return self._image_processor
        return self._feature_extractor if suffix in AUDIO_SUFFIXES else None

    def _processed(
        self, processor: Processor, source: Any, main: ModelInput, inputs: Sequence[ModelInput], where: str
    ) -> Table:
        if processor.reads_sound:
            decoded = ModelInput(main.name, np.dtype(np.float32), (1, None))
        else:
            decoded = ModelInput(main.name, np.dtype(np.uint8), (1, None, None, self._channels))
        table = SourceReader([decoded], processor.decoding).read(source, where)
        if self.used is None or self.used.reads_sound:
            self.used = processor
        return replace(table, columns=processor.columns(table.columns[main.name], main, inputs))


def _by_input(source: Any, inputs: Sequence[ModelInput]) -> dict[str, Any]:
    """The source's parts by input name. Empty if it is neither a dict nor paths."""
    if isinstance(source, Mapping):
        return dict(source)
    parts: dict[str, Any] = {}
    for path in paths_in(source):
        name = next((one.name for one in inputs if isinstance(path, str) and path.startswith(f"{one.name}=")), _UNNAMED)
        parts.setdefault(name, []).append(str(path).removeprefix(f"{name}=") if name else path)
    return parts


def _suffix(source: Any, *, texts: bool) -> str | None:
    """The suffix of the source's files. Errors are ignored here, and reported when the source is read."""
    with suppress(InputError):
        if paths := paths_in(source):
            return find_files(paths, texts=texts).files[0].suffix.lower()
    return None


def _main_input(processor: Processor, name: str, inputs: Sequence[ModelInput]) -> ModelInput | None:
    """The input named like the processor's main output, or else the only one that the files can be for."""
    candidates = [one for one in inputs if one.name == processor.main_output]
    candidates = candidates or [one for one in inputs if one.dtype.kind == "f"] or list(inputs)
    candidates = [one for one in candidates if name in (one.name, _UNNAMED)]
    return candidates[0] if len(candidates) == 1 else None


def _joined(tables: Sequence[Table]) -> Table:
    return reduce(lambda whole, table: table.joined(whole), tables[:-1], tables[-1])
