"""Helpers for reading the user's files: existence, size limits, encodings and names."""

import io
import struct
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from bittrue._support import limits
from bittrue._support.errors import InputError, one_line

_POINTER, _POINTER_BYTES = b"version https://git-lfs", 1024


def check_unpacked_size(members: Sequence[zipfile.ZipInfo]) -> None:
    """Raise `ValueError` for a zip bomb."""
    packed = [member for member in members if member.compress_type != zipfile.ZIP_STORED]
    size = sum(member.file_size for member in packed)
    if size > max(limits.UNPACKED_BYTES, limits.UNPACKING_RATIO * sum(member.compress_size for member in packed)):
        raise ValueError(f"it would unpack to {size:,} bytes, over {limits.UNPACKING_RATIO} times its size")


def require_file(path: Path, what: str) -> None:
    if path.is_dir():
        raise InputError(f"Expected {what} at {path}, but found a folder. Name the file itself.")
    if not path.exists():
        raise InputError(f"Expected {what} at {path}, but there is no such file. Check the path.")
    refuse_pointer(path)


def refuse_pointer(path: Path) -> None:
    """Refuse a Git LFS pointer, which a clone without LFS has in place of each large file."""
    with suppress(OSError):  # whoever reads the file says so
        if path.is_file() and path.stat().st_size < _POINTER_BYTES and path.read_bytes().startswith(_POINTER):
            raise InputError(
                f"{path} is a Git LFS pointer, and not the file itself. Fetch it with `git lfs install` and "
                "`git lfs pull` in its repository."
            )


def read_text(path: Path, what: str, limit: int = limits.TEXT_BYTES) -> str:
    return "".join(read_lines(path, what, limit))


def read_lines(path: Path, what: str, limit: int = limits.TEXT_BYTES) -> Iterator[str]:
    """Yield the lines with their endings. The file is UTF-8, or UTF-16 with a byte-order mark."""
    require_file(path, what)
    if path.stat().st_size > limit:
        raise InputError(f"{path} is too large for {what}: the limit is {limit >> 20} MB. Give a part of it.")
    try:
        with path.open("rb") as raw:
            encoding = "utf-16" if raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            with io.TextIOWrapper(raw, encoding) as text:
                yield from text
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read {path} as {what}: {one_line(error)}. Save it as UTF-8.") from error


def member_offset(archive: BinaryIO, member: zipfile.ZipInfo) -> int:
    """Where the bytes of an uncompressed zip member start, so that they can be read in place."""
    archive.seek(member.header_offset + 26)
    name_length, extra_length = struct.unpack("<HH", archive.read(4))
    return archive.tell() + int(name_length) + int(extra_length)


def folded_name(name: str) -> str:
    """For comparing file names: file systems differ in letter case, and in how they store accents."""
    return unicodedata.normalize("NFC", name).casefold()
