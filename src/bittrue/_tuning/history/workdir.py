"""The workdir of a search. One run holds it at a time, and touches only the files that its history lists."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from bittrue._plan.plan import State
from bittrue._plan.runfile import read_run, write_run
from bittrue._support.errors import InputError, listing, one_line
from bittrue._support.files.checksums import sha256_of
from bittrue._support.files.output import replacing, uninterrupted
from bittrue._tuning.history.migration import ResumingSearch, upgraded
from bittrue._tuning.history.schema import FORMAT, QUANTIZED, START, TIME_BUDGET, VERSION, History, StoredFile

_HISTORY = "history.json"
_LOCK = ".history.json.lock"
_LOCK_SECONDS = 2  # for a run that was just killed to let go


class Workdir:
    """A stored state has a role, such as "start" or "trial-3", which names its file unless that name is taken."""

    def __init__(self, search: ResumingSearch, time_budget: float | None) -> None:
        self._folder, self._settings = folder, settings = search.folder, search.settings
        self.history = History(dict(settings))
        self.notice: str | None = None
        if not os.path.lexists(folder / _HISTORY):
            return
        self.history = history = read_history(folder / _HISTORY, search)
        wanted = {**settings, **({TIME_BUDGET: str(time_budget)} if TIME_BUDGET in history.settings else {})}
        if changed := [key for key in wanted | history.settings if history.settings.get(key) != wanted.get(key)]:
            self.begin_afresh(changed)

    def save(self) -> None:
        with replacing(self._folder / _HISTORY) as draft:
            draft.write_bytes(self.history.to_json())

    def store(self, role: str, state: State) -> None:
        """Write a state's file, and save the history."""
        path = self._own_file(role) or self._free_path(role)
        write_run(path, state, {})
        with uninterrupted():  # a file that the history does not list would stay for ever
            self.history.files[role] = StoredFile(path.name, sha256_of(path))
            self.save()

    def load(self, role: str) -> State | None:
        path = self._own_file(role)
        return None if path is None else read_run(path)[0]

    def has(self, role: str) -> bool:
        return self._own_file(role) is not None

    def remove_trials(self, *, but: str) -> None:
        for role in self.history.files.keys() - {START, QUANTIZED, but}:
            if path := self._own_file(role):
                path.unlink()
            del self.history.files[role]
        self.save()

    def begin_afresh(self, changed: Sequence[str]) -> None:
        """Move the history and its files into a subfolder, and start a new one."""
        aside = next(
            path for number in itertools.count(1) if not os.path.lexists(path := self._folder / f"earlier-{number}")
        )
        files = [*filter(None, map(self._own_file, self.history.files)), self._folder / _HISTORY]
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
        """The role's file, if it still has the bytes that this search wrote."""
        if (stored := self.history.files.get(role)) is None:
            return None
        path = self._folder / Path(stored.name).name
        return path if path.is_file() and sha256_of(path) == stored.sha256 else None

    def _free_path(self, stem: str) -> Path:
        names = itertools.chain([stem], (f"{stem}.{number}" for number in itertools.count(2)))
        return next(path for name in names if not os.path.lexists(path := self._folder / f"{name}.bittrue"))


def read_history(path: Path, search: ResumingSearch) -> History:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != FORMAT:
            raise ValueError("it has another format")
        if content["version"] > VERSION:
            raise InputError(
                f"{path} has format version {content['version']}, which is newer than this release. Upgrade Bittrue."
            )
        return TypeAdapter(History).validate_python(upgraded(content, search))
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(
            f"{path} is no tuning history, or is damaged ({one_line(error, 200)}). Move it, or give another --workdir."
        ) from error


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder. The system releases the lock however the process ends."""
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
