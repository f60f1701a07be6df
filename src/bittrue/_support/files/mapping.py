"""Arrays that live in files, so that a model need not fit in memory."""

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
    """Let go of the pages that were read from these arrays' files. They come back when they are read again."""
    for mapping in {mapping_of(array) for array in arrays}:
        # Dropping the pages of a user's own copy-on-write array would lose what was written to them.
        if mapping is not None and hasattr(mmap, "MADV_DONTNEED") and memoryview(mapping).readonly:
            mapping.madvise(mmap.MADV_DONTNEED)


def spilled(array: Array) -> Array:
    """The same values in a temporary file, which the system removes however the process ends."""
    with tempfile.TemporaryFile(prefix="bittrue-") as file:
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), array.dtype).reshape(array.shape)


def mapped_copy(stream: BinaryIO) -> mmap.mmap:
    """A file's bytes, in a temporary file. The original stays free to be replaced, which Windows refuses if mapped."""
    with tempfile.TemporaryFile(prefix="bittrue-") as file:
        stream.seek(0)
        shutil.copyfileobj(stream, file)
        file.flush()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
