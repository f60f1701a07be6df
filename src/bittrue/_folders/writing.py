"""A folder that appears whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bittrue._folders.folder import ModelFolder
from bittrue._support.errors import InputError, one_line
from bittrue._support.files import uninterrupted

MARK = "bittrue.json"  # has the summaries, and tells that the folder may be replaced


def check_folder_output(path: Path, source: ModelFolder) -> None:
    """Only an empty folder is replaced, or one that holds an earlier result and nothing else."""
    try:
        if source.root.resolve().is_relative_to(path.resolve()):
            raise InputError(f"Cannot write {path}: the float model is in that folder. Choose another name.")
        if not path.absolute().parent.is_dir():
            raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
        if path.exists() and not path.is_dir():
            raise InputError(f"Cannot write the folder {path}: it is a file. Choose another name.")
        if Path.cwd().is_relative_to(path.resolve()):
            raise InputError(f"Cannot replace {path}: it is the working folder. Name a new folder.")
        held = {file.relative_to(path).as_posix() for file in path.rglob("*") if not file.is_dir()}
        ours = {MARK, *source.companions, *source.models, *(f"{name}.data" for name in source.models)}
        if others := sorted(held - ours if MARK in held else held):
            raise InputError(
                f"Cannot write {path}: it holds {others[0]}, which is not from an earlier result of this model. "
                "Name a new or empty folder."
            )
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise _unwritable(path, error) from error


@contextmanager
def replacing_folder(path: Path, source: ModelFolder) -> Iterator[Path]:
    """Yield a draft that has the source's other files already. On success it moves into place."""
    check_folder_output(path, source)
    final = path.resolve()
    try:
        with tempfile.TemporaryDirectory(prefix=".bittrue-", dir=final.parent) as scratch:
            draft, earlier = Path(scratch, "draft"), Path(scratch, "earlier")
            for name in (*source.companions, *source.models):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
            for name in source.companions:
                shutil.copyfile(source.root / name, draft / name)
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
            with uninterrupted():
                if final.exists():
                    final.rename(earlier)
                try:
                    draft.rename(final)
                finally:
                    if earlier.exists() and not final.exists():
                        earlier.rename(final)
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, cause: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {one_line(cause)}. Choose another place.")
