"""Files that are either written whole or not at all."""

import os
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from bittrue._support.errors import InputError, one_line

StrPath = str | os.PathLike[str]


def check_output(path: Path, suffixes: tuple[str, ...] = (), protected: Iterable[Path] = ()) -> None:
    """Refuse an output path before any work is spent on it."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
        if not path.parent.is_dir():
            raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"Cannot write {path}: it is read-only. Choose another name.")
        tempfile.TemporaryFile(dir=path.parent).close()  # permissions do not tell all
    except OSError as error:
        raise _unwritable(path, error) from error
    for other in protected:
        if os.path.exists(path) and os.path.exists(other) and path.samefile(other):  # noqa: PTH110 (never raises)
            raise InputError(f"Cannot write {path}: this command also uses that file. Choose another name.")


def check_output_folder(path: Path) -> None:
    """Likewise for a folder that will be created with its parents."""
    try:
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.is_symlink() or folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise _unwritable(path, error) from error


@dataclass
class _Drafts:
    folders: ExitStack
    moves: list[tuple[Path, Path]] = field(default_factory=list)


_DRAFTS: ContextVar[_Drafts | None] = ContextVar("drafts", default=None)


@contextmanager
def together() -> Iterator[_Drafts]:
    """Files that are replaced within the block move into place at its end, all or none."""
    if (outer := _DRAFTS.get()) is not None:
        yield outer
        return
    with ExitStack() as stack:
        stack.callback(_DRAFTS.reset, _DRAFTS.set(drafts := _Drafts(stack)))
        yield drafts
        with uninterrupted():
            for draft, path in drafts.moves:
                try:
                    draft.replace(path)
                except OSError as error:
                    raise _unwritable(path, error) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft path. On success the draft, and any side file beside it, moves into place."""
    check_output(path)
    with together() as drafts:
        try:
            folder = drafts.folders.enter_context(tempfile.TemporaryDirectory(prefix=".bittrue-", dir=path.parent))
            yield (draft := Path(folder, path.name))
            # The main file goes last, so that it never refers to a side file that is not there yet.
            for file in sorted(draft.parent.iterdir(), key=lambda file: file == draft):
                check_output(path.with_name(file.name))
                with file.open("rb+") as stream:
                    os.fsync(stream.fileno())
                drafts.moves.append((file, path.with_name(file.name)))
        except OSError as error:
            raise _unwritable(path, error) from error


def _unwritable(path: Path, cause: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {one_line(cause)}. Choose another place.")


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C and a polite kill wait until the block is done."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for pending in caught:
            signal.raise_signal(pending)
