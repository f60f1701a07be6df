"""Result folders of earlier releases, whose manifest has no version and no checksums."""

from pathlib import Path
from typing import Any

from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._support.files.checksums import sha256_of


def unedited_files(manifest: Any, folder: Path, held: set[str], source: ModelFolder) -> set[str] | None:
    """Models that have the size in their summary, and copies that equal their original. None for a newer manifest."""
    if "version" in manifest or not manifest["files"]:
        return None
    ours = {name for name in held if (source.root / name).is_file()}
    ours = {name for name in ours if sha256_of(folder / name) == sha256_of(source.root / name)}
    for model, summary in manifest["files"].items():
        files = held & {model, f"{model}.data"}
        sizes = [(folder / name).stat().st_size for name in files]
        # The size was measured under another name, which a model with a side file holds once for each weight.
        ours |= files if len(files) > 1 or sizes == [summary["size"]["quantized_bytes"]] else set()
    return ours
