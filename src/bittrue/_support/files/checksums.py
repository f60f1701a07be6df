"""Recognise a file by its content."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self


def sha256_of(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True)
class Fingerprint:
    """Identifies a file without its path."""

    bytes: int
    sha256: str | None  # None if only the size is known, which then includes the side files

    @classmethod
    def of_files(cls, files: Sequence[Path]) -> list[Self]:
        return [cls(file.stat().st_size, sha256_of(file)) for file in files if file.is_file()]

    def matches(self, file: Path) -> bool:
        if not file.is_file():
            return False
        if self.sha256 is not None:
            return file.stat().st_size == self.bytes and sha256_of(file) == self.sha256
        family = [one for one in file.parent.iterdir() if one.name.startswith(file.name) and one.is_file()]
        return self.bytes in (file.stat().st_size, sum(one.stat().st_size for one in family))
