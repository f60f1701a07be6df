"""Arrays in `.npy` and `.npz` files, read row by row so that memory does not grow with their length."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from bittrue._data.sources.columns import ArrayReader, cannot_store
from bittrue._support.arrays import Array, Tensors
from bittrue._support.errors import as_input_error
from bittrue._support.files.output import replacing
from bittrue._support.files.reading import check_unpacked_size, member_offset

ARRAY_SUFFIXES = (".npy", ".npz")


@dataclass(eq=False)
class StoredArray:
    """An array in a file. Nothing is read until rows are asked for."""

    path: Path  # for messages
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]
    locate: Callable[[], tuple[ArrayReader, int]]  # opens the file, and gives where the array starts in it
    header_size: int = 0
    fortran_order: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, row: int) -> Array:
        if self.fortran_order:
            return np.asarray(self._whole[row])
        reader, start = self._opened
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return reader.read(start + row * row_bytes, self.shape[1:], self.dtype)

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self._whole

    @cached_property
    def _whole(self) -> Array:
        reader, start = self._opened
        if self.fortran_order:
            return reader.read(start, self.shape[::-1], self.dtype).T
        return reader.read(start, self.shape, self.dtype)

    @cached_property
    def _opened(self) -> tuple[ArrayReader, int]:
        with _reading(self.path):
            if self.dtype.hasobject:
                raise ValueError("it holds Python objects, and loading those could run code")
            reader, offset = self.locate()
        return reader, offset + self.header_size


def _from_header(
    path: Path, header: IO[bytes], size: int, locate: Callable[[], tuple[ArrayReader, int]]
) -> StoredArray:
    read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = read_header(header)
    if min(shape, default=0) < 0:
        raise ValueError("its shape is negative")
    if not dtype.hasobject and header.tell() + math.prod(shape) * dtype.itemsize > size:
        raise ValueError("it is cut short")
    return StoredArray(path, shape, dtype, locate, header.tell(), fortran_order)


def store_rows(rows: Iterable[Array], path: Path) -> StoredArray:
    """Write rows of one shape and type to a temporary file. `path` is where they came from, for messages."""
    stream, count, row = tempfile.TemporaryFile(prefix="bittrue-"), 0, np.empty(0)  # noqa: SIM115 (the reader closes it)
    reader = ArrayReader(stream)
    try:
        for row in rows:
            stream.write(row.tobytes())
            count += 1
        stream.flush()
    except OSError as error:
        raise cannot_store(f"the samples of {path}", error) from error
    return StoredArray(path, (count, *row.shape), row.dtype, lambda: (reader, 0))


def open_npy(path: Path) -> StoredArray:
    with _reading(path), path.open("rb") as header:
        return _from_header(path, header, path.stat().st_size, lambda: (ArrayReader(path.open("rb")), 0))


def open_npz(path: Path) -> dict[str, StoredArray]:
    def locate(member: zipfile.ZipInfo) -> tuple[ArrayReader, int]:
        with zipfile.ZipFile(path) as archive, archive.open(member) as packed:
            if member.compress_type == zipfile.ZIP_STORED:
                while packed.read(1 << 20):  # reading to the end checks the checksum
                    pass
                stream = path.open("rb")
                return ArrayReader(stream), member_offset(stream, member)
            unpacked = tempfile.TemporaryFile(prefix="bittrue-")  # noqa: SIM115 (the reader closes it)
            shutil.copyfileobj(packed, unpacked)
            return ArrayReader(unpacked), 0

    arrays = {}
    with _reading(path), zipfile.ZipFile(path) as archive:
        check_unpacked_size(archive.infolist())
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as header:
                    stored = _from_header(path, header, member.file_size, partial(locate, member))
                arrays[member.filename.removesuffix(".npy")] = stored
    return arrays


def read_members(path: Path, keys: Iterable[str]) -> Iterator[Array]:
    """Yield whole arrays of a `.npz` one at a time, with only one file open."""
    with _reading(path), np.load(path, allow_pickle=False) as archive:
        yield from map(archive.__getitem__, keys)


def write_npz(path: Path, arrays: Tensors) -> None:
    """Like `numpy.savez`, which cannot store an array named "file" since it takes names as keywords."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def _reading(path: Path) -> AbstractContextManager[None]:
    return as_input_error(
        f"Cannot read arrays from {path}", "Save arrays of numbers with numpy.save or numpy.savez", 200
    )
