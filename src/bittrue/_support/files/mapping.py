"""Memory-mapped arrays, so that a model need not fit in memory."""

import mmap
import shutil
import tempfile
from typing import BinaryIO

import numpy as np

from bittrue._support.arrays import Array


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


def spilled(array: Array) -> Array:
    """A read-only copy, mapped from a temporary file that the system removes however the process ends."""
    with tempfile.TemporaryFile(prefix="bittrue-") as file:
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), array.dtype).reshape(array.shape)


def mapped_copy(stream: BinaryIO) -> mmap.mmap:
    """Map a temporary copy of the file. Windows would refuse to replace the original while that is mapped."""
    with tempfile.TemporaryFile(prefix="bittrue-") as file:
        stream.seek(0)
        shutil.copyfileobj(stream, file)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
