"""Call other programs, such as compilers and emulators."""

import subprocess
from pathlib import Path

_MAX_SECONDS = 1800
_MESSAGE_LENGTH = 1500


class ToolError(RuntimeError):
    """Another program failed."""


def call(folder: Path, *command: str) -> str:
    """Run a command in `folder` and return its output. Raises `ToolError` if it fails."""
    done = subprocess.run(
        command,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        timeout=_MAX_SECONDS,
        check=False,
    )
    if done.returncode:
        raise ToolError(f"{Path(command[0]).name} ended with status {done.returncode}: {done.stdout[:_MESSAGE_LENGTH]}")
    return done.stdout
