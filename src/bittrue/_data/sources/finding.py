"""Find the sample files that a file name, folder or glob stands for."""

import glob
import os
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bittrue._data.decoders.image_files import IMAGE_SUFFIXES
from bittrue._data.decoders.numeric_tables import TABLE_SUFFIXES
from bittrue._data.decoders.registry import KIND_OF_SUFFIX
from bittrue._data.decoders.text import TEXT_SUFFIXES
from bittrue._data.sources.remarks import ANNOTATIONS, DOCUMENT, HIDDEN
from bittrue._support.errors import InputError
from bittrue._support.files.output import StrPath
from bittrue._support.files.reading import refuse_pointer

_DOCUMENT_NAME = re.compile(r"(readme([-_.]\w+)?|licen[cs]e)(\.(txt|md|rst))?", re.IGNORECASE)
_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json")  # of YOLO, Pascal VOC and LabelMe, which have a file for each picture
_ANNOTATIONS_NAME = re.compile(r".*(annotations|instances|coco).*\.json|classes\.txt|data\.ya?ml", re.IGNORECASE)


@dataclass(frozen=True)
class FoundFiles:
    files: list[Path]  # of one kind, each source's in natural order (2 before 10), so that several inputs pair up
    passed_over: dict[str, str]  # the reason, by file


def paths_in(source: object) -> list[StrPath]:
    """The source as a list of paths. Empty unless it is one path, or a list or tuple of nothing else."""
    paths: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    return paths if all(isinstance(path, str | os.PathLike) for path in paths) else []


def find_files(sources: list[StrPath], *, texts: bool = False, any_kind: bool = False) -> FoundFiles:
    """With `texts`, text files are samples too. With `any_kind`, the user's own function reads the files."""
    parts = [_find(os.fspath(source), texts=texts, any_kind=any_kind) for source in sources]
    files = [file for part in parts for file in part.files]
    first_of_kind: dict[str, Path] = {}
    for file in files:
        first_of_kind.setdefault(_kind(file), file)
    if len(first_of_kind) > 1 and not any_kind:
        found = " and ".join(f"{kind} ({file})" for kind, file in first_of_kind.items())
        raise InputError(f"The samples mix {found}. Pick one kind with a glob, such as 'folder/*.png'.")
    refuse_pointer(files[0])
    return FoundFiles(files, {file: reason for part in parts for file, reason in part.passed_over.items()})


def _find(source: str, *, texts: bool, any_kind: bool) -> FoundFiles:
    path = Path(source).expanduser()
    if not source:
        matches = []
    elif os.path.exists(path):  # noqa: PTH110 (never raises)
        matches = [path]
    else:
        matches = [Path(match) for match in glob.glob(_pattern(path), recursive=True)]  # noqa: PTH207 (absolute)
    if not matches:
        raise InputError(f"Expected samples at {source!r}, but no file or folder matches. Check the path.")
    reasons = {file: reason for match in matches if match.is_dir() for file, reason in _walk(match).items()}
    reasons |= {match: "" for match in matches if not match.is_dir()}
    reasons |= dict.fromkeys(_annotations([file for file, reason in reasons.items() if not reason]), ANNOTATIONS)
    ordered = sorted(reasons, key=_natural_order)
    candidates = [file for file in ordered if not reasons[file]]
    if any_kind:
        counts = Counter(map(_kind, candidates))
        kind = max(counts, key=lambda kind: (counts[kind], kind != "texts"), default="")
        files = [file for file in candidates if _kind(file) == kind]
    else:
        files = _readable(candidates, texts=texts or path.is_file())
    if not files:
        raise InputError(
            f"Expected samples at {source}, but found none among {len(reasons)} files. Give files that end in "
            f"{', '.join(KIND_OF_SUFFIX)}; texts need --tokenizer, and other kinds --preprocess."
        )
    taken, other_kind = set(files), f"not {_kind(files[0])}"
    return FoundFiles(files, {str(file): reasons[file] or other_kind for file in ordered if file not in taken})


def _annotations(files: list[Path]) -> list[Path]:
    if not (pictures := {file.stem.casefold() for file in files if file.suffix.lower() in IMAGE_SUFFIXES}):
        return []
    return [
        file
        for file in files
        if _ANNOTATIONS_NAME.fullmatch(file.name)
        or (file.suffix.lower() in _ANNOTATION_SUFFIXES and file.stem.casefold() in pictures)
    ]


def _readable(files: list[Path], *, texts: bool) -> list[Path]:
    """The files that can be samples. Texts count only with `texts`, and tables only if there is nothing else."""
    suffixes = KIND_OF_SUFFIX.keys() - (() if texts else TEXT_SUFFIXES)
    found = [file for file in files if file.suffix.lower() in suffixes]
    return found or [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]


def _kind(file: Path) -> str:
    return KIND_OF_SUFFIX.get(file.suffix.lower(), f"{file.suffix.lower()} files".strip())


def _pattern(path: Path) -> str:
    """The glob pattern, with the folders that exist escaped, since their names may hold brackets."""
    folder = next((parent for parent in path.parents if os.path.isdir(parent)), Path())  # noqa: PTH112
    return str(Path(glob.escape(str(folder)), path.relative_to(folder)))


def _walk(folder: Path) -> dict[Path, str]:
    """Every file, with the reason if its name or place rules it out."""

    def refuse(error: OSError) -> None:
        files[Path(error.filename)] = "a folder that cannot be read"

    files: dict[Path, str] = {}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        inside = Path(parent).resolve()
        folders[:] = [name for name in folders if not inside.is_relative_to(Path(parent, name).resolve())]
        for file in (Path(parent, name) for name in names):
            is_hidden = any(part.startswith((".", "__MACOSX")) for part in file.relative_to(folder).parts)
            files[file] = HIDDEN if is_hidden else DOCUMENT if _DOCUMENT_NAME.fullmatch(file.name) else ""
    return files


def _natural_order(path: Path) -> tuple[list[list[str | int]], str]:
    pieces = [re.split(r"([0-9]+)", part) for part in path.parts]
    return [[int(text) if at % 2 else text for at, text in enumerate(part)] for part in pieces], str(path)
