"""Open a model's folder, on this machine or on the Hugging Face Hub."""

import functools
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from bittrue._hub.folder.companions import companions, parse_json
from bittrue._hub.folder.layout import float_models, side_files
from bittrue._support.errors import InputError, as_input_error
from bittrue._support.extras import require
from bittrue._support.files.reading import read_text
from bittrue._support.process.progress import Progress

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIX = re.compile(r"\.(onnx|tflite|pt2?|pth|bittrue|h5|keras|safetensors|bin|gguf|pb|json)$", re.IGNORECASE)


def names_folder(model: object) -> bool:
    """Whether it is a folder, or else `OWNER/NAME` where no such file or `OWNER` exists."""
    if not isinstance(model, str | os.PathLike):
        return False
    name = Path(model).as_posix()
    if os.path.lexists(name):
        return os.path.isdir(name)  # noqa: PTH112 (never raises)
    return bool(_HUB_NAME.fullmatch(name)) and not _FILE_SUFFIX.search(name) and not os.path.lexists(Path(name).parent)


class ModelFolder:
    """A folder's models and companion files. It is path-like, so an opened one can be passed as the model."""

    def __init__(self, root: Path, name: str, files: Sequence[str], never_copied: Collection[str] = ()) -> None:
        """`never_copied` are the hidden folders, and the links that lead out of the folder."""
        self.root, self.name, self._files, self._never_copied = root, name, set(files), set(never_copied)
        self.models = float_models(files, name)
        loaded = companions(self._files, self.models, self._text)
        self.companions = [file for file in loaded if file not in self._never_copied]
        self._copies: tempfile.TemporaryDirectory[str] | None = None

    def __fspath__(self) -> str:
        return str(self.root)

    @property
    def left_out(self) -> list[str]:
        """The files that are not copied to a result. A hidden or linked folder is one entry."""
        weights = [name for model in self.models for name in side_files(model, self._files)]
        return sorted((self._files | self._never_copied) - {*self.models, *weights, *self.companions})

    def withhold(self, paths: Iterable[Path]) -> None:
        """Keep the user's files and folders of samples out of a result, whatever their names."""
        own = {path.resolve() for path in paths} - {self.root.resolve(), *self.root.resolve().parents}

        def is_own(name: str) -> bool:
            places = (self.root.resolve() / name, (self.root / name).resolve())
            return any(not own.isdisjoint((place, *place.parents)) for place in places)

        self.companions = [name for name in self.companions if not is_own(name)]

    def model_file(self, model: str) -> Path:
        """The model's path. If it has side files and any is a link, as in the Hub's cache, that of a temporary copy."""
        files = [self.root / name for name in (model, *side_files(model, self._files))]
        for name in self._never_copied.intersection(side_files(model, self._files)):
            if (self.root / name).resolve().parent != files[0].resolve().parent:
                raise InputError(f"{name} is a link that leads out of {self.name}. Put the file itself there.")
        if len(files) == 1 or not any(file.is_symlink() for file in files):
            return files[0]
        self._copies = self._copies or tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True)
        if not (copy := Path(self._copies.name, model)).exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            for file in files:
                shutil.copyfile(file, copy.with_name(file.name))
        return copy

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's object; empty if the folder lacks the file."""
        if name not in self._files:
            return {}
        if not isinstance(found := parse_json(self._text(name), name), dict):
            raise InputError(f"The folder's {name} holds no JSON object. Download it again.")
        return found

    def _text(self, name: str) -> str:
        return read_text(self.root / name, "a configuration")


def open_folder(name: str | os.PathLike[str], progress: Progress) -> ModelFolder:
    if isinstance(name, ModelFolder):
        return name
    root = Path(name)
    if not root.is_dir():
        with progress.stage(f"Downloading {root.as_posix()}"):
            return _download(root.as_posix())
    files, never_copied = [], []
    for parent, folders, names in os.walk(root):
        unwalked = [folder for folder in folders if folder.startswith(".") or _is_link(Path(parent, folder))]
        folders[:] = [folder for folder in folders if folder not in unwalked]
        for path in (Path(parent, name) for name in (*names, *unwalked)):
            relative = path.relative_to(root).as_posix()
            files += [relative] if path.is_file() else []
            never_copied += [] if path.is_file() and _belongs(path, root) else [relative]
    return ModelFolder(root, str(root), files, never_copied)


def _is_link(folder: Path) -> bool:
    """Whether it is a symbolic link, or a junction on Windows."""
    return folder.resolve() != folder.parent.resolve() / folder.name


def _belongs(file: Path, root: Path) -> bool:
    """Whether its contents lie in the folder, or where the Hub's cache or git-annex keeps the folder's files."""
    if not file.is_symlink():
        return True
    root, target = root.resolve(), file.resolve()
    if target.is_relative_to(root):
        parts = target.relative_to(root).parts
        return parts[:3] == (".git", "annex", "objects") or not any(part.startswith(".") for part in parts)
    store = (file.parent / file.readlink()).parent.resolve()  # a blob may itself be a link to a shared store
    return any(place.name == "snapshots" and store == (place.parent / "blobs").resolve() for place in root.parents)


def _download(name: str) -> ModelFolder:
    """Download the needed files, all from one commit, into the cache of `huggingface_hub`."""
    hub = require("huggingface_hub", "text", "Fetching a model")
    failure = f"There is no file or folder {name}, and the Hugging Face Hub gave no model of that name"
    with as_input_error(failure, "Check the name and the connection, or give a downloaded folder", 200):
        repository = hub.model_info(name)
        files = [file.rfilename for file in repository.siblings]

        @functools.cache
        def fetch(file: str) -> Path:
            return Path(hub.hf_hub_download(name, file, revision=repository.sha))

        models = float_models(files, name)
        loaded = companions(files, models, lambda file: read_text(fetch(file), "a configuration"))
        needed = [*models, *(side for one in models for side in side_files(one, files)), *loaded]
        paths = [*map(fetch, needed)]
    return ModelFolder(paths[0].parents[needed[0].count("/")], name, files)
