"""Keep the finished models of a folder, so that a run that was stopped goes on after them."""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bittrue._pipeline.result import RUN_SUFFIX, Result, load
from bittrue._pipeline.run import Job
from bittrue._support.errors import InputError
from bittrue._support.files.output import check_output_folder
from bittrue._support.version import __version__
from bittrue._tuning.history.settings import job_settings

_OWN_FILE = re.compile(rf"[0-9a-f]{{64}}\{RUN_SUFFIX}")


def finished_or_new(job: Job, workdir: Path, quantize: Callable[[], Result]) -> Result:
    """A file's name is the digest of all that decides its contents."""
    if job.own_steps or job.deadline is not None:  # these decide them too, and have no digest
        return quantize()
    settings = job_settings(job) | {"drop": str(job.max_drop), "tasks": str(job.tasks), "version": __version__}
    path = workdir / f"{hashlib.sha256(json.dumps(settings).encode()).hexdigest()}{RUN_SUFFIX}"
    with suppress(InputError):  # it is missing or damaged
        result = load(path)
        result._sources = job.source.files
        job.progress.announce(f"Taking it from {workdir.name}, where an earlier run left it")
        return result
    check_output_folder(workdir)
    result = quantize()
    workdir.mkdir(parents=True, exist_ok=True)
    result.save(path)
    return result


def forget_finished(workdir: Path) -> None:
    with suppress(OSError):  # it was never made, or holds files of the user's
        for file in [file for file in workdir.iterdir() if _OWN_FILE.fullmatch(file.name)]:
            file.unlink()
        workdir.rmdir()
