"""Open a model's folder, on this machine or on the Hugging Face Hub."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bittrue._folders.layout import companions, float_models, side_files
from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import require
from bittrue._support.progress import Progress
from bittrue._support.reading import read_text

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
    """Stands for its path, so that one that is open already can be given as the model."""

    def __init__(self, root: Path, name: str, files: Sequence[str]) -> None:
        self.root, self.name, self._files = root, name, files
        self.models = float_models(files, name)
        self.companions = companions(files, self.models)
        self._copies: tempfile.TemporaryDirectory[str] | None = None

    def __fspath__(self) -> str:
        return str(self.root)

    def model_file(self, model: str) -> Path:
        """Weights are not read through a link, and the Hub's cache is made of links. Such a model is copied."""
        files = [self.root / name for name in (model, *side_files(model, self._files))]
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
        try:
            found = json.loads(read_text(self.root / name, "a configuration"))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{self.root / name} is not valid JSON: {one_line(error)}. Download it again.") from error
        if not isinstance(found, dict):
            raise InputError(f"{self.root / name} holds no JSON object. Download it again.")
        return found


def open_folder(name: str | os.PathLike[str], progress: Progress) -> ModelFolder:
    if isinstance(name, ModelFolder):
        return name
    root = Path(name)
    if not root.is_dir():
        with progress.stage(f"Downloading {root.as_posix()}"):
            return _download(root.as_posix())
    files = []
    for parent, folders, names in os.walk(root):
        folders[:] = [folder for folder in folders if not folder.startswith(".")]
        files += [path.relative_to(root).as_posix() for name in names if (path := Path(parent, name)).is_file()]
    return ModelFolder(root, str(root), files)


def _download(name: str) -> ModelFolder:
    """All files come from one commit, and stay in the library's cache."""
    hub = require("huggingface_hub", "text", "Fetching a model")
    try:
        repository = hub.model_info(name)
        files = [file.rfilename for file in repository.siblings]
        models = float_models(files, name)
        needed = [*models, *(side for one in models for side in side_files(one, files)), *companions(files, models)]
        paths = [Path(hub.hf_hub_download(name, file, revision=repository.sha)) for file in needed]
    except InputError:
        raise
    except Exception as error:  # those of its HTTP client share no narrower base
        raise InputError(
            f"There is no file or folder {name}, and the Hugging Face Hub gave no model of that name: "
            f"{one_line(error, 200)}. Check the name and the connection, or give a downloaded folder."
        ) from error
    return ModelFolder(paths[0].parents[needed[0].count("/")], name, needed)
