"""Memory-mapped arrays, so that a model need not fit in memory."""

import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterable
from typing import BinaryIO

import numpy as np

from bittrue._support.arrays import Array

_LARGE_BYTES = 1 << 22


def mapping_of(array: Array | None) -> mmap.mmap | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner if isinstance(owner, mmap.mmap) else None


def release(*arrays: Array | None) -> None:
    """Drop these mapped arrays' pages from memory. They are read from the file again when needed."""
    for mapping in {mapping_of(array) for array in arrays}:
        # Dropping the pages of a user's own copy-on-write array would lose what was written to them.
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED") and memoryview(mapping).readonly:
            mapping.madvise(mmap.MADV_DONTNEED)


def spilled_together(arrays: Iterable[tuple[str, Array]]) -> dict[str, Array]:
    """Read-only copies, mapped from a temporary file that the system removes however the process ends.

    They share it, since each mapping holds a descriptor. One array at a time is in memory.
    """
    places = {}
    with tempfile.TemporaryFile(prefix="bittrue-") as file:
        for name, array in arrays:
            places[name] = array.shape, array.dtype, file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {
        name: np.frombuffer(mapping, dtype, math.prod(shape), offset).reshape(shape)
        for name, (shape, dtype, offset) in places.items()
    }


def mapped_copy(stream: BinaryIO) -> mmap.mmap:
    """Map a temporary copy of the file. Windows would refuse to replace the original while that is mapped."""
    with tempfile.TemporaryFile(prefix="bittrue-") as file:
        stream.seek(0)
        shutil.copyfileobj(stream, file)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def spilled_if_large(array: Array) -> Array:
    is_kept = array.nbytes < _LARGE_BYTES or mapping_of(array) is not None
    return array if is_kept else spilled_together([("", array)])[""]
