"""Find the sample files that a file name, folder or glob stands for."""

import glob
import os
import re
from pathlib import Path

from bittrue._data.decoding import KIND_OF_SUFFIX
from bittrue._data.text import TEXT_SUFFIXES
from bittrue._support.errors import InputError
from bittrue._support.files import StrPath


def find_files(sources: list[StrPath], *, texts: bool = False) -> list[Path]:
    """Files of one kind, each source's in natural order (2 before 10), so that several inputs pair up."""
    files = [file for source in sources for file in _find(os.fspath(source), texts=texts)]
    first_of_kind: dict[str, Path] = {}
    for file in files:
        first_of_kind.setdefault(KIND_OF_SUFFIX[file.suffix.lower()], file)
    if len(first_of_kind) > 1:
        found = " and ".join(f"{kind} ({file})" for kind, file in first_of_kind.items())
        raise InputError(f"The samples mix {found}. Pick one kind with a glob, such as 'folder/*.png'.")
    return files


def _find(source: str, *, texts: bool) -> list[Path]:
    path = Path(source).expanduser()
    if not source:
        matches = []
    elif os.path.exists(path):  # noqa: PTH110 (never raises)
        matches = [path]
    else:
        matches = [Path(match) for match in glob.glob(_pattern(path), recursive=True)]  # noqa: PTH207 (absolute)
    if not matches:
        raise InputError(f"Expected samples at {source!r}, but no file or folder matches. Check the path.")
    found = {file for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    # Without a tokenizer, a text in a folder is a stray file such as a README.
    suffixes = [suffix for suffix in KIND_OF_SUFFIX if texts or path.is_file() or suffix not in TEXT_SUFFIXES]
    files = [file for file in found if file.suffix.lower() in suffixes]
    if not files:
        raise InputError(
            f"Expected samples at {source}, but found none among {len(found)} files. "
            f"Give files that end in {', '.join(suffixes)}."
        )
    return sorted(files, key=_natural_order)


def _pattern(path: Path) -> str:
    """Brackets in the name of a folder that exists are part of that name."""
    folder = next((parent for parent in path.parents if os.path.isdir(parent)), Path())  # noqa: PTH112
    return str(Path(glob.escape(str(folder)), path.relative_to(folder)))


def _walk(folder: Path) -> list[Path]:
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        inside = Path(parent).resolve()
        folders[:] = [
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and not inside.is_relative_to(Path(parent, name).resolve())
        ]
        files += [Path(parent, name) for name in names if not name.lower().startswith((".", "readme", "licen"))]
    return files


def _natural_order(path: Path) -> tuple[list[list[str | int]], str]:
    pieces = [re.split(r"([0-9]+)", part) for part in path.parts]
    return [[int(text) if at % 2 else text for at, text in enumerate(part)] for part in pieces], str(path)
