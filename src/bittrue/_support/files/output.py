"""Write output files atomically, and never over an input or another program's file."""

import os
import secrets
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from bittrue._support.errors import InputError, one_line
from bittrue._support.process.stopping import STOP_SIGNALS, remove_if_killed

StrPath = str | os.PathLike[str]

# On Windows, 0o700 becomes an access list that a file inherits, and keeps when it is moved out.
_DRAFT_FOLDER_MODE = 0o777 if os.name == "nt" else 0o700


def check_output(path: Path, suffixes: tuple[str, ...] = (), protected: Iterable[Path] = ()) -> None:
    """Refuse an output path before any work is spent on it. `protected` are the inputs."""
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    try:
        if path.is_dir():
            raise InputError(f"Cannot write {path}: it is a folder. Name a file.")
        if not (folder := _link_target(path).parent).is_dir():
            raise InputError(f"Cannot write {path}: the folder {folder} does not exist. Create it first.")
        if path.exists() and not path.is_file():
            raise InputError(f"Cannot write {path}: it is a device or a pipe. Name a file.")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"Cannot write {path}: it is read-only. Choose another name.")
        tempfile.TemporaryFile(dir=folder).close()  # permissions do not tell all
    except OSError as error:
        raise unwritable(path, error) from error
    for other in protected if path.exists() else ():
        if os.path.exists(other) and path.samefile(other):  # noqa: PTH110 (never raises)
            raise InputError(f"Cannot write {path}: this command also uses that file. Choose another name.")


def check_output_folder(path: Path) -> None:
    """Refuse an output folder that could not be created with its parents."""
    try:
        nearest = next(folder for folder in (path, *path.absolute().parents) if folder.is_symlink() or folder.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise unwritable(path, error) from error


def unwritable(path: Path, cause: OSError) -> InputError:
    return InputError(f"Cannot write {path}: {one_line(cause)}. Choose another place.")


@dataclass
class Drafts:
    """Finished temporary files, which are moved into place together."""

    folders: ExitStack
    moves: list[tuple[Path, Path]] = field(default_factory=list)
    removals: list[Path] = field(default_factory=list)

    def new_folder(self, parent: Path) -> Path:
        """An empty folder on the file system of `parent`, which is removed at the end."""
        folder = parent / f".bittrue-{secrets.token_hex(6)}"
        remove_if_killed(folder)
        self.folders.callback(shutil.rmtree, folder, ignore_errors=True)
        folder.mkdir(_DRAFT_FOLDER_MODE)
        return folder

    def add(self, draft: Path, path: Path) -> None:
        """A symbolic link at `path` stays, and its target is replaced. A replaced file's mode and owner carry over."""
        if path.is_symlink():
            path = _link_target(path)
            draft = Path(shutil.move(draft, self.new_folder(path.parent)))
        flush_to_disk(draft)
        if path.exists():
            if hasattr(os, "chown"):
                for owner in ((-1, path.stat().st_gid), (path.stat().st_uid, -1)):
                    with suppress(OSError):  # only root may give a file away
                        os.chown(draft, *owner)
            shutil.copymode(path, draft)
        self.moves.append((draft, path))


_DRAFTS: ContextVar[Drafts | None] = ContextVar("drafts", default=None)


@contextmanager
def together() -> Iterator[Drafts]:
    """Make all file replacements within the block take effect at its end, or none if it fails."""
    if (outer := _DRAFTS.get()) is not None:
        yield outer
        return
    with ExitStack() as stack:
        stack.callback(_DRAFTS.reset, _DRAFTS.set(drafts := Drafts(stack)))
        yield drafts
        with uninterrupted():
            try:
                for draft, path in drafts.moves:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    draft.replace(path)
                for path in drafts.removals:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise unwritable(path, error) from error


@contextmanager
def replacing(path: Path, check_side_file: Callable[[Path], None] = check_output) -> Iterator[Path]:
    """Yield a draft path. On success the draft, and any side file beside it, moves into place."""
    check_output(path)
    with together() as drafts:
        try:
            yield (draft := drafts.new_folder(path.parent) / path.name)
            # The main file goes last, so that it never refers to a side file that is not there yet.
            for side, place in side_files_of(draft, path):
                check_side_file(place)
                drafts.add(side, place)
            drafts.add(draft, path)
        except OSError as error:
            raise unwritable(path, error) from error


def side_files_of(draft: Path, path: Path) -> list[tuple[Path, Path]]:
    """The other files in a draft's folder, each with its place beside `path`."""
    files = sorted(file for file in draft.parent.rglob("*") if file.is_file() and file != draft)
    return [(file, path.parent / file.relative_to(draft.parent)) for file in files]


def flush_to_disk(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())


def _link_target(path: Path) -> Path:
    return Path(os.path.realpath(path)) if path.is_symlink() else path


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer SIGINT, SIGTERM and SIGHUP until the end of the block."""
    caught: list[int] = []
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for pending in caught:
            signal.raise_signal(pending)
