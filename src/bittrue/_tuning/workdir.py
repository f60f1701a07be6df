"""The folder of a search: held by one run at a time, in which only files that the history lists are touched."""

import hashlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bittrue._plan.plan import State
from bittrue._plan.runfile import read_run, write_run
from bittrue._support.errors import InputError, listing, one_line
from bittrue._support.files.output import replacing, uninterrupted
from bittrue._tuning.history import TIME_BUDGET, History, StoredFile, read_history

START, QUANTIZED = "start", "quantized"

_HISTORY = "history.json"
_LOCK = ".history.json.lock"
_LOCK_SECONDS = 2  # for a run that was just killed to let go


class Workdir:
    """A stored state has a role, such as "start" or "trial-3", which names its file unless that name is taken."""

    def __init__(self, folder: Path, settings: Mapping[str, str], time_budget: float | None) -> None:
        self._folder, self._settings = folder, settings
        self.history = History(dict(settings))
        self.notice: str | None = None
        if not os.path.lexists(folder / _HISTORY):
            return
        self.history = history = read_history(folder / _HISTORY)
        if history.files is None:
            self._adopt_unlisted_files()
        wanted = {**settings, **({TIME_BUDGET: str(time_budget)} if TIME_BUDGET in history.settings else {})}
        if changed := [key for key in wanted | history.settings if history.settings.get(key) != wanted.get(key)]:
            self.begin_afresh(changed)

    @property
    def _files(self) -> dict[str, StoredFile]:
        self.history.files = self.history.files or {}
        return self.history.files

    def save(self) -> None:
        self.history.files = self._files
        with replacing(self._folder / _HISTORY) as draft:
            draft.write_bytes(self.history.to_json())

    def store(self, role: str, state: State) -> None:
        """This saves the history too."""
        path = self._own_file(role) or self._free_path(role)
        write_run(path, state, {})
        with uninterrupted():  # a file that the history does not list would stay for ever
            self._files[role] = StoredFile(path.name, _digest(path))
            self.save()

    def load(self, role: str) -> State | None:
        path = self._own_file(role)
        return None if path is None else read_run(path)[0]

    def has(self, role: str) -> bool:
        return self._own_file(role) is not None

    def remove_trials(self, *, but: str) -> None:
        for role in self._files.keys() - {START, QUANTIZED, but}:
            if path := self._own_file(role):
                path.unlink()
            del self._files[role]
        self.save()

    def begin_afresh(self, changed: Sequence[str]) -> None:
        """The history and its files move into a subfolder."""
        aside = next(
            path for number in itertools.count(1) if not os.path.lexists(path := self._folder / f"earlier-{number}")
        )
        files = [*filter(None, map(self._own_file, self._files)), self._folder / _HISTORY]
        with uninterrupted():
            aside.mkdir()
            for file in files:
                file.replace(aside / file.name)
        self.history = History(dict(self._settings))
        self.notice = (
            f"The {listing(list(changed), 8)} changed since the last search, so this one began afresh. "
            f"That history is in the workdir's {aside.name}."
        )

    def _own_file(self, role: str) -> Path | None:
        """Only if it still has the bytes that this search wrote."""
        if (stored := self._files.get(role)) is None:
            return None
        path = self._folder / Path(stored.name).name
        return path if path.is_file() and _digest(path) == stored.sha256 else None

    def _free_path(self, stem: str) -> Path:
        names = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
        return next(path for name in names if not os.path.lexists(path := self._folder / f"{name}.bittrue"))

    def _adopt_unlisted_files(self) -> None:
        """Earlier releases listed no files, and kept fewer settings. A run file that a user saved has a summary."""
        history = self.history
        history.settings = {key: self._settings[key] for key in ("labels", "cut")} | history.settings
        for role in (START, QUANTIZED, *(f"trial-{trial.number}" for trial in history.trials)):
            with suppress(InputError):
                if "summary" not in read_run(path := self._folder / f"{role}.bittrue")[1]:
                    self._files[role] = StoredFile(path.name, _digest(path))


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system releases the lock however the process ends."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / _LOCK, timeout=_LOCK_SECONDS))
        except Timeout as error:
            raise InputError(
                f"Another search is using the workdir {folder}. Wait until it ends, or give another --workdir."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot work in {folder}: {one_line(error)}. Give another --workdir.") from error
        yield


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
