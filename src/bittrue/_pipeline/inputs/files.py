"""The files that a call reads, which no output may replace."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from bittrue._data.decoders.image_files import IMAGE_SUFFIXES
from bittrue._data.sources.finding import find_files
from bittrue._support.errors import InputError

_LABEL_SUFFIXES = (".json", ".txt", ".xml", *IMAGE_SUFFIXES)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt")


@dataclass(frozen=True)
class InputFiles:
    """A lazy list of input files. Folders are searched only on iteration, when an output path exists already."""

    files: tuple[Path, ...]
    sample_sources: tuple[Path, ...]  # files, folders and globs
    label_folders: tuple[Path, ...]
    any_kind: bool  # whether the user's own function reads the samples

    @classmethod
    def of(cls, models: Iterable[object], sources: Iterable[Any], options: Mapping[str, Any]) -> Self:
        """Collect the paths among a call's arguments."""
        function = options.get("preprocess")
        named = [*models, *map(options.get, ("labels", "classes", "recipe", "tokenizer", "features"))]
        named += [function.rpartition(":")[0]] if isinstance(function, str) else []
        tokenizer_files = [folder / name for folder in _paths([options.get("tokenizer")]) for name in _TOKENIZER_FILES]
        arguments = [one for source in sources for one in _arguments(source)]
        return cls(
            (*_paths(named), *tokenizer_files), _paths(arguments), _paths([options.get("labels")]), function is not None
        )

    def __iter__(self) -> Iterator[Path]:
        yield from self.files
        for folder in self.label_folders:
            yield from (file for file in folder.rglob("*") if file.suffix.lower() in _LABEL_SUFFIXES)
        yield from self.samples()

    def samples(self) -> Iterator[Path]:
        for source in self.sample_sources:
            for texts in (False, True):  # the model's inputs decide that, and it may not be open yet
                with suppress(InputError):
                    yield from find_files([source], texts=texts, any_kind=self.any_kind).files


def _arguments(source: Any) -> Iterator[object]:
    """Both readings of `NAME=SOURCE`, since a file's name may hold an equals sign."""
    for part in source.values() if isinstance(source, Mapping) else [source]:
        for argument in part if isinstance(part, list | tuple) else [part]:
            yield argument
            if isinstance(argument, str):
                yield argument.partition("=")[2]


def _paths(values: Iterable[object]) -> tuple[Path, ...]:
    names = (value for value in values if isinstance(value, str | os.PathLike) and value)
    return tuple(Path(os.path.expanduser(name)).absolute() for name in names)  # noqa: PTH111 (never raises)
