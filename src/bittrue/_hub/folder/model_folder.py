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
from bittrue._hub.folder.download import download
from bittrue._hub.folder.layout import float_models, safetensors, side_files
from bittrue._support.errors import InputError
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

    def __init__(
        self, root: Path, name: str, files: Sequence[str], never_copied: Collection[str] = (), only: Sequence[str] = ()
    ) -> None:
        """`never_copied` are the hidden folders, and the links that lead out of the folder."""
        self.root, self.name, self._files, self._never_copied = root, name, set(files), set(never_copied)
        self.models, self.only = float_models(files, name, only), only
        self._weights = {model: side_files(model, root / model) for model in self.models}
        excluded = self._never_copied.union(*self._weights.values())
        self.companions = [file for file in companions(self._files, self.models, self._text) if file not in excluded]
        self._exported: list[str] = []  # they lie in `scratch`

    @functools.cached_property
    def scratch(self) -> Path:
        """A temporary folder, which lasts as long as this object."""
        self._scratch = tempfile.TemporaryDirectory(prefix="bittrue-", ignore_cleanup_errors=True)
        return Path(self._scratch.name)

    def take_export(self) -> None:
        """The files that were exported to `scratch` become the folder's models and companions."""
        files = [file.relative_to(self.scratch).as_posix() for file in self.scratch.rglob("*") if file.is_file()]
        self.models, self._exported = float_models(files, self.name, self.only), files
        self.companions += [name for name in files if "/" not in name and name not in self.companions]

    def path(self, name: str) -> Path:
        return (self.scratch if name in self._exported else self.root) / name

    @property
    def weights(self) -> list[str]:
        """The files that hold the float weights, beside the models themselves."""
        return [name for some in self._weights.values() for name in some] if self._weights else safetensors(self._files)

    def __fspath__(self) -> str:
        return str(self.root)

    @property
    def left_out(self) -> list[str]:
        """The files that are not copied to a result. A hidden or linked folder is one entry."""
        return sorted((self._files | self._never_copied) - {*self.models, *self.weights, *self.companions})

    def withhold(self, paths: Iterable[Path]) -> None:
        """Keep the user's files and folders of samples out of a result, whatever their names."""
        own = {path.resolve() for path in paths} - {self.root.resolve(), *self.root.resolve().parents}

        def is_own(name: str) -> bool:
            places = (self.root.resolve() / name, (self.root / name).resolve())
            return any(not own.isdisjoint((place, *place.parents)) for place in places)

        self.companions = [name for name in self.companions if not is_own(name)]

    def model_file(self, model: str) -> Path:
        """The model's path. If it has side files and any is a link, as in the Hub's cache, that of a temporary copy."""
        names = [model, *(name for name in self._weights.get(model, ()) if name in self._files)]
        for name in self._never_copied.intersection(names[1:]):
            if self.path(name).resolve().parent != self.path(model).resolve().parent:
                raise InputError(f"{name} is a link that leads out of {self.name}. Put the file itself there.")
        if len(names) == 1 or not any(self.path(name).is_symlink() for name in names):
            return self.path(model)
        for name in (name for name in names if not (self.scratch / name).exists()):
            (self.scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / name, self.scratch / name)
        return self.scratch / model

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file's object; empty if the folder lacks the file."""
        if name not in self._files:
            return {}
        if not isinstance(found := parse_json(self._text(name), name), dict):
            raise InputError(f"The folder's {name} holds no JSON object. Download it again.")
        return found

    def _text(self, name: str) -> str:
        return read_text(self.root / name, "a configuration")


def open_folder(
    name: str | os.PathLike[str], progress: Progress, revision: str | None = None, only: str | Sequence[str] = ()
) -> ModelFolder:
    if isinstance(name, ModelFolder):
        return name
    root, patterns = Path(name), [only] if isinstance(only, str) else only
    title = str(root)
    if not root.is_dir():
        with progress.stage(f"Downloading {(title := root.as_posix())}"):
            root, listed = download(title, revision, patterns)
        if listed is not None:
            return ModelFolder(root, title, listed, only=patterns)
    elif revision is not None:
        raise InputError(f"--revision is for a name on the Hub, and {root} is a folder here. Leave it out.")
    files, never_copied = [], []
    for parent, folders, names in os.walk(root):
        unwalked = [folder for folder in folders if folder.startswith(".") or _is_link(Path(parent, folder))]
        folders[:] = [folder for folder in folders if folder not in unwalked]
        for path in (Path(parent, name) for name in (*names, *unwalked)):
            relative = path.relative_to(root).as_posix()
            files += [relative] if path.is_file() else []
            never_copied += [] if path.is_file() and _belongs(path, root) else [relative]
    return ModelFolder(root, title, files, never_copied, patterns)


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
