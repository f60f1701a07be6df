"""The comment that opens every generated source file. Its checksum tells whether the file was edited since."""

import re
import zlib
from collections.abc import Sequence
from pathlib import Path

_BANNER = b"/* Written by Bittrue. Change the model or the recipe rather than this file. */\n"
_CHECKSUM = re.compile(rb"/\* CRC-32 of the rest: ([0-9a-f]{8}) \*/\n")


def write_generated(path: Path, parts: Sequence[str]) -> None:
    body = "\n{}\n".format("\n\n".join(parts)).encode()
    path.write_bytes(_BANNER + b"/* CRC-32 of the rest: %08x */\n" % zlib.crc32(body) + body)


def is_generated(path: Path) -> bool:
    """Whether Bittrue wrote it and nobody edited it. Earlier releases wrote the banner with no checksum."""
    content = path.read_bytes().replace(b"\r\n", b"\n")  # as Git checks it out on Windows
    if not content.startswith(_BANNER):
        return False
    if (stated := _CHECKSUM.search(content)) is None:
        return True
    return stated.start() == len(_BANNER) and int(stated[1], 16) == zlib.crc32(content[stated.end() :])
