"""What the user gets back for a Hugging Face folder."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bittrue._evaluation.verdict import GRADES
from bittrue._folders.folder import ModelFolder
from bittrue._folders.writing import MARK, replacing_folder
from bittrue._reports.summary import Summary
from bittrue._result import Result
from bittrue._support.errors import InputError, listing
from bittrue._support.files import StrPath


class FolderResult(Result):
    """A result for each model of a folder. `summary` and `formats` are those of the model that fared worst."""

    def __init__(self, folder: ModelFolder, parts: Mapping[str, Result], lacks: Mapping[str, str]) -> None:
        """`lacks` says why a model had no samples."""
        self._folder, self._parts = folder, dict(parts)
        for name, part in parts.items():
            lack = [f"The samples do not feed this model. {lacks[name]}"] if name in lacks else []
            part._summary = replace(part.summary, model=name, warnings=[*lack, *part.summary.warnings])
        worst = min(parts.values(), key=lambda part: _standing(part.summary))
        super().__init__(worst._state, worst._recipe, worst.summary, worst._examples, worst._sources)

    @property
    def files(self) -> dict[str, Result]:
        """By each model's path inside the folder."""
        return dict(self._parts)

    def export(self, path: StrPath) -> None:
        """Write a folder with the layout of the float one, whole or not at all. `NAME.onnx` gets the model alone."""
        if Path(path).suffix.lower() == ".onnx":
            require_one_model(self._folder, Path(path))
            return super().export(path)
        with replacing_folder(Path(path), self._folder) as draft:
            for name, part in self._parts.items():
                part._backend.export(part._state, part._examples, draft / name)
            summaries = {name: part.summary.to_dict() for name, part in self._parts.items()}
            (draft / MARK).write_text(json.dumps({"files": summaries}, indent=2), encoding="utf-8")
        return None

    def save(self, path: StrPath) -> None:
        require_one_model(self._folder, Path(path))
        super().save(path)


def require_one_model(folder: ModelFolder, path: Path) -> None:
    if len(folder.models) > 1:
        raise InputError(
            f"Cannot write {path}: it holds one model, and {folder.name} has {listing(folder.models, 4)}. "
            "Write a folder, or name one of those files as the model."
        )


def _standing(summary: Summary) -> tuple[int, float]:
    lowest = min((output.sqnr_db for output in summary.outputs.values()), default=float("-inf"))
    return -GRADES.index(summary.verdict), lowest
