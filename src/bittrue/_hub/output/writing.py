"""Write a result folder atomically. Only the unedited files of an earlier result are replaced."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bittrue._hub.folder.model_folder import ModelFolder
from bittrue._hub.output import migration
from bittrue._hub.output.side_files import name_side_files
from bittrue._support.errors import InputError, listing
from bittrue._support.files.checksums import sha256_of
from bittrue._support.files.output import check_output, flush_to_disk, together, unwritable

MANIFEST = "bittrue.json"  # has the summaries, and the checksum of every file
_VERSION = 2


def check_folder_output(path: Path, source: ModelFolder, protected: Iterable[Path], *, force: bool) -> set[str]:
    """Refuse an unsuitable output folder, and return its files that Bittrue wrote. `force` allows others."""
    try:
        if source.root.resolve().is_relative_to(path.resolve()):
            raise InputError(f"Cannot write {path}: the float model is in that folder. Choose another name.")
        if not path.absolute().parent.is_dir():
            raise InputError(f"Cannot write {path}: the folder {path.parent} does not exist. Create it first.")
        if path.exists() and not path.is_dir():
            raise InputError(f"Cannot write the folder {path}: it is a file. Choose another name.")
        tempfile.TemporaryFile(dir=path if path.exists() else path.resolve().parent).close()
        held = _files_in(path)
        ours = _unedited_files(path, source)
        if (others := sorted(held - ours)) and not force:
            raise InputError(
                f"Cannot write {path}: it holds {listing(others)}, which Bittrue did not write or which was edited "
                "since. Name a new or empty folder, or write over the files of the same names with --force."
            )
        inputs = [*protected, *map(source.path, (*source.models, *source.weights, *source.companions))] if held else []
        for name in ours | (held & {MANIFEST, *source.models, *source.companions}):
            check_output(path / name, (), inputs)
    except OSError as error:
        raise unwritable(path, error) from error
    return ours


@contextmanager
def replacing_folder(
    path: Path, source: ModelFolder, figures: Mapping[str, Any], protected: Iterable[Path], *, force: bool
) -> Iterator[Path]:
    """Yield a draft that has the source's other files already. On success its files move into place."""
    earlier, final = check_folder_output(path, source, protected, force=force), path.resolve()
    with together() as drafts:
        try:
            draft = drafts.new_folder(final if final.exists() else final.parent) / "draft"
            for name in (*source.companions, *source.models):
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
            for name in source.companions:
                shutil.copyfile(source.path(name), draft / name)
            yield draft
            name_side_files(draft, source.models)
            checksums = {name: sha256_of(draft / name) for name in sorted(_files_in(draft) - {MANIFEST})}
            manifest = {**figures, "version": _VERSION, "sha256": checksums}
            checksums[MANIFEST] = _checksum_of_manifest(manifest)
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=2), encoding="utf-8")
            if not final.exists():
                for name in checksums:
                    flush_to_disk(draft / name)
                drafts.moves.append((draft, final))
                return
            for name in checksums:
                if (path / name).exists():
                    check_output(path / name, (), protected)
                drafts.add(draft / name, final / name)
            drafts.removals += [final / name for name in sorted(earlier - checksums.keys())]
        except OSError as error:
            raise unwritable(path, error) from error


def _files_in(folder: Path) -> set[str]:
    """The folder's files as relative paths, without the drafts that a killed run left."""
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_symlink() or not file.is_dir())
    return {file.as_posix() for file in files if not file.parts[0].startswith(".bittrue-")}


def _unedited_files(folder: Path, source: ModelFolder) -> set[str]:
    held = {name for name in _files_in(folder) if (folder / name).is_file()}
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # the manifest is missing or not ours
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if (files := migration.unedited_files(manifest, folder, held, source)) is not None:
            return files | {MANIFEST}
        stated = manifest["sha256"]
        found = {name: sha256_of(folder / name) for name in held & stated.keys()}
        found[MANIFEST] = _checksum_of_manifest(manifest)
        return {name for name, checksum in found.items() if stated[name] == checksum}
    return set()


def _checksum_of_manifest(manifest: Mapping[str, Any]) -> str:
    others = {name: checksum for name, checksum in manifest["sha256"].items() if name != MANIFEST}
    return hashlib.sha256(json.dumps({**manifest, "sha256": others}, sort_keys=True).encode()).hexdigest()
