"""A column holds the raw samples for one input, and reads them one at a time."""

import math
import tempfile
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from bittrue._support.arrays import Array
from bittrue._support.errors import InputError, one_line


@dataclass(frozen=True)
class Column:
    length: int | None  # None for a constant, which serves every sample
    read: Callable[[int], Array]
    name: Callable[[int], str]  # of a sample, for messages
    images: bool = False
    starts: frozenset[int] = frozenset()  # the first frame of each clip
    sample_rate: int | None = None
    finite: bool = False  # known without reading, as of 8-bit pixels
    decodes: bool = False  # each read decodes a file


def constant_column(value: Array, name: str) -> Column:
    return Column(None, lambda _: value, lambda _: name)


def _close(stream: BinaryIO) -> None:
    with suppress(OSError):  # a full disk was reported when it was met
        stream.close()


class ArrayReader:
    """Reads arrays from an open file. Mapping it instead would let memory grow with every page touched."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.lock = threading.Lock()  # guards the file's position
        weakref.finalize(self, _close, stream)

    def read(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
        with self.lock:
            self._stream.seek(offset)
            content = self._stream.read(math.prod(shape) * dtype.itemsize)
        return np.frombuffer(content, dtype).reshape(shape)


class Spool:
    """An append-only list of arrays in a temporary file, which the system removes however the process ends."""

    def __init__(self) -> None:
        self._stream = tempfile.TemporaryFile(prefix="bittrue-")  # noqa: SIM115 (the reader closes it)
        self._reader = ArrayReader(self._stream)
        self._entries: list[tuple[int, tuple[int, ...], np.dtype[np.generic]]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Array:
        return self._reader.read(*self._entries[index])

    def shape(self, index: int) -> tuple[int, ...]:
        return self._entries[index][1]

    def append(self, array: Array) -> int:
        """Returns its index."""
        array = array.astype(str) if array.dtype.hasobject else array  # as the runtime gives strings
        try:
            with self._reader.lock:
                offset = self._stream.seek(0, 2)
                self._stream.write(array.tobytes())
                self._stream.flush()
                self._entries.append((offset, array.shape, array.dtype))
                return len(self._entries) - 1
        except OSError as error:
            raise cannot_store("samples", error) from error


def cannot_store(what: str, error: OSError) -> InputError:
    return InputError(
        f"Cannot store {what} in {tempfile.gettempdir()}: {one_line(error)}. "
        "Free some space, point TMPDIR elsewhere, or give fewer samples."
    )
