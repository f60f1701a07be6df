"""Fetch the needed files of a Hub repository into the cache of `huggingface_hub`."""

import functools
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from bittrue._hub.folder.companions import companions
from bittrue._hub.folder.layout import float_models, safetensors, side_files
from bittrue._support.errors import InputError, one_line
from bittrue._support.extras import require
from bittrue._support.files.reading import read_text


def download(name: str, revision: str | None, only: Sequence[str]) -> tuple[Path, list[str] | None]:
    """The snapshot's folder, and the repository's files. Those are None if the Hub was not reached."""
    hub = require("huggingface_hub", "text", "Fetching a model")
    try:
        repository = hub.model_info(name, revision=revision)
    except Exception as error:  # the client has many types for a connection that fails
        if not isinstance(error, hub.errors.RevisionNotFoundError) and (cached := _snapshot(name, revision)):
            return cached, None
        raise _refusal(hub, name, revision, error) from error
    files = [file.rfilename for file in repository.siblings]

    @functools.cache
    def fetch(file: str) -> Path:
        try:
            return Path(hub.hf_hub_download(name, file, revision=revision))  # by name, which the cache then remembers
        except Exception as error:
            raise _refusal(hub, name, revision, error) from error

    models = float_models(files, name, only)
    loaded = companions(files, models, lambda file: read_text(fetch(file), "a configuration"))
    needed = [*loaded, *(models or safetensors(files))]
    roots = {fetch(file).parents[file.count("/")] for file in needed}
    weights = [file for model in models for file in side_files(model, fetch(model)) if file in files]
    roots |= {fetch(file).parents[file.count("/")] for file in weights}
    if len(roots) > 1:
        raise InputError(f"{name} changed on the Hub while it was fetched. Try again.")
    return roots.pop(), files


def _snapshot(name: str, revision: str | None) -> Path | None:
    repository = Path(import_module("huggingface_hub.constants").HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    reference = repository / "refs" / (revision or "main")
    snapshot = repository / "snapshots" / (reference.read_text().strip() if reference.is_file() else revision or "main")
    return snapshot if snapshot.is_dir() else None


def _refusal(hub: Any, name: str, revision: str | None, error: Exception) -> InputError:
    if isinstance(error, hub.errors.GatedRepoError):
        return InputError(
            f"{name} is a gated model. Ask for access at https://huggingface.co/{name}, and then log in with "
            "`hf auth login`, or set HF_TOKEN."
        )
    if isinstance(error, hub.errors.RevisionNotFoundError):
        return InputError(f"{name} has no revision {revision!r}. Give a branch, a tag or a commit of it.")
    return InputError(
        f"There is no file or folder {name}, and the Hugging Face Hub gave no model of that name: "
        f"{one_line(error, 200)}. Check the name and the connection, log in if it is private, or give a folder."
    )
