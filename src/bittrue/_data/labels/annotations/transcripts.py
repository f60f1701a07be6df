"""Reference transcripts, the labels of speech recognition and OCR."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bittrue._data.labels.class_names import STRUCTURED_SUFFIXES, read_class_names
from bittrue._support.arrays import Array
from bittrue._support.errors import InputError
from bittrue._support.files.reading import read_text


@dataclass(frozen=True)
class TextLabel:
    text: str
    alphabet: tuple[str, ...] = ()  # the model's symbols, if the user named them


@dataclass(frozen=True)
class Transcripts:
    """The option `labels`, for a model whose outputs are texts or names."""

    given: Any
    classes: Any  # its alphabet

    def read(self, files: Sequence[Path], count: int) -> Array:
        """Lines of `TEXT` in sample order, or of a file's name, then a tab, a comma or a space, and its text."""
        is_file = isinstance(self.given, str | os.PathLike)
        texts = _lines(Path(self.given), "a label file") if is_file else [*map(str, self.given)]
        named = {}
        for line in texts if is_file else ():
            separator = "\t" if "\t" in line else "," if re.match(r'"[^"]*",|[^ ]*,', line) else " "
            name, _, text = line.partition(separator)
            is_quoted = separator == "," and len(text) > 1 and text[0] == text[-1] == '"'
            name = name.strip('"').replace("\\", "/").rpartition("/")[2]
            named[name.casefold()] = text[1:-1].replace('""', '"') if is_quoted else text
        found = [named.get(file.name.casefold(), named.get(file.stem.casefold())) for file in files]
        if files and None not in found:
            texts = [text or "" for text in found]
        elif any(file.name.casefold() in named for file in files):
            raise InputError(f"{self.given} has no text for {files[found.index(None)]}. Add a line for that file.")
        if len(texts) != count:
            raise InputError(f"Expected a text for each of {count} samples, but found {len(texts)} in the labels.")
        alphabet = tuple(self._alphabet())
        return np.fromiter((TextLabel(text, alphabet) for text in texts), object)

    def _alphabet(self) -> Sequence[str]:
        if not isinstance(self.classes, str | os.PathLike):
            return self.classes or ()
        if Path(self.classes).suffix.lower() in STRUCTURED_SUFFIXES:
            return read_class_names(self.classes) or ()
        return _lines(Path(self.classes), "an alphabet")  # in which a space is a symbol too


def _lines(path: Path, what: str) -> list[str]:
    return read_text(path, what).rstrip("\n").split("\n")
